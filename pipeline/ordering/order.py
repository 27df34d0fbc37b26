"""`Order`: a job's order of windows, and positions in it.

An epoch that takes each window once begins every part's line anew. If weights or a fixed length make it
take more or fewer, the lines go on from epoch to epoch, so that no window comes again before all have come.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.ordering import laps, schedule
from playshards.pipeline.ordering.laps import MIGRATED_LAP, Leg, Place
from playshards.pipeline.ordering.part import Part, Shuffle, choose_stretches, divide_budget
from playshards.pipeline.ordering.plan import Plan, Share
from playshards.pipeline.ordering.waves import stretch_begins
from playshards.shard_tools.sizes import ceil_div

FILLER_COPY = -1  # the copy number of a window that only evens out the ranks
_COPIES_PER_LAP = 1 << 20  # keeps the copy numbers of different laps apart


@dataclass
class Position:
    """How far a run has got. It is the same on every rank. The dicts go by the parts' names.

    Attributes:
        epoch: The epoch under way.
        places: Where each part's line stood at step 0, when the job or the line began.
        epoch_places: Where each line stood when the epoch began.
        weights: The parts' shares of the steps.
        quotas: What is dealt exactly before the weights take over, or None.
        end: The step at which the epoch ends, unless it has a fixed length.
        step: How many windows each rank has taken since step 0.
        batches: How many batches the epoch has handed out.
    """

    epoch: int
    places: dict[str, Place]
    epoch_places: dict[str, Place]
    weights: list[int]
    quotas: list[int] | None
    end: int
    step: int = 0
    batches: int = 0

    @property
    def ranks(self) -> int:
        return next(iter(self.places.values()))[-1].ranks

    @property
    def is_migrated(self) -> bool:
        """Whether this epoch finishes one that an earlier release began."""
        return any(place[-1].lap == MIGRATED_LAP for place in self.epoch_places.values())

    def counts_before(self, step: int) -> dict[str, int]:
        """How many windows all ranks have taken from each part, from step 0 to before this one."""
        quotas = self.quotas or [0] * len(self.weights)
        return dict(zip(self.places, schedule.counts_before(step, quotas, self.weights, self.ranks)))


class Order:
    """The order that these settings give. Every rank works it out for itself.

    Args:
        parts: The datasets.
        shuffle: The rule for stretches and waves.
        seed: The same on all ranks.
        ranks: The number of ranks.
        budget: A rank's memory for decoded frames.
        workers: How many DataLoader workers divide a rank's windows and budget.
        fixed_length: Whether epochs have a length of their own, whatever the data's.

    Attributes:
        budgets: For each part, one reader's memory.
        rules: For each part, its stretches and waves.
        epoch_steps: How many windows each rank takes in an epoch that has no fixed length.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        shuffle: Shuffle,
        seed: int,
        ranks: int,
        budget: int,
        workers: int = 1,
        fixed_length: bool = False,
    ) -> None:
        self.parts = parts
        self._shuffle = shuffle
        self._seed = seed
        self._ranks = ranks
        self._workers = workers
        self._weights = [part.quota for part in parts]
        self.epoch_steps = ceil_div(sum(self._weights), ranks)
        weighted = any(part.quota != part.size for part in parts)
        self._lines_go_on = shuffle is not None and (weighted or fixed_length)

        self.budgets = []
        self.rules = []
        for part, own_budget in zip(parts, divide_budget(parts, budget)):
            self.budgets.append(own_budget // workers)
            self.rules.append(self._rule(part, own_budget))

    def wave_bytes(self, number: int) -> int:
        """The memory that two waves of a part need, or 0 if it has none."""
        rule = self.rules[number]
        return 2 * rule.per_wave * self.parts[number].stretch_bytes(rule.stretch)

    def epoch_start(self, epoch: int, epoch_steps: int) -> Position:
        """Where an epoch begins, in a run whose epochs all have this many steps."""
        if not self._lines_go_on:
            return self.fresh_start(epoch)
        return self.later_epoch(self.fresh_start(0), epoch, epoch * epoch_steps)

    def fresh_start(self, epoch: int) -> Position:
        """The beginning of an epoch with which every line begins anew."""
        places = {part.name: self._new_line(part, epoch) for part in self.parts}
        return self._begun(epoch, places, places, sum(self._weights))

    def later_epoch(self, position: Position, epoch: int, step: int) -> Position:
        """Where an epoch begins, if the epochs before it end at this step of the position's."""
        if not self._lines_go_on:
            return self.fresh_start(epoch)
        places = self._places_at(position, step)
        if position.quotas is not None:
            return self._begun(epoch, places, places, sum(self._weights))
        end = step + self.epoch_steps
        return replace(position, epoch=epoch, epoch_places=places, end=end, step=step, batches=0)

    def migrated_start(self, epoch: int) -> Position:
        """Where the rest of an earlier release's epoch begins. The parts' `migrated` has its windows."""
        places: dict[str, Place] = {}
        for part in self.parts:
            (leg,) = self._new_line(part, epoch)
            if part.migrated is not None:
                leg = replace(leg, lap=MIGRATED_LAP)
            places[part.name] = (leg,)
        return self._begun(epoch, places, places, 0)

    def resumed(self, position: Position) -> Position:
        """The position, for this job. If another job has reached it, each part begins a new leg."""
        if self._is_own(position):
            return position
        reached = self._places_at(position, position.step)
        places = {}
        epoch_places = {}
        for part in self.parts:
            added = self._new_line(part, position.epoch)
            places[part.name] = reached.get(part.name, added)
            epoch_places[part.name] = position.epoch_places.get(part.name, added)
        windows_left = max(0, position.end - position.step) * position.ranks
        begun = self._begun(position.epoch, places, epoch_places, windows_left)
        return replace(begun, batches=position.batches)

    def plan(self, position: Position, steps: range, rank: int) -> Plan:
        """A rank's windows at these steps."""
        quotas = position.quotas or [0] * len(self.parts)
        sources = schedule.parts_at(steps, quotas, position.weights, self._ranks, rank)
        places = self._places_at(position, steps.start)
        before = position.counts_before(steps.start)
        after = position.counts_before(steps.stop)
        shares = []
        for part in self.parts:
            count = after[part.name] - before[part.name]
            shares.append(self._share(position, part, places[part.name], count, rank))
        for step in np.flatnonzero(sources == schedule.FILLER):
            self._fill(position.epoch, sources, shares, int(step))
        return self._with_waves_in_order(Plan(sources, shares))

    def worker_plan(self, epoch: int, rank: int, worker: int, batch_size: int, taken: int) -> Plan:
        """What one DataLoader worker has left of an epoch. The workers take turns, a batch at a time."""
        position = self.epoch_start(epoch, self.epoch_steps)
        steps = range(position.step, position.end)
        turns = np.arange(len(steps)) // batch_size % self._workers
        shuffled_waves = self._shuffle is not None and any(rule.per_wave for rule in self.rules)
        if shuffled_waves or self._workers == 1:
            # Its steps lie side by side, or every worker would decode every wave.
            begin = np.count_nonzero(turns < worker)
            end = np.count_nonzero(turns <= worker)
            return self.plan(position, steps[begin + taken : end], rank)

        whole = self.plan(position, steps, rank)
        own = turns == worker
        own[np.flatnonzero(own)[:taken]] = False
        shares = []
        for number, share in enumerate(whole.shares):
            kept = own[whole.sources == number]
            shares.append(Share(share.idx[kept], share.keys[kept], share.is_repeat[kept], share.waves[:0]))
        return self._with_waves_in_order(Plan(whole.sources[own], shares))

    def window_keys(self, part: Part, epoch: int, idx: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """Each window's seed for its size and other draws. It is the same under every shuffle."""
        seed = draws.key_of(self._seed, part.name) if part.name else self._seed
        return draws.mix(draws.key_of("draws", seed, epoch), idx + copies.astype(np.int64) * len(part.spec))

    def _rule(self, part: Part, budget: int) -> Leg:
        if part.all_bytes > budget:  # what fits is decoded once for all of a rank's workers
            budget //= self._workers
        readers = self._ranks * self._workers
        share = part.quota / sum(self._weights)
        stretch, per_wave = choose_stretches(part, self._shuffle, budget, readers, share)
        in_order = max(1, part.quota) if self._shuffle is None else 0
        return Leg(self._ranks, in_order, stretch, part.key_step, per_wave)

    def _new_line(self, part: Part, epoch: int) -> Place:
        if self._shuffle is None:
            epoch = 0  # validation sees the same windows in every epoch
        key = draws.key_of("order", self._seed, part.name, epoch) >> 16  # which JSON's readers keep whole
        return (replace(self.rules[self.parts.index(part)], key=key),)

    def _is_own(self, position: Position) -> bool:
        rules = [(name, place[-1].rule) for name, place in position.places.items()]
        own_rules = [(part.name, rule) for part, rule in zip(self.parts, self.rules)]
        deals_quotas = position.is_migrated or not self._lines_go_on
        return (
            rules == own_rules
            and position.weights == self._weights
            and deals_quotas == (position.quotas is not None)
        )

    def _begun(
        self, epoch: int, places: dict[str, Place], epoch_places: dict[str, Place], windows_left: int
    ) -> Position:
        """Step 0 of this job. `windows_left` is the rest of the epoch, unless quotas decide that."""
        position = Position(epoch, {}, epoch_places, self._weights, None, ceil_div(windows_left, self._ranks))
        first_ranks = [0] * len(self.parts)
        if position.is_migrated or not self._lines_go_on:
            position.quotas = [_owed(part, places[part.name], epoch_places[part.name]) for part in self.parts]
            position.end = ceil_div(sum(position.quotas), self._ranks)
            first_ranks = schedule.first_ranks(position.quotas, self._ranks)
        for part, rule, first_rank in zip(self.parts, self.rules, first_ranks):
            position.places[part.name] = laps.with_new_leg(places[part.name], rule, first_rank)
        return position

    def _places_at(self, position: Position, step: int) -> dict[str, Place]:
        """Where the lines stand at a step. Parts that this job lacks are left out."""
        counts = position.counts_before(step)
        return {
            part.name: laps.advanced(part, position.places[part.name], counts[part.name])
            for part in self.parts
            if part.name in position.places
        }

    def _share(self, position: Position, part: Part, place: Place, count: int, rank: int) -> Share:
        epoch_place = position.epoch_places[part.name]
        nothing = np.empty(0, np.int64)
        all_idx = [nothing]
        all_copies = [nothing]
        all_repeats = [np.empty(0, bool)]
        all_waves = [nothing]
        length = 0
        for lap, idx, copies, waves in laps.taken_by_rank(part, place, count, rank):
            laps_before = lap - epoch_place[-1].lap
            all_idx.append(idx)
            all_copies.append(copies + laps_before * _COPIES_PER_LAP)
            all_repeats.append((copies > 0) | _came_in_earlier_laps(part, epoch_place, laps_before, idx))
            all_waves.append(length + waves)
            length += len(idx)
        idx = np.concatenate(all_idx)
        keys = self.window_keys(part, position.epoch, idx, np.concatenate(all_copies))
        return Share(idx, keys, np.concatenate(all_repeats), np.concatenate(all_waves))

    def _fill(self, epoch: int, sources: np.ndarray, shares: list[Share], step: int) -> None:
        """Repeat the window before this step, whose frames are at hand."""
        number = int(sources[step - 1]) if step else int(np.argmax(self._weights))
        part = self.parts[number]
        share = shares[number]
        place = int(np.count_nonzero(sources[:step] == number))
        window = share.idx[place - 1] if place else laps.any_window(part)
        key = self.window_keys(part, epoch, np.array([window]), np.array([FILLER_COPY]))
        waves = share.waves + (share.waves >= max(1, place))
        sources[step] = number
        shares[number] = Share(
            np.insert(share.idx, place, window),
            np.insert(share.keys, place, key),
            np.insert(share.is_repeat, place, True),
            waves,
        )

    def _with_waves_in_order(self, plan: Plan) -> Plan:
        """Without a shuffle, waves change no order, so they are cut from the reader's own windows."""
        shares = []
        for part, rule, share in zip(self.parts, self.rules, plan.shares):
            if rule.in_order and rule.per_wave:
                begins = stretch_begins(part, share.idx, rule.stretch, rule.key_step)
                share = replace(share, waves=begins[:: rule.per_wave])
            shares.append(share)
        return Plan(plan.sources, shares)


def _owed(part: Part, place: Place, epoch_place: Place) -> int:
    """How many more windows an epoch with quotas takes from a part."""
    first_lap = epoch_place[-1].lap
    quota = laps.lap_size(part, first_lap) if first_lap == MIGRATED_LAP else part.quota
    return max(0, quota - laps.taken_since(part, place, first_lap))


def _came_in_earlier_laps(part: Part, epoch_place: Place, laps_before: int, idx: np.ndarray) -> np.ndarray:
    """Whether the epoch has had each of a lap's windows in the laps before it."""
    began_midway = any(leg.taken for leg in epoch_place)
    if laps_before == 1 and began_midway:
        return np.isin(idx, laps.windows_left(part, epoch_place))
    return np.full(len(idx), laps_before > 0)
