"""The steps from a camera's decoded frames to what LeRobot gives: size, units and augmentation."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from playshards.pipeline.lerobot.view import DatasetView, Feature, is_depth
from playshards.pipeline.transforms import Compose, Resize
from playshards.pipeline.transforms.base import Transform, WindowContext

Augment = Callable[..., torch.Tensor]
_DEPTH_CODES = 4095
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


def holds_distances(view: DatasetView, key: str) -> bool:
    """LeRobot leaves a grey picture of more than 8 bits unscaled, even if it is not marked as depth."""
    feature, stored = view.features[key], view.splits[0].fields[view.fields[key][0]]
    return is_depth(feature) or (feature["shape"][2] == 1 and stored.dtype != np.uint8)


def unit_factor(feature: Feature, unit: str) -> float:
    """From the unit that depth was recorded in. Without one, LeRobot leaves the values as they are."""
    stored = (feature.get("info") or {}).get("depth_unit")
    return 1.0 if stored in (None, unit) else 1000.0 if stored == "m" else 0.001


def distances(view: DatasetView, key: str, unit: str, frames: torch.Tensor) -> torch.Tensor:
    """Stored depth as float32 in "m" or "mm". A video holds 12-bit codes, on a scale that its info gives."""
    feature, name = view.features[key], view.fields[key][0]
    frames = frames.float() if frames.ndim != 3 else frames[:, None].float()
    info = (view.metadata.get("depth") or {}).get(name) or {}
    if not (is_depth({"info": info}) and any(entry.startswith("video.") for entry in info)):
        factor = unit_factor(feature, unit)
        return frames / 1000 if factor < 1 else frames * factor
    given = {setting: info.get(f"video.{setting}") for setting in _DEPTH_DEFAULTS}
    near, far, shift, use_log = (_DEPTH_DEFAULTS[n] if value is None else value for n, value in given.items())
    low, high = (math.log(near + shift), math.log(far + shift)) if use_log else (near, far)
    metres = frames * ((high - low) / _DEPTH_CODES) + low
    metres = (metres.exp_().sub_(shift) if use_log else metres).clamp_(near, far)
    return metres if unit == "m" else metres.mul_(1000).round_().clamp_(0, 65535)


def camera_steps(
    view: DatasetView, key: str, wanted: Feature, depth_unit: str, augment: Augment | None
) -> dict[str, Compose]:
    """By its field's name, the transform of a camera that needs one to become the feature `wanted`."""
    depth, steps = holds_distances(view, key), list[Any]()
    if wanted["shape"][:2] != view.features[key]["shape"][:2]:
        steps.append(Resize(wanted["shape"][:2], "nearest" if depth else "bilinear"))
    if depth:
        steps.append(partial(distances, view, key, depth_unit))
    elif wanted["dtype"] == "image":
        steps.append(_fractions)
    if augment and not is_depth(wanted):
        takes_generator = "generator" in inspect.signature(getattr(augment, "forward", augment)).parameters
        # A plain function among the steps makes the loader spread them over its threads, on the CPU.
        steps += [SeededAugmentation(augment), torch.Tensor.contiguous] if takes_generator else [augment]
    return {view.fields[key][0]: Compose(steps)} if steps else {}


def _fractions(frames: torch.Tensor) -> torch.Tensor:
    return frames.float().div_(255)


class SeededAugmentation(Transform):
    """Draws from the stream's seed and epoch, so that a resumed run sees the same pictures."""

    def __init__(self, augment: Augment) -> None:
        self._augment = augment

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        generators = (torch.Generator().manual_seed(key) for key in context.keys.tolist())
        return torch.stack([self._augment(frames, generator=own) for frames, own in zip(batch, generators)])
