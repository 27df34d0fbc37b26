"""A position as plain JSON, and back. docs/format.md describes the keys."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

from zlib_ng.zlib_ng import crc32

from playshards.pipeline.arguments import at_least
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.loading import migrations
from playshards.pipeline.loading.planner import Planner
from playshards.pipeline.ordering import laps
from playshards.pipeline.ordering.laps import MIGRATED_LAP, Leg, Place
from playshards.pipeline.ordering.order import Order, Position
from playshards.pipeline.ordering.part import Part
from playshards.shard_tools.errors import MALFORMED, listed
from playshards.shard_tools.format.split import Split

STATE_VERSION = 2

State = Mapping[str, Any]

# The settings that are checksums, and what they stand for.
_CHECKSUMS = {
    "data": "the frames or episodes",
    "annotations": "the annotation set (lang_folder)",
    "offsets": "offsets",
    "subset": "the subset (episodes, holdout, starts, tasks, scenes, frames, fraction or unannotated)",
    "left_out": "the excluded frames",
    "weights": "the weights",
    "clips": "the clips that the frames are stored in",
}
# These follow from the settings named with them, and would only obscure the real difference.
_CONSEQUENCES = {
    "subset": {"data", "key", "annotations", "min_window_size", "include_last_frame"},
    "offsets": {"fields"},
    "clips": {"data"},
    "weights": {"data", "subset", "left_out"},
    "left_out": {"data", "subset", "offsets", "fields", "min_window_size", "include_last_frame"},
}


def settings_of(dataset: WindowDataset, saved_data: object = None) -> dict[str, Any]:
    """What a state and a dataset must agree on. `saved_data` is the state's checksum of the frames."""
    clip_rows = dataset.split.clips.first_rows.astype("<i8")
    return {**dataset.identity(saved_data), "clips": crc32(clip_rows.data)}


def saved(planner: Planner, position: Position, migrated_from: State | None) -> dict[str, Any]:
    """A loader's state. An epoch that began in an earlier release carries that release's state along."""
    parts = {}
    for number, (name, place) in enumerate(position.places.items()):
        parts[name] = {
            "settings": settings_of(planner.datasets[name]),
            "weight": position.weights[number],
            "quota": position.quotas[number] if position.quotas else None,
            "legs": [list(astuple(leg)) for leg in place],
            "epoch_legs": [list(astuple(leg)) for leg in position.epoch_places[name]],
        }
    return {
        "version": STATE_VERSION,
        "seed": planner.seed,
        "epoch": position.epoch,
        "batches": position.batches,
        "step": position.step,
        "end": position.end,
        "names": list(parts),  # some stores sort a dict's keys
        "parts": parts,
        "migrated_from": migrated_from if position.is_migrated else None,
    }


def restored(
    planner: Planner, order: Order, state: State, restart_changed: bool
) -> tuple[Position, State | None, list[str]]:
    """This job's position from a loader's state.

    Returns:
        The position, the earlier release's state that it rests on, if any, and a sentence for each part
        that begins anew because `restart_changed` allowed that.

    Raises:
        ValueError: The state is damaged, or belongs to other data or settings.
    """
    check_version(state)
    try:
        if state["version"] == 1:
            return _migrated(planner, order, state, restart_changed)
        return _current(planner, order, state, restart_changed)
    except ValueError:
        raise
    except MALFORMED as error:
        raise ValueError(f"the state is damaged, or from another kind of loader ({error!r})") from None


def check_version(state: State) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise ValueError("this is not a state saved by playshards")
    if state["version"] > STATE_VERSION:
        raise ValueError(
            f"the state has version {state['version']}, from a newer playshards. Upgrade to load it."
        )


def matched_parts(
    planner: Planner, seed: int, settings: Mapping[str, State], restart_changed: bool = False
) -> tuple[dict[str, str], list[str]]:
    """Today's name of each saved part that is still there, and what differs in those that have changed.

    A part is known by its settings, so it may have been renamed. One that is gone has been removed.

    Raises:
        ValueError: The seed differs. Unless `restart_changed`, also if a part has changed or none is left.
    """
    if seed != planner.seed:
        raise ValueError(
            f"the state was saved with other data or settings: seed was {seed}, is {planner.seed}"
        )
    names: dict[str, str] = {}
    namesakes = [(name, name) for name in settings if name in planner.datasets]
    others = [(saved_name, name) for saved_name in settings for name in planner.datasets]
    for saved_name, name in (*namesakes, *others):
        free = saved_name not in names and name not in names.values()
        if free and not _differences(planner, name, settings[saved_name]):
            names[saved_name] = name

    changed = [(old, new) for old, new in namesakes if old not in names and new not in names.values()]
    if not names and not changed:
        changed = others[:1]
    changes = []
    for saved_name, name in changed:
        prefix = f"{name}/" if name else ""
        changes.append("; ".join(prefix + text for text in _differences(planner, name, settings[saved_name])))
    if changes and not restart_changed:
        raise ValueError(f"the state was saved with other data or settings: {'; '.join(changes)}")
    return names, changes


def migrated_parts(planner: Planner, state: State) -> tuple[list[Part], list[Split]]:
    """Today's part and split for each dataset of an earlier release's state, which needs them all."""
    settings = migrations.saved_parts(state)
    names, _ = matched_parts(planner, state["settings"]["seed"], settings)
    if missing := [repr(name) for name in settings if name not in names]:
        raise ValueError(
            f"the state was saved with other data or settings: it has {listed(missing)}, and its epoch, "
            "which playshards 1 began, needs all of its datasets to finish"
        )
    parts = {part.name: part for part in planner.parts()}
    in_saved_order = [names[name] for name in settings]
    return [parts[name] for name in in_saved_order], [planner.datasets[name].split for name in in_saved_order]


def _differences(planner: Planner, name: str, saved_settings: State) -> list[str]:
    settings = settings_of(planner.datasets[name], saved_settings.get("data"))
    if "clips" not in saved_settings:  # it is of version 1, whose migration sees to both
        del settings["clips"]
        settings.pop("left_out", None)
    differing = [
        key for key in {**saved_settings, **settings} if saved_settings.get(key) != settings.get(key)
    ]
    differences = []
    for key in differing:
        if _CONSEQUENCES.get(key, set()).intersection(differing):
            continue
        if key in _CHECKSUMS:
            differences.append(f"{key}: {_CHECKSUMS[key]} differ")
        else:
            differences.append(f"{key} was {saved_settings.get(key)!r}, is {settings.get(key)!r}")
    return differences


def _current(
    planner: Planner, order: Order, state: State, restart_changed: bool
) -> tuple[Position, State | None, list[str]]:
    parts = {name: state["parts"][name] for name in state["names"]}
    settings = {name: part["settings"] for name, part in parts.items()}
    names, changes = matched_parts(planner, state["seed"], settings, restart_changed)
    epoch = at_least(0, "epoch", state["epoch"])
    migrated_from = state["migrated_from"]
    if not names or (changes and migrated_from):
        return order.fresh_start(epoch + 1), None, changes
    if migrated_from:
        _find_migrated_windows(planner, migrated_from)

    # The parts that are gone have taken their share of the steps, so they stay, under a name of their own.
    position = Position(epoch, {}, {}, [], [], at_least(0, "end", state["end"]))
    position.step = at_least(0, "step", state["step"])
    position.batches = at_least(0, "batches", state["batches"])
    for saved_name, part in parts.items():
        name = names.get(saved_name, f"\0{saved_name}")
        position.places[name] = _place(part["legs"])
        position.epoch_places[name] = _place(part["epoch_legs"])
        position.weights.append(at_least(0, "weight", part["weight"]))
    quotas = [part["quota"] for part in parts.values()]
    position.quotas = None if None in quotas else [at_least(0, "quota", quota) for quota in quotas]
    for part in order.parts:
        if part.name in position.places and laps.left_in_lap(part, position.places[part.name]) < 0:
            raise ValueError("the state is damaged: it has taken more windows than there are")
    return order.resumed(position), migrated_from, changes


def _place(saved_legs: Sequence[Sequence[int]]) -> Place:
    legs = tuple(Leg(*numbers) for numbers in saved_legs)
    for leg in legs:
        for name, value in vars(leg).items():
            least = {"ranks": 1, "stretch": 1, "key_step": 1, "lap": MIGRATED_LAP}.get(name, 0)
            at_least(least, name, value)
    return legs


def _migrated(
    planner: Planner, order: Order, state: State, restart_changed: bool
) -> tuple[Position, State | None, list[str]]:
    epoch = at_least(0, "epoch", state["epoch"])
    settings = migrations.saved_parts(state)
    names, changes = matched_parts(planner, state["settings"]["seed"], settings, restart_changed)
    if not state["legs"]:
        return order.fresh_start(epoch), None, changes
    if restart_changed and len(names) < len(settings):
        return order.fresh_start(epoch + 1), None, changes or ["a dataset was removed"]
    _find_migrated_windows(planner, state)
    position = order.migrated_start(epoch)
    position.batches = at_least(0, "batches", state["batches"])
    return position, state, changes


def _find_migrated_windows(planner: Planner, state: State) -> None:
    parts, splits = migrated_parts(planner, state)
    for part, windows in zip(parts, migrations.windows_left(state, parts, splits)):
        part.migrated = windows
        part.latest_share = None
