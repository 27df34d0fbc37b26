"""The one file that touches openpi. It reads the configuration, and hooks into loading and checkpoints.

It was tested against openpi's commit 15a9616, with JAX 0.5.3. openpi has no releases, so everything that we
replace is checked before the run begins.
"""

import dataclasses
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.openpi.checkpoints import ASSETS, Progress, latest_checkpoint, read_progress
from playshards.pipeline.openpi.feed import Feed
from playshards.pipeline.openpi.recipe import NormStats, Recipe
from playshards.pipeline.training.launching import foreign_tracebacks
from playshards.pipeline.training.messages import say
from playshards.shard_tools.errors import ShardError, listed

TESTED_COMMIT = "15a9616"
_NO_REPO = "-none-"  # openpi's parser wants a repo id even beside --data
_KNOWN_SETTINGS = (
    *("repo_id", "asset_id", "norm_stats", "use_quantile_norm", "action_sequence_keys", "prompt_from_task"),
    *("repack_transforms", "data_transforms", "model_transforms"),
)

try:
    import jax
    import orbax.checkpoint as orbax
    import tyro
    from openpi import transforms
    from openpi.models.model import ModelType, Observation
    from openpi.shared import normalize
    from openpi.training import checkpoints, data_loader
    from openpi.training import config as configs
    from openpi.training import sharding as meshes
except ImportError as error:
    raise ShardError(
        f"openpi cannot be imported ({error}). Install playshards in openpi's own environment, and run it "
        f"there. It was tested with openpi's commit {TESTED_COMMIT}"
    ) from None


def train(flags: Sequence[str], options: dict[str, Any]) -> None:
    """All refusals come before the trainer starts, since with --overwrite it deletes the old checkpoints."""
    config = parsed(flags)
    checkpoint = None
    if config.resume:
        checkpoint = latest_checkpoint(config.checkpoint_dir)
    start = (checkpoint and read_progress(checkpoint)) or Progress()
    start.options |= options
    pytorch = start.options.get("pytorch", False)
    script = _script(pytorch)
    with foreign_tracebacks():
        data_config = config.data.create(config.assets_dirs, config.model)
    _check_honoured(config, data_config, pytorch)

    if checkpoint and not start.loader:  # plain openpi wrote it. Its JAX trainer counts steps from 0
        start.steps = int(checkpoint.name) if pytorch else int(checkpoint.name) + 1
        if (folder := checkpoint / ASSETS / data_config.asset_id).exists():
            data_config = dataclasses.replace(data_config, norm_stats=normalize.load(folder))
    loader = Loader(config, data_config, start)
    data_loader.create_data_loader = loader.create
    with foreign_tracebacks():
        if pytorch:
            _save_progress_in_pytorch(script, loader.feed)
            script.init_logging()
            script.train_loop(config)
        else:
            if jax.default_backend() == "cpu":
                # There a training step that JAX 0.5.3 loads from its cache gives wrong weights.
                jax.config.update("jax_enable_compilation_cache", False)
            _save_progress_in_jax(loader.feed)
            _restore_onto_present_devices(config)
            script.main(config)


def parsed(flags: Sequence[str]) -> Any:
    """openpi's `TrainConfig` for these flags, the first of which is the configuration's name."""
    name, *others = flags
    if name.startswith("-"):
        raise ValueError(
            f"name the configuration before {name}, as in `openpi-train pi0_libero --exp-name a`"
        )
    data = configs.get_config(name).data
    if data.repo_id is tyro.MISSING and data.assets.asset_id:
        others.insert(0, f"--data.repo-id={_NO_REPO}")
    sys.argv = ["playshards openpi-train", name, *others]
    return configs.cli()


def recipe_of(config: Any, data_config: Any) -> Recipe:
    model = config.model
    data_steps = [*data_config.repack_transforms.inputs, *data_config.data_transforms.inputs]
    keys = None
    if data_steps and type(data_steps[0]) is transforms.RepackTransform:
        keys = jax.tree.leaves(data_steps[0].structure)

    model_steps = list(data_config.model_transforms.inputs)
    picture_size = None
    picture_steps = []
    for number, step in enumerate(model_steps):
        if type(step) is transforms.ResizeImages:
            picture_size = (step.height, step.width)
            picture_steps = model_steps[: number + 1]

    shapes: dict[str, tuple[int, ...]] = {"actions": (model.action_horizon, model.action_dim)}
    if model.model_type == ModelType.PI0:  # the others get the state as text
        shapes["state"] = (model.action_dim,)
    return Recipe(
        name=config.name,
        repo_id=None if data_config.repo_id == _NO_REPO else data_config.repo_id,
        keys=keys,
        chunk_keys=data_config.action_sequence_keys,
        horizon=model.action_horizon,
        prompt_from_task=data_config.prompt_from_task,
        data_steps=data_steps,
        normaliser=lambda stats: transforms.Normalize(_as_theirs(stats), data_config.use_quantile_norm),
        stats=data_config.norm_stats and _as_ours(data_config.norm_stats),
        model_steps=model_steps,
        picture_size=picture_size,
        picture_steps=picture_steps,
        shapes=shapes,
        masks_absent_cameras=model.model_type != ModelType.PI0_FAST,  # as in openpi's own policies
        batch_size=config.batch_size,
        seed=config.seed,
    )


class Loader:
    """What openpi's trainers take for their data loader. JAX gives one process all the devices."""

    def __init__(self, config: Any, data_config: Any, start: Progress) -> None:
        self._seed = config.seed
        self._rank = int(os.environ.get("RANK", 0)) if _world_size() > 1 else 0
        self._sharding = None
        self.feed = Feed(recipe_of(config, data_config), start, self._rank, _world_size())
        self._data_config = dataclasses.replace(data_config, norm_stats=_as_theirs(self.feed.stats))

    def create(
        self, config: Any, *, sharding: Any = None, shuffle: bool = False, framework: str = "jax"
    ) -> Any:
        """Stands in for `create_data_loader`. Each iteration begins at the run's start."""
        if framework == "jax" and jax.process_count() > 1:
            raise ValueError("openpi's JAX trainer runs in one process. For several machines, use --pytorch")
        self._sharding = sharding
        return self

    def data_config(self) -> Any:
        return self._data_config

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if self._sharding is None:
            return self._for_pytorch()
        return self._for_jax()

    def _for_jax(self) -> Iterator[tuple[Any, Any]]:
        # Compiled, it turns bytes into floats in one pass over the pictures, and not in four.
        observation_of = jax.jit(Observation.from_dict, out_shardings=self._sharding)
        for _, batch in self.feed.numbered_batches():
            batch = jax.device_put(batch, self._sharding)
            yield observation_of(batch), batch["actions"]

    def _for_pytorch(self) -> Iterator[tuple[Any, Any]]:
        device = "cuda" if torch.cuda.is_available() else "cpu"  # the trainer has chosen this rank's GPU
        for step, batch in self.feed.numbered_batches():
            # The trainer saves no random state, so a resumed run would draw other noise.
            torch.manual_seed(draws.key_of("noise", self._seed, self._rank, step))
            batch = jax.tree.map(lambda values: torch.as_tensor(values).to(device), batch)
            yield Observation.from_dict(batch), batch["actions"]


def _save_progress_in_jax(feed: Feed) -> None:
    """The checkpoint's manager calls a function to write the assets, later and on another thread."""
    save_state = checkpoints.save_state

    def save_with_progress(manager: Any, state: Any, loader: Any, step: int) -> None:
        progress = feed.progress(step + 1)

        def save(step: int, items: dict[str, Any]) -> None:
            def write_assets(folder: Any) -> None:
                items[ASSETS](folder)
                progress.write(Path(folder))

            manager.save(step, {**items, ASSETS: write_assets})

        save_state(SimpleNamespace(save=save), state, loader, step)

    checkpoints.save_state = save_with_progress


def _restore_onto_present_devices(config: Any) -> None:
    """By itself, openpi puts each array back on the devices that saved it, and fails if they differ."""
    restore_state = checkpoints.restore_state

    def restore_here(manager: Any, state: Any, loader: Any) -> Any:
        mesh = meshes.make_mesh(config.fsdp_devices)

        def places_of(tree: Any) -> Any:
            shardings = meshes.fsdp_sharding(tree, mesh)
            return jax.tree.map(lambda sharding: orbax.ArrayRestoreArgs(sharding=sharding), shardings)

        def restore(step: int | None, items: dict[str, Any]) -> Any:
            keywords = {name: {"restore_args": places_of(tree)} for name, tree in items.items()}
            return manager.restore(step, items=items, restore_kwargs=keywords)

        return restore_state(SimpleNamespace(restore=restore), state, loader)

    checkpoints.restore_state = restore_here


def _save_progress_in_pytorch(script: Any, feed: Feed) -> None:
    """The script saves the statistics last, just before it gives the checkpoint's folder its final name."""
    save_checkpoint = script.save_checkpoint

    def save_with_progress(model: Any, optimizer: Any, step: int, config: Any, *others: Any) -> None:
        def save(folder: Any, stats: Any) -> None:
            normalize.save(folder, stats)
            feed.progress(step).write(config.checkpoint_dir / f"tmp_{step}" / ASSETS)

        vars(script)["_normalize"] = SimpleNamespace(save=save)
        save_checkpoint(model, optimizer, step, config, *others)

    script.save_checkpoint = save_with_progress


def _script(pytorch: bool) -> Any:
    """The trainer's module. It is no part of openpi's package, but lies in the checkout."""
    name = "scripts/train_pytorch.py" if pytorch else "scripts/train.py"
    checkout = Path(transforms.__file__).parents[2]
    file = next((root / name for root in (checkout, Path.cwd()) if (root / name).is_file()), None)
    spec = file and importlib.util.spec_from_file_location(file.stem, file)
    if not (file and spec and spec.loader):
        raise ShardError(f"openpi's {name} is not in {checkout}. Run the command in openpi's checkout")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)

    _check_seam(
        data_loader, "create_data_loader", "config sharding shuffle num_batches skip_norm_stats framework"
    )
    if pytorch:
        _check_seam(script, "build_datasets", "config", "_data.create_data_loader(")
        _check_seam(script, "train_loop", "config", "build_datasets(", "save_checkpoint(")
        parameters = "model optimizer global_step config is_main data_config"
        _check_seam(script, "save_checkpoint", parameters, "_normalize.save(", "tmp_{global_step}")
    else:
        _check_seam(script, "main", "config", "_data_loader.create_data_loader(", "_checkpoints.save_state(")
        _check_seam(checkpoints, "save_state", "checkpoint_manager state data_loader step", f'"{ASSETS}"')
        _check_seam(checkpoints, "restore_state", "checkpoint_manager state data_loader step", "items=")
    return script


def _check_seam(module: Any, name: str, parameters: str, *phrases: str) -> None:
    """The function must have these parameters, and these phrases in its source."""
    function = getattr(module, name, None)
    if function and list(inspect.signature(function).parameters) == parameters.split():
        source = inspect.getsource(function)
        if all(phrase in source for phrase in phrases):
            return
    raise ShardError(
        f"{name} in {module.__file__} is not as in openpi's commit {TESTED_COMMIT}, which playshards was "
        "tested with. Take that function from that commit, or upgrade playshards"
    )


def _check_honoured(config: Any, data_config: Any, pytorch: bool) -> None:
    name = config.name
    if data_config.repo_id == "fake":
        raise ValueError(f"{name} makes up its samples and reads no data. Run it with openpi's own script")
    # These are the settings of openpi's RLDS loader, and those that a fork has added.
    defaults = configs.DataConfig()
    others = [field.name for field in dataclasses.fields(data_config) if field.name not in _KNOWN_SETTINGS]
    if changed := [each for each in others if getattr(data_config, each) != getattr(defaults, each, None)]:
        raise ValueError(
            f"{name} sets {listed(changed)}, which playshards cannot honour. Use a configuration for "
            "LeRobot data: --data can then name RLDS too"
        )
    if not data_config.asset_id:
        raise ValueError(f"{name} has no asset_id, so its checkpoints could not be served. Give it one")
    if Path(data_config.asset_id).is_absolute():
        if not Path(data_config.asset_id).is_dir():
            raise ValueError(f"{name} has {data_config.asset_id} as its asset_id: give that path as --data")
        say(f"openpi saves the statistics in {data_config.asset_id}, since the asset_id is that path")
    if pytorch and config.model.model_type == ModelType.PI0_FAST:
        raise ValueError(f"{name} is a pi0-FAST model, which openpi's PyTorch trainer lacks. Drop --pytorch")
    if _world_size() > 1 and not pytorch:
        raise ValueError(
            "openpi's JAX trainer uses all devices from one process. With torchrun, add --pytorch"
        )
    if config.num_workers != configs.TrainConfig.num_workers:
        say("num_workers has no effect, since the loader has a thread for each core")


def _world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _as_theirs(stats: NormStats) -> dict[str, Any]:
    return {key: normalize.NormStats(**own) for key, own in stats.items()}


def _as_ours(stats: dict[str, Any]) -> NormStats:
    ours = {}
    for key, own in stats.items():
        ours[key] = {kind: np.asarray(values) for kind, values in vars(own).items() if values is not None}
    return ours
