# The public names. Type checkers read this file, and lazy_loader imports each name on first use.

from .calvin_simulator import calvin_task_checker as calvin_task_checker
from .calvin_wrapper import CalvinEnvWrapper as CalvinEnvWrapper
from .evaluation.calvin_chains import Chain as Chain
from .evaluation.calvin_chains import calvin_chains as calvin_chains
from .evaluation.evaluate import evaluate as evaluate
from .gymnasium_adapters import FromGymnasium as FromGymnasium
from .gymnasium_adapters import ToGymnasium as ToGymnasium
from .play_table.env import PlayTableEnv as PlayTableEnv
from .play_table.record import record as record
from .play_table.scripted_policy import ScriptedPolicy as ScriptedPolicy
from .play_table.tasks import task_solved as task_solved
from .preprocess_agent import PreprocessAgent as PreprocessAgent
from .rollouts.processes import RolloutError as RolloutError
from .rollouts.runner import RolloutRunner as RolloutRunner
from .rollouts.starts import Start as Start
from .rollouts.starts import annotated_starts as annotated_starts
from .rollouts.websocket_policy import WebsocketPolicy as WebsocketPolicy
from .wrappers import ActionRepeatWrapper as ActionRepeatWrapper
from .wrappers import FrameStack as FrameStack
from .wrappers import MultiEpisodeWrapper as MultiEpisodeWrapper
from .wrappers import TrialStateWrapper as TrialStateWrapper
from .wrappers import WarpFrame as WarpFrame
