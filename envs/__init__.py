"""Simulator wrappers, a PyBullet play table, and rollouts. See docs/rollouts.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envs.calvin_simulator import calvin_task_checker
    from envs.calvin_wrapper import CalvinEnvWrapper
    from envs.gymnasium_adapters import FromGymnasium, ToGymnasium
    from envs.play_table.env import PlayTableEnv
    from envs.play_table.record import record
    from envs.play_table.scripted_policy import ScriptedPolicy
    from envs.play_table.tasks import task_solved
    from envs.preprocess_agent import PreprocessAgent
    from envs.rollouts.processes import RolloutError
    from envs.rollouts.runner import RolloutRunner
    from envs.rollouts.starts import Start, annotated_starts
    from envs.wrappers import (
        ActionRepeatWrapper,
        FrameStack,
        MultiEpisodeWrapper,
        TrialStateWrapper,
        WarpFrame,
    )

__all__ = [
    "ActionRepeatWrapper",
    "CalvinEnvWrapper",
    "FrameStack",
    "FromGymnasium",
    "MultiEpisodeWrapper",
    "PlayTableEnv",
    "PreprocessAgent",
    "RolloutError",
    "RolloutRunner",
    "ScriptedPolicy",
    "Start",
    "ToGymnasium",
    "TrialStateWrapper",
    "WarpFrame",
    "annotated_starts",
    "calvin_task_checker",
    "record",
    "task_solved",
]

# Names load on first use: recording needs no torch, and PreprocessAgent needs no simulator.
_NAMES_BY_MODULE = {
    "calvin_simulator": ["calvin_task_checker"],
    "calvin_wrapper": ["CalvinEnvWrapper"],
    "gymnasium_adapters": ["FromGymnasium", "ToGymnasium"],
    "play_table.env": ["PlayTableEnv"],
    "play_table.record": ["record"],
    "play_table.scripted_policy": ["ScriptedPolicy"],
    "play_table.tasks": ["task_solved"],
    "preprocess_agent": ["PreprocessAgent"],
    "rollouts.processes": ["RolloutError"],
    "rollouts.runner": ["RolloutRunner"],
    "rollouts.starts": ["Start", "annotated_starts"],
    "wrappers": [
        "ActionRepeatWrapper",
        "FrameStack",
        "MultiEpisodeWrapper",
        "TrialStateWrapper",
        "WarpFrame",
    ],
}
_EXTRA_MODULES = {"cloudpickle", "cv2", "gym", "gymnasium", "pybullet", "pybullet_data"}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            try:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
            except ModuleNotFoundError as error:
                if error.name not in _EXTRA_MODULES:
                    raise
                raise ModuleNotFoundError(
                    f"envs.{name} needs {error.name}, which comes with the 'envs' extra: "
                    "run pip install '.[envs]' in the playshards checkout",
                    name=error.name,
                ) from error
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
