"""Where rollouts begin and what they are asked to do."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from playshards.envs.arguments import checked_count
from playshards.envs.observations import scenes_holding
from playshards.pipeline.batching.processing import process_language


@dataclass(frozen=True, eq=False)
class Start:
    """A state to reset to, and the task to do from there.

    Attributes:
        task: The name that the success check knows.
        robot_obs: The robot's state, (15,).
        scene_obs: The scene's state, (24,).
        lang_text: The sentence that the policy is given.
        lang: Its embedding, (D,).
        frame: The id of the recorded frame that the state is from. The report repeats it.

    Example:
        start = Start("open_drawer", obs["robot_obs"], obs["scene_obs"], "open the drawer")
    """

    task: str
    robot_obs: np.ndarray
    scene_obs: np.ndarray
    lang_text: str = ""
    lang: torch.Tensor | None = None
    frame: int | None = None


def annotated_starts(
    dataset: Any, *, per_task: int | None = None, standard_goals: bool = False
) -> list[Start]:
    """The first frame of each annotation as a Start, in the dataset's order.

    Args:
        dataset: A WindowDataset with `key="lang"`. Its filters and its language transform apply.
        per_task: Keep only the first so many of each task.
        standard_goals: Replace each annotation's sentence with its task's from embeddings.npy, which
            CALVIN evaluates with.

    Raises:
        ValueError: The dataset has no annotations, no robot_obs or scene_obs, or no goal for a task,
            or the starts come from several scenes.

    Example:
        starts = annotated_starts(WindowDataset("shards/validation", key="lang"), per_task=10)
    """
    if not dataset.with_lang:
        raise ValueError("Start states come from annotations: build the WindowDataset with key='lang'")
    if per_task is not None:
        checked_count("per_task", per_task)
    split = dataset.split
    for field in ("robot_obs", "scene_obs"):
        if field not in split.fields:
            raise ValueError(f"Resetting a simulator needs {field}, but the shards hold {list(split.fields)}")
    annotations = split.annotations(dataset.lang_folder)
    goals = split.goals(dataset.lang_folder) if standard_goals else {}

    seen: Counter[str] = Counter()
    starts = []
    for number in np.unique(dataset.lang_lookup):
        task = str(annotations.tasks[number])
        frame = int(annotations.ranges[number][0])
        seen[task] += 1
        if per_task and seen[task] > per_task:
            continue
        text = annotations.texts[number]
        embedding = annotations.embeddings[number][0]
        if standard_goals:
            if task not in goals:
                raise ValueError(f"embeddings.npy has no goal for {task!r}. Use standard_goals=False.")
            text = goals[task]["ann"][0]
            embedding = np.reshape(goals[task]["emb"], -1)
        lang = process_language({"language": np.array(embedding)}, dataset.transforms, True)["lang"]
        robot_obs, scene_obs = (split.read(field, [frame])[0] for field in ("robot_obs", "scene_obs"))
        starts.append(Start(task, robot_obs, scene_obs, str(text), lang, frame))

    scenes = scenes_holding(split.scenes, [start.frame for start in starts])
    if len(scenes) > 1:
        raise ValueError(
            f"These starts come from several scenes ({', '.join(scenes)}), but a simulator shows one. "
            "Evaluate each scene on its own, with WindowDataset(scenes=[name])."
        )
    return starts
