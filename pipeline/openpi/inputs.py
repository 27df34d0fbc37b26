"""The samples that go into a configuration's transforms: which keys they have, and in what form."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from playshards.pipeline.loading.loader import WindowLoader
from playshards.pipeline.openpi.recipe import Recipe, Sample
from playshards.pipeline.training.cameras import holds_distances
from playshards.pipeline.training.data import TrainingData
from playshards.pipeline.training.keys import ACTION, COUNTERS, STATE
from playshards.pipeline.training.messages import say
from playshards.pipeline.training.samples import Samples
from playshards.pipeline.training.translation import Batch, Translation
from playshards.shard_tools.errors import listed

Shape = tuple[int, ...]
_CAMERA_PREFIX = "observation.images."
_RENAME = "or list the data in a mixture's file with `rename`"


def sources_of(recipe: Recipe, data: TrainingData) -> dict[str, str]:
    """For each key that the configuration's transforms get, the key of our batches that fills it."""
    offered = _offered_keys(data)
    for name in recipe.chunk_keys:
        if offered.get(name) not in data.features or offered[name] in data.camera_keys:
            raise ValueError(
                f"{recipe.name} has {name!r} in its action_sequence_keys, but the data has no such vector. "
                f"It has {listed(data.features)}. Change the configuration, {_RENAME}"
            )
        offered[f"{name}_is_pad"] = f"{offered[name]}_is_pad"
    if recipe.prompt_from_task:
        offered["prompt"] = "task"

    sources = offered
    if recipe.keys is not None:
        if absent := [name for name in recipe.keys if name not in offered]:
            hint = f"Change its repack_transforms, {_RENAME}"
            if "prompt" in absent:
                hint = "For a prompt, set prompt_from_task=True in its base_config"
            raise ValueError(
                f"{recipe.name} reads {listed(absent)}, but the data has only {listed(data.features)}. {hint}"
            )
        sources = {name: offered[name] for name in (*recipe.keys, *recipe.chunk_keys)}
        _check_each_dataset(recipe, data, sources)
    if sources.get("prompt") == "task":
        _check_prompts(recipe, data)
    return sources


def _offered_keys(data: TrainingData) -> dict[str, str]:
    """A key answers to its own name, to openpi's usual name for it, and to that of its stored field."""
    offered = {}
    depths = set()
    for dataset in data.datasets:
        for key, fields in dataset.fields.items():
            if len(fields) == 1:
                offered[fields[0]] = key
            if key in data.camera_keys and holds_distances(dataset, key):
                depths.add(key)
    offered |= {key.removeprefix(_CAMERA_PREFIX): key for key in data.camera_keys}
    offered |= {"state": STATE, "actions": ACTION}
    offered |= {key: key for key in data.features}
    offered = {name: key for name, key in offered.items() if key in data.features and key not in depths}
    return offered | {"task": "task"}


def _check_each_dataset(recipe: Recipe, data: TrainingData, sources: Mapping[str, str]) -> None:
    """A dataset of a mixture may lack some of the cameras, but nothing else."""
    cameras = [key for key in sources.values() if key in data.camera_keys]
    for dataset in data.datasets:
        absent = []
        for name, key in sources.items():
            if key in dataset.features or key in COUNTERS or key not in data.features:
                continue
            if key not in cameras or _CAMERA_PREFIX + key in dataset.features:
                absent.append(name)
        if not any(key in dataset.features for key in cameras):
            absent += cameras
        if absent:
            raise ValueError(
                f"{recipe.name} reads {listed(absent)}, but {dataset.name} has only "
                f"{listed(dataset.features)}. Give its entry a `rename`"
            )


def _check_prompts(recipe: Recipe, data: TrainingData) -> None:
    if not any(data.tasks):
        raise ValueError(
            f"{recipe.name} takes its prompts from the data, which has no sentences. "
            "Add some with `playshards annotate`, or give the configuration a default_prompt instead"
        )
    if "" in data.tasks:
        say("some frames have no sentence, so their prompt is empty")


@dataclass(frozen=True)
class Inputs:
    """Cuts batches with LeRobot's keys into the samples that a configuration's transforms take.

    Attributes:
        sources: What `sources_of` gave.
        widths: For each dataset, the columns that its robot has of the vectors that a mixture pads.
        cameras: The (channels, height, width) of each camera. One that a batch lacks is black.
        as_tensors: Whether values are torch's and pictures float32 in 0..1, as LeRobot gives them.
            Otherwise they are NumPy's and uint8, as a served policy gets them, which is much quicker.
    """

    sources: Mapping[str, str]
    widths: list[dict[str, int]]
    cameras: Mapping[str, Shape]
    as_tensors: bool

    def columns(self, batch: Batch) -> dict[str, Any]:
        """Of a batch, the keys that samples are made of, with arrays in place of tensors."""
        columns = {}
        for key in batch.keys() & self.sources.values():
            columns[key] = batch[key]
            if isinstance(batch[key], torch.Tensor):
                columns[key] = batch[key].numpy()
        return columns

    def sample(self, columns: Mapping[str, Any], row: int, dataset: int) -> Sample:
        """One row of `columns`, which is from the dataset with this number. It shares their memory."""
        widths = self.widths[dataset]
        sample = {}
        for name, key in self.sources.items():
            if key not in columns:
                sample[name] = self._black[key]
            elif key in widths:
                sample[name] = self._in_form(key, columns[key][row, ..., : widths[key]])
            else:
                sample[name] = self._in_form(key, columns[key][row])
        return sample

    @cached_property
    def _black(self) -> dict[str, Any]:
        black = {}
        for key, (channels, height, width) in self.cameras.items():
            picture = np.zeros((height, width, channels), np.uint8)  # laid out as decoded frames are
            black[key] = self._in_form(key, picture.transpose(2, 0, 1))
        return black

    def _in_form(self, key: str, value: Any) -> Any:
        if not self.as_tensors or isinstance(value, str | list):
            return value
        if key in self.cameras:
            return torch.as_tensor(value).float().div_(255)
        return torch.as_tensor(value)


def loader_for_all(samples: Samples, batch_size: int) -> WindowLoader:
    """Shuffled batches with LeRobot's keys, the same in every process and whatever the run's seed."""
    translate = Translation(samples, None)
    return WindowLoader(samples.windows, batch_size, threads=0, rank=0, world_size=1, on_batch=translate)


def dataset_numbers(batch: Batch) -> list[int]:
    """The dataset that each of a batch's samples is from."""
    if "dataset_index" in batch:
        return batch["dataset_index"].tolist()
    return [0] * len(batch["task"])
