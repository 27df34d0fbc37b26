"""Everything in a CALVIN split's folder besides the frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from playshards.envs.calvin_simulator import CONFIG, PLAY_TABLE_TARGET
from playshards.envs.play_table.play import Annotation
from playshards.envs.play_table.tasks import EMBEDDING_SIZE, embed, standard_goals
from playshards.shard_tools.format.annotations import DEFAULT_SET, GOALS_FILE, SENTENCES_FILE, Annotations
from playshards.shard_tools.format.conventions import RANGES_FILE, SCENES_FILE, STATISTICS_FILE
from playshards.shard_tools.ranges import as_ranges, lengths


def _save_dict(path: Path, value: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    np.save(path, np.array(value, dtype=object))


def write_index(folder: Path, episodes: list[tuple[int, int]]) -> None:
    ranges = as_ranges(episodes)
    np.save(folder / RANGES_FILE, ranges)
    np.save(folder / "ep_lens.npy", lengths(ranges))
    _save_dict(folder / SCENES_FILE, {"play_table": [episodes[0][0], episodes[-1][1]]})


def write_annotations(folder: Path, annotations: list[Annotation]) -> None:
    sentences = [each.sentence for each in annotations]
    spans = as_ranges([(each.first, each.last) for each in annotations])
    embeddings = np.array([embed(each) for each in sentences], np.float32).reshape(-1, 1, EMBEDDING_SIZE)
    table = Annotations(spans, sentences, [each.task for each in annotations], embeddings)
    _save_dict(folder / DEFAULT_SET / SENTENCES_FILE, table.to_calvin())


def write_goals(folder: Path) -> None:
    _save_dict(folder / DEFAULT_SET / GOALS_FILE, standard_goals())


def write_statistics(folder: Path, training: dict[str, np.ndarray]) -> None:
    statistics: dict[str, Any] = {
        field: [
            {
                "_target_": "calvin_agent.utils.transforms.NormalizeVector",
                "mean": training[field].mean(axis=0).round(6).tolist(),
                "std": training[field].std(axis=0).round(6).tolist(),
            }
        ]
        for field in ("robot_obs", "scene_obs")
    }
    statistics["act_min_bound"] = training["actions"].min(axis=0).round(6).tolist()
    statistics["act_max_bound"] = training["actions"].max(axis=0).round(6).tolist()
    text = yaml.safe_dump(statistics, sort_keys=False, default_flow_style=None)
    (folder / STATISTICS_FILE).write_text(text, encoding="utf-8")


def write_config(folder: Path, cameras: Sequence[str], use_egl: bool) -> None:
    """Say which simulator made the data, in the place where CALVIN's datasets do."""
    config = {"env": {"_target_": PLAY_TABLE_TARGET, "cameras": list(cameras), "use_egl": use_egl}}
    (folder / CONFIG).parent.mkdir()
    (folder / CONFIG).write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
