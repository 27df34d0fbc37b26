"""How far a loader has got, and the saved form of that."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from playshards.pipeline.arguments import at_least
from playshards.pipeline.loading.planner import PARTS, Planner
from playshards.pipeline.ordering.epoch_plan import Leg, share_length

STATE_VERSION = 1

_CHECKSUMS = {
    "data": "the frames or episodes",
    "annotations": "the annotation set (lang_folder)",
    "offsets": "offsets",
    "subset": "the subset (episodes, holdout, starts, tasks, scenes, frames, fraction or unannotated)",
    "weights": "the weights",
    "frame_bytes": 'the sizes of the frames after Resize, or their key frames, which "auto" depends on,',
    "clip_bytes": "the stored sizes of the clips, which the streaming order depends on (profile)",
}
# These follow from the settings named with them, and would only obscure the real difference.
_CONSEQUENCES = {
    "subset": {"data", "key", "annotations", "min_window_size", "include_last_frame"},
    "offsets": {"fields"},
    "weights": {"data", "subset"},
    "frame_bytes": {"data", "fields", "shuffle"},
    "clip_bytes": {"data", "fields", "offsets", "max_window_size", "shuffle"},
}


def check_state(
    state: Mapping[str, Any], settings_for: Callable[[Mapping[str, Any]], Mapping[str, Any]], *needed: str
) -> None:
    """Refuse a state that belongs to other data or settings, and name the differences."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise ValueError("this is not a state saved by playshards")
    if state["version"] > STATE_VERSION:
        raise ValueError(
            f"the state has version {state['version']}, from a newer playshards. Upgrade to load it."
        )
    if absent := [name for name in ("settings", *needed) if name not in state]:
        raise ValueError(f"the state lacks {absent}: it is damaged, or from another kind of loader")
    saved, settings = state["settings"], settings_for(state["settings"])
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


@dataclass
class Position:
    """How far an epoch has been handed out."""

    epoch: int
    batches: int = 0
    legs: list[Leg] = field(default_factory=list)
    started: bool = False  # a pass has begun here, so the next pass belongs to the next epoch


class Cursor:
    """It follows `set_epoch` on the stream too."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.move_to(Position(planner.epoch_request[0]))

    def move_to(self, position: Position) -> None:
        self._at, self._followed = position, self._planner.epoch_request

    def set_epoch(self, epoch: int) -> None:
        keep = not self._at.started and self._at.epoch == at_least(0, "epoch", epoch)
        self.move_to(self._at if keep else Position(at_least(0, "epoch", epoch)))

    def position(self) -> Position:
        if self._followed is not self._planner.epoch_request:
            self.set_epoch(self._planner.epoch_request[0])
        return self._at

    def next_position(self) -> Position:
        """Where the next pass begins."""
        if self.position().started:
            self._at = Position(self._at.epoch + 1)
        return self._at

    def finish(self, at: Position) -> None:
        if self._at is at:
            self._at = Position(at.epoch + 1)

    def legs(self, at: Position) -> list[Leg]:
        """The legs so far, ending with one for this job's size."""
        fresh = self._planner.leg()
        return at.legs if at.legs and replace(at.legs[-1], taken=0) == fresh else [*at.legs, fresh]

    def share_length(self, at: Position) -> int:
        return share_length(len(self._planner), self.legs(at))

    def state_dict(self) -> dict[str, Any]:
        at = self.position()
        legs = [list(astuple(leg))[: 4 if leg.decoded_bytes else 3] for leg in at.legs if leg.taken]
        state = {"epoch": at.epoch, "batches": at.batches, "legs": legs}
        return {"version": STATE_VERSION, **state, "settings": self._planner.settings()}

    def saved_position(self, state: Mapping[str, Any]) -> Position:
        check_state(state, self._planner.settings, "epoch", "batches", "legs")
        legs = [_saved_leg(*numbers) for numbers in state["legs"]]
        return Position(at_least(0, "epoch", state["epoch"]), at_least(0, "batches", state["batches"]), legs)


def _saved_leg(world_size: int, pool_bytes: int, taken: int, decoded_bytes: int = 0) -> Leg:
    return Leg(
        at_least(1, "world size", world_size),
        at_least(0, "pool", pool_bytes),
        at_least(0, "windows taken", taken),
        at_least(0, "decoded bytes", decoded_bytes),
    )
