"""The one file that touches LeRobot's internals: it replaces four functions of its training script."""

import dataclasses
import importlib.metadata
import json
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from playshards.pipeline.lerobot.cache import find_source, say
from playshards.pipeline.lerobot.corpus import Corpus
from playshards.pipeline.lerobot.loader import LeRobotLoader, frame_offsets
from playshards.pipeline.lerobot.view import is_depth
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.extras import require
from playshards.shard_tools.limits import available_cores

OLDEST, TOO_NEW = (0, 7, 1), (0, 8)
STATE_FILE = "training_state/playshards.json"
_REFUSED = r"dataset\.(streaming.*|repo_type|storage_options)"
_IDLE = r"dataset\.video_.*|persistent_workers|dataloader_multiprocessing_context|tolerance_s"
_EVALUATION_BYTES = 1 << 30
_NO_REPO = "local"  # LeRobot needs a repo id, and this one cannot be on the Hub


def train(flags: Sequence[str], options: dict[str, Any]) -> None:
    require("lerobot", "lerobot")
    version = importlib.metadata.version("lerobot")
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:3])) < TOO_NEW:
        wanted = ">={},<{}".format(*(".".join(map(str, bound)) for bound in (OLDEST, TOO_NEW)))
        raise ShardError(
            f"this needs lerobot{wanted}, not {version}: run pip install 'lerobot[training]{wanted}'"
        )
    from lerobot.configs.parser import parse_arg
    from lerobot.scripts import lerobot_train as script

    named = {name: parse_arg(name, flags) for name in ("dataset.root", "dataset.repo_id", "config_path")}
    unnamed = named["dataset.root"] and not (named["dataset.repo_id"] or named["config_path"])
    sys.argv = ["lerobot-train", *flags, *([f"--dataset.repo_id={_NO_REPO}"] if unnamed else [])]
    run = TrainerHooks(script.make_accelerator, script.save_checkpoint, options)
    script.make_accelerator, script.make_train_eval_datasets = run.make_accelerator, run.make_datasets
    script.make_dataloaders, script.save_checkpoint = run.make_loaders, run.save_checkpoint
    script.submit_to_hf = _refuse_remote_job
    try:
        script.main()
    except (OSError, ValueError) as error:
        *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals["__name__"].startswith("playshards."):
            raise
        traceback.print_exc()  # the command would cut the errors of LeRobot and of the policy to one line
        sys.exit(1)


def _refuse_remote_job(cfg: Any) -> None:
    raise ValueError("--job.target is not supported, since the remote job would run without playshards")


class TrainerHooks:
    """The trainer calls these in the order in which they stand."""

    def __init__(self, make_accelerator: Any, save_checkpoint: Any, options: dict[str, Any]) -> None:
        self._make_accelerator, self._save_checkpoint = make_accelerator, save_checkpoint
        self._options = options

    def make_accelerator(self, cfg: Any) -> Any:
        """The data opens before the ranks meet, since a long conversion would time out their barrier."""
        if refused := _changed_flags(cfg, _REFUSED):
            raise ValueError(f"playshards cannot honour {listed(refused)}. Leave that out")
        if idle := _changed_flags(cfg, _IDLE):
            say(f"these concern LeRobot's own loader, and have no effect: {listed(idle)}")
        saved = cfg.checkpoint_path / STATE_FILE if cfg.resume else None
        self._saved = json.loads(saved.read_bytes()) if saved and saved.exists() else {}
        self._options = options = self._saved.get("options", {}) | self._options
        data = cfg.dataset
        self._corpus = corpus = Corpus(
            find_source(data.root, data.repo_id, data.revision, data.subfolder),
            options.get("resize"),
            data.depth_output_unit,
            options.get("fps"),
            options.get("cache_dir"),
            available_cores(),
        )
        self._training = corpus.chosen(data.episodes, set(data.exclude_episodes or ()))
        self._evaluation = None
        if data.eval_split:
            self._training, self._evaluation = corpus.held_out(self._training, data.eval_split)
        self._meta = _metadata(cfg, corpus)
        if not corpus.knows_fps:
            say(f"the data records no frame rate, so {corpus.fps} is assumed. --fps gives another")
        if cfg.resume and not cfg.parallelism.is_sharded and "--parallelism." not in " ".join(sys.argv):
            cfg.parallelism.dp_replicate = 1  # it holds the old number of ranks, and LeRobot fills in the new
        self._accelerator = self._make_accelerator(cfg)
        return self._accelerator

    def make_datasets(self, cfg: Any) -> tuple[Any, None]:
        """Beside the loaders, the trainer and its sample weighters only ask a dataset about itself."""
        corpus, meta = self._corpus, self._meta
        episodes = [first + n for first, own in zip(corpus.first_episodes, self._training) for n in own]
        return SimpleNamespace(
            meta=meta,
            repo_id=meta.repo_id,
            root=meta.root,
            revision=meta.revision,
            image_transforms=None,
            episodes=episodes,
            num_episodes=len(episodes),
            num_frames=int(corpus.lengths[episodes].sum()),
        ), None

    def make_loaders(self, cfg: Any, _: Any, __: Any, step: int, ranks: Any) -> tuple[Any, Any]:
        from lerobot.datasets.factory import resolve_delta_timestamps
        from lerobot.transforms.transforms import ImageTransforms, PerSampleTransform

        corpus, policy, pictures = self._corpus, cfg.trainable_config, cfg.dataset.image_transforms
        offsets = frame_offsets(resolve_delta_timestamps(policy, self._meta, cfg.rename_map), corpus.fps)
        augment = ImageTransforms(pictures) if pictures.enable and pictures.backend == "dataloader" else None
        # These reseed torch's global generator, which on a loader thread would disturb the policy's draws.
        in_loop = augment and any(isinstance(step, PerSampleTransform) for step in augment.modules())
        given_workers = _changed_flags(cfg, "num_workers") or "--num_workers" in " ".join(sys.argv)
        shared = {
            "rank": ranks.dp_rank,
            "world_size": ranks.dp_world_size,
            "device": self._accelerator.device,
            "threads": cfg.num_workers if given_workers else None,
            "prefetch": cfg.prefetch_factor or 1,
            **{name: getattr(policy, name, 0) for name in ("drop_n_first_frames", "drop_n_last_frames")},
        }
        self._loader = loader = TrainingLoader(
            corpus,
            self._training,
            offsets,
            cfg.batch_size,
            seed=cfg.seed or 0,
            image_transforms=None if in_loop else augment,
            decoded_bytes=self._options.get("decoded_bytes"),
            **shared,
        )
        loader.augment = augment if in_loop else None
        if self._saved:
            loader.load_state_dict(self._saved["loader"])
        elif step:
            loader.set_epoch(step // len(loader))
            say("the checkpoint was written without playshards, so its epoch begins again, in another order")
        return loader, self._evaluation and LeRobotLoader(
            corpus,
            self._evaluation,
            offsets,
            cfg.batch_size,
            shuffle=False,
            max_samples=cfg.max_eval_samples,
            decoded_bytes=_EVALUATION_BYTES,
            **shared,
        )

    def save_checkpoint(self, *, checkpoint_dir: Any, **others: Any) -> None:
        """Our file comes first, so that no finished checkpoint lacks it."""
        if self._accelerator.is_main_process:
            (file := checkpoint_dir / STATE_FILE).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({"options": self._options, "loader": self._loader.state_dict()}))
        self._save_checkpoint(checkpoint_dir=checkpoint_dir, **others)


class TrainingLoader(LeRobotLoader):
    """`augment` holds image transforms that must run in the training loop's thread."""

    augment: Any = None

    @property
    def sampler(self) -> "TrainingLoader":
        """The trainer reads the restored epoch from `sampler.state_dict()`."""
        return self

    def __iter__(self) -> Iterator[dict[str, Any]]:
        colour = [key for key in self.meta.camera_keys if not is_depth(self.meta.features[key])]
        for batch in super().__iter__():
            for key in colour if self.augment else ():
                frames = batch[key]
                batch[key] = torch.stack([self.augment(one) for one in frames.cpu()]).to(frames.device)
            yield batch


def _changed_flags(config: Any, pattern: str, prefix: str = "") -> list[str]:
    """Of the trainer's and the dataset's flags that match, those that differ from their defaults."""
    changed = [] if prefix else _changed_flags(config.dataset, pattern, "dataset.")
    for each in (each for each in dataclasses.fields(config) if re.fullmatch(pattern, prefix + each.name)):
        default = each.default_factory() if callable(each.default_factory) else each.default
        changed += [f"--{prefix}{each.name}"] * (getattr(config, each.name) != default)
    return changed


def _metadata(cfg: Any, corpus: Corpus) -> Any:
    """A real `LeRobotDatasetMetadata`, filled from the corpus in place of a folder."""
    import datasets
    import pandas
    from lerobot.datasets import LeRobotDatasetMetadata
    from lerobot.datasets.utils import DatasetInfo
    from lerobot.utils.constants import IMAGENET_STATS

    view, policy = corpus.views[0], cfg.trainable_config
    if not corpus.mixed and view.info.get("codebase_version") == "v3.0":
        meta = LeRobotDatasetMetadata(cfg.dataset.repo_id, view.folder, cfg.dataset.revision)
    else:
        readers = {
            "--sample_weighting.type=rabc": getattr(cfg.sample_weighting, "type", "") == "rabc",
            "--reward_model.type=sarm": policy.type == "sarm",
            "--policy.use_relative_actions": policy.type == "groot" and policy.use_relative_actions,
            "--policy.auto_fit_fast_tokenizer": getattr(policy, "auto_fit_fast_tokenizer", False)
            and policy.enable_fast_action_loss,
        }
        if refused := [flag for flag, used in readers.items() if used]:
            raise ValueError(f"{listed(refused)} reads files itself, so it needs one LeRobot v3.0 dataset")
        meta = LeRobotDatasetMetadata.__new__(LeRobotDatasetMetadata)
        meta.repo_id, meta.revision, meta.root, meta.subfolder = cfg.dataset.repo_id, None, None, None
        robots = {each.metadata.get("robot_type") for each in corpus.views}
        meta.info = DatasetInfo(
            "v3.0",
            corpus.fps,
            {},
            len(corpus.lengths),
            int(corpus.lengths.sum()),
            len(corpus.tasks),
            robot_type=robots.pop() if len(robots) == 1 else None,
        )
        stored = (each.episodes.get(n) for each in corpus.views for n in range(each.total_episodes))
        tasks = [episode.tasks if episode else [] for episode in stored]
        ends = np.cumsum(corpus.lengths)
        meta.episodes = datasets.Dataset.from_dict(
            {
                "episode_index": np.arange(len(ends)),
                "tasks": tasks,
                "length": corpus.lengths,
                "dataset_from_index": ends - corpus.lengths,
                "dataset_to_index": ends,
            }
        )
        sentences = pandas.Index(corpus.tasks, name="task")
        meta.tasks = pandas.DataFrame({"task_index": range(len(sentences))}, sentences)
    meta.info.features, meta.stats = corpus.features, {key: dict(own) for key, own in corpus.stats.items()}
    for key in set(meta.camera_keys) - set(meta.depth_keys) if cfg.dataset.use_imagenet_stats else ():
        meta.stats[key] |= {kind: torch.tensor(values) for kind, values in IMAGENET_STATS.items()}
    return meta
