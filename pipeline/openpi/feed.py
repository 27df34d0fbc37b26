"""`Feed`: the endless batches of a run, after all of its configuration's transforms."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from playshards.pipeline.loading import states
from playshards.pipeline.loading.loader import WindowLoader
from playshards.pipeline.openpi import norm_stats, trial
from playshards.pipeline.openpi.checkpoints import Progress, Robot, asset_id_of
from playshards.pipeline.openpi.inputs import Inputs, dataset_numbers, loader_for_all, sources_of
from playshards.pipeline.openpi.recipe import NormStats, Recipe, Sample, Step, through
from playshards.pipeline.training.data import TrainingData
from playshards.pipeline.training.keys import ACTION
from playshards.pipeline.training.messages import say
from playshards.pipeline.training.samples import Samples
from playshards.pipeline.training.statistics import parts_by_robot
from playshards.pipeline.training.translation import Batch, Translation
from playshards.shard_tools.errors import listed
from playshards.shard_tools.limits import available_cores

# With a fixed length, each pass goes on where the last one ended, and every batch is whole.
_BATCHES_PER_PASS = 10_000
_LOADER_OPTIONS = ("decoded_bytes", "frame_cache_bytes", "frame_cache_dir")


class Feed:
    """Opens the data, settles the statistics and goes to the saved position. It refuses what cannot work.

    A batch is a nested dict of NumPy arrays, as openpi collates it. The transforms run on the loader's
    threads, ahead of the training loop.

    Args:
        start: Where the run stands, with the options that it is to go on with.
        rank, world_size: This process's place among those that share each step's batch.

    Attributes:
        robots: Each robot's statistics, by its name.
        loader: The `WindowLoader` of the batches.
    """

    def __init__(self, recipe: Recipe, start: Progress, rank: int = 0, world_size: int = 1) -> None:
        if recipe.batch_size < world_size:
            raise ValueError(f"--batch-size {recipe.batch_size} is too small for {world_size} processes")
        self._recipe = recipe
        self._start = start
        self._data = _opened(recipe, start.options)
        self._sources = sources_of(recipe, self._data)
        self._data.keep_keys({ACTION, *self._sources.values()})

        tried = self._trial()
        self._inputs = tried.inputs
        self._reach = {key: paths for key, paths in tried.reach.items() if paths}
        self._settle_cameras(tried.scaled)
        samples = self._samples()
        self.robots = self._robots(samples)
        self._steps = [self._all_steps(dataset.name) for dataset in self._data.datasets]
        tried.check_finished(self._steps)

        self._translate = Translation(samples, None)
        self.loader = WindowLoader(
            samples.windows,
            recipe.batch_size // world_size,
            on_batch=self._transformed,
            seed=recipe.seed,
            rank=rank,
            world_size=world_size,
            batches_per_epoch=_BATCHES_PER_PASS,
            **{name: start.options[name] for name in _LOADER_OPTIONS if name in start.options},
        )
        self._go_to(start)
        self._start_state = self.loader.state_dict()
        self._positions = {start.steps: replace(self.loader.cursor.position())}

    @property
    def stats(self) -> NormStats:
        """The statistics that the checkpoint is served with, which are the first robot's."""
        return next(iter(self.robots.values())).stats

    def numbered_batches(self) -> Iterator[tuple[int, Sample]]:
        """Each step's number and batch, from the run's start and without end."""
        step = self._start.steps
        self.loader.load_state_dict(self._start_state)
        while True:
            with closing(self.loader.batches()) as batches:
                for batch in batches:
                    # A trainer may fetch one batch more before it saves, so the last two are kept.
                    self._positions[step + 1] = replace(self.loader.cursor.position())
                    self._positions.pop(step - 1, None)
                    yield step, batch
                    step += 1

    def progress(self, steps: int) -> Progress:
        """What resumes the run after this many steps, which must be among the latest."""
        if steps not in self._positions:
            raise RuntimeError(f"the trainer saves step {steps}, but is at {max(self._positions)}")
        state = states.saved(self.loader.planner, self._positions[steps], None)
        return replace(self._start, steps=steps, robots=self.robots, loader=state)

    def _samples(self) -> Samples:
        chunks = {self._sources[name]: range(self._recipe.horizon) for name in self._recipe.chunk_keys}
        action_key = None
        if ACTION not in self._data.features:
            action_key = next(iter(chunks), None)
        return Samples(self._data, {key: list(steps) for key, steps in chunks.items()}, action_key=action_key)

    def _trial(self) -> trial.Trial:
        data = self._data
        vectors = self._samples().without_cameras()
        with closing(loader_for_all(vectors, trial.ROWS).batches()) as batches:
            batch = next(batches)
        cameras = {key: trial.channels_first(data.features[key]) for key in data.camera_keys}
        as_lerobot = Inputs(self._sources, _widths(vectors), cameras, as_tensors=True)
        return trial.Trial(self._recipe, data, as_lerobot, batch)

    def _settle_cameras(self, scaled: bool) -> None:
        """Leaves out the cameras that never reach the model, and scales the others as they are decoded."""
        data = self._data
        unused = set(data.camera_keys) - self._reach.keys()
        data.keep_keys(data.features.keys() - unused)
        if scaled and self._recipe.picture_size:
            data.resize(self._recipe.picture_size, letterbox=True)
            return
        for key in data.camera_keys:
            if len({each.features[key]["shape"] for each in data.datasets if key in each.features}) > 1:
                raise ValueError(
                    f"the transforms of {self._recipe.name} need pictures at their full size, but {key} has "
                    "several sizes in this mixture. Give it one with `playshards convert --resize`"
                )
        say(f"the transforms of {self._recipe.name} need pictures at their full size, which is slower")

    def _robots(self, samples: Samples) -> dict[str, Robot]:
        robots = norm_stats.robots_of(samples, self._recipe.stats, self._start.robots)
        for robot in robots.values():
            if robot.stats:
                continue
            if cameras := [key for key, paths in self._reach.items() if set(paths) & set(norm_stats.VECTORS)]:
                raise ValueError(
                    f"the state or the actions of {self._recipe.name} change with {listed(cameras)}, or from "
                    "call to call, so they cannot be measured without decoding. Run compute_norm_stats.py"
                )
            robot.stats = norm_stats.measured(
                self._recipe, self._inputs, samples.without_cameras(), robot.datasets
            )
        if len(robots) > 1:
            lines = [f"{name}: {asset_id_of(name)}" for name in robots]
            say("checkpoints are served as the first of these robots. Each also has its own asset_id", *lines)
        return robots

    def _all_steps(self, dataset: str) -> list[Step]:
        """Each dataset is normalised with its own robot's statistics."""
        recipe = self._recipe
        stats = next(robot.stats for robot in self.robots.values() if dataset in robot.datasets)
        try:
            normaliser = recipe.normaliser(stats)
        except ValueError as error:
            raise ValueError(f"{recipe.name} cannot use the statistics in its assets: {error}") from None
        return [*recipe.data_steps, normaliser, *recipe.model_steps]

    def _go_to(self, start: Progress) -> None:
        if start.loader:
            if changes := self.loader.load_state_dict(start.loader, restart_changed=True):
                say("this data has changed since the checkpoint, so it begins a new epoch", *changes)
        elif start.steps:
            self.loader.set_epoch(start.steps // _BATCHES_PER_PASS + 1)
            say("the checkpoint holds no position in the data, so the run goes on with a new shuffle")

    def _transformed(self, windows: Batch) -> Sample:
        batch = self._translate(windows)
        columns = self._inputs.columns(batch)
        samples = []
        for row, number in enumerate(dataset_numbers(batch)):
            samples.append(through(self._steps[number], self._inputs.sample(columns, row, number)))
        stacked = _stacked(samples)
        for key in stacked.keys() & norm_stats.VECTORS:
            norm_stats.check_finite(key, stacked[key])
        if self._data.mixed and self._recipe.masks_absent_cameras:
            self._mask_absent_cameras(stacked["image_mask"], batch)
        return stacked

    def _mask_absent_cameras(self, masks: dict[str, np.ndarray], batch: Batch) -> None:
        for slot, mask in masks.items():
            cameras = [key for key, paths in self._reach.items() if f"image/{slot}" in paths]
            if cameras:
                mask &= np.any([batch[f"{key}_padding_mask"].numpy() for key in cameras], axis=0)


def _opened(recipe: Recipe, options: Mapping[str, Any]) -> TrainingData:
    root = options.get("data")
    if not (root or recipe.repo_id):
        raise ValueError(f"{recipe.name} names no dataset: give --data, or --data.repo-id")
    return TrainingData(
        root,
        None if root else recipe.repo_id,
        fps=options.get("fps"),
        rename_map={},
        cache_dir=options.get("cache_dir"),
        jobs=available_cores(),
    )


def _widths(samples: Samples) -> list[dict[str, int]]:
    """For each dataset, its robot's widths of the vectors that other robots have wider.

    The transforms must not see a mixture's padding, since they will not when the policy is served.
    """
    data = samples.data
    widths: list[dict[str, int]] = [{} for _ in data.datasets]
    for parts in parts_by_robot(samples).values():
        for key, feature in data.features.items():
            own = [part.dataset.features[key]["shape"] for part in parts if key in part.dataset.features]
            if own and len(feature["shape"]) == 1 and max(own) < feature["shape"]:
                for part in parts:
                    widths[part.number][key] = max(own)[0]
    return widths


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return np.stack([np.asarray(value) for value in values])
