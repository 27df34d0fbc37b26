"""Build CALVIN's own simulator and task checker from the configuration in a shard folder."""

import importlib
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from playshards.envs import egl
from playshards.shard_tools.errors import listed

CONFIG = Path(".hydra", "merged_config.yaml")
# Marks a recording of the play table. It is compared, and never imported.
PLAY_TABLE_TARGET = "envs.PlayTableEnv"


def _import_calvin(module: str = "") -> Any:
    try:
        return importlib.import_module(f"calvin_env{module}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "calvin_env":
            raise
        raise ModuleNotFoundError(
            "CALVIN's simulator (calvin_env) is not installed. Install it from "
            "https://github.com/mees/calvin_env, as docs/evaluation.md shows. "
            "For data recorded on the play table, use env=PlayTableEnv() and task_solved instead.",
            name="calvin_env",
        ) from error


def _checkout() -> Path:
    _import_calvin(".envs")  # a folder above the checkout can pass for an empty calvin_env
    return Path(_import_calvin().__file__).parents[1]


def calvin_version() -> str:
    """The checkout's commit, which scores depend on. The simulator itself runs only from a git checkout."""
    command = ["git", "-C", str(_checkout()), "describe", "--always", "--dirty", "--abbrev=7", "--exclude=*"]
    git = subprocess.run(command, capture_output=True, text=True)
    if git.returncode:
        raise RuntimeError(f"calvin_env runs only from its git checkout, but {git.stderr.strip()}")
    return git.stdout.strip()


def read_config(split_dir: Path) -> dict[str, Any]:
    """The configuration of the simulator that recorded a split: CALVIN's, or the play table."""
    path = split_dir / CONFIG
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing, and it describes CALVIN's simulator. "
            f"Copy the .hydra folder of the original dataset into {split_dir}."
        )
    config = yaml.safe_load(path.read_bytes())
    if not isinstance(config, dict) or not isinstance(config.get("env"), dict):
        raise ValueError(f"{path} has no 'env' section. Copy the original dataset's file over it.")
    return config


def is_play_table(config: Mapping[str, Any]) -> bool:
    return config["env"].get("_target_") == PLAY_TABLE_TARGET


def _calvin_config(split_dir: Path) -> dict[str, Any]:
    config = read_config(split_dir)
    if is_play_table(config):
        raise ValueError(
            f"{split_dir} was recorded on PlayTableEnv, not in CALVIN's simulator: "
            "use env=PlayTableEnv() and task_solved."
        )
    return config


def _scene_config(name: str) -> dict[str, Any]:
    files = {path.stem: path for path in sorted((_checkout() / "conf" / "scene").glob("*.yaml"))}
    if name not in files:
        raise ValueError(f"calvin_env has no scene {name!r}. Its scenes are: {', '.join(files)}")
    return yaml.safe_load(files[name].read_bytes())


def make_calvin_simulator(
    split_dir: str | Path,
    obs_space: Mapping[str, Any],
    show_gui: bool,
    use_egl: bool | None = None,
    scene: str | None = None,
) -> Any:
    """CALVIN's PlayTableSimEnv with the cameras of `obs_space`. `use_egl=None` follows the dataset."""
    get_env = _import_calvin(".envs.play_table_env").get_env
    config = _calvin_config(Path(split_dir))
    fields = {group: list(obs_space.get(group) or ()) for group in ("rgb_obs", "depth_obs")}
    if use_egl and show_gui:
        warnings.warn("use_egl has no effect with show_gui, whose window renders.", stacklevel=3)
    offscreen = any(fields.values()) and not show_gui
    config["env"]["use_egl"] = offscreen and egl.will_use_egl(use_egl, bool(config["env"].get("use_egl")))
    if scene is not None:
        config["scene"] = _scene_config(scene)
    # get_env takes no renderer, and on 1431a46 ignores its scene, so it is shown an edited configuration.
    with tempfile.TemporaryDirectory(prefix="calvin_config_") as folder:
        (Path(folder) / CONFIG).parent.mkdir()
        (Path(folder) / CONFIG).write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
        simulator = get_env(Path(folder), obs_space=fields, show_gui=show_gui)
    if config["env"]["use_egl"]:
        for _ in range(egl.SHADOWLESS_RENDERS):
            simulator.cameras[0].render()
    if any(fields.values()) and getattr(simulator, "cid", 0) != 0:
        simulator.close()
        forget_connection(simulator)
        raise RuntimeError(
            "Another PyBullet simulator is open in this process. CALVIN's sends some calls to the first "
            "one, so its images would be wrong. Close the other, or give each its own process: in a "
            "RolloutRunner, keep batch_size at most processes."
        )
    return simulator


def seed_in_place(simulator: Any, seed: int | None) -> None:
    """CALVIN's scene keeps the generator it was built with, so the simulator's seed() would miss it."""
    if seed is not None:
        simulator.np_random.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def make_as_new(simulator: Any) -> None:
    """Clear what survives CALVIN's reset: contact caches, the button's flag and the gripper's action."""
    seed_in_place(simulator, 0)
    simulator.load()
    simulator.robot.gripper_action = 1


def forget_connection(simulator: Any) -> None:
    """Stop a closed CALVIN simulator's destructor from disconnecting whoever has its id by then."""
    if getattr(simulator, "ownsPhysicsClient", False):
        simulator.cid = -1


def calvin_task_checker(dataset: Any) -> Callable[[Any, Any, str], bool]:
    """CALVIN's task checker, with the tasks that `dataset` was recorded with.

    Args:
        dataset: A WindowDataset whose folder has CALVIN's `.hydra/merged_config.yaml`.

    Returns:
        A function `success(start_info, info, task)`, which raises ValueError for an unknown task.

    Raises:
        ModuleNotFoundError: calvin_env is not installed.
        ValueError: The configuration is the play table's, or defines no tasks.

    Example:
        RolloutRunner(make_env, calvin_task_checker(dataset))
    """
    _import_calvin(".envs.tasks")  # its absence is the first thing to report
    split_dir = Path(dataset.abs_datasets_dir)
    definitions = (_calvin_config(split_dir).get("tasks") or {}).get("tasks")
    if not definitions:
        raise ValueError(f"{split_dir / CONFIG} defines no tasks. Pass your own Tasks as `success`.")
    return task_checker(definitions)


def benchmark_tasks() -> dict[str, Any]:
    """The definitions of the 34 tasks that the long-horizon benchmark is scored with."""
    return yaml.safe_load((_checkout() / "conf/tasks/new_playtable_tasks.yaml").read_bytes())["tasks"]


def task_checker(definitions: Mapping[str, Any]) -> Callable[[Any, Any, str], bool]:
    return as_success_check(_import_calvin(".envs.tasks").Tasks(definitions))


def as_success_check(checker: Any) -> Callable[[Any, Any, str], bool]:
    """Let an instance of CALVIN's Tasks be called as success(start_info, info, task)."""

    def success(start_info: Any, info: Any, task: str) -> bool:
        # CALVIN's checker would report an unknown task as failed, every time.
        if task not in checker.tasks:
            raise ValueError(f"CALVIN's checker has no task {task!r}. Its tasks are: {listed(checker.tasks)}")
        return task in checker.get_task_info_for_set(start_info, info, {task})

    return success
