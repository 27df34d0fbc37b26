"""The two things that an evaluation takes from a dataset: the simulator's configuration, and the goals."""

import contextlib
from pathlib import Path
from typing import Any

from playshards.envs.calvin_simulator import CONFIG
from playshards.pipeline.datasets.local_files import local_files
from playshards.shard_tools.format.annotations import DEFAULT_SET, GOALS_FILE, Goals, goals_from_calvin
from playshards.shard_tools.format.manifest import MANIFEST
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.npz.npy_format import load_npy
from playshards.shard_tools.storage.folder import MissingFileError
from playshards.shard_tools.storage.locations import Location, is_url, join, shown


def configuration_folder(split: Split | Path) -> Path:
    """A local folder with the split's `.hydra`."""
    return split if isinstance(split, Path) else split.store.folder or local_files(split, DEFAULT_SET)


def stored_goals(split: Split | Path, lang_folder: str | None, window_dataset: Any) -> Goals:
    """The embeddings.npy of the set asked for, or else of the set that the policy was trained on."""
    name = lang_folder or getattr(window_dataset, "lang_folder", DEFAULT_SET)
    goals: Goals = {}
    if isinstance(split, Split):
        goals = split.goals(name) if name in split.annotation_sets else {}
    elif (path := split / name / GOALS_FILE).exists():
        goals = goals_from_calvin(load_npy(path.read_bytes(), str(path)), str(path))
    if lang_folder and not goals:
        raise ValueError(f"The dataset has no {lang_folder}/{GOALS_FILE}")
    return goals


def find_split(dataset: Location) -> Split | Path:
    """Shards, or else a folder that was never converted. Of several splits, it takes validation."""
    for place in (join(dataset, "validation"), dataset):
        if is_url(place) or (Path(place) / MANIFEST).exists():
            with contextlib.suppress(MissingFileError):
                return Split(place)
        elif (Path(place) / CONFIG).exists():
            return Path(place)
    raise FileNotFoundError(
        f"{shown(dataset)} is not a dataset with a simulator: it needs validation/{CONFIG} or {CONFIG}, "
        "as shards or as CALVIN's unzipped folder."
    )
