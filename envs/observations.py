"""A simulator's observations as a dataset's tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.processing import process_depth, process_rgb, process_state

STEPS_PER_SECOND = 30  # of CALVIN's simulator and of the play table
_GROUPS = ("rgb_obs", "depth_obs", "state_obs")


def observed_fields(dataset: Any) -> dict[str, Any]:
    """The part of a dataset's observation space that a simulator's observations are processed with."""
    space = dataset.observation_space
    fields = {group: list(space.get(group) or ()) for group in _GROUPS}
    return {**fields, "pixel_ranges": space.get("pixel_ranges", {})}


def has_relative_actions(dataset: Any) -> bool:
    fields = dataset.observation_space["actions"]
    return "rel_actions" in fields or bool(getattr(dataset, "relative_actions", False))


def require_the_simulators_rate(dataset: Any) -> None:
    fps = getattr(dataset, "fps", None)
    if fps is not None and fps != STEPS_PER_SECOND:
        raise ValueError(
            f"The dataset has {fps:g} steps a second, but the simulator takes {STEPS_PER_SECOND}, so the "
            "policy's actions would run at the wrong speed. Give a dataset without fps=, and let the policy "
            f"return actions for {STEPS_PER_SECOND} steps a second."
        )


def scenes_holding(scenes: Mapping[str, Any], frames: Any) -> list[str]:
    """The names of the scenes that hold any of these frame ids."""
    ids = np.asarray(frames)
    return sorted(name for name, (first, last) in scenes.items() if np.any((first <= ids) & (ids <= last)))


def as_window(
    obs: Mapping[str, Any], fields: dict[str, Any], transforms: Any, proprio_state: Any, device: Any
) -> dict[str, Any]:
    """Run a dataset's processing on one frame, and add a batch axis."""
    _require_fields(obs, fields)
    rgb = process_rgb(_one_frame_long(obs.get("rgb_obs", {})), fields, transforms)["rgb_obs"]
    depth = process_depth(_one_frame_long(obs.get("depth_obs", {})), fields, transforms)["depth_obs"]
    state = process_state(obs, fields, transforms, proprio_state)["robot_obs"]
    return {
        "rgb_obs": {name: image.to(device).unsqueeze(0) for name, image in rgb.items()},
        "depth_obs": {name: image.to(device).unsqueeze(0) for name, image in depth.items()},
        "robot_obs": state.to(device).unsqueeze(0),
        "robot_obs_raw": torch.from_numpy(np.array(obs["robot_obs"])).to(device),
    }


def joined(values: list[Any], batched: bool = True) -> Any:
    """Observations as one batch. A window's tensors have a batch axis already, except robot_obs_raw."""
    first = values[0]
    if isinstance(first, dict):
        return {key: joined([value[key] for value in values], key != "robot_obs_raw") for key in first}
    if isinstance(first, torch.Tensor):
        if batched:
            return torch.cat(values)
        return torch.stack(values)
    return np.stack(values)


def _one_frame_long(images: Mapping[str, Any]) -> dict[str, Any]:
    """With a time axis, so that an image of three axes is not taken for a window of grey ones."""
    return {**images, **{name: image[None] for name, image in images.items() if image.ndim == 3}}


def _require_fields(obs: Mapping[str, Any], fields: dict[str, Any]) -> None:
    for group in _GROUPS:
        present = obs if group == "state_obs" else obs.get(group, {})
        for name in fields[group]:
            if name not in present:
                raise ValueError(
                    f"The dataset reads {name}, but the simulator gives only {list(present)}. "
                    "Turn its camera on, or take it out of the dataset's obs_space."
                )
