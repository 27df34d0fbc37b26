"""Settle the arguments of `evaluate` that have several sources, and refuse those that disagree."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ruamel.yaml import YAML, YAMLError

from playshards.envs.arguments import checked_count, checked_names
from playshards.envs.calvin_simulator import CONFIG, is_play_table, read_config
from playshards.envs.evaluation.benchmarks import Benchmark, CalvinBenchmark, PlayTableBenchmark
from playshards.envs.evaluation.calvin_chains import MAX_CHAINS, Chain
from playshards.envs.observations import has_relative_actions, observed_fields
from playshards.envs.rollouts.policies import Policies
from playshards.pipeline.datasets.local_files import local_files
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.annotations import DEFAULT_SET, GOALS_FILE, Goals, goals_from_calvin
from playshards.shard_tools.format.manifest import MANIFEST
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.npz.npy_format import load_npy
from playshards.shard_tools.storage.locations import Location, is_url, join, shown
from playshards.shard_tools.storage.store import MissingFileError


def refuse_without_a_folder(videos: bool, resume: bool, in_parts: bool) -> None:
    for what, asked in {"Videos": videos, "Resumed runs": resume, "The parts of a run": in_parts}.items():
        if asked:
            raise ValueError(f"{what} need a folder: give --out (out= in Python)")


def find_split(dataset: Location) -> Split | Path:
    """Shards, or else a folder that was never converted. Of several splits, it takes validation."""
    for place in (join(dataset, "validation"), dataset):
        if is_url(place) or (Path(place) / MANIFEST).exists():
            with contextlib.suppress(MissingFileError):
                return Split(place)
        elif (Path(place) / CONFIG).exists():
            return Path(place)
    raise FileNotFoundError(
        f"{shown(dataset)} is not a dataset with a simulator: it needs validation/{CONFIG} or {CONFIG}, "
        "as shards or as CALVIN's unzipped folder."
    )


def benchmark_of(split: Split | Path) -> Benchmark:
    """That of the simulator which recorded the split."""
    if isinstance(split, Path):
        folder = split
    else:
        folder = split.store.folder or local_files(split, DEFAULT_SET)
    config = read_config(folder)
    if is_play_table(config):
        return PlayTableBenchmark(config)
    return CalvinBenchmark(folder.absolute(), config)


def chosen_chains(benchmark: Benchmark, chains: Any, file: Location | None) -> Sequence[Chain]:
    if isinstance(chains, list | tuple):
        if file is not None:
            raise ValueError("Give either a list of chains or chains_file, not both")
    else:
        if chains is not None:
            chains = checked_count("chains", chains, maximum=MAX_CHAINS)
        chains = benchmark.chains(chains, file)
    if not chains or not all(chain.tasks for chain in chains):
        raise ValueError("There must be at least one chain, and each needs at least one task")
    known = benchmark.tasks
    if unknown := sorted({task for chain in chains for task in chain.tasks} - set(known)):
        raise ValueError(f"This simulator has no task {unknown[0]!r}. Its tasks are: {', '.join(known)}")
    return chains


def chosen_cameras(benchmark: Benchmark, cameras: Sequence[str] | None, window_dataset: Any) -> list[str]:
    if window_dataset is not None:
        fields = observed_fields(window_dataset)
        read = {name.partition("_")[2] for name in fields["rgb_obs"] + fields["depth_obs"]}
        if cameras is not None and set(cameras) != read:
            raise ValueError(f"cameras is {cameras!r}, but the policy's window_dataset reads {sorted(read)}")
        cameras = sorted(read)
    if cameras is None:
        cameras = benchmark.default_cameras
    return checked_names("cameras", cameras, benchmark.cameras)


def takes_relative_actions(actions: str | None, window_dataset: Any) -> bool:
    """An explicit choice wins, since a policy may turn its dataset's actions into the other kind."""
    if actions not in (None, "relative", "absolute"):
        raise ValueError(f"actions must be 'relative' or 'absolute', got {actions!r}")
    if actions is None and window_dataset is not None:
        return has_relative_actions(window_dataset)
    return actions != "absolute"


def checked_batch_size(policies: Policies, batch_size: int | None, rows: int) -> int | None:
    if batch_size is None:
        if policies.batched:
            return None
        return 1
    if checked_count("batch_size", batch_size) > 1 and not policies.batched:
        raise ValueError(f"{policies.name} cannot be called in batches, since its reset() takes no `rows`")
    if batch_size > rows:
        raise ValueError(f"A process holds one simulator, so a batch of {batch_size} needs as many processes")
    return batch_size


class Instruction(NamedTuple):
    task: str
    sentence: str
    embedding: np.ndarray


def stored_goals(
    benchmark: Benchmark, split: Split | Path, lang_folder: str | None, window_dataset: Any
) -> Goals:
    """The embeddings.npy of the set asked for, or else of the set that the policy was trained on."""
    name = lang_folder or getattr(window_dataset, "lang_folder", DEFAULT_SET)
    goals: Goals = {}
    if isinstance(split, Split):
        if name in split.annotation_sets:
            goals = split.goals(name)
    elif (path := split / name / GOALS_FILE).exists():
        goals = goals_from_calvin(load_npy(path.read_bytes(), str(path)), str(path))
    if lang_folder and not goals:
        raise ValueError(f"The dataset has no {lang_folder}/{GOALS_FILE}")
    if not goals and name == DEFAULT_SET:  # a policy trained on another set would not know these embeddings
        return benchmark.own_goals
    return goals


def goals_of_chains(chains: Sequence[Chain], stored: Goals, file: Location | None) -> list[list[Instruction]]:
    """Sentences come from `file`, or else from the dataset's embeddings.npy, which is `stored`.

    The embeddings are empty unless the dataset has one for every sentence.
    """
    by_task = {task: goal["ann"] for task, goal in stored.items()}
    if file is None and (missing := {task for chain in chains for task in chain.tasks} - by_task.keys()):
        raise ValueError(
            f"The dataset's embeddings.npy has no sentence for {listed(sorted(missing), 3)}. Give the "
            "sentences with --sentences (sentences= in Python); CALVIN's are in its checkout, at "
            "calvin_models/conf/annotations/new_playtable_validation.yaml"
        )
    if file is None:
        rows = [[by_task[task][0] for task in chain.tasks] for chain in chains]
    else:
        rows = _read_sentences(Path(file), chains)
    known = {goal["ann"][0]: np.reshape(goal["emb"], (len(goal["ann"]), -1))[0] for goal in stored.values()}
    if not all(sentence in known for row in rows for sentence in row):
        known = {}
    return [
        [Instruction(task, text, known.get(text, np.empty(0))) for task, text in zip(chain.tasks, row)]
        for chain, row in zip(chains, rows)
    ]


def _read_sentences(path: Path, chains: Sequence[Chain]) -> list[list[str]]:
    expected = f"{path} must map each task to a list of sentences, or list the sentences of each chain"
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = YAML(typ="safe", pure=True).load(path.read_bytes())
    except (ValueError, YAMLError) as error:
        raise ValueError(f"{expected}: {error}") from None
    rows = []
    for number, chain in enumerate(chains):
        try:
            if isinstance(content, dict):
                row = [_first_sentence(content[task]) for task in chain.tasks]
            else:
                row = content[number]
        except (LookupError, TypeError):
            row = None
        if not isinstance(row, list) or [type(each) for each in row] != [str] * len(chain.tasks):
            raise ValueError(f"{expected}, but does not cover chain {number}: {', '.join(chain.tasks)}")
        rows.append(row)
    return rows


def _first_sentence(sentences: Any) -> Any:
    if isinstance(sentences, str):
        return sentences
    return sentences[0]
