"""Stored arrays to the tensors of a window, by CALVIN's rules.

The first functions work on any leading axes, and serve single windows, batches and rollouts alike.
What their casts would do to a field's values is judged once, when a dataset opens.
The `process_*` functions give them CALVIN's signatures, for an episode dict or a single frame.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from playshards.pipeline.transforms.base import (
    Transforms,
    WindowContext,
    action_keys,
    needs_state,
    on_window,
    runs_on_batches,
    transform_for,
)
from playshards.pipeline.windows.outputs import STATE_INFO, Outputs, check_action_fields
from playshards.shard_tools import ranges
from playshards.shard_tools.format.field_roles import has_channels_first
from playshards.shard_tools.format.split import Split

Episode = Mapping[str, Any]  # arrays, or tensors on any device
ObsSpace = Mapping[str, Sequence[str]]
PixelRange = tuple[int, int]  # the stored values of black and of white

PROPRIO_KEYS = ("keep_indices", "robot_orientation_idx", "normalize", "normalize_robot_orientation")
BYTES: PixelRange = (0, 255)

_SAMPLED_FRAMES = 32
_FLOAT32_WHOLE_NUMBERS = 1 << 24
_FLAT_DEPTH = ("depth_static", "depth_gripper")  # CALVIN's, whose frames have no channel axis


def image_tensor(
    frames: torch.Tensor, leading: int, *, depth: bool, span: PixelRange | None = None
) -> torch.Tensor:
    """uint8 (..., C, H, W), or float32 depth, which has a channel axis only if it was stored with one.

    `span` is the range of a float camera. Without it, these frames decide.
    """
    frames = frames.float() if depth else _pixel_bytes(frames, span)
    shape = tuple(frames.shape[leading:])
    if len(shape) == 2:
        return frames if depth else frames.unsqueeze(leading)
    return frames if has_channels_first(shape) else frames.movedim(-1, leading)


def _pixel_bytes(frames: torch.Tensor, span: PixelRange | None) -> torch.Tensor:
    if span is None and frames.is_floating_point() and frames.numel() and not frames.is_meta:
        span = pixel_range(*map(float, frames.nan_to_num().float().aminmax()))
    if span is None or span == BYTES:
        return frames.byte()
    black, white = span
    return (frames.float() - black).mul_(255 / (white - black)).round_().clamp_(0, 255).byte()


def pixel_range(lowest: float, highest: float) -> PixelRange:
    """Floats that stay below 2 would be cast to black, so they must be on another scale."""
    if not highest < 2 or lowest <= -2:
        return BYTES
    return (-1, 1) if lowest < -0.5 else (0, 1)


def check_casts(split: Split, outputs: Outputs) -> dict[str, PixelRange]:
    """Warn of casts that lose values, and find the range of each float camera that is not blank."""
    found = {}
    for name in dict.fromkeys(output.field for output in outputs.images["rgb_obs"]):
        dtype = split.fields[name].dtype
        if np.can_cast(dtype, np.uint8):
            continue
        lowest, highest = _extremes(split, name)
        span = pixel_range(lowest, highest) if dtype.kind == "f" else BYTES
        if lowest or highest:
            found[name] = span
        if span == BYTES and (lowest <= -1 or highest >= 256):
            _warn(name, f"holds values from {lowest:g} to {highest:g}, which do not fit rgb_obs's uint8")
    for group in ("depth_obs", "state_obs", "actions"):
        for name in outputs.names[group]:
            if not np.can_cast(split.fields[name].dtype, np.float32):
                check_whole_numbers(name, max(map(abs, _extremes(split, name))), group)
    return found


def check_whole_numbers(name: str, largest: float, group: str) -> None:
    if largest > _FLOAT32_WHOLE_NUMBERS:
        _warn(name, f"reaches {largest:g}, and {group} casts it to float32, which loses whole numbers there")


def _warn(name: str, loss: str) -> None:
    warnings.warn(f'{name!r} {loss}. List it under obs_space["extra"] to get it as stored', stacklevel=2)


def _extremes(split: Split, name: str) -> tuple[float, float]:
    """The least and greatest finite value: of all frames for a vector, and of a sample for an image."""
    if name in split.statistics:
        values = np.array([split.statistics[name][bound] for bound in ("min", "max")])
        return _finite_extremes(values)
    ids = ranges.frame_ids(split.clips.ranges)
    if split.fields[name].short:
        ids = np.setdiff1d(ids, split.episodes[:, 1])
    sample = ids[:: max(1, len(ids) // _SAMPLED_FRAMES)]
    return _finite_extremes(np.array([_finite_extremes(split.read(name, frame)) for frame in sample]))


def _finite_extremes(values: np.ndarray) -> tuple[float, float]:
    values, finite = values.real, np.isfinite(values)
    return float(values.min(initial=0, where=finite)), float(values.max(initial=0, where=finite))


def plain_settings(proprio_state: Mapping[str, Any]) -> dict[str, Any]:
    """A DictConfig takes microseconds per look-up, too slow for every batch."""
    given = {name: proprio_state[name] for name in PROPRIO_KEYS if proprio_state.get(name) is not None}
    return {name: np.array(value, dtype=object).tolist() for name, value in given.items()}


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


def _frames(array: Any, single: bool, seq_idx: int, window_size: int) -> torch.Tensor:
    array = array[None] if single else array
    if seq_idx or window_size:
        array = array[seq_idx : seq_idx + window_size]
    return (
        array if torch.is_tensor(array) else torch.from_numpy(array if array.flags.carray else array.copy())
    )


def _has_time_axis(name: str, episode: Episode, observation_space: ObsSpace) -> bool | None:
    """What the episode's other vectors say about a field's first axis, if anything."""
    names = [
        *STATE_INFO,
        *(observation_space.get("state_obs") or ()),
        *(observation_space.get("actions") or ()),
    ]
    shapes = [np.shape(episode[other]) for other in names if other in episode and other != name]
    length = len(episode[name])
    if any(len(shape) > 1 and length - shape[0] in (0, 1) for shape in shapes):  # actions may be one short
        return True
    return False if any(len(shape) <= 1 and shape != (length,) for shape in shapes) else None


def _vectors(name: str, episode: Episode, observation_space: ObsSpace) -> Any:
    """A field as (T, D). One axis is a single frame, unless the other vectors show it to be time."""
    values = episode[name] if torch.is_tensor(episode[name]) else np.asarray(episode[name])
    timed = values.ndim > 1 or (values.ndim == 1 and _has_time_axis(name, episode, observation_space))
    return values.reshape(len(values), math.prod(values.shape[1:])) if timed else values.reshape(1, -1)


def _is_one_image(name: str, episode: Episode, observation_space: ObsSpace, depth: bool) -> bool:
    """Three axes are either one frame with channels, or several frames without."""
    shape = episode[name].shape
    if len(shape) != 3:
        return len(shape) < 3
    if shape[2] in ((1, 2) if depth else (1, 2, 3, 4, 6)):
        return True
    if (timed := _has_time_axis(name, episode, observation_space)) is not None:
        return not timed
    if depth:
        return shape[0] == 1 and name not in _FLAT_DEPTH
    return shape[0] in (1, 3, 9)  # DrQ stacks three colour frames as channels


def _applied(transform: Callable[[Any], Any] | None, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if transform is None else transform(tensor)


def _images(
    group: str, episode: Episode, observation_space: ObsSpace, transforms: Transforms | None, *cut: int
) -> dict[str, dict[str, torch.Tensor]]:
    images, depth = {}, group == "depth_obs"
    for name in observation_space.get(group) or ():
        frames = _frames(episode[name], _is_one_image(name, episode, observation_space, depth), *cut)
        images[name] = _applied(transform_for(transforms, name, group), image_tensor(frames, 1, depth=depth))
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
    names, raw = observation_space.get("state_obs") or (), []
    if not names:
        return {"robot_obs": torch.empty(0)}
    for name in names:
        values = _vectors(name, episode, observation_space)
        if isinstance(values, np.ndarray) and not np.can_cast(values.dtype, np.float32):
            check_whole_numbers(name, np.abs(values).max(initial=0), "state_obs")
        raw.append(_frames(values, False, seq_idx, window_size).float())
    transformed = [
        _applied(transform_for(transforms, name, "state_obs"), tensor.clone())
        for name, tensor in zip(names, raw)
    ]
    return {"robot_obs": joined_state(raw, transformed, proprio_state)}


def process_rgb(
    episode: Episode,
    observation_space: ObsSpace,
    transforms: Transforms | None,
    seq_idx: int = 0,
    window_size: int = 0,
) -> dict[str, dict[str, torch.Tensor]]:
    """A window's `rgb_obs`.

    `episode`, `observation_space`, `transforms`, `seq_idx` and `window_size` are as for `process_state`.

    Each camera is (T, H, W, C), (T, C, H, W) or grey (T, H, W), or a single frame without the T. Floats that
    all lie below 2 are scaled to 0..255.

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
    names, transforms = observation_space["actions"], transforms or {}
    check_action_fields(names)
    stored = episode[names[0]]
    if len(names) > 1:
        parts = [_vectors(name, episode, observation_space) for name in names]
        stored = torch.cat(parts, dim=1) if torch.is_tensor(stored) else np.concatenate(parts, axis=1)
    actions = _frames(stored, False, seq_idx, window_size).float()
    held = [name for name in observation_space.get("state_obs") or () if name in episode]
    state = [_vectors(name, episode, observation_space) for name in held]
    joined = (torch.cat if torch.is_tensor(state[0]) else np.concatenate)(state, 1) if state else None
    for key in action_keys(transforms, names):
        transform, paired = transforms[key], key == "actions" and not runs_on_batches(transforms[key])
        if paired and (seq_idx or window_size):
            continue
        given = (stored, episode.get("robot_obs", joined)) if paired else actions
        if needs_state(transform) and joined is not None:
            result = on_window(transform, given, WindowContext.fresh(len(actions), joined[seq_idx:][:1]))
        else:
            result = transform(given)
        actions = (
            _frames(result if torch.is_tensor(result) else np.asarray(result), False, 0, 0).float()
            if paired
            else result
        )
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
    given = episode["language"]
    embedding = given.clone() if torch.is_tensor(given) else torch.tensor(given)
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
    return {
        "state_info": {name: _frames(episode[name], False, 0, 0) for name in STATE_INFO if name in episode}
    }
