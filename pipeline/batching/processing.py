"""A dataset's steps for the user's own arrays, with CALVIN's signatures.

Each function takes a dict that holds an episode or a single frame.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.casts import (
    check_whole_numbers,
    image_tensor,
    joined_state,
    proprio_settings,
)
from playshards.pipeline.transforms.base import (
    Transforms,
    WindowContext,
    action_keys,
    called,
    needs_state,
    on_window,
    runs_on_batches,
    transform_for,
)
from playshards.pipeline.windows.outputs import (
    PIXEL_RANGES,
    STATE_INFO,
    ObsSpace,
    check_action_fields,
    listed_fields,
)
from playshards.shard_tools.format import pixel_scales

Episode = Mapping[str, Any]  # arrays, or tensors on any device

_FLAT_DEPTH = ("depth_static", "depth_gripper")  # CALVIN's, whose frames have no channel axis


def _tensor(array: Any) -> torch.Tensor:
    if torch.is_tensor(array):
        return array
    array = np.asarray(array)
    if not array.flags.carray:  # torch shares only memory that is contiguous and writable
        array = array.copy()
    return torch.from_numpy(array)


def _sliced(frames: Any, seq_idx: int, window_size: int) -> torch.Tensor:
    """Some of the frames, or all of them if both numbers are 0."""
    if seq_idx or window_size:
        frames = frames[seq_idx : seq_idx + window_size]
    return _tensor(frames)


def _joined(parts: list[Any]) -> Any:
    """Arrays or tensors of (T, D), side by side."""
    if torch.is_tensor(parts[0]):
        return torch.cat(parts, dim=1)
    return np.concatenate(parts, axis=1)


def _has_time_axis(name: str, episode: Episode, observation_space: ObsSpace) -> bool | None:
    """What the episode's other vectors say about a field's first axis, if anything."""
    vectors = [
        *STATE_INFO,
        *listed_fields(observation_space, "state_obs"),
        *listed_fields(observation_space, "actions"),
    ]
    shapes = [np.shape(episode[other]) for other in vectors if other in episode and other != name]
    length = len(episode[name])
    if any(len(shape) > 1 and length - shape[0] in (0, 1) for shape in shapes):  # actions may be one short
        return True
    if any(len(shape) <= 1 and shape != (length,) for shape in shapes):
        return False
    return None


def _vectors(name: str, episode: Episode, observation_space: ObsSpace) -> Any:
    """A field as (T, D). One axis is a single frame, unless the other vectors show it to be time."""
    values = episode[name]
    if not torch.is_tensor(values):
        values = np.asarray(values)
    if values.ndim > 1 or (values.ndim == 1 and _has_time_axis(name, episode, observation_space)):
        return values.reshape(len(values), math.prod(values.shape[1:]))
    return values.reshape(1, -1)


def _is_one_image(name: str, episode: Episode, observation_space: ObsSpace, depth: bool) -> bool:
    """Three axes are either one frame with channels, or several frames without."""
    shape = episode[name].shape
    if len(shape) != 3:
        return len(shape) < 3
    if shape[2] in (1, 2) or (not depth and shape[2] in (3, 4, 6)):
        return True
    timed = _has_time_axis(name, episode, observation_space)
    if timed is not None:
        return not timed
    if depth:
        return shape[0] == 1 and name not in _FLAT_DEPTH
    return shape[0] in (1, 3, 9)  # DrQ stacks three colour frames as channels


def _pixel_range(name: str, frames: torch.Tensor, observation_space: ObsSpace) -> pixel_scales.PixelRange:
    """The dataset's range of a float camera. Without a dataset, these frames must show it."""
    if not frames.is_floating_point() or frames.is_meta:
        return pixel_scales.BYTES
    stated = observation_space.get(PIXEL_RANGES) or {}
    if name in stated:
        black, white = stated[name]
        return black, white
    decided = pixel_scales.decide({pixel_scales.scale_of(frames.detach().float().cpu().numpy()): 1})
    if decided is None:
        raise ValueError(
            f"it is unclear which values of {name!r} are black and white. Pass the dataset's "
            f'observation_space, or add "{PIXEL_RANGES}": {{{name!r}: [black, white]}} to yours'
        )
    return decided


def _applied(transform: Callable[[Any], Any] | None, tensor: torch.Tensor) -> torch.Tensor:
    if transform is None:
        return tensor
    return called(transform, tensor)


def _images(
    group: str,
    episode: Episode,
    observation_space: ObsSpace,
    transforms: Transforms | None,
    seq_idx: int,
    window_size: int,
) -> dict[str, dict[str, torch.Tensor]]:
    images = {}
    depth = group == "depth_obs"
    for name in listed_fields(observation_space, group):
        frames = episode[name]
        if _is_one_image(name, episode, observation_space, depth):
            frames = frames[None]
        frames = _sliced(frames, seq_idx, window_size)
        if depth:
            frames = image_tensor(frames, 1, depth=True)
        else:
            frames = image_tensor(frames, 1, depth=False, span=_pixel_range(name, frames, observation_space))
        images[name] = _applied(transform_for(transforms, name, group), frames)
    return {group: images}


def process_state(
    episode: Episode,
    observation_space: ObsSpace,
    transforms: Transforms | None,
    proprio_state: Mapping[str, Any] | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, torch.Tensor]:
    """A window's `robot_obs`: the `state_obs` fields, transformed, joined and sliced.

    Args:
        episode: Arrays or tensors by field name, each (T, D), or (D,) for a single frame.
        observation_space: The dataset's `observation_space`.
        transforms: The dataset's `transforms`, or None.
        proprio_state: The dataset's `proprio_state`, or None to keep everything.
        seq_idx: The first frame of a slice to take.
        window_size: The slice's length. If both are 0, all frames are used.

    Returns:
        `{"robot_obs": float32 (T, D)}`. A single frame has T = 1.

    Raises:
        KeyError: The episode lacks a field.

    Example:
        >>> process_state({"pose": np.zeros(15)}, {"state_obs": ["pose"]}, None, None)["robot_obs"].shape
        torch.Size([1, 15])
    """
    names = listed_fields(observation_space, "state_obs")
    if not names:
        return {"robot_obs": torch.empty(0)}
    raw = []
    transformed = []
    for name in names:
        values = _vectors(name, episode, observation_space)
        if isinstance(values, np.ndarray) and not np.can_cast(values.dtype, np.float32):
            check_whole_numbers(name, np.abs(values).max(initial=0), "state_obs")
        floats = _sliced(values, seq_idx, window_size).float()
        raw.append(floats)
        transformed.append(_applied(transform_for(transforms, name, "state_obs"), floats.clone()))
    return {"robot_obs": joined_state(raw, transformed, proprio_settings(proprio_state or {}))}


def process_rgb(
    episode: Episode,
    observation_space: ObsSpace,
    transforms: Transforms | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, dict[str, torch.Tensor]]:
    """A window's `rgb_obs`.

    `episode`, `observation_space`, `transforms`, `seq_idx` and `window_size` are as for `process_state`.

    Each camera is (T, H, W, C), (T, C, H, W) or grey (T, H, W), or a single frame without the T. Floats are
    scaled to 0..255 from the range that a dataset's `observation_space` has under "pixel_ranges". Without
    one, they count as 0..1, as -1..1 if some are negative, and as 0..255 if some are large.

    Returns:
        `{"rgb_obs": {name: uint8 (T, C, H, W)}}`, after each camera's transform.

    Example:
        >>> frame = {"top": np.zeros((48, 64, 3), np.uint8)}
        >>> process_rgb(frame, {"rgb_obs": ["top"]}, None)["rgb_obs"]["top"].shape
        torch.Size([1, 3, 48, 64])
    """
    return _images("rgb_obs", episode, observation_space, transforms, seq_idx, window_size)


def process_depth(
    episode: Episode,
    observation_space: ObsSpace,
    transforms: Transforms | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, dict[str, torch.Tensor]]:
    """A window's `depth_obs`.

    `episode`, `observation_space`, `transforms`, `seq_idx` and `window_size` are as for `process_state`.

    Each camera is (T, H, W), (T, H, W, C) or (T, C, H, W), or a single frame without the T.

    Returns:
        `{"depth_obs": {name: float32 (T, H, W) or (T, C, H, W)}}`, after each camera's transform.

    Example:
        >>> process_depth({"top": np.ones((48, 64))}, {"depth_obs": ["top"]}, None)["depth_obs"]["top"].shape
        torch.Size([1, 48, 64])
    """
    return _images("depth_obs", episode, observation_space, transforms, seq_idx, window_size)


def process_actions(
    episode: Episode,
    observation_space: ObsSpace,
    transforms: Transforms | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, torch.Tensor]:
    """A window's `actions`.

    `episode`, `observation_space`, `transforms`, `seq_idx` and `window_size` are as for `process_state`.

    As in CALVIN, taking a slice skips a callable under "actions" that needs the pair `(actions, robot_obs)`.

    Returns:
        `{"actions": float32 (T, A)}`, or (A,) for a single frame of a single field.

    Raises:
        ValueError: `observation_space` has no action, or several.

    Example:
        >>> process_actions({"action": np.zeros((20, 7))}, {"actions": ["action"]}, None)["actions"].shape
        torch.Size([20, 7])
    """
    names = listed_fields(observation_space, "actions")
    check_action_fields(names)
    transforms = transforms or {}
    stored = episode[names[0]]
    if len(names) > 1:
        stored = _joined([_vectors(name, episode, observation_space) for name in names])
    state = None
    if state_names := [name for name in listed_fields(observation_space, "state_obs") if name in episode]:
        state = _joined([_vectors(name, episode, observation_space) for name in state_names])

    actions = _sliced(stored, seq_idx, window_size).float()
    for key in action_keys(transforms, names):
        transform = transforms[key]
        takes_pair = key == "actions" and not runs_on_batches(transform)
        if takes_pair and (seq_idx or window_size):
            continue
        given = (stored, episode.get("robot_obs", state)) if takes_pair else actions
        if needs_state(transform) and state is not None:
            context = WindowContext.fresh(len(actions), state[seq_idx : seq_idx + 1])
            actions = on_window(transform, given, context)
        else:
            actions = called(transform, given)
        if takes_pair:
            actions = _tensor(actions).float()
    return {"actions": actions}


def process_language(
    episode: Episode, transforms: Transforms | None, with_lang: bool
) -> dict[str, torch.Tensor]:
    """A window's `lang`.

    Args:
        episode: It has the sentence's embedding, (D,), under "language".
        transforms: The dataset's `transforms`, or None.
        with_lang: If false, the episode is not read and the result is empty.

    Returns:
        `{"lang": float32 (D,)}`, after the transform under "language".

    Example:
        >>> process_language({"language": np.ones(384)}, None, True)["lang"].shape
        torch.Size([384])
    """
    if not with_lang:
        return {"lang": torch.empty(0)}
    embedding = _tensor(episode["language"]).clone()
    return {"lang": _applied((transforms or {}).get("language"), embedding.float())}


def get_state_info_dict(episode: Episode) -> dict[str, dict[str, torch.Tensor]]:
    """A window's `state_info`, which resets a simulator.

    Returns:
        `{"state_info": ...}` with the episode's `robot_obs` and `scene_obs`, where it has them, as tensors of
        the same shape and dtype.

    Example:
        >>> get_state_info_dict({"robot_obs": np.zeros(15)})["state_info"]["robot_obs"].dtype
        torch.float64
    """
    return {"state_info": {name: _tensor(episode[name]) for name in STATE_INFO if name in episode}}
