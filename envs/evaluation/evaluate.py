"""`evaluate`: check the request, then play the chains that are not done yet."""

import contextlib
import functools
import importlib.metadata
import json
import os
import statistics
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm

from playshards.envs import egl
from playshards.envs.arguments import checked_count
from playshards.envs.evaluation import request
from playshards.envs.evaluation.actor import ChainActor
from playshards.envs.evaluation.benchmarks import Benchmark, ChainSimulation, Rules
from playshards.envs.evaluation.calvin_chains import Chain
from playshards.envs.evaluation.report import Episode, Report, Results, build_report
from playshards.envs.observations import require_the_simulators_rate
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
    resume: bool = False,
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
        out: A folder that gets each chain's result at once, and `report.json` at the end.
        resume: Keep the chains of an unfinished run in `out`, and play the others. This says that the
            policy has the same weights as then. Without it, a folder with results is refused.
        part: (I, N) plays share I of N. By default ranks share the chains; (0, 1) plays all.
        sequential: Play all chains in one simulator with only a reset between them, as CALVIN does.
        max_steps: The steps allowed for each task.
        max_chunk: Take at most this many actions of each chunk.
        actions: How actions are meant. By default as in `window_dataset`, or else relative.
        cameras: Names such as "static". By default those of `window_dataset`, or else the dataset's
            without the tactile one.
        use_egl: True renders through EGL and False on the CPU. By default as the dataset was recorded.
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
        ValueError: An argument is wrong or contradicts another, or `out` holds results that this run
            may not keep.
        RuntimeError: EGL is needed, and cannot render here.

    Example:
        report = evaluate("shards", "my_lab.policy:load", processes=8, out="results")
        print(report["average_length"])
    """
    rows = max(1, checked_count("processes", processes, 0))
    timeout = checked_timeout(timeout, processes)
    seed = checked_count("seed", seed, 0, 2**32 - 1)
    max_steps = checked_count("max_steps", max_steps)
    if max_chunk is not None:
        max_chunk = checked_count("max_chunk", max_chunk)
    rank, world_size = resolve_rank(*part or ())
    gathering = part is None and can_gather(world_size)
    if sequential and rows * world_size > 1:
        raise ValueError("A sequential run has one simulator, so it takes neither more processes nor parts")
    if out is None:
        request.refuse_without_a_folder(videos, resume, in_parts=world_size > 1 and not gathering)
    device, gpu = _device_and_gpu(device)

    # What can be refused without the policy comes first, since a policy may take minutes to load.
    split = request.find_split(dataset)
    benchmark = request.benchmark_of(split)
    chains = request.chosen_chains(benchmark, chains, chains_file)
    share = range(rank, len(chains), world_size)

    with (
        keeping_global_generators(),
        contextlib.closing(Policies(policy, policy_options, seed, timeout)) as policies,
    ):
        batch_size = request.checked_batch_size(policies, batch_size, rows)
        require_the_simulators_rate(policies.window_dataset)
        stored = request.stored_goals(benchmark, split, lang_folder, policies.window_dataset)
        goals = request.goals_of_chains(chains, stored, sentences)
        cameras = request.chosen_cameras(benchmark, cameras, policies.window_dataset)
        use_egl = _start_egl(use_egl, benchmark, cameras, videos, gpu)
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
        # As they are read back from the folder, so that the two compare.
        settings = json.loads(json.dumps(settings, default=str))
        results = None if out is None else Results(Path(out), settings)
        actor = ChainActor(policies, goals, rules, device, seed, max_chunk)

        def play(numbers: list[int]) -> Generator[Episode, None, None]:
            folder = results.video_folder() if results and videos else None
            trials = [_trial(number, chains[number], max_steps, folder) for number in numbers]
            count = min(processes, len(trials))
            policies.build_for(count)
            renderer = _renderer_name(rules)
            make_simulation = functools.partial(ChainSimulation, benchmark, rules, videos, count > 0)
            with ChildProcesses(functools.partial(Player, make_simulation), count, timeout) as players:
                for _, ending in play_trials(players, actor.act, trials, len(players), batch_size):
                    yield {**ending.episode, "renderer": renderer}

        run_share = functools.partial(_run_share, share, play, results, resume, progress)
        if gathering:
            episodes = [episode for theirs in gather(run_share, world_size) for episode in theirs]
        else:
            episodes = run_share()
            if results and share:
                episodes = results.episodes(range(len(chains)))  # with those of the other parts

    report = build_report(episodes, settings)
    if results and report["complete"]:
        results.publish(report)
    return report


def _run_share(
    share: range,
    play: Callable[[list[int]], Generator[Episode, None, None]],
    results: Results | None,
    resume: bool,
    progress: bool,
) -> list[Episode]:
    """The episodes of this rank's chains: those kept from an earlier run, and the others as played now."""
    episodes = []
    if results:
        episodes = results.kept_episodes(share, resume)
    if episodes and progress:
        tqdm.write(f"{len(episodes)} of {len(share)} chains are kept from the earlier run.", sys.stderr)
    unplayed = sorted(set(share) - {episode["index"] for episode in episodes})
    if not unplayed:
        return episodes

    bar = tqdm(total=len(share), initial=len(episodes), unit="chain", smoothing=0, disable=not progress)
    with bar, contextlib.closing(play(unplayed)) as played:
        for episode in played:
            episodes.append(episode)
            if results:
                results.save(episode)
            average = statistics.fmean(each["solved"] for each in episodes)
            bar.set_postfix_str(f"average length {average:.2f}", refresh=False)
            bar.update()
    return episodes


def _trial(number: int, chain: Chain, max_steps: int, videos: Path | None) -> Trial:
    return Trial(number, f"Chain {number}", chain.tasks, chain.robot_obs, chain.scene_obs, max_steps, videos)


def _device_and_gpu(given: torch.device | str) -> tuple[torch.device, int]:
    """The policy's device, and the CUDA index of the GPU that renders."""
    device = torch.device(given)
    gpu = device.index
    if gpu is None:
        gpu = int(os.environ.get("LOCAL_RANK", 0))
    if device.type == "cuda":
        device = torch.device("cuda", gpu)
    return device, gpu


def _start_egl(asked: bool | None, benchmark: Benchmark, cameras: list[str], videos: bool, gpu: int) -> bool:
    """Whether EGL renders. If so, it is pointed at the GPU."""
    if not cameras and not videos:
        return False
    # Only the images that the policy sees must look like the dataset's.
    must_match = bool(cameras and benchmark.config["env"].get("use_egl"))
    if not egl.will_use_egl(asked, must_match):
        return False
    egl.select_egl_device(gpu)
    egl.require_egl()  # on that device too
    return True


def _renderer_name(rules: Rules) -> str:
    if rules.use_egl:
        return f"EGL on {egl.driver_name()}"
    return "CPU"


def _described(chains: Sequence[Chain], goals: Sequence[Any], config: Any) -> Iterator[Any]:
    """What tells a run from one with other starts, sentences, embeddings or another table."""
    yield repr(config)
    for chain, row in zip(chains, goals):
        yield repr([(goal.task, goal.sentence) for goal in row])
        yield chain.robot_obs
        yield chain.scene_obs
        yield from (goal.embedding for goal in row)
