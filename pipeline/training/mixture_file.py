"""The YAML file that lists a mixture's datasets."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.storage.locations import Location, is_url

OWN_RATES = "own"

_TEXT = ((str,), "text")
_NUMBER = ((int, float), "a number")
_LIST = ((list,), "a list")
_ENTRY_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "root": _TEXT,
    "repo_id": _TEXT,
    "revision": _TEXT,
    "subfolder": _TEXT,
    "split": _TEXT,
    "episodes": _LIST,
    "weight": _NUMBER,
    "weights": _TEXT,
    "fps": _NUMBER,
    "robot": _TEXT,
    "state": _LIST,
    "action": _LIST,
    "relative_actions": ((bool,), "true or false"),
    "rename": ((dict,), "a mapping"),
}
_NULL_IN_OTHER_WORDS = ("none", "nil")


@dataclass(frozen=True)
class Entry:
    """One dataset to train on, with the keys of a mixture's file. `name` names it in states and messages."""

    name: str
    root: Location | None = None
    repo_id: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    split: str | None = None
    episodes: Sequence[int] | None = None
    weight: float | None = None
    weights: str | None = None
    fps: float | None = None
    robot: str | None = None
    state: Sequence[str] | None = None
    action: Sequence[str] | None = None
    relative_actions: bool | None = None
    rename: Mapping[str, str | None] = field(default_factory=dict)


def is_mixture_file(location: Location | None) -> bool:
    return Path(location or "").suffix.lower() in (".yaml", ".yml") and not is_url(location or "")


def is_rate(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def read_mixture_file(file: Path) -> tuple[list[Entry], float | str | None]:
    """The file's datasets, and the `fps` at its top. Paths count from the file's own folder."""
    try:
        content = YAML(typ="safe", pure=True).load(file.read_bytes())
    except YAMLError as error:
        raise ValueError(f"{file} is not YAML: {error}") from None
    if not _has_datasets(content):
        raise ValueError(
            f"{file} must hold `datasets:`, a list of entries with a `root` or a `repo_id`, "
            "and beside it only `fps:`"
        )
    fps = content.get("fps")
    if not (fps in (None, OWN_RATES) or is_rate(fps)):
        raise ValueError(f"{file}: fps must be a number above 0, or `{OWN_RATES}`, not {fps!r}")

    rows = content["datasets"]
    for number, row in enumerate(rows, 1):
        where = f"{file}, dataset {number}"
        _check_types(row, where)
        _check_values(row, where)
        if ("weight" in row) != ("weight" in rows[0]) or not 0 < row.get("weight", 1) < math.inf:
            raise ValueError(f"{where}: give every dataset a weight above 0, or give none")

    entries = []
    for name, row in zip(_names(rows), rows):
        if row.get("root") and not is_url(row["root"]):
            row = {**row, "root": file.parent / Path(row["root"]).expanduser()}
        entries.append(Entry(name, **row))
    return entries, fps


def _has_datasets(content: Any) -> bool:
    if not isinstance(content, dict) or content.keys() - {"datasets", "fps"}:
        return False
    rows = content.get("datasets")
    return isinstance(rows, list) and bool(rows) and all(isinstance(row, dict) for row in rows)


def _check_types(row: dict[str, Any], where: str) -> None:
    for key, value in row.items():
        if key not in _ENTRY_TYPES:
            raise ValueError(f"{where} has {key!r}, but can only have {listed(_ENTRY_TYPES, 20)}")
        types, description = _ENTRY_TYPES[key]
        if type(value) not in types:
            raise ValueError(f"{where}: {key} must be {description}, not {value!r}")


def _check_values(row: dict[str, Any], where: str) -> None:
    if not (row.get("root") or row.get("repo_id")):
        raise ValueError(f"{where} needs a `root` or a `repo_id`")
    if any(type(number) is not int for number in row.get("episodes", ())):
        raise ValueError(f"{where}: episodes must be whole numbers, not {row['episodes']!r}")
    if not is_rate(row.get("fps", 1)):
        raise ValueError(f"{where}: fps must be above 0, not {row['fps']!r}")

    rename = row.get("rename", {})
    new_keys = [key for key in rename.values() if key is not None]
    names = [*row.get("state", ()), *row.get("action", ()), *rename, *new_keys]
    if wrong := [repr(name) for name in names if not (name and isinstance(name, str))]:
        raise ValueError(f"{where}: state, action and rename take names, not {listed(wrong)}")
    for key in new_keys:
        if key.lower() in _NULL_IN_OTHER_WORDS:
            raise ValueError(f"{where}: rename has {key}. To leave a feature out, YAML's word is null")


def _names(rows: list[dict[str, Any]]) -> list[str]:
    """A saved state knows each dataset by its name, so names depend on neither the order nor the weights."""
    places = []
    for row in rows:
        pieces = [row.get("root") or row["repo_id"], row.get("subfolder"), row.get("split")]
        places.append("/".join(filter(None, pieces)))

    names = []
    times_seen: Counter[str] = Counter()
    for name, row in zip(places, rows):
        if places.count(name) > 1:
            choices = sorted((key, repr(value)) for key, value in row.items() if key != "weight")
            name += f" ({checksum_of(choices):08x})"
        times_seen[name] += 1
        if times_seen[name] > 1:
            name += f" #{times_seen[name]}"
        names.append(name)
    return names
