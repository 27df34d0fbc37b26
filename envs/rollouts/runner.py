"""Split rollouts over ranks and processes, and gather their outcomes."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from playshards.envs.arguments import checked_count
from playshards.envs.calvin_simulator import as_success_check
from playshards.envs.rollouts.playing import play_trials
from playshards.envs.rollouts.policies import Policies, is_policy, name_of
from playshards.envs.rollouts.processes import GRACE_SECONDS, TIMEOUT_SECONDS, ChildProcesses, checked_timeout
from playshards.envs.rollouts.ranks import can_gather, gather
from playshards.envs.rollouts.report import (
    Report,
    build_report,
    digest,
    merge_reports,
    read_report,
    write_report,
)
from playshards.envs.rollouts.seeding import derived_seed, keeping_global_generators
from playshards.envs.rollouts.simulators import Rollout, RolloutActor, RolloutPlayer
from playshards.envs.rollouts.starts import Start
from playshards.pipeline.ordering.ranks import resolve_rank


class RolloutRunner:
    """Runs policies on single tasks in simulator processes, which stay up between runs until `close()`.

    Args:
        make_env: Builds an environment, usually a CalvinEnvWrapper. It may be a lambda.
        success: Called as `success(start_info, info, task)` after every step, or an instance of
            CALVIN's Tasks.
        processes: Simulator processes. With 0 everything runs in the caller's process, for debugging.
        timeout: Seconds for one rollout, or None. When batched, for one chunk or one call of the policy.

    Raises:
        TypeError: `make_env` or `success` cannot be called.

    Example:
        with RolloutRunner(lambda: PlayTableEnv([]), task_solved, processes=2) as runner:
            report = runner.run(ScriptedPolicy(), starts)
    """

    def __init__(
        self,
        make_env: Callable[[], Any],
        success: Any,
        *,
        processes: int = 1,
        timeout: float | None = TIMEOUT_SECONDS,
    ) -> None:
        if not callable(make_env):
            raise TypeError(f"make_env must be a function that builds an environment, got {make_env!r}")
        if hasattr(success, "get_task_info_for_set"):
            success = as_success_check(success)
        if not callable(success):
            raise TypeError(f"success must be callable as success(start_info, info, task), got {success!r}")
        self._processes = checked_count("processes", processes, 0)
        self._timeout = checked_timeout(timeout, processes)
        self._make_player = functools.partial(RolloutPlayer, make_env, success, own_process=processes > 0)
        self._players: ChildProcesses | None = None

    def run(
        self,
        policy: Any,
        starts: Sequence[Start],
        *,
        max_steps: int = 360,
        batch_size: int | None = None,
        seed: int = 0,
        output: str | os.PathLike[str] | None = None,
        videos: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        progress: bool = False,
    ) -> Report:
        """Roll out a policy from each start, until it succeeds or runs out of steps.

        The report depends on neither the number of processes nor of ranks, provided that `policy.reset()`
        clears the policy's memory and that its randomness comes from the global generators.

        Args:
            policy: As for `evaluate`, but `obs` is always the environment's. Each process gets a copy.
            starts: The same list on every rank.
            max_steps: The steps allowed for each rollout.
            batch_size: Keep the policy in this process, and call it for this many environments at once.
            seed: Seeds the generators of torch, NumPy and `random` for each rollout.
            output: The JSON file to write or replace. Ranks without a process group each write their
                share to `<output>.rank-R-of-W.json`.
            videos: A folder for one MP4 per rollout.
            rank: This rank, by default torch.distributed's or the launcher's.
            world_size: The number of ranks, found likewise.
            progress: Show a progress bar, if on a terminal.

        Returns:
            A dict with "rollouts", "successes", "success_rate", "tasks", "episodes", "settings" and
            "complete". Under torch.distributed every rank gets the whole of it.

        Raises:
            RolloutError: A process raised or died, or time ran out. The next run starts new processes.
        """
        if not (is_policy(policy) or isinstance(policy, str) or callable(policy)):
            raise TypeError(f"A policy needs reset() and step(obs, goal), got {type(policy).__name__}")
        if len(starts) == 0:
            raise ValueError("starts is empty. Check that the dataset has annotations of the tasks you want.")
        described = [(repr((each.task, each.lang_text)), each.robot_obs, each.scene_obs) for each in starts]
        if batch_size is not None:
            batch_size = checked_count("batch_size", batch_size)
        settings: dict[str, Any] = {
            "policy": name_of(policy),
            "starts": len(starts),
            "starts_digest": digest(part for each in described for part in each),
            "max_steps": checked_count("max_steps", max_steps),
            "batch_size": batch_size,
            "seed": checked_count("seed", seed, 0),
        }
        rank, world_size = resolve_rank(rank, world_size)
        gathered = can_gather(world_size)
        # A path that cannot work should fail now, not after an hour of rollouts.
        path = None
        if output is not None:
            path = _prepared_output(Path(output), rank, world_size, gathered)
        folder = None
        if videos is not None:
            folder = Path(videos).absolute()
            folder.mkdir(parents=True, exist_ok=True)

        lockstep = batch_size is not None
        load = functools.partial(Policies, policy, None, derived_seed(seed), self._timeout, lockstep)
        rollouts = [
            Rollout(
                number=number,
                name=f"Rollout {number}",
                tasks=[start.task],
                robot_obs=start.robot_obs,
                scene_obs=start.scene_obs,
                max_steps=max_steps,
                videos=folder,
                start=start,
                seed=seed,
                lockstep=lockstep,
            )
            for number, start in enumerate(starts)
        ]
        # Ranks share out whole batches, so a batch holds the same rollouts however many ranks there are.
        size = batch_size or 1
        groups = [rollouts[first : first + size] for first in range(0, len(starts), size)][rank::world_size]

        def run_share() -> Report:
            total = sum(map(len, groups))
            hidden = None if progress else True  # with None, tqdm shows the bar only on a terminal
            try:
                with keeping_global_generators():
                    outcomes = tqdm(self._outcomes(load, groups), total=total, unit="rollout", disable=hidden)
                    return build_report(list(outcomes), settings)
            except BaseException:
                self._stop(patience=0)
                raise

        if gathered:
            report = merge_reports(gather(run_share, world_size))
        else:
            report = run_share()
        if path:
            write_report(report, path)
        return report

    def close(self) -> None:
        """Stop the simulator processes."""
        self._stop(GRACE_SECONDS)

    def __enter__(self) -> "RolloutRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self, patience: float) -> None:
        players = self._players
        self._players = None
        if players is not None:
            players.close(patience)

    def _outcomes(self, load: Callable[[], Policies], groups: list[list[Rollout]]) -> Iterator[Report]:
        if not groups:
            return
        players = self._players or ChildProcesses(self._make_player, self._processes, self._timeout)
        self._players = players
        if not groups[0][0].lockstep:
            players.set_up("use_policy", load)
            for _, outcome in players.map_unordered("roll_out", [rollout for (rollout,) in groups]):
                yield outcome
            players.set_up("use_policy", None)
            return
        with contextlib.closing(load()) as policies:
            for group in groups:
                actor = RolloutActor(policies, group)
                for row, ending in play_trials(players, actor.act, group, len(group), len(group)):
                    actor.latest[row] = ending.obs
                    yield ending.episode


def _prepared_output(output: Path, rank: int, world_size: int, gathered: bool) -> Path | None:
    """The file that this rank writes, if any, in a folder that exists."""
    if output.is_dir():
        raise IsADirectoryError(f"output must be a file, such as rollouts.json, but {output} is a folder")
    output.parent.mkdir(parents=True, exist_ok=True)
    if gathered and rank > 0:
        return None
    if gathered or world_size == 1:
        return output
    share = output.with_name(f"{output.stem}.rank-{rank}-of-{world_size}{output.suffix}")
    if share.exists():
        # If this run failed, `merge` would take the earlier share for its result.
        read_report(share)  # refuses a file that is not ours
        share.unlink()
    return share
