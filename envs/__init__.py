"""Simulator wrappers, a PyBullet play table, rollouts, and CALVIN's long-horizon benchmark."""

from typing import TYPE_CHECKING, Any

from playshards.bare_names import serve_bare_name
from playshards.lazy_names import lazy_names

if TYPE_CHECKING:
    from playshards.envs.calvin_simulator import calvin_task_checker
    from playshards.envs.calvin_wrapper import CalvinEnvWrapper
    from playshards.envs.evaluation.calvin_chains import calvin_chains
    from playshards.envs.evaluation.chain import Chain
    from playshards.envs.evaluation.evaluate import evaluate
    from playshards.envs.evaluation.websocket_policy import WebsocketPolicy
    from playshards.envs.gymnasium_adapters import FromGymnasium, ToGymnasium
    from playshards.envs.play_table.env import PlayTableEnv
    from playshards.envs.play_table.record import record
    from playshards.envs.play_table.scripted_policy import ScriptedPolicy
    from playshards.envs.play_table.tasks import task_solved
    from playshards.envs.preprocess_agent import PreprocessAgent
    from playshards.envs.rollouts.processes import RolloutError
    from playshards.envs.rollouts.runner import RolloutRunner
    from playshards.envs.rollouts.starts import Start, annotated_starts
    from playshards.envs.wrappers import (
        ActionRepeatWrapper,
        FrameStack,
        MultiEpisodeWrapper,
        TrialStateWrapper,
        WarpFrame,
    )

__all__ = [
    "ActionRepeatWrapper",
    "CalvinEnvWrapper",
    "Chain",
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
    "WebsocketPolicy",
    "annotated_starts",
    "calvin_chains",
    "calvin_task_checker",
    "evaluate",
    "record",
    "task_solved",
]

_EXTRA_MODULES = {"cloudpickle", "cv2", "gym", "gymnasium", "pybullet", "pybullet_data"}

# Names load on first use: recording needs no torch, and PreprocessAgent needs no simulator.
_load, __dir__ = lazy_names(globals())
serve_bare_name(globals())


def __getattr__(name: str) -> Any:
    try:
        return _load(name)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_MODULES:
            raise
        raise ModuleNotFoundError(
            f"envs.{name} needs {error.name}, which comes with the 'envs' extra: "
            "run pip install '.[envs]' in the playshards checkout",
            name=error.name,
        ) from error
