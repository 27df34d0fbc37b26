"""LeRobot's training script, with our functions in place of those that concern the data."""

import importlib.metadata
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from playshards.pipeline.lerobot.flags import changed_flags, check_flags
from playshards.pipeline.lerobot.metadata import dataset_metadata
from playshards.pipeline.lerobot.run_data import RunData
from playshards.pipeline.training.features import is_depth
from playshards.pipeline.training.keys import ACTION, STATE
from playshards.pipeline.training.launching import foreign_tracebacks
from playshards.pipeline.training.loader import LeRobotLoader
from playshards.pipeline.training.messages import say
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require

OLDEST = (0, 7, 1)
TOO_NEW = (0, 8)
REPLACED = (
    "submit_to_hf",
    "make_accelerator",
    "make_train_eval_datasets",
    "make_pre_post_processors",
    "make_reward_pre_post_processors",
    "make_dataloaders",
    "save_checkpoint",
)
_EVALUATION_BYTES = 1 << 30
_NO_REPO = "local"  # LeRobot needs a repo id, and this one cannot be on the Hub


def train(flags: Sequence[str], options: dict[str, Any]) -> None:
    """Runs `lerobot-train` with its own `flags`, and with our `options`."""
    _require_lerobot()
    from lerobot.configs.parser import parse_arg
    from lerobot.scripts import lerobot_train as script

    flags = list(flags)
    has_repo_id = parse_arg("dataset.repo_id", flags) or parse_arg("config_path", flags)
    if parse_arg("dataset.root", flags) and not has_repo_id:
        flags.append(f"--dataset.repo_id={_NO_REPO}")
    sys.argv = ["lerobot-train", *flags]  # LeRobot's parser takes them from nowhere else

    hooks = TrainerHooks(SimpleNamespace(**{name: getattr(script, name) for name in REPLACED}), options)
    for name in REPLACED:
        setattr(script, name, getattr(hooks, name))
    with foreign_tracebacks():
        script.main()


def _require_lerobot() -> None:
    require("lerobot", "lerobot")
    version = importlib.metadata.version("lerobot")
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if not OLDEST <= numbers < TOO_NEW:
        wanted = f">={'.'.join(map(str, OLDEST))},<{'.'.join(map(str, TOO_NEW))}"
        raise ShardError(
            f"this needs lerobot{wanted}, not {version}: run pip install 'lerobot[training]{wanted}'"
        )


class TrainerHooks:
    """The functions in `REPLACED`, in the order in which they are called. `stock` has LeRobot's own."""

    def __init__(self, stock: Any, options: dict[str, Any]) -> None:
        self._stock = stock
        self._options = options

    def submit_to_hf(self, cfg: Any) -> None:
        raise ValueError("--job.target is not supported, since the remote job would run without playshards")

    def make_accelerator(self, cfg: Any) -> Any:
        """The data opens before the ranks meet, since a long conversion would time out their barrier."""
        check_flags(cfg)
        self._run = RunData(cfg, self._options)
        self._meta = dataset_metadata(cfg, self._run.training, self._run.statistics)
        _set_camera_sizes(cfg.trainable_config, self._run.camera_sizes())
        if cfg.resume:
            _forget_number_of_ranks(cfg)
        self._accelerator = self._stock.make_accelerator(cfg)
        return self._accelerator

    def make_train_eval_datasets(self, cfg: Any) -> tuple[Any, None]:
        """Beside the loaders, the trainer and its sample weighters only ask a dataset about itself."""
        data = self._run.data
        episodes = []
        frames = 0
        for dataset, first, numbers in zip(data.datasets, data.first_episodes, self._run.training.episodes):
            episodes += [first + number for number in numbers]
            frames += sum(dataset.episodes[number].length for number in numbers)
        stand_in = SimpleNamespace(
            meta=self._meta,
            repo_id=self._meta.repo_id,
            root=self._meta.root,
            revision=self._meta.revision,
            image_transforms=None,
            episodes=episodes,
            num_episodes=len(episodes),
            num_frames=frames,
        )
        return stand_in, None

    def make_pre_post_processors(self, policy_cfg: Any, **others: Any) -> tuple[Any, Any]:
        from playshards.pipeline.lerobot import robot_steps

        before, after = self._stock.make_pre_post_processors(policy_cfg=policy_cfg, **others)
        self._fit_inputs(before, policy_cfg)
        robot_steps.narrow_action(after, policy_cfg.type, *self._run.widths(ACTION))
        return before, after

    def make_reward_pre_post_processors(self, reward_cfg: Any, **others: Any) -> tuple[Any, Any]:
        before, after = self._stock.make_reward_pre_post_processors(reward_cfg, **others)
        self._fit_inputs(before, reward_cfg)
        return before, after

    def make_dataloaders(self, cfg: Any, _: Any, __: Any, step: int, ranks: Any) -> tuple[Any, Any]:
        run = self._run
        if run.data.mixed:
            draws = cfg.steps * cfg.batch_size * ranks.dp_world_size
            say("the mixture", *run.training.describe(draws).splitlines())
            say(f"the checkpoint will be right for the robot {next(iter(run.statistics.robots))}")
        make = partial(
            TrainingLoader,
            batch_size=cfg.batch_size,
            statistics=run.statistics,
            map_robots=run.maps_robots,
            rank=ranks.dp_rank,
            world_size=ranks.dp_world_size,
            device=self._accelerator.device,
            threads=cfg.num_workers if "--num_workers" in changed_flags(cfg) else None,
            prefetch=cfg.prefetch_factor or 1,
            frame_cache_bytes=run.options.get("frame_cache_bytes"),
            frame_cache_dir=run.options.get("frame_cache_dir"),
        )
        self._loader = make(run.training, seed=cfg.seed or 0, decoded_bytes=run.options.get("decoded_bytes"))
        self._loader.augment = run.augment_in_loop
        self._restore_position(step)
        if run.evaluation is None:
            return self._loader, None
        return self._loader, make(run.evaluation, decoded_bytes=_EVALUATION_BYTES)

    def save_checkpoint(self, *, checkpoint_dir: Any, **others: Any) -> None:
        """Our files come first, so that no finished checkpoint lacks them."""
        if self._accelerator.is_main_process:
            self._run.save(checkpoint_dir, self._loader.state_dict())
        self._stock.save_checkpoint(checkpoint_dir=checkpoint_dir, **others)

    def _fit_inputs(self, preprocessor: Any, policy: Any) -> None:
        from playshards.pipeline.lerobot import robot_steps

        run = self._run
        sizes = {key: size for key, size in run.camera_sizes().items() if key in policy.input_features}
        robot_steps.fit_cameras(preprocessor, policy.type, sizes, run.lacking_cameras())
        robot_steps.widen_state(preprocessor, policy.type, *run.widths(STATE))

    def _restore_position(self, step: int) -> None:
        if self._run.saved:
            changes = self._loader.load_state_dict(self._run.saved["loader"], restart_changed=True)
            if changes:
                say("this data has changed since the checkpoint, so it begins a new epoch", *changes)
        elif step:
            self._loader.set_epoch(step // len(self._loader))
            say("the checkpoint was written without playshards, so its epoch begins again, in another order")


class TrainingLoader(LeRobotLoader):
    """`augment` holds image transforms that must run in the training loop's thread."""

    augment: Any = None

    @property
    def sampler(self) -> "TrainingLoader":
        """The trainer reads the restored epoch from `sampler.state_dict()`."""
        return self

    def __iter__(self) -> Iterator[dict[str, Any]]:
        cameras = []
        if self.augment:
            cameras = [key for key in self.meta.camera_keys if not is_depth(self.meta.features[key])]
        for batch in super().__iter__():
            for key in cameras:
                frames = batch[key]
                batch[key] = torch.stack([self.augment(one) for one in frames.cpu()]).to(frames.device)
            yield batch


def _set_camera_sizes(policy: Any, sizes: dict[str, tuple[int, int]]) -> None:
    """A pretrained policy brings its input features along, and LeRobot would save their old sizes."""
    from lerobot.configs import PolicyFeature

    for key, feature in (policy.input_features or {}).items():
        if key in sizes:
            policy.input_features[key] = PolicyFeature(feature.type, (feature.shape[0], *sizes[key]))


def _forget_number_of_ranks(cfg: Any) -> None:
    """The saved configuration holds the earlier job's, and without it LeRobot fills in this job's."""
    from lerobot.common.train_utils import load_training_metadata

    saved_ranks = load_training_metadata(cfg.checkpoint_path / "training_state")["dp_world_size"]
    if not cfg.parallelism.is_sharded and saved_ranks in (None, cfg.parallelism.dp_replicate):
        cfg.parallelism.dp_replicate = 1
