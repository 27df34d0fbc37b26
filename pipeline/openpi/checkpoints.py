"""What we add to openpi's checkpoints. It lies among their assets, and appears together with the rest."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from playshards.pipeline.openpi.recipe import NormStats
from playshards.pipeline.training.robots import stats_from_json, stats_to_json
from playshards.shard_tools.errors import MALFORMED, ShardError

ASSETS = "assets"
_FILE = "playshards.json"
_VERSION = 1
_LONGEST_NAME = 200


@dataclass
class Robot:
    """The datasets that share statistics, and the names of their state's and action's columns, if known."""

    datasets: list[str]
    joints: dict[str, list[str] | None]
    stats: NormStats


@dataclass
class Progress:
    """How far a run has got.

    Attributes:
        steps: How many batches it has trained on.
        options: The command's own options.
        robots: Each robot's statistics, by its name.
        loader: The loader's state before the next batch. None if the run had no loader of ours yet.
    """

    steps: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    robots: dict[str, Robot] = field(default_factory=dict)
    loader: dict[str, Any] | None = None

    def write(self, assets: Path) -> None:
        """With several robots, each also gets an asset of its own in openpi's format, to be served with."""
        robots = {name: vars(own) | {"stats": stats_to_json(own.stats)} for name, own in self.robots.items()}
        _write_json(assets / _FILE, {"version": _VERSION, **vars(self), "robots": robots})
        if len(self.robots) > 1:
            for name, robot in robots.items():
                _write_json(assets / asset_id_of(name) / "norm_stats.json", {"norm_stats": robot["stats"]})


def asset_id_of(robot: str) -> str:
    """A folder's name. A robot of no known type is named after its dataset, whose path may be long."""
    return "robot-" + quote(robot, safe="")[-_LONGEST_NAME:]


def latest_checkpoint(run: Path) -> Path | None:
    """The one that openpi's trainers resume from. They pass over unfinished ones, and that of step 0."""
    finished = [folder for folder in run.glob("*") if folder.name.isdigit() and int(folder.name)]
    return max(finished, key=lambda folder: int(folder.name), default=None)


def read_progress(checkpoint: Path) -> Progress | None:
    """None if the checkpoint was written without playshards."""
    file = checkpoint / ASSETS / _FILE
    if not file.exists():
        return None
    try:
        saved = json.loads(file.read_bytes())
        if saved["version"] > _VERSION:
            raise ShardError(f"{file} is of a later playshards: upgrade to resume from it")
        robots = {
            name: Robot(robot["datasets"], robot["joints"], stats_from_json(robot["stats"]))
            for name, robot in saved["robots"].items()
        }
        return Progress(saved["steps"], saved["options"], robots, saved["loader"])
    except MALFORMED as error:
        raise ShardError(f"{file} is damaged ({error}). Delete it to resume with a new shuffle") from None


def _write_json(file: Path, value: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))
