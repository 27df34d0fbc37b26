"""The steps from a camera's decoded frames to what LeRobot gives: size, units and augmentation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from playshards.pipeline.training.data import TrainingData
from playshards.pipeline.training.features import Feature, is_depth
from playshards.pipeline.training.keyed_dataset import KeyedDataset
from playshards.pipeline.transforms import Letterbox, Resize
from playshards.pipeline.transforms.base import Transform, WindowContext

Augment = Callable[..., torch.Tensor]
_DEPTH_CODES = 4095
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_MILLIMETRES = 1000


def holds_distances(dataset: KeyedDataset, key: str) -> bool:
    """LeRobot leaves a grey picture of more than 8 bits unscaled, even if it is not marked as depth."""
    feature = dataset.features[key]
    field = dataset.splits[0].fields[dataset.fields[key][0]]
    return is_depth(feature) or (feature["shape"][2] == 1 and field.dtype != np.uint8)


def in_unit(values: Any, feature: Feature, unit: str) -> Any:
    """Depth in "m" or "mm". If the unit that it was recorded in is unknown, LeRobot leaves it as it is."""
    recorded = (feature.get("info") or {}).get("depth_unit")
    if recorded in (None, unit):
        return values
    if recorded == "m":
        return values * _MILLIMETRES
    return values / _MILLIMETRES


def distances(dataset: KeyedDataset, key: str, unit: str, frames: torch.Tensor) -> torch.Tensor:
    """Stored depth as float32 in "m" or "mm", with an axis for its one channel."""
    frames = frames.float()
    if frames.ndim == 3:
        frames = frames[:, None]
    depths = dataset.splits[0].metadata.get("depth") or {}
    info = depths.get(dataset.fields[key][0]) or {}
    is_video = is_depth({"info": info}) and any(name.startswith("video.") for name in info)
    if not is_video:
        return in_unit(frames, dataset.features[key], unit)
    metres = _decoded_metres(frames, info)
    if unit == "m":
        return metres
    return metres.mul_(_MILLIMETRES).round_().clamp_(0, 65535)


def _decoded_metres(codes: torch.Tensor, info: dict[str, Any]) -> torch.Tensor:
    """A video holds depth as 12-bit codes, on a linear or logarithmic scale that its info gives."""
    settings = dict(_DEPTH_DEFAULTS)
    for name in settings:
        if info.get(f"video.{name}") is not None:
            settings[name] = info[f"video.{name}"]
    near, far, shift, use_log = settings.values()
    if not use_log:
        return (codes * ((far - near) / _DEPTH_CODES) + near).clamp_(near, far)
    low = math.log(near + shift)
    high = math.log(far + shift)
    logarithms = codes * ((high - low) / _DEPTH_CODES) + low
    return logarithms.exp_().sub_(shift).clamp_(near, far)


def camera_steps(
    data: TrainingData, dataset: KeyedDataset, key: str, depth_unit: str, augment: Augment | None
) -> list[Any]:
    """The steps that make a dataset's camera the feature that the data has under its key."""
    steps: list[Any] = []
    wanted = data.features[key]
    is_distance = holds_distances(dataset, key)
    # We decode video upright, but LeRobot ignores a rotation tag, and so does the camera on the robot.
    if turns := dataset.video(key).get("degrees", 0) // 90:
        steps.append(partial(torch.rot90, k=-turns, dims=(-2, -1)))
    size = wanted["shape"][:2]
    has_size = size == dataset.features[key]["shape"][:2]
    if not has_size and data.letterbox:
        steps.append(Letterbox(size))
    elif not has_size:
        steps.append(Resize(size, "nearest" if is_distance else "bilinear"))
    if is_distance:
        steps.append(partial(distances, dataset, key, depth_unit))
    elif wanted["dtype"] == "image":
        steps.append(_Fractions())
    if augment and not is_depth(wanted):
        steps.append(augment)
    return steps


class _Fractions(Transform):
    """From bytes to 0..1, with the division by which LeRobot gets the same bits."""

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        return batch.float().div_(255)
