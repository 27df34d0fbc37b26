"""`Cursor`: how far a loader has got, and which steps its next pass takes."""

from dataclasses import replace
from typing import Any

from playshards.pipeline.arguments import at_least
from playshards.pipeline.loading import states
from playshards.pipeline.loading.planner import Planner
from playshards.pipeline.loading.states import State
from playshards.pipeline.ordering.order import Order, Position
from playshards.shard_tools.sizes import ceil_div


class Cursor:
    """A loader's position, from epoch to epoch. It follows `set_epoch` on the loader's stream too.

    The position is worked out on first use, since the number of ranks may not be known before.
    """

    def __init__(self, planner: Planner, batch_size: int, drop_last: bool, fixed_batches: int | None) -> None:
        self.batch_size = batch_size
        self.drop_last = drop_last
        self._planner = planner
        self._fixed_batches = fixed_batches
        self._position: Position | None = None
        self._migrated_from: State | None = None
        self._in_pass = False  # a pass has begun here, so the next one belongs to the next epoch
        self._followed_requests = 0

    def order(self) -> Order:
        return self._planner.order(fixed_length=self._fixed_batches is not None)

    def position(self) -> Position:
        """The epoch under way, or else the one that comes next."""
        requests = self._planner.epoch_requests
        if self._followed_requests < len(requests):
            self.set_epoch(requests[-1])
        return self._current()

    def set_epoch(self, epoch: int) -> None:
        epoch = at_least(0, "epoch", epoch)
        self._followed_requests = len(self._planner.epoch_requests)
        position = self._current()
        order = self.order()
        if epoch > position.epoch:
            skipped_steps = (epoch - position.epoch - 1) * self._epoch_steps(order)
            self._move_to(order.later_epoch(position, epoch, self.steps_left(position).stop + skipped_steps))
        elif epoch < position.epoch or self._in_pass:
            self._move_to(order.epoch_start(epoch, self._epoch_steps(order)))

    def next_position(self) -> Position:
        """Where the next pass begins."""
        position = self.position()
        if self._in_pass:
            self.set_epoch(position.epoch + 1)
        return self._current()

    def begin_pass(self) -> Position:
        """The position of a new pass, which counts its steps and batches in it."""
        self._position = replace(self.next_position())
        self._in_pass = True
        return self._position

    def finish_pass(self, position: Position) -> None:
        """Move on to the next epoch, unless something else has moved the cursor meanwhile."""
        if self._position is position:
            self._move_to(self.order().later_epoch(position, position.epoch + 1, position.step))

    def steps_left(self, position: Position, batches: int | None = None) -> range:
        """The rest of the epoch, or as much as makes it last this many batches."""
        if batches is None or batches == self.batch_count(position):
            batches = self._fixed_batches
        if batches is not None:
            count = max(0, batches - position.batches) * self.batch_size
        else:
            count = self._without_short_batch(max(0, position.end - position.step))
        return range(position.step, position.step + count)

    def batch_count(self, position: Position) -> int:
        """The epoch's batches, with those that were handed out already."""
        if self._fixed_batches is not None:
            return self._fixed_batches
        return position.batches + ceil_div(len(self.steps_left(position)), self.batch_size)

    def state_dict(self) -> dict[str, Any]:
        return states.saved(self._planner, self.position(), self._migrated_from)

    def load_state_dict(self, state: State, restart_changed: bool) -> list[str]:
        position, self._migrated_from, changes = states.restored(
            self._planner, self.order(), state, restart_changed
        )
        self._followed_requests = len(self._planner.epoch_requests)
        self._move_to(position)
        return changes

    def _current(self) -> Position:
        order = self.order()
        if self._position is None:
            self._position = order.fresh_start(0)
        if not self._in_pass:
            self._position = order.resumed(self._position)
        return self._position

    def _move_to(self, position: Position) -> None:
        self._position = position
        self._in_pass = False

    def _epoch_steps(self, order: Order) -> int:
        if self._fixed_batches is not None:
            return self._fixed_batches * self.batch_size
        return self._without_short_batch(order.epoch_steps)

    def _without_short_batch(self, steps: int) -> int:
        if self.drop_last:
            return steps - steps % self.batch_size
        return steps
