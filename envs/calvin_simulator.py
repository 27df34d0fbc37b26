"""Build CALVIN's own simulator and task checker from the configuration in a shard folder."""

import functools
import importlib
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from playshards.envs import egl

CONFIG = Path(".hydra", "merged_config.yaml")
PLAY_TABLE_TARGET = "envs.PlayTableEnv"


def _import_calvin(module: str) -> Any:
    try:
        return importlib.import_module(f"calvin_env.envs.{module}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "calvin_env":
            raise
        raise ModuleNotFoundError(
            "CALVIN's simulator (calvin_env) is not installed. Install it from "
            "https://github.com/mees/calvin_env. For data from `python -m envs record`, "
            "use env=PlayTableEnv() and task_solved instead.",
            name="calvin_env",
        ) from error


def _read_config(split_dir: Path) -> dict[str, Any]:
    path = split_dir / CONFIG
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing, and it describes CALVIN's simulator. "
            f"Copy the .hydra folder of the original dataset into {split_dir}."
        )
    config = yaml.safe_load(path.read_bytes())
    if not isinstance(config, dict) or not isinstance(config.get("env"), dict):
        raise ValueError(f"{path} has no 'env' section. Copy the original dataset's file over it.")
    if config["env"].get("_target_") == PLAY_TABLE_TARGET:
        raise ValueError(
            f"{split_dir} was recorded on PlayTableEnv, not in CALVIN's simulator: "
            "use env=PlayTableEnv() and task_solved."
        )
    return config


def _will_use_egl(asked: bool | None, configured: bool) -> bool:
    if asked:
        egl.require_egl()
    if asked is not None:
        return asked
    if configured and (problem := egl.egl_problem()):
        warnings.warn(
            f"EGL cannot render here ({problem}), so CALVIN's simulator renders on the CPU. That is slower, "
            "and its images differ a little from the dataset's. Pass use_egl=False to choose the CPU "
            "without this warning, or install an EGL driver.",
            stacklevel=4,
        )
        return False
    return configured


def make_calvin_simulator(
    split_dir: str | Path,
    obs_space: Mapping[str, Any],
    show_gui: bool,
    use_egl: bool | None = None,
    **kwargs: Any,
) -> Any:
    """CALVIN's PlayTableSimEnv with the cameras of `obs_space`. `use_egl=None` follows the dataset."""
    get_env = _import_calvin("play_table_env").get_env
    config = _read_config(Path(split_dir))
    fields = {group: list(obs_space.get(group) or ()) for group in ("rgb_obs", "depth_obs")}
    build = functools.partial(get_env, obs_space={**obs_space, **fields}, show_gui=show_gui, **kwargs)
    configured = bool(config["env"].get("use_egl"))
    offscreen = any(fields.values()) and not show_gui
    wanted = offscreen and _will_use_egl(use_egl, configured)
    if wanted == configured:
        simulator = build(split_dir)
    else:
        # get_env takes no renderer argument, so it is shown an edited copy of the configuration.
        config["env"]["use_egl"] = wanted
        with tempfile.TemporaryDirectory(prefix="calvin_config_") as folder:
            (Path(folder) / CONFIG).parent.mkdir()
            (Path(folder) / CONFIG).write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
            simulator = build(Path(folder))
    if getattr(simulator, "cid", 0) != 0:
        warnings.warn(
            "Another PyBullet simulator is open in this process. CALVIN's sends some calls to the first "
            "one, so its images can be wrong. Give each its own process.",
            stacklevel=3,
        )
    return simulator


def forget_connection(simulator: Any) -> None:
    """Stop a closed CALVIN simulator's destructor from disconnecting whoever has its id by then."""
    if getattr(simulator, "ownsPhysicsClient", False):
        simulator.cid = -1


def calvin_task_checker(dataset: Any) -> Callable[[Any, Any, str], bool]:
    """CALVIN's task checker as a success check, with the tasks that `dataset` was recorded with."""
    tasks_class = _import_calvin("tasks").Tasks
    split_dir = Path(dataset.abs_datasets_dir)
    definitions = (_read_config(split_dir).get("tasks") or {}).get("tasks")
    if not definitions:
        raise ValueError(
            f"{split_dir / CONFIG} defines no tasks. Pass your own calvin_env Tasks as `success`."
        )
    return as_success_check(tasks_class(definitions))


def as_success_check(checker: Any) -> Callable[[Any, Any, str], bool]:
    """Let an instance of CALVIN's Tasks be called as success(start_info, info, task)."""

    def success(start_info: Any, info: Any, task: str) -> bool:
        # CALVIN's checker would report an unknown task as failed, every time.
        if task not in checker.tasks:
            raise ValueError(
                f"CALVIN's checker has no task {task!r}. Its tasks are: {', '.join(checker.tasks)}"
            )
        return task in checker.get_task_info_for_set(start_info, info, {task})

    return success
