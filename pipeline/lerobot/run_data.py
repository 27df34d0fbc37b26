"""From the trainer's configuration, and a checkpoint's record, to the samples and statistics of a run."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from playshards.pipeline.training.data import Episodes, TrainingData
from playshards.pipeline.training.features import is_depth
from playshards.pipeline.training.keys import ACTION, STATE
from playshards.pipeline.training.loader import is_of_version_1
from playshards.pipeline.training.messages import say
from playshards.pipeline.training.parts import Offsets
from playshards.pipeline.training.robots import MODES
from playshards.pipeline.training.samples import Samples, frame_offsets
from playshards.pipeline.training.statistics import Statistics
from playshards.shard_tools.errors import listed
from playshards.shard_tools.limits import available_cores

STATE_FILE = "training_state/playshards.json"
ROBOTS_FILE = "robot_statistics.json"  # beside the weights
_NEED_ONE_SIZE = ("diffusion", "vqbet", "multi_task_dit")


class RunData:
    """All that a run trains on.

    Attributes:
        saved: What `save` wrote into the checkpoint that is resumed, or else nothing.
        options: Our own flags, where given, and otherwise the checkpoint's.
        training, evaluation: The `Samples`. The latter is None without `--dataset.eval_split`.
        augment_in_loop: The image transforms, if they must run in the training loop's thread.
        maps_robots: False for a run that began with one set of statistics for all its robots.
    """

    def __init__(self, cfg: Any, options: dict[str, Any]) -> None:
        self._cfg = cfg
        self._policy = cfg.trainable_config
        self.saved = {}
        saved_robots = None
        if cfg.resume:
            self.saved = _read(cfg.checkpoint_path / STATE_FILE)
            saved_robots = _read(cfg.checkpoint_path / "pretrained_model" / ROBOTS_FILE)
        self.options = self.saved.get("options", {}) | options
        self.maps_robots = not cfg.resume or bool(saved_robots)

        self.data = self._opened_data()
        self._resize()
        self._offsets = self._policy_offsets()
        training_episodes = self.data.chosen
        self.evaluation = None
        if cfg.dataset.eval_split:
            training_episodes, held_out = self.data.held_out(cfg.dataset.eval_split)
            self.evaluation = self._samples(held_out, shuffle=False, max_samples=cfg.max_eval_samples)
        augment_in_loader, self.augment_in_loop = _augmentations(cfg.dataset.image_transforms)
        self.training = self._samples(training_episodes, image_transforms=augment_in_loader)
        self.statistics = Statistics(self.training, self._modes(), self._absolute_joints(), saved_robots)
        self._cameras = self._first_robots_cameras()
        if self.data.mixed:
            self._tell_what_the_robot_lacks()

    def camera_sizes(self) -> dict[str, tuple[int, int]]:
        """By the policy's key, the size of each colour camera, unless the robot records them all so."""
        if not self._cameras or not (any(self._cameras.values()) or self.lacking_cameras()):
            return {}
        return {self.policy_key(key): self.data.features[key]["shape"][:2] for key in self._colour_cameras()}

    def lacking_cameras(self) -> list[str]:
        """The policy's keys of the colour cameras for which the first robot may have no picture."""
        return [self.policy_key(key) for key in self._colour_cameras() if key not in self._cameras]

    def widths(self, policy_key: str) -> tuple[int, int]:
        """The columns of the state or the action: the first robot's, and the policy's."""
        key = self._data_key(policy_key)
        first = next(iter(self.statistics.robots.values()))
        if key not in first.stats or not self.maps_robots:
            return 0, 0
        return len(first.stats[key]["mean"]), self.data.features[key]["shape"][0]

    def policy_key(self, key: str) -> str:
        return self._cfg.rename_map.get(key, key)

    def save(self, checkpoint_dir: Path, loader_state: dict[str, Any]) -> None:
        record = {
            "options": self.options,
            "loader": loader_state,
            "features": self.data.features,
            "mixed": self.data.mixed,
            "cameras": self._cameras,
        }
        _write(checkpoint_dir / STATE_FILE, record)
        if self.maps_robots:
            _write(checkpoint_dir / "pretrained_model" / ROBOTS_FILE, self.statistics.to_json())
            if self._cfg.ema is not None:
                _write(checkpoint_dir / "pretrained_model_ema" / ROBOTS_FILE, self.statistics.to_json())

    def _opened_data(self) -> TrainingData:
        flags = self._cfg.dataset
        data = TrainingData(
            flags.root,
            flags.repo_id,
            flags.revision,
            flags.subfolder,
            episodes=flags.episodes,
            exclude_episodes=flags.exclude_episodes or (),
            fps=self.options.get("fps"),
            rename_map=self._cfg.rename_map,
            cache_dir=self.options.get("cache_dir"),
            jobs=available_cores(),
            as_in_version_1=is_of_version_1(self.saved.get("loader")),
        )
        if "features" in self.saved:
            data.keep_features(self.saved["features"], self.saved["mixed"])
        return data

    def _colour_cameras(self) -> list[str]:
        features = self.data.features
        cameras = self.data.camera_keys
        return [key for key in cameras if not is_depth(features[key]) and features[key]["shape"][2] == 3]

    def _resize(self) -> None:
        cameras = self._colour_cameras()
        size = self.options.get("resize")
        if size and (others := [key for key in self.data.camera_keys if key not in cameras]):
            say(f"{listed(others)} keep their size, since a checkpoint can resize only colour cameras")
        sizes = [self.data.features[key]["shape"][:2] for key in cameras]
        if not size and self.data.mixed and self._policy.type in _NEED_ONE_SIZE and len(set(sizes)) > 1:
            size = "{}x{}".format(*sizes[0])
            say(f"this policy needs cameras of one size, so all get {size}. --resize gives another")
        if size:
            self.data.resize(dict.fromkeys(cameras, size))

    def _first_robots_cameras(self) -> dict[str, bool]:
        """For each colour camera that the first robot always has, whether it records at another size."""
        first = next(iter(self.statistics.robots.values()))
        datasets = [dataset for dataset in self.data.datasets if dataset.name in first.datasets]
        saved = self.saved.get("cameras", {})
        if not datasets:  # they were removed when the run resumed
            return saved
        cameras = {}
        for key in self._colour_cameras():
            if all(key in dataset.features for dataset in datasets):
                shapes = {dataset.features[key]["shape"] for dataset in datasets}
                is_stored_smaller = any(dataset.was_resized(key) for dataset in datasets)
                is_resized = shapes != {self.data.features[key]["shape"]} or is_stored_smaller
                cameras[key] = is_resized or saved.get(key, False)
        return cameras

    def _tell_what_the_robot_lacks(self) -> None:
        """LeRobot has steps only for colour cameras, the state and the action."""
        first = next(iter(self.statistics.robots.values()))
        datasets = [dataset for dataset in self.data.datasets if dataset.name in first.datasets]
        filled = [self._data_key(STATE), *(self._colour_cameras() if self._cameras else ())]
        lacking = []
        for key, feature in self.data.features.items():
            if key in filled or not self.policy_key(key).startswith("observation."):
                continue
            shapes = [dataset.features[key]["shape"] for dataset in datasets if key in dataset.features]
            if datasets and feature["shape"] not in shapes:
                lacking.append(f"{key} {feature['shape']}")
        if lacking:
            say(
                f"the first robot does not record {listed(lacking)} in that shape. A policy that reads them "
                "must be given zeros for what is missing, unless you leave them out with `rename`"
            )

    def _policy_offsets(self) -> Offsets:
        from lerobot.datasets.factory import resolve_delta_timestamps

        # A policy counts in steps, and at one step a second those are its seconds.
        in_steps = SimpleNamespace(features=self.data.features, fps=1)
        return frame_offsets(resolve_delta_timestamps(self._policy, in_steps, self._cfg.rename_map), 1)

    def _data_key(self, policy_key: str) -> str:
        """The key that `--rename_map` gives this name."""
        return next((key for key in self.data.features if self.policy_key(key) == policy_key), policy_key)

    def _samples(self, episodes: Episodes, **options: Any) -> Samples:
        action_key = self._data_key(ACTION)
        state_key = self._data_key(STATE)
        if self.data.as_in_version_1 and self._absolute_joints() is None:  # it knew nothing of --rename_map
            action_key = next(key for key in (ACTION, "actions", action_key) if key in self.data.features)
            state_key = STATE
        return Samples(
            self.data,
            self._offsets,
            episodes=episodes,
            depth_unit=self._cfg.dataset.depth_output_unit,
            drop_n_first_frames=getattr(self._policy, "drop_n_first_frames", 0),
            drop_n_last_frames=getattr(self._policy, "drop_n_last_frames", 0),
            action_key=action_key,
            state_key=state_key,
            **options,
        )

    def _modes(self) -> dict[str, str]:
        """How the policy normalises each key. If it does not, other robots get the first one's range."""
        from lerobot.utils.feature_utils import dataset_to_policy_features

        mapping = getattr(self._policy, "normalization_mapping", None) or {}
        modes = {}
        for key, feature in self.data.features.items():
            for policy_feature in dataset_to_policy_features({self.policy_key(key): feature}).values():
                mode = mapping.get(policy_feature.type)
                modes[key] = next((known for known in MODES if known == mode), "MIN_MAX")
        return modes

    def _absolute_joints(self) -> list[str] | None:
        """None unless the policy normalises relative actions with the dataset's statistics."""
        is_relative = getattr(self._policy, "use_relative_actions", False)
        if not is_relative or self._policy.type == "groot":  # which measures its own
            return None
        # LeRobot takes the first of several states for the present one, and only g05 takes the last.
        if self._offsets.get(self._data_key(STATE), [0])[0] and self._policy.type != "g05":
            raise ValueError(
                "with a history of states, LeRobot would train on actions relative to the oldest state, and "
                "add the present one on the robot. Turn off --policy.use_relative_actions or that history"
            )
        return list(getattr(self._policy, "relative_exclude_joints", None) or ())


def _augmentations(config: Any) -> tuple[Any, Any]:
    """LeRobot's image transforms, for the loader's threads or else for the training loop."""
    from lerobot.transforms.transforms import ImageTransforms, PerSampleTransform

    if not config.enable or config.backend != "dataloader":
        return None, None
    augment = ImageTransforms(config)
    # These reseed torch's global generator, which on a loader thread would disturb the policy's draws.
    if any(isinstance(step, PerSampleTransform) for step in augment.modules()):
        return None, augment
    return augment, None


def _read(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    return json.loads(file.read_bytes())


def _write(file: Path, content: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
