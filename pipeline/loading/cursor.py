"""How far a loader has got, and the saved form of that."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from playshards.pipeline.arguments import at_least
from playshards.pipeline.loading.schedule import Schedule
from playshards.pipeline.ordering.epoch_order import Leg, share_length
from playshards.pipeline.ordering.saved_state import STATE_VERSION, check_state


@dataclass
class Position:
    """How far an epoch has been handed out."""

    epoch: int
    batches: int = 0
    legs: list[Leg] = field(default_factory=list)
    started: bool = False  # a pass has begun here, so the next pass belongs to the next epoch


class Cursor:
    """It follows `set_epoch` on the stream too."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.move_to(Position(schedule.epoch_request[0]))

    def move_to(self, position: Position) -> None:
        self._at, self._followed = position, self._schedule.epoch_request

    def set_epoch(self, epoch: int) -> None:
        keep = not self._at.started and self._at.epoch == at_least(0, "epoch", epoch)
        self.move_to(self._at if keep else Position(at_least(0, "epoch", epoch)))

    def position(self) -> Position:
        if self._followed is not self._schedule.epoch_request:
            self.set_epoch(self._schedule.epoch_request[0])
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
        fresh = self._schedule.leg()
        return at.legs if at.legs and replace(at.legs[-1], taken=0) == fresh else [*at.legs, fresh]

    def share_length(self, at: Position) -> int:
        return share_length(len(self._schedule.feed), self.legs(at))

    def state_dict(self) -> dict[str, Any]:
        at = self.position()
        legs = [list(astuple(leg))[: 4 if leg.decoded_bytes else 3] for leg in at.legs if leg.taken]
        state = {"epoch": at.epoch, "batches": at.batches, "legs": legs}
        return {"version": STATE_VERSION, **state, "settings": self._schedule.settings()}

    def saved_position(self, state: Mapping[str, Any]) -> Position:
        check_state(state, self._schedule.settings(), "epoch", "batches", "legs")
        legs = [_saved_leg(*numbers) for numbers in state["legs"]]
        return Position(at_least(0, "epoch", state["epoch"]), at_least(0, "batches", state["batches"]), legs)


def _saved_leg(world_size: int, pool_bytes: int, taken: int, decoded_bytes: int = 0) -> Leg:
    return Leg(
        at_least(1, "world size", world_size),
        at_least(0, "pool", pool_bytes),
        at_least(0, "windows taken", taken),
        at_least(0, "decoded bytes", decoded_bytes),
    )
