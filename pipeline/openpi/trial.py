"""Trying a configuration's transforms before training, to learn what they need.

The transforms are the user's own code, written for LeRobot's full-size float tensors. Most give the same
result on bytes that are scaled already, at a fraction of the cost, but one that crops does not. So they are
run on real vectors and pictures of noise in each form, and the quickest form with the same result is used.
"""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from playshards.pipeline.openpi.inputs import Inputs, Shape
from playshards.pipeline.openpi.recipe import Recipe, Step, leaves, through
from playshards.pipeline.training.data import TrainingData
from playshards.pipeline.training.translation import Batch
from playshards.pipeline.transforms import Letterbox
from playshards.shard_tools.errors import listed

ROWS = 8  # enough to meet both outcomes of a transform that tosses a coin
Pictures = dict[str, np.ndarray]
Result = dict[str, np.ndarray]


class Trial:
    """Runs the transforms on the rows of `batch`, which has no cameras.

    Attributes:
        inputs: The quickest form that gives what LeRobot's does.
        scaled: Whether that form has its pictures at the model's size.
        reach: For each camera, the values of a transformed sample that depend on it, by their paths.
    """

    def __init__(self, recipe: Recipe, data: TrainingData, as_lerobot: Inputs, batch: Batch) -> None:
        self._recipe = recipe
        self._data = data
        self._columns = as_lerobot.columns(batch)
        self._rows = range(len(batch["task"]))
        self._steps = [*recipe.data_steps, *recipe.picture_steps]
        self._as_lerobot = as_lerobot
        self.inputs, self.scaled = self._quickest_form()
        self.reach = self._cameras_reach()

    def check_finished(self, steps: Sequence[Sequence[Step]]) -> None:
        """Refuses samples that do not fit the model or one another. `steps` has each dataset's whole list."""
        recipe = self._recipe
        first_shapes: dict[str, Shape] = {}
        for number, dataset in enumerate(self._data.datasets):
            result = self._explained(self.inputs, steps[number], {}, 0, number)
            shapes = {path: values.shape for path, values in result.items()}
            first_shapes = first_shapes or shapes
            needed = {**first_shapes, **recipe.shapes}
            for path in needed | shapes:
                if shapes.get(path) != needed.get(path):
                    raise ValueError(
                        f"{recipe.name} needs {path} of the shape {needed.get(path)}, but its transforms "
                        f"give {shapes.get(path)} for {dataset.name}. Check the model's action_dim"
                    )

    def _quickest_form(self) -> tuple[Inputs, bool]:
        cases = []
        for number in self._unlike_datasets():
            for row in self._rows:
                pictures = _noise(self._stored_shapes(number), row)
                expected = self._explained(self._as_lerobot, self._steps, pictures, row, number)
                cases.append((pictures, row, number, expected))
        size = self._recipe.picture_size
        if size is None:
            return self._as_lerobot, False

        as_bytes = replace(self._as_lerobot, as_tensors=False)
        small = {key: (shape[0], *size) for key, shape in as_bytes.cameras.items()}
        for inputs, scaled in ((replace(as_bytes, cameras=small), True), (as_bytes, False)):
            if all(self._agrees(inputs, scaled, *case) for case in cases):
                return inputs, scaled
        return self._as_lerobot, False

    def _agrees(
        self, inputs: Inputs, scaled: bool, pictures: Pictures, row: int, dataset: int, expected: Result
    ) -> bool:
        if scaled:
            letterbox = Letterbox(self._recipe.picture_size or ())
            pictures = {
                key: letterbox(torch.from_numpy(own[None]))[0].numpy() for key, own in pictures.items()
            }
        try:
            result = self._run(inputs, self._steps, pictures, row, dataset)
        except Exception:  # whatever it is, they do not take this form
            return False
        return result.keys() == expected.keys() and all(
            _close(result[path], expected[path]) for path in result
        )

    def _cameras_reach(self) -> dict[str, list[str]]:
        reach: dict[str, list[str]] = {key: [] for key in self.inputs.cameras}
        for row in self._rows:
            pictures = _noise(self.inputs.cameras, row)
            whole = self._explained(self.inputs, self._steps, pictures, row, 0)
            for key, paths in reach.items():
                others = {other: picture for other, picture in pictures.items() if other != key}
                without = self._explained(self.inputs, self._steps, others, row, 0)
                changed = [path for path in whole if not _close(whole[path], without.get(path))]
                paths += [path for path in changed if path not in paths]
        return reach

    def _unlike_datasets(self) -> list[int]:
        """The number of one dataset for each combination of picture sizes."""
        numbers = range(len(self._data.datasets))
        return list({tuple(self._stored_shapes(number).items()): number for number in numbers}.values())

    def _stored_shapes(self, dataset: int) -> dict[str, Shape]:
        features = self._data.datasets[dataset].features
        return {key: channels_first(features[key]) for key in self._as_lerobot.cameras if key in features}

    def _explained(
        self, inputs: Inputs, steps: Sequence[Step], pictures: Pictures, row: int, dataset: int
    ) -> Result:
        """As `_run`, but a failure says what the sample held."""
        try:
            return self._run(inputs, steps, pictures, row, dataset)
        except Exception as error:
            sample = inputs.sample(self._columns, row, dataset)
            held = [f"{name} {tuple(getattr(value, 'shape', ()))}" for name, value in sample.items()]
            raise ValueError(
                f"the transforms of {self._recipe.name} fail on {self._data.datasets[dataset].name} with "
                f"{type(error).__name__}: {error}. They were given {listed(held)}"
            ) from error

    def _run(
        self, inputs: Inputs, steps: Sequence[Step], pictures: Pictures, row: int, dataset: int
    ) -> Result:
        # Transforms change their input in place, and those that draw must draw alike in every form.
        columns = {key: copy.deepcopy(values[row : row + 1]) for key, values in self._columns.items()}
        columns |= {key: np.copy(picture)[None] for key, picture in pictures.items()}
        with _seeded(row):
            return leaves(through(steps, inputs.sample(columns, 0, dataset)))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, and afterwards puts them back as they were."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    of_torch = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)


def channels_first(camera: Mapping[str, Any]) -> Shape:
    height, width, channels = camera["shape"]
    return channels, height, width


def _noise(shapes: Mapping[str, Shape], seed: int) -> Pictures:
    generator = np.random.default_rng(seed)
    pictures = {}
    for key, (channels, height, width) in shapes.items():
        pictures[key] = generator.integers(0, 256, (height, width, channels), np.uint8).transpose(2, 0, 1)
    return pictures


def _close(values: np.ndarray, expected: np.ndarray | None) -> bool:
    """Pictures may differ by one level, and other numbers by rounding."""
    if expected is None or values.shape != expected.shape or values.dtype.kind != expected.dtype.kind:
        return False
    if values.dtype == np.uint8 and values.ndim >= 3:
        return bool(np.abs(values.astype(np.int16) - expected).max() <= 1)
    if values.dtype.kind == "f":
        return np.allclose(values, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
    return np.array_equal(values, expected)
