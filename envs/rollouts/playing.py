"""The step loop of rollouts and evaluations, and the schedule that keeps it going in many simulators.

A trial is a start state and tasks: a rollout has one task, and a chain has five. A Simulation plays it
until the policy must look. The simulators' processes import no torch through this, to start quickly.
"""

import math
import re
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from playshards.envs.rollouts.processes import ChildProcesses, RolloutError

SuccessCheck = Callable[[Any, Any, str], bool]
FRAMES_PER_SECOND = 30  # both simulators take a step this often


@dataclass(frozen=True)
class Trial:
    """`number` is its place in the whole run, on every rank. Errors call it by `name`."""

    number: int
    name: str
    tasks: Sequence[str]
    robot_obs: np.ndarray
    scene_obs: np.ndarray
    max_steps: int
    videos: Path | None


class Look(NamedTuple):
    """An observation that waits for actions, `step` steps into task number `position` of trial `number`."""

    number: int
    position: int
    step: int
    name: str
    obs: Any


class Ending(NamedTuple):
    episode: dict[str, Any]
    obs: Any


class Simulation(ABC):
    """One simulator. Subclasses say how it is reset, shown and driven."""

    def __init__(self, env: Any, success: SuccessCheck) -> None:
        self._env = env
        self._success = success
        self._frames: list[np.ndarray] = []

    def play(self, trial: Trial) -> Generator[Look | Ending, Any, None]:
        """Is sent the policy's output for each look. The first task that fails ends the trial."""
        self._reset(trial)
        lengths = []
        count = 0
        for position, task in enumerate(trial.tasks):
            start_info = self._env.get_info()
            steps = 0
            solved = False
            over = False
            while not over:
                name = f"{trial.name}, step {steps} of {task}"
                output = yield Look(trial.number, position, steps, name, self._look(trial, steps))
                for action in self._actions(output):
                    steps += 1
                    done, info = self._step(trial, steps, action)
                    solved = bool(self._success(start_info, info, task))
                    over = solved or done or steps >= trial.max_steps
                    if over:
                        break
            lengths.append(steps)
            if not solved:
                break
            count += 1
        episode = {"index": trial.number, "tasks": list(trial.tasks), "solved": count, "steps": lengths}
        yield self._end(trial, episode)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _reset(self, trial: Any) -> None: ...

    @abstractmethod
    def _look(self, trial: Any, steps: int) -> Any: ...

    @abstractmethod
    def _actions(self, output: Any) -> Iterable[Any]: ...

    @abstractmethod
    def _step(self, trial: Any, steps: int, action: Any) -> tuple[bool, Any]: ...

    @abstractmethod
    def _end(self, trial: Any, episode: dict[str, Any]) -> Ending: ...

    def _write_video(self, folder: Path, number: int, task: str, solved: bool) -> str:
        """Write the RGB frames as an MP4 file, and return its name."""
        # A task name is the dataset's text: it may hold slashes, or anything else.
        label = re.sub(r"[^A-Za-z0-9_-]+", "_", task)[:80]
        outcome = "success" if solved else "failure"
        path = folder / f"{number:05d}_{label}_{outcome}.mp4"
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        size = self._frames[0].shape[1::-1]
        writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, FRAMES_PER_SECOND, size)
        if not writer.isOpened():
            raise OSError(f"OpenCV cannot write {path}. Check that the folder is writable.")
        for frame in self._frames:
            writer.write(cv2.cvtColor(np.ascontiguousarray(frame), cv2.COLOR_RGB2BGR))
        writer.release()
        return path.name


class Player:
    """The simulations of one process, by slot."""

    def __init__(self, make_simulation: Callable[[], Simulation]) -> None:
        self._make_simulation = make_simulation
        self._simulations = {0: make_simulation()}
        self._playing: dict[int, Generator[Look | Ending, Any, None]] = {}

    def advance(self, requests: Mapping[int, Any]) -> dict[int, Look | Ending]:
        """Give each slot a new trial or the policy's output, and play until it must look or has ended."""
        answers = {}
        for slot, request in requests.items():
            if slot not in self._simulations:
                self._simulations[slot] = self._make_simulation()
            if isinstance(request, Trial):
                self._playing[slot] = self._simulations[slot].play(request)
                request = None
            answers[slot] = self._playing[slot].send(request)
        return answers

    def close(self) -> None:
        for simulation in self._simulations.values():
            simulation.close()


def play_trials(
    players: ChildProcesses,
    act: Callable[[dict[int, Look]], Sequence[Any]],
    trials: Iterable[Trial],
    rows: int,
    batch_size: int | None,
) -> Iterator[tuple[int, Ending]]:
    """Keep `rows` simulators on a trial each, and call `act` whenever a batch of them waits.

    With a `batch_size`, batches are full until fewer trials than that are left. Without, a batch waits for
    more rows only as long as the policy's last call took, since after that a second call is cheaper.
    A process takes one request at a time, so rows may share one only if all trials make one full batch.
    """
    unplayed = deque(trials)
    count = len(players)
    playing = {row: unplayed.popleft() for row in range(min(rows, len(unplayed)))}
    looks: dict[int, Look] = {}
    call_seconds = math.inf
    deadline = math.inf

    def send(requests: Mapping[int, Any]) -> None:
        for process in sorted({row % count for row in requests}):
            by_slot = {row // count: each for row, each in requests.items() if row % count == process}
            players.ask(process, "advance", by_slot)

    def batch_is_due() -> bool:
        if len(looks) >= min(batch_size or math.inf, len(playing)):
            return True
        impatient = batch_size is None and deadline < math.inf
        return impatient and not players.answers_within(deadline - time.monotonic())

    try:
        send(playing)
        while playing:
            process, answers = players.next_answer()
            for slot, answer in answers.items():
                row = slot * count + process
                if isinstance(answer, Look):
                    if not looks:
                        deadline = time.monotonic() + call_seconds
                    looks[row] = answer
                    continue
                yield row, answer
                del playing[row]
                if unplayed:
                    playing[row] = unplayed.popleft()
                    send({row: playing[row]})
            if looks and batch_is_due():
                batch = dict(sorted(looks.items()))
                looks = {}
                began = time.monotonic()
                outputs = act(batch)
                call_seconds = time.monotonic() - began
                send(dict(zip(batch, outputs)))
    except RolloutError as error:
        if error.process is None:
            raise
        names = "; ".join(trial.name for row, trial in playing.items() if row % count == error.process)
        raise RolloutError(f"{names}: {error}", error.process) from None
