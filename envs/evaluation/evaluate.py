"""`evaluate`: check the request, then play the chains that are not done yet."""

import contextlib
import functools
import importlib.metadata
import json
import os
import statistics
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm

from playshards.envs import egl
from playshards.envs.arguments import checked_count
from playshards.envs.evaluation import request
from playshards.envs.evaluation.actor import ChainActor
from playshards.envs.evaluation.benchmarks import ChainSimulation, Rules
from playshards.envs.evaluation.calvin_chains import Chain
from playshards.envs.evaluation.report import Report, Results, build_report
from playshards.envs.rollouts.playing import Player, Trial, play_trials
from playshards.envs.rollouts.policies import Policies
from playshards.envs.rollouts.processes import TIMEOUT_SECONDS, ChildProcesses, checked_timeout
from playshards.envs.rollouts.ranks import can_gather, gather
from playshards.envs.rollouts.report import digest
from playshards.envs.rollouts.seeding import keeping_global_generators
from playshards.pipeline.ordering.ranks import resolve_rank
from playshards.shard_tools.storage.locations import Location


def evaluate(
    dataset: Location,
    policy: Any,
    *,
    policy_options: Mapping[str, Any] | None = None,
    chains: int | Sequence[Chain] | None = None,
    chains_file: Location | None = None,
    sentences: Location | None = None,
    lang_folder: str | None = None,
    processes: int = 1,
    batch_size: int | None = None,
    out: Location | None = None,
    part: tuple[int, int] | None = None,
    sequential: bool = False,
    max_steps: int = 360,
    max_chunk: int | None = None,
    actions: Literal["relative", "absolute"] | None = None,
    cameras: Sequence[str] | None = None,
    use_egl: bool | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
    videos: bool = False,
    timeout: float | None = TIMEOUT_SECONDS,
    progress: bool = False,
) -> Report:
    """Score a policy on chains of instructions, by the rules of CALVIN's long-horizon benchmark.

    Args:
        dataset: Shards or CALVIN's own folder: one split, or the folder above `validation`. It decides
            between CALVIN's simulator and the play table. No frame is read.
        policy: A policy, a function or class that builds one, the name "package.module:factory" of either,
            or a server's "ws://host:port". A policy has `reset()`, called before each task, and
            `step(obs, goal)`, which returns an action (A,) or a chunk (T, A). Each simulator gets one of
            its own. If `reset` takes `rows`, one policy serves all in batches and returns (B, A) or
            (B, T, A). `obs` is the simulator's, or is processed as by CalvinEnvWrapper if the policy has
            a `window_dataset`. `goal` has "task", "lang_text", "lang", "row" and "seed".
        policy_options: Keywords for the factory. They are recorded in the report.
        chains: How many (by default 1,000 for CALVIN and 100 for the play table), or a list of Chain.
        chains_file: An `eval_sequences.json` to read the chains from.
        sentences: A YAML or JSON file of sentences by task or by chain, in place of the dataset's.
        lang_folder: The annotation set whose embeddings.npy has the sentences and their embeddings.
            By default that of `window_dataset`, or else "lang_annotations".
        processes: Simulators, each in a process of its own. With 0, one runs in the caller's process.
        batch_size: Rows per call of a batched policy, at most `processes`. By default a call takes
            the rows that are ready, after waiting for more as long as the last call took.
        out: A folder that gets each chain's result at once, and `report.json` at the end. A run
            resumes from the chains that it finds there.
        part: (I, N) plays share I of N. By default ranks share the chains; (0, 1) plays all.
        sequential: Play all chains in one simulator with only a reset between them, as CALVIN does.
        max_steps: The steps allowed for each task.
        max_chunk: Take at most this many actions of each chunk.
        actions: How actions are meant. By default as in `window_dataset`, or else relative.
        cameras: Names such as "static". By default those of `window_dataset`, or else the dataset's
            without the tactile one.
        use_egl: True insists on EGL, False renders on the CPU, and None follows the dataset.
        device: Where the policy's tensors are put, and whose GPU renders. Without an index, LOCAL_RANK's.
        seed: Seeds the global generators before each call of the policy; when sequential, only once.
        videos: Save each failed task, as the policy saw it, in `out/videos`.
        timeout: Seconds that a simulator may take over one chunk, and the policy over one call.
        progress: Show a bar with the time left.

    Returns:
        A dict with "average_length", its 95% "confidence_interval", the shares that "reached" each
        length, "tasks", "renderer", "simulator", "settings", "episodes", "chains" and "complete".

    Raises:
        RolloutError: The policy raised, hung or gave a bad action, or a simulator failed. It names the chain.
        ValueError: An argument is wrong or contradicts another, or `out` holds a different run.

    Example:
        report = evaluate("shards", "my_lab.policy:load", processes=8, out="results")
        print(report["average_length"])
    """
    rows = checked_count("processes", processes, 0) or 1
    timeout, seed = checked_timeout(timeout, processes), checked_count("seed", seed, 0, 2**32 - 1)
    max_steps = checked_count("max_steps", max_steps)
    max_chunk = None if max_chunk is None else checked_count("max_chunk", max_chunk)
    rank, world_size = resolve_rank(*part or ())
    gathering = part is None and can_gather(world_size)
    if sequential and rows * world_size > 1:
        raise ValueError("A sequential run has one simulator, so it takes neither more processes nor parts")
    if out is None and (videos or (world_size > 1 and not gathering)):
        raise ValueError(f"{'Videos' if videos else 'The parts of a run'} need a folder: give --out (out=)")
    device = torch.device(device)
    gpu = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    device = torch.device("cuda", gpu) if device.type == "cuda" else device

    # What can be refused without the policy comes first, since a policy may take minutes to load.
    split = request.find_split(dataset)
    benchmark = request.benchmark_of(split)
    chains = request.chosen_chains(benchmark, chains, chains_file)

    with (
        keeping_global_generators(),
        contextlib.closing(Policies(policy, policy_options, seed, timeout)) as policies,
    ):
        batch_size = request.checked_batch_size(policies, batch_size, rows)
        stored = request.stored_goals(split, lang_folder, policies.window_dataset) or benchmark.own_goals
        goals = request.goals_of_chains(chains, stored, sentences)
        cameras = request.chosen_cameras(benchmark, cameras, policies.window_dataset)
        use_egl = bool(cameras or videos) and _start_egl(use_egl, benchmark.config, gpu)
        renderer = f"EGL on {egl.driver_name()}" if use_egl else "CPU"
        relative = request.takes_relative_actions(actions, policies.window_dataset)
        rules = Rules(cameras, use_egl, bool(sequential), relative, max_steps)
        settings = {
            "policy": policies.name,
            "policy_options": policies.options,
            "simulator": f"{benchmark.version}, PyBullet {importlib.metadata.version('pybullet')}",
            "chains": len(chains),
            "chains_digest": digest(_described(chains, goals, benchmark.config)),
            **asdict(rules),
            "max_chunk": max_chunk,
            "seed": seed,
        }
        settings = json.loads(json.dumps(settings, default=str))
        results = None if out is None else Results(Path(out), settings)
        episodes = results.episodes() if results else {}
        share = range(rank, len(chains), world_size)
        folder = results.video_folder() if results and videos else None
        unplayed = [
            Trial(number, f"Chain {number}", chain.tasks, chain.robot_obs, chain.scene_obs, max_steps, folder)
            for number, chain in enumerate(chains)
            if number in share and number not in episodes
        ]
        done, count = len(share) - len(unplayed), min(processes, len(unplayed))
        _tell_of_resuming(done, len(share), out, rules, progress)
        actor = ChainActor(policies, goals, rules, device, seed, max_chunk)
        make_simulation = functools.partial(ChainSimulation, benchmark, rules, videos, own_process=count > 0)

        def run_share() -> dict[int, dict[str, Any]]:
            if not unplayed:
                return episodes
            policies.build_for(count)
            bar = tqdm(total=len(share), initial=done, unit="chain", smoothing=0, disable=not progress)
            with bar, ChildProcesses(functools.partial(Player, make_simulation), count, timeout) as players:
                for _, (episode, _) in play_trials(players, actor.act, unplayed, len(players), batch_size):
                    episodes[episode["index"]] = episode = {**episode, "renderer": renderer}
                    if results:
                        results.save(episode)
                    average = statistics.fmean(each["solved"] for each in episodes.values())
                    bar.set_postfix_str(f"average length {average:.2f}", refresh=False)
                    bar.update()
            return episodes

        for finished in gather(run_share, world_size) if gathering else [run_share()]:
            episodes.update(finished)
    report = build_report(((results.episodes() if results else {}) | episodes).values(), settings)
    if results and report["complete"]:
        results.publish(report)
    return report


def _start_egl(asked: bool | None, config: dict[str, Any], gpu: int) -> bool:
    configured = bool(config["env"].get("use_egl"))
    if (configured if asked is None else asked) and not egl.egl_problem():
        egl.select_egl_device(gpu)
    return egl.will_use_egl(asked, configured)


def _described(chains: Sequence[Chain], goals: Sequence[Any], config: Any) -> Iterator[Any]:
    """What tells a run from one with other starts, sentences, embeddings or another table."""
    yield repr(config)
    for chain, row in zip(chains, goals):
        yield repr([(goal.task, goal.sentence) for goal in row])
        yield from (chain.robot_obs, chain.scene_obs, *(goal.embedding for goal in row))


def _tell_of_resuming(done: int, total: int, out: Location | None, rules: Rules, progress: bool) -> None:
    if done and progress:
        tqdm.write(f"{done} of {total} chains are kept from the earlier run in {out}.", sys.stderr)
    elif 0 < done == total:
        warnings.warn(
            f"{out} has all these chains already, so the policy is not run. New weights need a new folder.",
            stacklevel=3,
        )
    if rules.sequential and 0 < done < total:
        warnings.warn(
            f"This sequential run resumes at chain {done} in a new simulator, so it can differ from "
            "CALVIN's script. For the script's exact result, start again in another folder.",
            stacklevel=3,
        )
