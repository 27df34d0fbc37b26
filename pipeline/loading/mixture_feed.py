"""A mixture as a stream sees it: its order, and one budget divided among its parts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.loading.dataset_feed import DatasetFeed
from playshards.pipeline.loading.epoch_pass import Pass, Route
from playshards.pipeline.loading.mixture_pass import MixturePass
from playshards.pipeline.loading.resources import Resources
from playshards.pipeline.ordering.epoch_order import Leg
from playshards.pipeline.ordering.itinerary import Itinerary
from playshards.pipeline.ordering.mixture_order import MixtureOrder, apportioned
from playshards.pipeline.ordering.saved_state import PARTS
from playshards.pipeline.reading.stored_frames import StoredFrames


class MixtureFeed:
    def __init__(self, mixture: Mixture, shuffle: str | None) -> None:
        self._mixture, datasets = mixture, list(mixture.parts.values())
        stored = _sharing_residence([dataset.stored_frames for dataset in datasets])
        self.parts = [DatasetFeed(dataset, own, shuffle) for dataset, own in zip(datasets, stored)]

    def __len__(self) -> int:
        return len(self._mixture)

    def least_bytes(self, decoded: bool) -> int:
        return sum(part.least_bytes(decoded) for part in self.parts)

    def share_cache(self, decoded_bytes: int) -> None:
        for part, budget in zip(self.parts, self._divided(decoded_bytes, decoded=True)):
            part.share_cache(budget)

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {PARTS: [list(item) for item in self._mixture.draws.items()]}
        for name, part in zip(self._mixture.parts, self.parts):
            settings |= {f"{name}/{key}": value for key, value in part.settings().items()}
        return settings

    def open_pass(self, route: Route, resources: Resources) -> Pass:
        mixture, key = self._mixture, draws.key_of("mixture", route.seed, route.epoch)
        orders = [
            part.order(draws.key_of(route.seed, name), route.epoch)
            for name, part in zip(mixture.parts, self.parts)
        ]
        order = MixtureOrder(orders, list(mixture.draws.values()), self._own_legs, key)
        share = order.share(route.legs, route.rank, route.end or 0, route.worker)
        end = len(share) if route.end is None else route.end
        begins, ends = (
            np.bincount(share.sources[:n], minlength=len(orders)).tolist() for n in (route.begin, end)
        )
        budgets = self._divided(route.decoded_bytes // route.worker.count, decoded=True)
        blueprints = [part.dataset.blueprint() for part in self.parts]
        passes = [
            part.follow(
                Itinerary(blueprints[n].spec, orders[n], share.parts[n]),
                begins[n],
                ends[n],
                budgets[n],
                resources,
            )
            for n, part in enumerate(self.parts)
        ]
        return MixturePass(
            mixture.layout, blueprints, share, passes, route.begin, end, resources.device.is_cpu
        )

    def _own_legs(self, leg: Leg) -> list[Leg]:
        budgets = zip(
            self._divided(leg.pool_bytes, decoded=False), self._divided(leg.decoded_bytes, decoded=True)
        )
        return [replace(leg, pool_bytes=pool, decoded_bytes=decoded) for pool, decoded in budgets]

    def _divided(self, budget: int, decoded: bool) -> list[int]:
        """Each part gets the least it needs, and of the rest as much as it adds to the batches' bytes."""
        if not budget:
            return [0] * len(self.parts)
        least = [part.least_bytes(decoded) for part in self.parts]
        weights = [max(1, size) * count for size, count in zip(least, self._mixture.draws.values())]
        return [size + more for size, more in zip(least, apportioned(max(0, budget - sum(least)), weights))]


def _sharing_residence(parts: Sequence[StoredFrames]) -> list[StoredFrames]:
    """The parts with the largest `resident_bytes` among them as their one budget."""
    needs = [part.resident_needs() for part in parts]
    budget, total = max(part.resident_bytes for part in parts), max(1, sum(needs))
    return [
        StoredFrames(part.split, list(part.readers), min(part.resident_bytes, budget * need // total))
        for part, need in zip(parts, needs)
    ]
