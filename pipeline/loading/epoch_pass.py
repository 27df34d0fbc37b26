"""One consumer's pass through its share of an epoch: the step between the order and the batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.blueprint import Blueprint
from playshards.pipeline.batching.workbench import Workbench
from playshards.pipeline.ordering.epoch_order import Leg, Worker
from playshards.pipeline.ordering.itinerary import Itinerary
from playshards.pipeline.reading.batch_request import BatchRequest
from playshards.pipeline.reading.frames import Supply

_PLANNED_WINDOWS, _PLANNED_BATCHES = 256, 4

Maker = Callable[[Workbench], Batch]


@dataclass(frozen=True)
class Route:
    """Which windows a pass covers: positions `begin` to `end` of a consumer's share, or to its end."""

    seed: int
    epoch: int
    legs: Sequence[Leg]
    rank: int
    worker: Worker
    begin: int
    end: int | None
    decoded_bytes: int


class Pass(Protocol):
    end: int

    def request(self, begin: int, end: int) -> Maker:
        """Start on the next positions. The result makes their batch, on any thread."""

    def done_before(self, position: int) -> None:
        """All batches before this position have been made."""


class DatasetPass:
    def __init__(self, blueprint: Blueprint, itinerary: Itinerary, end: int, supply: Supply) -> None:
        self._blueprint, self._itinerary, self.end, self._supply = blueprint, itinerary, end, supply
        self._planned: tuple[slice, BatchRequest] | None = None

    def request(self, begin: int, end: int) -> Maker:
        (request, part), is_repeat = self.plan(begin, end), self._itinerary.share.laps[begin:end] != 0
        return lambda bench: request.result(bench, part, is_repeat=is_repeat)

    def horizon(self, begin: int, wanted: int) -> int:
        """Up to which position, at most `wanted`, windows can be planned now at no cost."""
        return self._supply.horizon(begin, wanted)

    def plan(self, begin: int, end: int) -> tuple[BatchRequest, slice]:
        """A request that covers these positions, and their place in it."""
        if self._planned is None or end > self._planned[0].stop:
            # Planning costs the same few array operations for one batch or for many, all under the GIL.
            spec, count = self._blueprint.spec, end - begin
            wanted = begin + count * (max(_PLANNED_BATCHES, -(-_PLANNED_WINDOWS // count)) if spec.pad else 1)
            span = slice(begin, max(end, self._supply.horizon(begin, min(self.end, wanted))))
            windows = self._itinerary.windows(span)
            frames = self._supply.frames_for(span.start, span.stop)
            self._planned = span, BatchRequest(self._blueprint, windows, frames)
        span, request = self._planned
        return request, slice(begin - span.start, end - span.start)

    def done_before(self, position: int) -> None:
        self._supply.done_before(position)
