"""Normalise a YARR-style agent's inputs and summarise them, as PerAct's agent of the same name does."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

try:
    # YARR's log writer dispatches on its own classes. The unrelated `yarr` on PyPI has no such module.
    from yarr.agents.agent import HistogramSummary, ImageSummary, ScalarSummary
except ImportError:

    @dataclass
    class Summary:
        name: str
        value: Any

    class ScalarSummary(Summary):  # type: ignore[no-redef]
        """One number."""

    class HistogramSummary(Summary):  # type: ignore[no-redef]
        """A tensor whose values are binned."""

    class ImageSummary(Summary):  # type: ignore[no-redef]
        """A batch of images."""


NORM_TYPES = ("zero_mean", "imagenet")


class PreprocessAgent:
    """Hands a YARR-style agent float32 inputs, and summarises them. The caller's dicts are never modified.

    `build`, `reset`, `act_summaries`, `load_weights` and `save_weights` pass through.

    Args:
        pose_agent: The agent to wrap.
        norm_rgb: Whether values under keys that contain "rgb" are rescaled.
        norm_type: "zero_mean" maps 0..255 to -1..1. "imagenet" maps it to 0..1 and, despite its name,
            subtracts no mean.

    Raises:
        ValueError: `norm_type` is neither.
        TypeError: An input is not numeric.

    Example:
        result = PreprocessAgent(agent).act(0, {"front_rgb": image, "low_dim_state": state})
    """

    def __init__(self, pose_agent: Any, norm_rgb: bool = True, norm_type: str = "zero_mean") -> None:
        if norm_type not in NORM_TYPES:
            raise ValueError(f"norm_type must be one of {NORM_TYPES}, got {norm_type!r}")
        if not norm_rgb and norm_type != "zero_mean":
            warnings.warn(f"norm_type={norm_type!r} has no effect unless norm_rgb is true.", stacklevel=2)
        self._pose_agent = pose_agent
        self._norm_rgb = norm_rgb
        self._norm_type = norm_type
        self._replay_sample: dict[str, torch.Tensor] = {}

    def build(self, training: bool, device: torch.device | None = None) -> Any:
        return self._pose_agent.build(training, device)

    def update(self, step: int, replay_sample: Mapping[str, Any]) -> Any:
        """Drop axis 1 where it has length 1 and is not the last, normalise, and call the inner agent."""
        sample = self._normalised(replay_sample)
        for key, value in sample.items():
            if value.ndim > 2 and value.shape[1] == 1:
                sample[key] = value[:, 0]
        self._replay_sample = dict(sample)
        return self._pose_agent.update(step, sample)

    def act(self, step: int, observation: Mapping[str, Any], deterministic: bool = False) -> Any:
        """Normalise, call the inner agent, and mark its result as no demonstration."""
        result = self._pose_agent.act(step, self._normalised(observation), deterministic)
        result.replay_elements["demo"] = False
        return result

    def update_summaries(self) -> list[Any]:
        """Summaries of whatever the last `update` was given, then the inner agent's."""
        sample = self._replay_sample
        summaries = [
            ScalarSummary(f"inputs/{name}", sample[key].mean())
            for key, name in (("demo", "demo_proportion"), ("timeout", "timeouts"))
            if key in sample
        ]
        for state in ("low_dim_state", "right_low_dim_state", "left_low_dim_state"):
            if state in sample:
                for key in filter(sample.__contains__, (state, f"{state}_tp1")):
                    summaries.append(HistogramSummary(f"inputs/{key}", sample[key]))
                for kind in ("mean", "min", "max"):
                    summaries.append(ScalarSummary(f"inputs/{state}_{kind}", getattr(sample[state], kind)()))
        for key, image in sample.items():
            if "rgb" in key:
                image = self._unit_range(image)
            elif "point_cloud" not in key:
                continue
            if image.ndim == 5:  # the steps go side by side
                image = torch.cat(image.unbind(1), dim=-1)
            summaries.append(ImageSummary(f"inputs/{key}", image))
        if "sampling_probabilities" in sample:
            summaries.append(HistogramSummary("replay/priority", sample["sampling_probabilities"]))
        return [*summaries, *self._pose_agent.update_summaries()]

    def act_summaries(self) -> list[Any]:
        return self._pose_agent.act_summaries()

    def load_weights(self, savedir: str) -> Any:
        return self._pose_agent.load_weights(savedir)

    def save_weights(self, savedir: str) -> Any:
        return self._pose_agent.save_weights(savedir)

    def reset(self) -> Any:
        return self._pose_agent.reset()

    def _normalised(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        tensors = {}
        for key, value in values.items():
            try:
                tensor = torch.as_tensor(value).float()
            except (TypeError, ValueError, RuntimeError) as error:
                raise TypeError(
                    f"{key!r} holds a {type(value).__name__} that is not numeric; leave it out or encode it"
                ) from error
            if self._norm_rgb and "rgb" in key:
                tensor = tensor / 255
                if self._norm_type == "zero_mean":
                    tensor = tensor * 2 - 1
            tensors[key] = tensor
        return tensors

    def _unit_range(self, rgb: torch.Tensor) -> torch.Tensor:
        if not self._norm_rgb:
            return rgb / 255
        if self._norm_type == "zero_mean":
            return (rgb + 1) / 2
        return rgb
