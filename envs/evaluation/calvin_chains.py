"""CALVIN's own chains and start states, as `calvin_agent.evaluation` of github.com/mees/calvin has them."""

import functools
import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from playshards.envs.arguments import checked_count
from playshards.envs.evaluation.calvin_rules import CATEGORIES, SHELVES, Situation, after

OFFICIAL_COUNT = 1000
LENGTH = 5
# A hundred times CALVIN's benchmark; drawing them takes minutes.
MAX_CHAINS = 100_000

_ROBOT_OBS = (
    *(0.02586889, -0.2313129, 0.5712808, 3.09045411, -0.02908596, 1.50013585, 0.07999963),
    *(-1.21779124, 1.03987629, 2.11978254, -2.34205014, -0.87015899, 1.64119093, 0.55344928, 1.0),
)
_ON_SHELF = {
    "slider_left": (-0.240851662, 0.0924044687, 0.460990009),
    "slider_right": (0.070341633, 0.0924044687, 0.460990009),
}
_ON_TABLE = ((0.0500000896, -0.120000177, 0.459990009), (0.229995412, -0.11999514, 0.45999001))
_STARTS = [
    Situation(led, lightbulb, slider, drawer, red, blue, pink)
    for led, lightbulb, slider, drawer in itertools.product(
        (0, 1), (0, 1), ("right", "left"), ("closed", "open")
    )
    for red, blue, pink in itertools.product(("table", *SHELVES), repeat=3)
    if (red, blue, pink).count("table") < 3 and all((red, blue, pink).count(shelf) < 2 for shelf in SHELVES)
]


@dataclass(frozen=True, eq=False)
class Chain:
    """A start state, and the tasks to do from there in a row.

    Attributes:
        tasks: The tasks' names, in order.
        robot_obs: The robot's start state, 15 float64 values.
        scene_obs: The scene's start state, 24 float64 values.

    Example:
        first = calvin_chains(1000)[0]
        shorter = Chain(first.tasks[:2], first.robot_obs, first.scene_obs)
    """

    tasks: tuple[str, ...]
    robot_obs: np.ndarray
    scene_obs: np.ndarray


def calvin_chains(n: int | None = None, *, file: str | os.PathLike[str] | None = None) -> list[Chain]:
    """The chains of CALVIN's long-horizon benchmark, with its start states, in its order.

    Args:
        n: How many, by default the official 1,000. As in CALVIN, each number gives a list of its own:
            the list of 100 is not the beginning of the list of 1,000.
        file: An `eval_sequences.json` as Seer and RoboFlamingo use, to read the chains from.
            `n` then takes the first so many, and by default all.

    Raises:
        ValueError: `n` is not from 1 to 100,000, or the file is malformed or has fewer chains.

    Example:
        chain = calvin_chains(1000)[0]
        simulator.reset(robot_obs=chain.robot_obs, scene_obs=chain.scene_obs)
    """
    count = None if n is None else checked_count("n", n, maximum=MAX_CHAINS)
    if file is None:
        listed = _drawn(count or OFFICIAL_COUNT)
    else:
        listed = _read(Path(file))
    if count and len(listed) < count:
        raise ValueError(f"{file} has {len(listed)} chains, not the {count} asked for")
    return [Chain(tasks, np.array(_ROBOT_OBS), _scene_obs(start)) for start, tasks in listed[:count]]


@functools.lru_cache(maxsize=4)
def _drawn(count: int) -> list[tuple[Situation, tuple[str, ...]]]:
    each, spare = divmod(count, len(_STARTS))
    listed = [
        (start, tasks)
        for number, start in enumerate(_STARTS)
        for tasks in itertools.islice(_feasible_draws(start, number), each + (number < spare))
    ]
    return [listed[place] for place in np.random.RandomState(0).permutation(count)]


def _feasible_draws(start: Situation, seed: int) -> Iterator[tuple[str, ...]]:
    names = list(CATEGORIES)
    category_bits = 1 << np.unique(list(CATEGORIES.values()), return_inverse=True)[1]
    can_open = np.array([[bool(after(after(start, first), second)) for second in names] for first in names])
    for draws in _choices(seed, len(names)):
        # Only one draw in thousands is a chain, so most are dropped without a step in Python.
        draws = draws[can_open[draws[:, 0], draws[:, 1]]]
        bits = category_bits[draws]
        for draw in draws[bits.sum(axis=1) == np.bitwise_or.reduce(bits, axis=1)].tolist():
            now: Situation | None = start
            if all(now := after(now, names[task]) for task in draw):
                yield tuple(names[task] for task in draw)


def _choices(seed: int, options: int) -> Iterator[np.ndarray]:
    """Blocks of rows: what call after call of `RandomState(seed).choice(options, 5, replace=False)` gives.

    That call takes the head of a shuffle. `permuted` does the same shuffles, many in one call.
    """
    legacy = np.random.RandomState(seed)
    bits = np.random.MT19937()
    bits.state = legacy.get_state(legacy=False)  # type: ignore[assignment]
    shuffle = np.random.Generator(bits).permuted
    rows = np.tile(np.arange(options), (2048, 1))
    block = shuffle(rows, axis=1)
    # NumPy promises only the legacy stream, so a change must not go unnoticed.
    if not all(np.array_equal(row, legacy.permutation(options)) for row in block[:2]):
        raise RuntimeError(f"NumPy {np.__version__} draws other chains than CALVIN's. Read them from a file.")
    while True:
        yield block[:, :LENGTH]
        block = shuffle(rows, axis=1)


def _read(path: Path) -> list[tuple[Situation, tuple[str, ...]]]:
    listed: list[tuple[Situation, tuple[str, ...]]] = []
    try:
        for condition, tasks in json.loads(path.read_bytes()):
            if (start := Situation(**condition)) not in _STARTS:
                raise ValueError(f"{condition} is none of CALVIN's initial conditions")
            if not tasks or not set(tasks) <= CATEGORIES.keys():
                raise ValueError(f"{tasks} are not all tasks of CALVIN")
            # The table's own entry, since a 1.0 or a true in the file would hash to another start.
            listed.append((_STARTS[_STARTS.index(start)], tuple(tasks)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} must be a JSON list of [initial condition, tasks]. At chain {len(listed)}: {error}"
        ) from None
    return listed


def _scene_obs(start: Situation) -> np.ndarray:
    random = np.random.RandomState(_pyhash_fnv1_32(f"dict_values({list(start)})"))
    first, second = (_ON_TABLE[spot] for spot in random.permutation(2))
    table_spots = (first, second if start.red_block == "table" else first, second)
    slider = {"left": 0.28, "right": 0.0}[start.slider]
    drawer = {"open": 0.22, "closed": 0.0}[start.drawer]
    button = 0.0
    switch = 0.088 * start.lightbulb
    state = [slider, drawer, button, switch, start.lightbulb, start.led]
    for place, spot in zip(start.places.values(), table_spots):
        turn = random.uniform(math.pi / 2 - math.pi / 8, math.pi / 2 + math.pi / 8)
        state += [*_ON_SHELF.get(place, spot), 0.0, 0.0, turn]
    return np.array(state)


def _pyhash_fnv1_32(text: str) -> int:
    """Unlike textbook FNV-1, pyhash starts from 0 and reads text as UTF-16."""
    value = 0
    for byte in text.encode("utf-16-le"):
        value = (value * 0x01000193) % 2**32 ^ byte
    return value
