"""Record scripted play as a dataset in CALVIN's npz layout."""

import functools
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from tqdm import tqdm

from playshards.envs import egl
from playshards.envs.arguments import checked_count, checked_names
from playshards.envs.calvin_simulator import CONFIG, PLAY_TABLE_TARGET
from playshards.envs.play_table.cameras import CAMERAS
from playshards.envs.play_table.play import SUMMARISED_FIELDS, Annotation, EpisodeRecorder, PlannedEpisode
from playshards.envs.play_table.tasks import EMBEDDING_SIZE, TASKS, embed, find_task, standard_goals
from playshards.envs.rollouts.processes import ChildProcesses
from playshards.shard_tools.format.annotations import DEFAULT_SET, GOALS_FILE, SENTENCES_FILE, Annotations
from playshards.shard_tools.format.conventions import RANGES_FILE, SCENES_FILE, STATISTICS_FILE
from playshards.shard_tools.format.manifest import SPLITS
from playshards.shard_tools.ranges import as_ranges, lengths

NORMALISER_TARGET = "calvin_agent.utils.transforms.NormalizeVector"


def record(
    dest: str | os.PathLike[str],
    *,
    episodes: int = 2,
    validation_episodes: int = 1,
    frames: int = 300,
    cameras: Sequence[str] = ("static", "gripper"),
    tasks: Sequence[str] | None = None,
    noise: float = 0.1,
    seed: int = 0,
    jobs: int = 1,
    use_egl: bool = False,
    progress: bool = False,
) -> dict[str, int]:
    """Record scripted, annotated play in CALVIN's npz layout.

    Args:
        dest: Gets `training` and `validation`, which appear only when both are complete.
        episodes: Training episodes.
        validation_episodes: Validation episodes; with 0 there is no such split.
        frames: Frames per episode. A task and the move to the next take about 60.
        cameras: The cameras to record, each with depth.
        tasks: The tasks to play, by default all eleven.
        noise: The standard deviation added to the scripted relative actions.
        seed: The data depends on it, and never on `jobs`.
        jobs: Episodes to record at once.
        use_egl: Render through EGL instead of on the CPU.
        progress: Show a progress bar, if on a terminal.

    Returns:
        Each split's number of annotations.

    Raises:
        FileExistsError: `dest` has such a split already. It is left untouched.
        ValueError: A count, camera or task is invalid.

    Example:
        record("play", episodes=4, cameras=["gripper"], jobs=2)
    """
    dest = Path(dest).absolute()
    checked_count("episodes", episodes)
    checked_count("validation_episodes", validation_episodes, 0)
    counts = (episodes, validation_episodes)
    checked_count("frames", frames)
    checked_count("seed", seed, 0)
    checked_count("jobs", jobs)
    cameras = checked_names("cameras", cameras, CAMERAS)
    if isinstance(tasks, str) or (tasks is not None and not tasks):
        raise ValueError(f"tasks must be a list of names out of {list(TASKS)}, got {tasks!r}")
    tasks = list(dict.fromkeys(tasks or TASKS))
    for name in tasks:
        find_task(name)
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise must be zero or more, got {noise}")
    for split in SPLITS:
        if os.path.lexists(dest / split):
            raise FileExistsError(f"{dest / split} already exists. Record into another folder, or remove it.")
    if use_egl:
        egl.require_egl()

    dest.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=dest) as staging:
        plan: list[PlannedEpisode] = []
        folders = [Path(staging, split) for split, count in zip(SPLITS, counts) if count]
        for kind, (folder, count) in enumerate(zip(folders, counts)):
            folder.mkdir()
            for number in range(count):
                plan.append(PlannedEpisode(folder, len(plan) * frames, frames, (seed, kind, number)))

        make_recorder = functools.partial(EpisodeRecorder, cameras, use_egl, tasks, noise)
        with ChildProcesses(make_recorder, min(jobs, len(plan)), timeout=None) as workers:
            finished = workers.map_unordered("record", plan)
            recorded = dict(tqdm(finished, total=len(plan), unit="episode", disable=not progress or None))

        training = {
            field: np.concatenate([recorded[number][1][field] for number in range(episodes)])
            for field in SUMMARISED_FIELDS
        }
        annotation_counts = {}
        for folder in folders:
            numbers = [number for number, episode in enumerate(plan) if episode.folder == folder]
            annotations = [each for number in numbers for each in recorded[number][0]]
            annotation_counts[folder.name] = len(annotations)
            _write_index(folder, [(n * frames, (n + 1) * frames - 1) for n in numbers], annotations)
            _write_statistics(folder, training)
            # Says which simulator made the data, in the place where CALVIN's datasets do.
            config = {"env": {"_target_": PLAY_TABLE_TARGET, "cameras": list(cameras), "use_egl": use_egl}}
            (folder / CONFIG).parent.mkdir()
            (folder / CONFIG).write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
        for folder in folders:
            folder.rename(dest / folder.name)
    return annotation_counts


def _save_dict(path: Path, value: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    np.save(path, np.array(value, dtype=object))


def _write_index(folder: Path, episodes: list[tuple[int, int]], annotations: list[Annotation]) -> None:
    ranges = as_ranges(episodes)
    np.save(folder / RANGES_FILE, ranges)
    np.save(folder / "ep_lens.npy", lengths(ranges))
    _save_dict(folder / SCENES_FILE, {"play_table": [episodes[0][0], episodes[-1][1]]})
    if not annotations:
        return
    sentences = [each.sentence for each in annotations]
    spans = as_ranges([(each.first, each.last) for each in annotations])
    embeddings = np.array([embed(each) for each in sentences], np.float32).reshape(-1, 1, EMBEDDING_SIZE)
    table = Annotations(spans, sentences, [each.task for each in annotations], embeddings)
    _save_dict(folder / DEFAULT_SET / SENTENCES_FILE, table.to_calvin())
    if folder.name == "validation":
        _save_dict(folder / DEFAULT_SET / GOALS_FILE, standard_goals())


def _write_statistics(folder: Path, training: dict[str, np.ndarray]) -> None:
    statistics: dict[str, Any] = {}
    for field in ("robot_obs", "scene_obs"):
        mean, std = (each(training[field], axis=0).round(6).tolist() for each in (np.mean, np.std))
        statistics[field] = [{"_target_": NORMALISER_TARGET, "mean": mean, "std": std}]
    statistics["act_min_bound"] = training["actions"].min(axis=0).round(6).tolist()
    statistics["act_max_bound"] = training["actions"].max(axis=0).round(6).tolist()
    text = yaml.safe_dump(statistics, sort_keys=False, default_flow_style=None)
    (folder / STATISTICS_FILE).write_text(text, encoding="utf-8")
