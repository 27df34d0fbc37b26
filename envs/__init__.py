"""Simulator wrappers, a PyBullet play table, rollouts, and CALVIN's long-horizon benchmark."""

from typing import TYPE_CHECKING

from playshards.aliases import serve_bare_name
from playshards.lazy_names import lazy_exports

if TYPE_CHECKING:
    from playshards.envs.calvin_simulator import calvin_task_checker as calvin_task_checker
    from playshards.envs.calvin_wrapper import CalvinEnvWrapper as CalvinEnvWrapper
    from playshards.envs.evaluation.calvin_chains import Chain as Chain
    from playshards.envs.evaluation.calvin_chains import calvin_chains as calvin_chains
    from playshards.envs.evaluation.evaluate import evaluate as evaluate
    from playshards.envs.gymnasium_adapters import FromGymnasium as FromGymnasium
    from playshards.envs.gymnasium_adapters import ToGymnasium as ToGymnasium
    from playshards.envs.play_table.env import PlayTableEnv as PlayTableEnv
    from playshards.envs.play_table.record import record as record
    from playshards.envs.play_table.scripted_policy import ScriptedPolicy as ScriptedPolicy
    from playshards.envs.play_table.tasks import task_solved as task_solved
    from playshards.envs.preprocess_agent import PreprocessAgent as PreprocessAgent
    from playshards.envs.rollouts.processes import RolloutError as RolloutError
    from playshards.envs.rollouts.runner import RolloutRunner as RolloutRunner
    from playshards.envs.rollouts.starts import Start as Start
    from playshards.envs.rollouts.starts import annotated_starts as annotated_starts
    from playshards.envs.rollouts.websocket_policy import WebsocketPolicy as WebsocketPolicy
    from playshards.envs.wrappers import ActionRepeatWrapper as ActionRepeatWrapper
    from playshards.envs.wrappers import FrameStack as FrameStack
    from playshards.envs.wrappers import MultiEpisodeWrapper as MultiEpisodeWrapper
    from playshards.envs.wrappers import TrialStateWrapper as TrialStateWrapper
    from playshards.envs.wrappers import WarpFrame as WarpFrame
else:
    # Names load on first use: recording needs no torch, and PreprocessAgent needs no simulator.
    __all__, _load, __dir__ = lazy_exports(
        __name__,
        {
            "calvin_simulator": ["calvin_task_checker"],
            "calvin_wrapper": ["CalvinEnvWrapper"],
            "evaluation.calvin_chains": ["Chain", "calvin_chains"],
            "evaluation.evaluate": ["evaluate"],
            "rollouts.websocket_policy": ["WebsocketPolicy"],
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
        },
    )

    def __getattr__(name: str) -> object:
        try:
            return _load(name)
        except ModuleNotFoundError as error:
            if error.name not in {"cloudpickle", "cv2", "gym", "gymnasium", "pybullet", "pybullet_data"}:
                raise
            raise ModuleNotFoundError(
                f"envs.{name} needs {error.name}, which comes with the 'envs' extra: "
                "run pip install '.[envs]' in the playshards checkout",
                name=error.name,
            ) from error


serve_bare_name(globals())
