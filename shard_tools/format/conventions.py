"""The one table of what names mean, for every format. docs/sources.md describes it for users."""

import re
from collections.abc import Collection, Iterable

SPLIT_NAMES = (
    "training",
    "train",
    "validation",
    "val",
    "valid",
    "dev",
    "eval",
    "evaluation",
    "test",
    "testing",
)

# The likeliest first. After these comes any other name that fits the pattern.
SENTENCE_NAMES = (
    "language_instruction",
    "natural_language_instruction",
    "instruction",
    "natural_instruction",
    "task_description",
    "language",
    "language_raw",
    "lang",
    "prompt",
    "task",
)
_SENTENCE = re.compile(
    r"((natural_)?(lang|language|task)(_instruction|_description|_goal|_raw)?"
    r"|(natural_)?instruction|sentence|text|prompt|mission)s?"
)
RATE_NAMES = ("fps", "frame_rate", "framerate", "control_freq", "control_frequency", "frequency")

CAMERA = re.compile(r"rgb|image|img|cam|pixel|frame|^obs(ervation)?s?$", re.IGNORECASE)
NOT_COLOUR = re.compile(r"point|xyz|normal|flow|seg|mask|feature|embed", re.IGNORECASE)
# Cameras whose recorder hands RGB arrays to OpenCV, which takes them for BGR: each pattern of camera names
# with a pattern that some array beside them must fit.
OPENCV_CAMERAS = (
    (r"observations/images/.*", r".*"),  # ALOHA
    (r".*", r"compress_len"),  # Mobile ALOHA
    (r".*", r"joint_action/.*"),  # RoboTwin
)

ACTION_NAMES = ("rel_actions", "actions", "action", "acts", "act")
# The first row whose fields all exist is the state. What the robot measures comes before a simulator's state.
STATES = (
    ("observation.state",),  # LeRobot
    ("observation/state",),  # RLDS
    ("observation/proprio",),
    ("observation/robot_obs",),
    ("observation/robot_state",),
    ("observation/cartesian_position", "observation/gripper_position"),  # DROID
    ("observation/base_pose_tool_reached", "observation/gripper_closed"),  # RT-1
    ("observations/qpos",),  # ALOHA
    ("obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos"),  # robomimic
    ("obs/ee_states", "obs/gripper_states"),  # LIBERO
    ("obs/eef_pos", "obs/eef_quat", "obs/gripper_pos"),  # Isaac Lab
    ("robot0_eef_pos", "robot0_eef_rot_axis_angle", "robot0_gripper_width"),  # UMI
    ("robot_eef_pose",),  # Diffusion Policy
)
# Failing those, a field whose name is one of these, or ends in one after "/" or ".".
STATE_NAMES = (
    "state",
    "proprio",
    "agent_pos",
    "observations",
    "observation",
    "obs",
    "qpos",
    "joint_pos",
    "joint_position",
    "joint_positions",
    "joint_states",
    "eef_pos",
    "states",
)

# Words in the name of what follows the action, or of what a simulator says about a picture.
NO_INPUT = re.compile(
    r"(?<![a-z])(next(obs[a-z]*|states?)?|obs2|tp1|seg(s|m|map|ments?|mentations?)?|masks?|semantics?|normals)"
    r"(?![a-z])",
    re.IGNORECASE,
)
COMMAND = re.compile(r"(?<![a-z])(master|leader|actions?|command(s|ed)?|cmd|target|desired)(?![a-z])", re.I)
LAST_STATES = (
    ("puppet/joint_position_left", "puppet/joint_position_right"),  # RoboMIND
    ("observation/effector_translation",),  # Language Table
)
LAST_ACTIONS = (
    ("joint_action/vector",),  # RoboTwin
    ("joint_action",),
    ("master/joint_position",),  # RoboMIND
    ("master/joint_position_left", "master/joint_position_right"),
    ("leader/joint_position",),
)

# What CALVIN's layout calls the small files beside its frames.
RANGES_FILE = "ep_start_end_ids.npy"
SCENES_FILE = "scene_info.npy"
STATISTICS_FILE = "statistics.yaml"
HYDRA_FOLDER = ".hydra"
MARKER = "playshards.npz"  # CALVIN's data module exits unless it sees some npz file


def base_name(name: str) -> str:
    return name.rpartition("/")[2].lower()


def has_word(pattern: re.Pattern[str], name: str) -> bool:
    """Also where a capital starts the word, as in handMask."""
    return bool(pattern.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def sentence_names(names: Iterable[str], chosen: str | None = None) -> list[str]:
    """Those of the names that may hold the sentence, the likeliest first, or just the chosen one."""
    if chosen is not None:
        return [name for name in names if name == chosen]
    ranks = {name: rank for rank, name in enumerate(SENTENCE_NAMES)}
    fitting = (name for name in names if _SENTENCE.fullmatch(base_name(name)))
    return sorted(fitting, key=lambda name: ranks.get(base_name(name), len(ranks)))


def is_action(name: str) -> bool:
    return base_name(name) in ACTION_NAMES or any(name in row for row in LAST_ACTIONS)


def split_in(path: str) -> str:
    """The split that a folder, a file or a group on this path is named after, if any."""
    stems = (part.partition(".")[0].lower() for part in path.split("/"))
    return next((stem for stem in stems if stem in SPLIT_NAMES), "")


def is_from_opencv(camera: str, beside: Collection[str]) -> bool:
    """Whether a camera's JPEG or PNG files have red and blue swapped, going by the layout around them."""
    signs = [sign for pattern, sign in OPENCV_CAMERAS if re.fullmatch(pattern, camera)]
    is_minari = "terminations" in beside and "truncations" in beside  # whose pictures are Pillow's
    return not is_minari and any(re.fullmatch(sign, name) for name in beside for sign in signs)
