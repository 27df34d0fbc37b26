"""What a field is for, judged by its name and shape, where the user has not said."""

from collections.abc import Mapping

import numpy as np

from playshards.shard_tools.fields import Field

_ACTION_FIELDS = ("rel_actions", "actions", "action")


def default_obs_space(fields: Mapping[str, Field]) -> dict[str, list[str]]:
    images = {name: field for name, field in fields.items() if len(field.shape) in (2, 3)}
    depth = [name for name in images if "depth" in name]
    colour = [
        name
        for name, f in images.items()
        if name.startswith("rgb") or (f.dtype == np.uint8 and len(f.shape) == 3)
    ]
    return {
        "rgb_obs": [name for name in colour if name not in depth],
        "depth_obs": depth,
        "state_obs": [name for name in ("robot_obs", "state") if name in fields][:1],
        "actions": [name for name in _ACTION_FIELDS if name in fields][:1],
    }


def is_relative(action_field: str) -> bool:
    return action_field == "rel_actions"


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image of three axes is (C, H, W). Cameras have few channels, and far more columns."""
    return shape[2] not in (1, 2, 3, 4, 6) and shape[0] < shape[2]


def channels_last(frames: np.ndarray) -> np.ndarray:
    """Frames of any image field as (T, H, W, C)."""
    if frames.ndim == 3:
        return frames[..., None]
    return np.moveaxis(frames, 1, 3) if has_channels_first(frames.shape[1:]) else frames
