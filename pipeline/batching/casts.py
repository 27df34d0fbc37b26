"""Stored values to a window's dtypes and axes, by CALVIN's rules.

These functions work on any leading axes, so they serve single windows, batches and rollouts alike.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from playshards.pipeline.windows.outputs import Outputs
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.field_roles import has_channels_first
from playshards.shard_tools.format.pixel_scales import BYTES, PixelRange
from playshards.shard_tools.format.split import Split

_PROPRIO_KEYS = ("keep_indices", "robot_orientation_idx", "normalize", "normalize_robot_orientation")
_SAMPLED_FRAMES = 32
_FLOAT32_WHOLE_NUMBERS = 1 << 24


def image_tensor(
    frames: torch.Tensor, leading: int, *, depth: bool, span: PixelRange = BYTES
) -> torch.Tensor:
    """uint8 (..., C, H, W), or float32 depth, which has a channel axis only if it was stored with one.

    `leading` axes come before each frame's own, and `span` has the values of black and white in floats.
    """
    frames = frames.float() if depth else _pixel_bytes(frames, span)
    shape = tuple(frames.shape[leading:])
    if len(shape) == 2:
        return frames if depth else frames.unsqueeze(leading)
    if has_channels_first(shape):
        return frames
    return frames.movedim(-1, leading)


def _pixel_bytes(frames: torch.Tensor, span: PixelRange) -> torch.Tensor:
    if not frames.is_floating_point():
        return frames.byte()
    black, white = span
    if (black, white) == BYTES:
        if frames.dtype == torch.float16:  # torch 1.13 cannot clamp these on the CPU
            frames = frames.float()
        return frames.clamp(0, 255).byte()  # CALVIN's cast, which rounds down
    return (frames.float() - black).mul_(255 / (white - black)).round_().clamp_(0, 255).byte()


def pixel_ranges(split: Split, outputs: Outputs, stated: Mapping[str, Any]) -> dict[str, PixelRange]:
    """Black and white of each float camera: as stated, or else as the split says."""
    found = {}
    for output in outputs.images["rgb_obs"]:
        if split.fields[output.field].dtype.kind == "f":
            black, white = stated.get(output.name) or split.meaning.pixel_range(output.field)
            if not black < white:
                raise ValueError(
                    f"the pixel range of {output.name!r} must be [black, white], with black lower"
                )
            found[output.name] = (float(black), float(white))
    if unknown := [repr(name) for name in stated if name not in split.fields and name not in found]:
        raise ValueError(f"pixel_ranges has {listed(unknown)}, but the float cameras are {listed(found)}")
    return found


def check_casts(split: Split, outputs: Outputs) -> None:
    """Refuse a camera of whole numbers that are no bytes, and warn of numbers that float32 cannot hold."""
    for name in dict.fromkeys(output.field for output in outputs.images["rgb_obs"]):
        dtype = split.fields[name].dtype
        if dtype.kind == "f" or np.can_cast(dtype, np.uint8):
            continue
        lowest, highest = _extremes(split, name)
        if lowest < 0 or highest > 255:
            raise ShardError(
                f"{name!r} holds values from {lowest:g} to {highest:g}, which do not fit rgb_obs's uint8. "
                'List it under obs_space["extra"] to get it as stored'
            )
    for group in ("depth_obs", "state_obs", "actions"):
        for name in outputs.names[group]:
            if not np.can_cast(split.fields[name].dtype, np.float32):
                lowest, highest = _extremes(split, name)
                check_whole_numbers(name, max(-lowest, highest), group)


def check_whole_numbers(name: str, largest: float, group: str) -> None:
    if largest > _FLOAT32_WHOLE_NUMBERS:
        warnings.warn(
            f"{name!r} reaches {largest:g}, and {group} casts it to float32, which loses whole numbers. "
            'List it under obs_space["extra"] to get it as stored',
            stacklevel=2,
        )


def _extremes(split: Split, name: str) -> tuple[float, float]:
    """The least and greatest finite value, or 0: of all frames for a vector, and of a sample for an image."""
    if name in split.moments:
        moments = split.moments[name]
        return _finite_extremes(np.array([moments.min, moments.max]))
    spans = ranges.subtract(split.clips.ranges, split.excluded(name))
    sample = spans[:: max(1, len(spans) // _SAMPLED_FRAMES)].sum(axis=1) // 2
    return _finite_extremes(np.array([_finite_extremes(split.read(name, frame)) for frame in sample]))


def _finite_extremes(values: np.ndarray) -> tuple[float, float]:
    finite = np.isfinite(values)
    return float(values.real.min(initial=0, where=finite)), float(values.real.max(initial=0, where=finite))


def proprio_settings(proprio_state: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, checked, in a plain dict. A DictConfig is too slow to look at for every batch."""
    # CALVIN's models read n_state_obs from the same configuration.
    if unknown := [repr(key) for key in proprio_state if key not in (*_PROPRIO_KEYS, "n_state_obs")]:
        raise ValueError(f"proprio_state has {listed(unknown)}, but can only have {listed(_PROPRIO_KEYS)}")
    settings = {
        key: np.array(proprio_state[key], dtype=object).tolist()
        for key in _PROPRIO_KEYS
        if proprio_state.get(key) is not None
    }
    if _exempts_orientation(settings) and "robot_orientation_idx" not in settings:
        raise ValueError(
            "normalize_robot_orientation=False needs robot_orientation_idx, which gives the columns"
        )
    return settings


def _exempts_orientation(settings: Mapping[str, Any]) -> bool:
    return settings.get("normalize", True) and not settings.get("normalize_robot_orientation", True)


def joined_state(
    raw: Sequence[torch.Tensor], transformed: Sequence[torch.Tensor], settings: Mapping[str, Any]
) -> torch.Tensor:
    """`robot_obs` from the state's fields before and after their transforms, by `proprio_settings`."""
    normalize = settings.get("normalize", True)
    state = torch.cat(list(transformed if normalize else raw), dim=-1)
    if _exempts_orientation(settings):
        columns = slice(*settings["robot_orientation_idx"])
        state[..., columns] = torch.cat(list(raw), dim=-1)[..., columns]
    if "keep_indices" not in settings:
        return state
    kept = [state[..., slice(*span)] for span in settings["keep_indices"]]
    return torch.cat(kept or [state[..., :0]], dim=-1)
