"""Which windows a loader state of version 1 has left.

Such a state says how far each rank had got in the orders of playshards 1. This module deals those orders
again, and nothing else uses it. Its arithmetic is frozen, and `tests/data` holds states that guard it.

A part's *draws* are numbered from 0 to its quota. `serve` functions give the draws at some places of a
line, in the order in which a rank took them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.pipeline import draws
from playshards.pipeline.ordering.laps import any_window
from playshards.pipeline.ordering.part import Part
from playshards.pipeline.ordering.waves import runs
from playshards.shard_tools import ranges
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sizes import ceil_div

_PARTS = "draws per part"
_ORDER_SETTINGS = (
    "clip_bytes",
    "frame_bytes",
    "shuffle",
    "seed",
    "world_size",
    "pool_bytes",
    "decoded_bytes",
)
_U32 = np.uint64(32)

Windows = tuple[np.ndarray, np.ndarray]  # indices, and how often the epoch has drawn each one before
Serve = Callable[[np.ndarray], np.ndarray]


def saved_parts(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of each of the state's datasets, by name, as version 2 has them."""
    settings = state["settings"]
    if _PARTS not in settings:
        return {"": _without_order(settings)}
    return {name: _without_order(_own_settings(settings, name)) for name, _ in settings[_PARTS]}


def windows_left(state: Mapping[str, Any], parts: Sequence[Part], splits: Sequence[Split]) -> list[Windows]:
    """For each part of a loader's state, in the state's order, the windows that no rank has taken."""
    epoch = _Epoch(state, parts, splits)
    left = [np.arange(part.quota) for part in epoch.parts]
    for number, saved_leg in enumerate(state["legs"]):
        leg = _Leg(*saved_leg)
        remains: list[list[np.ndarray]] = [[] for _ in left]
        servers = epoch.servers(left, leg, number, workers=1)
        for rank in range(leg.ranks):
            sources, places = epoch.dealt(left, leg, number, rank)
            taken = np.bincount(sources[: leg.taken], minlength=len(left))
            for found, serve, own_places, count in zip(remains, servers, places, taken):
                found.append(serve(own_places)[count:])
        left = [np.sort(np.concatenate(found)) for found in remains]

    all_windows = []
    for part, saved_part, numbers in zip(parts, epoch.parts, left):
        saved_idx, copies = saved_part.windows(numbers)
        idx = part.spec.renumbered(saved_idx)
        ascending = np.argsort(idx, kind="stable")[np.count_nonzero(idx < 0) :]
        all_windows.append((idx[ascending], copies[ascending]))
    return all_windows


def worker_windows(
    state: Mapping[str, Any], parts: Sequence[Part], splits: Sequence[Split], rank: int
) -> tuple[np.ndarray, list[Windows]]:
    """The whole epoch of the DataLoader worker that saved a stream's state.

    Returns:
        The part at each step, and each part's windows in order. A copy number of -1 marks a filler.
    """
    settings = state["settings"]
    worker, workers, batch_size = state["worker"]
    epoch = _Epoch(state, parts, splits)
    leg = _Leg(settings["world_size"], settings["pool_bytes"], 0, settings.get("decoded_bytes", 0))
    left = [np.arange(part.quota) for part in epoch.parts]
    turns = np.arange(ceil_div(epoch.total, leg.ranks)) // batch_size % workers
    if epoch.shuffle in ("streaming", "auto"):
        turns.sort()  # each worker took its steps side by side

    sources, places = epoch.dealt(left, leg, 0, rank)
    own = turns[: len(sources)] == worker
    found = []
    for number, (part, serve) in enumerate(zip(epoch.parts, epoch.servers(left, leg, 0, workers))):
        found.append(part.windows(serve(places[number][own[sources == number]])))
    needs_filler = worker in turns[len(sources) :]
    sources = sources[own]
    if needs_filler:
        source = int(sources[-1]) if len(sources) else int(np.argmax(list(map(len, left))))
        idx, copies = found[source]
        repeated = idx[-1:] if len(idx) else epoch.parts[source].windows(left[source][-1:])[0]
        found[source] = (np.append(idx, repeated), np.append(copies, -1))
        sources = np.append(sources, source)
    return sources, [_with_fillers(part, *windows) for part, windows in zip(parts, found)]


def _with_fillers(part: Part, saved_idx: np.ndarray, copies: np.ndarray) -> Windows:
    """Today's numbers of these windows. Fillers stand in for those that are left out, so no step is lost."""
    idx = part.spec.renumbered(saved_idx)
    return np.where(idx < 0, any_window(part), idx), np.where(idx < 0, -1, copies)


def _own_settings(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {
        key.rpartition("/")[2]: value for key, value in settings.items() if key.rpartition("/")[0] == name
    }


def _without_order(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _ORDER_SETTINGS}


@dataclass(frozen=True)
class _Leg:
    ranks: int
    pool_bytes: int
    taken: int  # by each rank
    decoded_bytes: int = 0
    stretch: int = 0


class _Epoch:
    """The saved epoch: how its draws were dealt to the ranks, and its budgets to the parts."""

    def __init__(self, state: Mapping[str, Any], parts: Sequence[Part], splits: Sequence[Split]) -> None:
        settings = state["settings"]
        self.shuffle = settings["shuffle"]
        self._seed = settings["seed"]
        self._epoch = state["epoch"]
        self.parts = []
        # The saved epoch also had the windows that are now left out for lack of an action, or are excluded.
        parts = [replace(part, spec=part.spec.before_leaving_out()) for part in parts]
        for (name, quota), part, split in zip(settings.get(_PARTS, [("", parts[0].size)]), parts, splits):
            seed = draws.key_of(self._seed, name) if _PARTS in settings else self._seed
            own_settings = _own_settings(settings, name)
            self.parts.append(_SavedPart(part, split, own_settings, self.shuffle, seed, self._epoch, quota))
        self.total = sum(part.quota for part in self.parts)
        # A lone dataset had its own way of dealing, unless it had weights or the shuffle was "auto".
        self._alone = _PARTS not in settings and not self.parts[0].is_counted
        if self._alone:
            self.parts[0].draws_are_windows = True

    def dealt(
        self, left: list[np.ndarray], leg: _Leg, leg_number: int, rank: int
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The part at each of a rank's steps, and its places in each part's line."""
        if self._alone:
            count = len(left[0])
            places = np.arange(rank, count, leg.ranks)
            if self.shuffle == "streaming":
                places = np.arange(count * rank // leg.ranks, count * (rank + 1) // leg.ranks)
            return np.zeros(len(places), np.int64), [places]

        rounds, rest = np.divmod(np.cumsum([0, *map(len, left)]), leg.ranks)
        begins = np.diff(rounds * rank + np.minimum(rest, rank))
        ends = np.diff(rounds * (rank + 1) + np.minimum(rest, rank + 1))
        counts = ends - begins
        key = draws.key_of(self._key(leg_number), rank)
        phases = (draws.mix(key, np.arange(len(left))) >> _U32).astype(np.int64)
        moments = ((ranges.counting(counts) << 32) + np.repeat(phases, counts)) // np.repeat(counts, counts)
        sources = np.repeat(np.arange(len(left)), counts)[np.argsort(moments, kind="stable")]
        return sources, [np.arange(begin, end) for begin, end in zip(begins, ends)]

    def servers(self, left: list[np.ndarray], leg: _Leg, leg_number: int, workers: int) -> list[Serve]:
        own_legs = self._auto_legs(leg, workers) if self.shuffle == "auto" else self._legs(leg, workers)
        if self._alone:
            key = draws.key_of("order", self._seed, self._epoch, 0, leg_number)
            return [self.parts[0].lone_server(left[0], own_legs[0], key)]
        return [
            part.server(numbers, own_leg, draws.key_of(self._key(leg_number), part.seed))
            for part, numbers, own_leg in zip(self.parts, left, own_legs)
        ]

    def _key(self, leg_number: int) -> int:
        return draws.key_of(draws.key_of("mixture", self._seed, self._epoch), 0, leg_number)

    def _legs(self, leg: _Leg, workers: int) -> list[_Leg]:
        if self.shuffle != "streaming":
            return [leg] * len(self.parts)
        least_pools = [2 * int(part.clip_bytes.max()) for part in self.parts]
        pools = self._above_least(leg.pool_bytes // workers, least_pools)
        budgets = self._above_least(leg.decoded_bytes // workers, [part.least_bytes for part in self.parts])
        return [replace(leg, pool_bytes=pool, decoded_bytes=budget) for pool, budget in zip(pools, budgets)]

    def _above_least(self, budget: int, least: list[int]) -> list[int]:
        if not budget or len(least) == 1:
            return [budget] * len(least)
        claims = [max(1, size) * part.quota for size, part in zip(least, self.parts)]
        spare = max(0, budget - sum(least))
        ends = [round(Fraction(spare * sum(claims[:count]), sum(claims))) for count in range(len(claims) + 1)]
        return [size + end - begin for size, (begin, end) in zip(least, pairwise(ends))]

    def _auto_legs(self, leg: _Leg, workers: int) -> list[_Leg]:
        legs = []
        for part, budget in zip(self.parts, self._auto_budgets(leg.decoded_bytes)):
            stretch = wave_bytes = 0
            if part.today.all_bytes > budget:
                weights = part.today.weights
                uneven = weights is not None and weights[weights > 0].min() < weights.max()
                share = part.quota / self.total
                if uneven or part.quota > part.today.size:
                    share *= 2
                stretch, wave_bytes = part.choose(
                    part.quota // (leg.ranks * workers), budget // workers, share
                )
            legs.append(replace(leg, decoded_bytes=wave_bytes, stretch=stretch))
        return legs

    def _auto_budgets(self, budget: int) -> list[int]:
        if len(self.parts) == 1:
            return [budget]
        claims = {part: part.least_bytes * part.quota for part in self.parts if part.quota}
        budgets = dict.fromkeys(self.parts, 0)
        for part in sorted(claims, key=lambda part: Fraction(part.today.all_bytes, claims[part])):
            budgets[part] = min(part.today.all_bytes, budget * claims[part] // sum(claims.values()))
            budget -= budgets[part]
            del claims[part]
        return list(budgets.values())


class _SavedPart:
    """One dataset of the saved epoch: what its windows cost, and the order of its draws."""

    def __init__(
        self,
        today: Part,
        split: Split,
        settings: Mapping[str, Any],
        shuffle: str | None,
        seed: int,
        epoch: int,
        quota: int,
    ) -> None:
        self.today = today
        self.seed = seed
        self.quota = quota
        self.is_counted = shuffle == "auto" or today.weights is not None
        self.draws_are_windows = False
        self._split = split
        self._shuffle = shuffle
        self._epoch = epoch
        self._count = len(today.spec)
        self._clip_rows = today.clip_rows

        self._fields = settings["fields"]
        fields = today.fields if shuffle == "auto" else split.fields
        sizes = {name: fields[name].frame_bytes for name in self._fields}
        self._step = split.reader(max(sizes, key=sizes.__getitem__)).step if sizes else 1
        self._reads = []
        for read in self._counted_reads():
            layout = today.spec.outputs.layouts[read.layout]
            lowest, highest = layout.extent(today.spec.table.max_size)
            self._reads.append((sizes[read.field], highest - lowest, len(layout.entries)))
        self._row_bytes = max(1, sum(size for size, _, _ in self._reads))
        self.least_bytes = max(1, 4 * int(self._most_bytes(1, 1)))
        self._overhang = max(0, int(self._most_bytes(256, 256)) // self._row_bytes - 256)
        self._check_sizes(settings)

    def _counted_reads(self) -> list[Any]:
        """The state that was read only for the actions' transforms did not count."""
        outputs = self.today.spec.outputs
        counted = [
            *outputs.all_images,
            *outputs.state,
            *outputs.state_info,
            *outputs.action_parts,
            *(output for output in outputs.pose if output.field == "robot_obs"),
            *outputs.extra,
        ]
        return list(dict.fromkeys(counted))

    def _check_sizes(self, settings: Mapping[str, Any]) -> None:
        if "clip_bytes" in settings and settings["clip_bytes"] != crc32(self.clip_bytes.astype("<i8").data):
            raise ValueError("the state was saved on shards of another profile, which its order depends on")
        sizes = [field.frame_bytes for field in self.today.fields.values()]
        found = checksum_of([sizes, self._step, crc32(self._clip_rows.astype("<i8").data)])
        if settings.get("frame_bytes", found) != found:
            raise ValueError(
                "the state was saved with other sizes of the frames after Resize, or other key frames, which "
                "its order depends on"
            )

    @cached_property
    def clip_bytes(self) -> np.ndarray:
        """The most stored bytes that the windows of each clip need."""
        spec = self.today.spec
        lowest, highest = zip(*(layout.extent(spec.table.max_size) for layout in spec.outputs.layouts))
        rows = np.stack([self._clip_rows[:-1] + min(lowest), self._clip_rows[1:] - 1 + max(highest)], axis=1)
        rows = np.clip(rows, 0, self._clip_rows[-1] - 1)
        costs = np.zeros(len(rows), np.int64)
        for name in self._fields:
            costs += self._split.reader(name).index.stored_bytes(rows)
        return costs

    def windows(self, numbers: np.ndarray) -> Windows:
        """The window and the copy number of each of these draws."""
        if self.draws_are_windows:
            return self._lone_windows(numbers), np.zeros_like(numbers)
        if self.is_counted:
            idx, copies = self._counted_draws
            return idx[numbers], copies[numbers]
        laps, idx = np.divmod(numbers, self._count)
        for lap in np.unique(laps).tolist():
            idx[laps == lap] = self._shuffled(lap, idx[laps == lap])
        return idx, laps

    def lone_server(self, left: np.ndarray, leg: _Leg, key: int) -> Serve:
        if self._shuffle != "streaming" or not len(left):
            return left.__getitem__
        line = _lined_up(left, self._clips(left), key)
        return lambda places: line[places][self._in_waves(line[places], 0, leg, key)]

    def server(self, left: np.ndarray, leg: _Leg, key: int) -> Serve:
        if self.is_counted and leg.stretch and len(left):
            return self._stretch_server(left, leg, key)
        if self.is_counted:
            return lambda places: left[draws.permuted(key, len(left), places)]
        if self._shuffle == "streaming":
            return lambda places: left[places][self._in_waves(*self.windows(left[places]), leg, key)]
        return left.__getitem__

    def _lone_windows(self, numbers: np.ndarray) -> np.ndarray:
        if self._shuffle != "global":
            return numbers
        return draws.permuted(draws.key_of("order", self.seed, self._epoch, 0, 0), self._count, numbers)

    def _shuffled(self, lap: int, places: np.ndarray) -> np.ndarray:
        key = draws.key_of("draws of a part", self.seed, self._epoch, lap)
        if self._shuffle == "global":
            return draws.permuted(key, self._count, places)
        if self._shuffle is None:
            return places * self._count // min(self._count, self.quota - lap * self._count)
        idx = np.arange(self._count)
        return _lined_up(idx, self._clips(idx), key)[places]

    @cached_property
    def _counted_draws(self) -> Windows:
        """Whole laps of the windows in their order, and then some runs of one more."""
        key = draws.key_of("draws of a part", self.seed, self._epoch, 0)
        weights = self.today.weights
        laps, rest = divmod(self.quota, self.today.size)
        idx = np.arange(self._count)
        counts = np.full(self._count, laps)
        rest_key = draws.key_of(key, "rest")
        one_lap = idx
        if weights is not None:
            counts = _sampled(weights, laps * self.today.size, key)
            one_lap = np.repeat(idx, _sampled(weights, self.today.size, rest_key))
        if rest:
            run = min(256, max(1, rest // 64))
            counts += np.bincount(_lined_up(one_lap, one_lap // run, rest_key)[:rest], minlength=self._count)
        return np.repeat(idx, counts), ranges.counting(counts)

    def _clips(self, idx: np.ndarray) -> np.ndarray:
        return self._clip_rows.searchsorted(self.today.spec.start_rows(idx), "right") - 1

    def _most_bytes(self, span: Any, count: Any) -> Any:
        return sum(size * np.minimum(span + reach, entries * count) for size, reach, entries in self._reads)

    def _in_waves(self, idx: np.ndarray, laps: Any, leg: _Leg, key: int) -> np.ndarray:
        """The order of "streaming", for windows that are lined up clip by clip."""
        places = np.arange(len(idx))
        if not len(idx):
            return places
        clips = self._clips(idx)
        if leg.decoded_bytes:
            rows = self.today.spec.start_rows(idx)
            firsts = rows - (rows - self._clip_rows[clips]) % self._streaming_length(leg.decoded_bytes // 2)
            stretches = firsts + laps * self._clip_rows[-1]
            places = _lined_up(places, stretches, draws.key_of("stretches", key))
            begins, counts = runs(stretches[places])
            spans = np.maximum.reduceat(rows[places], begins) - np.minimum.reduceat(rows[places], begins) + 1
            costs = self._most_bytes(spans, counts) + np.zeros_like(counts)
        else:
            begins, counts = runs(clips + laps * len(self.clip_bytes))
            costs = self.clip_bytes[clips[begins]]

        ids = idx + laps * self._count
        edges = np.r_[begins, len(idx)]
        waves = []
        for first, end in _waves(costs, leg.decoded_bytes or leg.pool_bytes):
            wave = places[edges[first] : edges[end]]
            waves.append(wave[_interleaved(draws.mix(key, ids[wave]), counts[first:end])])
        return np.concatenate(waves)

    def _streaming_length(self, wave_bytes: int) -> int:
        waste = self._overhang + max(4, self._step // 2)
        length = max(1, math.isqrt(waste * (wave_bytes // self._row_bytes) // 6))
        if 2 * length >= self._step:
            length = max(1, length // self._step) * self._step
        while length > 1 and 2 * self._most_bytes(length, length) > wave_bytes:
            length //= 2
        return length

    def choose(self, windows: int, budget: int, share: float) -> tuple[int, int]:
        """The length of the stretches of "auto", and the memory for their waves."""
        fewest, enough, most = (max(4, math.ceil(count * share)) for count in (48, 128, 512))
        spare = budget // 8
        free = 1
        if self.today.all_bytes > 16 * budget:
            spare = budget // 2
            free = min(8, spare // max(1, enough * int(self._most_bytes(1, 1))))
        waste = self._overhang and self._overhang + self._step - 1
        wanted = ceil_div(max(1, free, 8 * waste), self._step) * self._step
        for length in range(min(wanted, int(np.diff(self._clip_rows).max()), windows // enough), 1, -1):
            cost = max(1, int(self._most_bytes(length, length)))
            stretches = windows // length
            wave = min(budget // 2, max(enough * cost, min(most * cost, spare)))
            room = wave // cost - 1
            whole_steps = length < self._step or length % self._step == 0
            if whole_steps and room >= fewest and stretches // ceil_div(stretches, room) >= fewest:
                return length, 2 * wave
        return 0, 0

    def _stretch_server(self, left: np.ndarray, leg: _Leg, key: int) -> Serve:
        """The order of "auto", which lined up all ranks' stretches and gave each rank a piece."""
        begins, counts = self._auto_stretches(left, leg.stretch)
        if counts.max() > 2 * leg.stretch:  # too many repeats formed further stretches
            layers = ceil_div(counts, 2 * leg.stretch)
            groups = np.repeat(np.cumsum(layers) - layers, counts)
            groups += ranges.counting(counts) % np.repeat(layers, counts)
            by_group = np.argsort(groups, kind="stable")
            left = left[by_group]
            begins, counts = runs(groups[by_group])
        shuffled = draws.permuted(key, len(begins), np.arange(len(begins)))
        line = left[np.repeat(begins[shuffled], counts[shuffled]) + ranges.counting(counts[shuffled])]
        stretch_of_place = np.repeat(np.arange(len(begins), dtype=np.int32), counts[shuffled])

        def serve(places: np.ndarray) -> np.ndarray:
            numbers = line[places]
            if not len(places):
                return numbers
            firsts, lengths = runs(stretch_of_place[places])
            lowest = self.today.spec.start_rows(self.windows(numbers[firsts])[0])
            highest = self.today.spec.start_rows(self.windows(numbers[firsts + lengths - 1])[0])
            edges = np.r_[firsts, len(places)]
            for first, end in _waves(self._most_bytes(highest - lowest + 1, lengths), leg.decoded_bytes):
                wave = numbers[edges[first] : edges[end]]
                wave[:] = wave[_in_turn(draws.mix(key, wave), lengths[first:end])]
            return numbers

        return serve

    def _auto_stretches(self, left: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.diff(self._clip_rows)
        unit = self._step if length >= self._step else 1
        lengths = ceil_div(sizes, ceil_div(sizes, length) * unit) * unit
        idx = self.windows(left)[0]
        rows = self.today.spec.start_rows(idx)
        clips = self._clips(idx)
        firsts = rows - (rows - self._clip_rows[clips]) % lengths[clips]
        begins = np.flatnonzero(np.r_[True, (firsts[1:] != firsts[:-1]) | (rows[1:] < rows[:-1])])
        return begins, np.diff(begins, append=len(left))


def _sampled(weights: np.ndarray, total: int, key: int) -> np.ndarray:
    sums = np.cumsum(weights / weights.max())
    offset = ((key >> 44) + 0.5) / (1 << 20)
    return np.diff(np.floor(sums / sums[-1] * total + offset).astype(np.int64), prepend=0)


def _lined_up(values: np.ndarray, groups: np.ndarray, key: int) -> np.ndarray:
    """The values group by group, with the groups shuffled."""
    begins, counts = runs(groups)
    order = np.argsort(draws.mix(key, groups[begins]), kind="stable")
    return values[np.repeat(begins[order], counts[order]) + ranges.counting(counts[order])]


def _waves(costs: np.ndarray, budget: int) -> list[tuple[int, int]]:
    """Where each wave's groups begin and end."""
    mean = total = int(costs.sum())
    if total > budget // 2:
        room = max(1, budget // 2 - int(costs.max()))
        mean = ceil_div(total, ceil_div(total, room))
    firsts = runs((np.cumsum(costs) - costs) // max(1, mean))[0]
    return list(pairwise([*firsts.tolist(), len(costs)]))


def _shuffled_within(random: np.ndarray, counts: np.ndarray) -> np.ndarray:
    groups = np.repeat(np.arange(len(counts), dtype=np.uint64), counts)
    return np.argsort(groups << _U32 | random >> _U32, kind="stable")


def _interleaved(random: np.ndarray, counts: np.ndarray) -> np.ndarray:
    shuffled = _shuffled_within(random, counts)
    jitter = (random[shuffled] & np.uint64(0xFFFFFFFF)).astype(np.int64)
    moments = ((ranges.counting(counts) << 32) + jitter) // np.repeat(counts, counts)
    return shuffled[np.argsort(moments, kind="stable")]


def _in_turn(random: np.ndarray, counts: np.ndarray) -> np.ndarray:
    shuffled = _shuffled_within(random, counts)
    rounds = np.repeat(counts, counts)
    phases = np.repeat(draws.mix(random[np.cumsum(counts) - counts], 0) >> _U32, counts)
    delays = (phases + (random[shuffled] & np.uint64(0x7FFFFFFF))).astype(np.int64)
    moments = ((ranges.counting(counts) << 32) + delays) % (rounds << 32) // rounds
    return shuffled[np.argsort(moments, kind="stable")]
