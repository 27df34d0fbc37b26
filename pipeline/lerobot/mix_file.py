"""The YAML file that lists a mixture's datasets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from playshards.pipeline.lerobot.cache import find_source
from playshards.shard_tools.errors import listed
from playshards.shard_tools.storage.locations import Location, is_url

_ENTRY_TYPES: dict[str, Any] = {
    "root": str,
    "repo_id": str,
    "revision": str,
    "subfolder": str,
    "split": str,
    "weight": int | float,
    "episodes": list,
    "state": list,
    "action": list,
    "rename": dict,
}


@dataclass(frozen=True)
class MixEntry:
    """A dataset, and what a mixture's file says of it."""

    source: Location
    weight: float | None = None
    episodes: Sequence[int] | None = None
    rename: Mapping[str, str | None] = field(default_factory=dict)
    state: Sequence[str] | None = None
    action: Sequence[str] | None = None
    split: str | None = None


def read_mixture(file: Path) -> list[MixEntry]:
    """Paths in the file count from its own folder."""
    try:
        content = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not YAML: {error}") from None
    rows = content["datasets"] if isinstance(content, dict) and list(content) == ["datasets"] else None
    if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)):
        raise ValueError(f"{file} must hold only `datasets:`, a list of entries with a `root` or a `repo_id`")
    for number, row in enumerate(rows, 1):
        where = f"{file}, dataset {number}"
        for key, value in row.items():
            if key not in _ENTRY_TYPES:
                raise ValueError(f"{where} has {key!r}, but can only have {listed(_ENTRY_TYPES)}")
            if not isinstance(value, _ENTRY_TYPES[key]) or isinstance(value, bool):
                kind = getattr(_ENTRY_TYPES[key], "__name__", "number")
                raise ValueError(f"{where}: {key} must be a {kind}, not {value!r}")
        if any(type(number) is not int for number in row.get("episodes", ())):
            raise ValueError(f"{where}: episodes must be whole numbers, not {row['episodes']!r}")
        new_keys = [key for key in row.get("rename", {}).values() if key is not None]
        names = [*row.get("state", ()), *row.get("action", ()), *row.get("rename", ()), *new_keys]
        if wrong := [repr(name) for name in names if not (name and isinstance(name, str))]:
            raise ValueError(f"{where}: state, action and rename take names, not {listed(wrong)}")
        if not (row.get("root") or row.get("repo_id")):
            raise ValueError(f"{where} needs a `root` or a `repo_id`")
        if ("weight" in row) != ("weight" in rows[0]) or not 0 < row.get("weight", 1) < math.inf:
            raise ValueError(f"{where}: give every dataset a weight above 0, or give none")
    for row in rows:
        root, *on_hub = (row.pop(key, None) for key in ("root", "repo_id", "revision", "subfolder"))
        root = root if not root or is_url(root) else file.parent / Path(root).expanduser()
        row["source"] = find_source(root, *on_hub)
    return [MixEntry(**row) for row in rows]
