"""Checking that a saved state belongs to the data and settings at hand."""

from collections.abc import Mapping
from typing import Any

STATE_VERSION = 1

PARTS = "draws per part"
_CHECKSUMS = {
    "data": "the frames or episodes",
    "annotations": "the annotation set (lang_folder)",
    "offsets": "offsets",
    "subset": "the subset (episodes, holdout, starts, tasks, scenes, frames, fraction or unannotated)",
    "clip_bytes": "the stored sizes of the clips, which the streaming order depends on (profile)",
}
# These follow from the settings named with them, and would only obscure the real difference.
_CONSEQUENCES = {
    "subset": {"data", "key", "annotations", "min_window_size", "include_last_frame"},
    "offsets": {"fields"},
    "clip_bytes": {"data", "fields", "offsets", "max_window_size", "shuffle"},
}


def check_state(state: Mapping[str, Any], settings: Mapping[str, Any], *needed: str) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise ValueError("this is not a state saved by playshards")
    if state["version"] > STATE_VERSION:
        raise ValueError(
            f"the state has version {state['version']}, from a newer playshards. Upgrade to load it."
        )
    if absent := [name for name in ("settings", *needed) if name not in state]:
        raise ValueError(f"the state lacks {absent}: it is damaged, or from another kind of loader")
    saved = state["settings"]
    differing = [name for name in {**saved, **settings} if saved.get(name) != settings.get(name)]
    if PARTS in differing:
        differing = [PARTS]
    differences = []
    for name in differing:
        kind = name.rpartition("/")[2]  # in a mixture, the part's name comes first
        if not {name.removesuffix(kind) + cause for cause in _CONSEQUENCES.get(kind, ())} & set(differing):
            differences.append(
                f"{name}: {_CHECKSUMS[kind]} differ"
                if kind in _CHECKSUMS
                else f"{name} was {saved.get(name)!r}, is {settings.get(name)!r}"
            )
    if differences:
        raise ValueError(f"the state was saved with other data or settings: {'; '.join(differences)}")
