"""Stored arrays to the tensors of a window, by CALVIN's rules.

The first functions work on any leading axes, and serve single windows, batches and rollouts alike.
The `process_*` functions give them CALVIN's signatures, for an episode dict or a single frame.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from playshards.pipeline.windows.outputs import STATE_INFO
from playshards.shard_tools.format.field_roles import has_channels_first

Episode = Mapping[str, np.ndarray]
Transforms = Mapping[str, Callable[[Any], Any]]


def image_tensor(frames: torch.Tensor, leading: int, *, depth: bool) -> torch.Tensor:
    """uint8 (..., C, H, W), or float32 depth, which has a channel axis only if it was stored with one."""
    frames = frames.float() if depth else frames.byte()
    shape = tuple(frames.shape[leading:])
    if len(shape) == 2:
        return frames if depth else frames.unsqueeze(leading)
    return frames if has_channels_first(shape) else frames.movedim(-1, leading)


def joined_state(
    raw: Sequence[torch.Tensor], transformed: Sequence[torch.Tensor], proprio_state: Mapping[str, Any] | None
) -> torch.Tensor:
    settings = proprio_state or {}
    normalize = settings.get("normalize", True)
    state = torch.cat(list(transformed if normalize else raw), dim=-1)
    if (
        normalize
        and not settings.get("normalize_robot_orientation", True)
        and "robot_orientation_idx" in settings
    ):
        columns = slice(*settings["robot_orientation_idx"])
        state[..., columns] = torch.cat(list(raw), dim=-1)[..., columns]
    if settings.get("keep_indices") is None:
        return state
    return torch.cat([state[..., slice(*span)] for span in settings["keep_indices"] or [(0, 0)]], dim=-1)


def _frames(array: np.ndarray, single: bool, seq_idx: int, window_size: int) -> torch.Tensor:
    array = array[None] if single else array
    if seq_idx or window_size:
        array = array[seq_idx : seq_idx + window_size]
    return torch.from_numpy(array if array.flags.carray else array.copy())


def _transformed(tensor: Any, name: str, transforms: Transforms | None) -> Any:
    return transforms[name](tensor) if transforms and name in transforms else tensor


def process_state(
    episode: Episode,
    observation_space: Mapping[str, Sequence[str]],
    transforms: Transforms | None,
    proprio_state: Mapping[str, Any] | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, torch.Tensor]:
    names = observation_space.get("state_obs") or ()
    if not names:
        return {"robot_obs": torch.empty(0)}
    raw = [
        _frames(np.atleast_2d(episode[name]), False, seq_idx, window_size).float().flatten(1)
        for name in names
    ]
    transformed = [_transformed(tensor.clone(), name, transforms) for name, tensor in zip(names, raw)]
    return {"robot_obs": joined_state(raw, transformed, proprio_state)}


def process_rgb(
    episode: Episode,
    observation_space: Mapping[str, Sequence[str]],
    transforms: Transforms | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, dict[str, torch.Tensor]]:
    images = {}
    for name in observation_space.get("rgb_obs") or ():
        frames = _frames(episode[name], episode[name].ndim < 4, seq_idx, window_size)
        images[name] = _transformed(image_tensor(frames, 1, depth=False), name, transforms)
    return {"rgb_obs": images}


def process_depth(
    episode: Episode,
    observation_space: Mapping[str, Sequence[str]],
    transforms: Transforms | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, dict[str, torch.Tensor]]:
    images = {}
    for name in observation_space.get("depth_obs") or ():
        shape = episode[name].shape
        single = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 2)  # (H, W, 2) is one tactile frame
        frames = _frames(episode[name], single, seq_idx, window_size)
        images[name] = _transformed(image_tensor(frames, 1, depth=True), name, transforms)
    return {"depth_obs": images}


def process_actions(
    episode: Episode,
    observation_space: Mapping[str, Sequence[str]],
    transforms: Transforms | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, torch.Tensor]:
    """As in CALVIN, taking a slice skips the `actions` transform."""
    names = observation_space["actions"]
    if len(names) != 1:
        raise ValueError(f"obs_space needs exactly one field under 'actions', not {list(names)}")
    actions = episode[names[0]]
    if transforms and "actions" in transforms and not (seq_idx or window_size):
        actions = np.asarray(transforms["actions"]((actions, episode.get("robot_obs"))))
    return {"actions": _frames(actions, False, seq_idx, window_size).float()}


def process_language(
    episode: Episode, transforms: Transforms | None, with_lang: bool
) -> dict[str, torch.Tensor]:
    if not with_lang:
        return {"lang": torch.empty(0)}
    return {"lang": _transformed(torch.tensor(episode["language"]).float(), "language", transforms)}


def get_state_info_dict(episode: Episode) -> dict[str, dict[str, torch.Tensor]]:
    """The untouched state that resets a simulator."""
    return {
        "state_info": {name: _frames(episode[name], False, 0, 0) for name in STATE_INFO if name in episode}
    }
