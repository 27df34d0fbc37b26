"""What makes a transform able to run on a batch: it takes its randomness from the outside."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from playshards.pipeline import draws

Numbers = float | Sequence[float]


def constant(values: Numbers, like: torch.Tensor, *, zero_as: float = 0.0) -> torch.Tensor:
    """A transform's numbers as float32, ready for use with a tensor on any device."""
    plain = values if isinstance(values, list) else np.ravel(values).tolist()
    return _cached_constant(tuple(plain), like.device, zero_as)


@lru_cache(256)
def _cached_constant(values: tuple[float, ...], device: torch.device, zero_as: float) -> torch.Tensor:
    """One number stays a scalar, which torch applies much faster than a broadcast axis."""
    with torch.inference_mode(False):  # the tensor outlives the caller's mode
        tensor = torch.tensor(values, dtype=torch.float32)
        tensor[tensor == 0] = zero_as
        return tensor.reshape(()) if len(values) == 1 else tensor.to(device)


def as_frames(window: Any) -> torch.Tensor:
    """A window as a tensor. Of CALVIN's pair `(actions, robot_obs)` that is the actions, as float32."""
    return (
        torch.asarray(window[0], copy=True).float() if isinstance(window, tuple) else torch.as_tensor(window)
    )


@dataclass(frozen=True)
class Randomness:
    """Keys per window and per frame. Positions that hold one frame share a key, so padding stays padding."""

    keys: np.ndarray  # (windows,)
    frames: np.ndarray  # (windows, positions): which frame each position holds

    @classmethod
    def fresh(cls, frames: int) -> "Randomness":
        return cls(torch.randint(1 << 62, (1,)).numpy().astype(np.uint64), np.arange(frames)[None])

    def branch(self, number: int) -> "Randomness":
        return Randomness(draws.mix(self.keys, number), self.frames)

    def window(self, number: int) -> "Randomness":
        return Randomness(self.keys[number : number + 1], self.frames[number : number + 1])

    def frame_keys(self) -> np.ndarray:
        return draws.mix(self.keys[:, None], self.frames)


class Transform:
    """Called on a window, it draws from torch's global generator. Loaders call `on_batch` instead."""

    def on_batch(self, batch: torch.Tensor, randomness: Randomness) -> torch.Tensor:
        """Transform (windows, positions, ...) without changing it in place."""
        raise NotImplementedError

    def __call__(self, window: torch.Tensor) -> torch.Tensor:
        window = as_frames(window)
        return self.on_batch(window[None], Randomness.fresh(len(window)))[0]


class FixedTransform(Transform):
    """Draws nothing and works on trailing axes, so its `__call__` serves windows and batches alike."""

    def on_batch(self, batch: torch.Tensor, randomness: Randomness) -> torch.Tensor:
        return self(batch)

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class Compose(Transform):
    """Several transforms, one after the other.

    In a loader it runs on whole batches, on the loader's device, if every step is one of ours. Otherwise it
    runs on the CPU, window by window.

    Args:
        transforms: The steps: our transforms, or any callables.

    Raises:
        TypeError: A step is not callable.

    Example:
        >>> Compose([torch.abs, torch.sqrt])(torch.tensor([-4.0]))
        tensor([2.])
    """

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)
        for step in self.transforms:
            if not callable(step):
                raise TypeError(f"{step!r} is not callable. Give configurations to build_transforms")

    def on_batch(self, batch: torch.Tensor, randomness: Randomness) -> torch.Tensor:
        for number, step in enumerate(self.transforms):
            assert isinstance(step, Transform)
            batch = step.on_batch(batch, randomness.branch(number))
        return batch

    def __call__(self, window: Any) -> Any:
        for step in self.transforms:
            window = step(window)
        return window

    def inverse(self, values: Any) -> Any:
        """Undo the normalisers, last one first. Our random steps, such as noise, are passed over.

        Raises:
            TypeError: Some other step has no `inverse`.
        """
        for step in reversed(self.transforms):
            if hasattr(step, "inverse"):
                values = step.inverse(values)
            elif isinstance(step, FixedTransform) or not isinstance(step, Transform):
                raise TypeError(f"{step!r} has no inverse")
        return values

    def __repr__(self) -> str:
        return f"Compose({self.transforms})"


def runs_on_batches(transform: object) -> bool:
    if isinstance(transform, Compose):
        return all(map(runs_on_batches, transform.transforms))
    return isinstance(transform, Transform)


def on_window(transform: Callable[[Any], Any], window: Any, randomness: Randomness) -> Any:
    """Run any callable on one window. Our own steps in it draw as they would on a batch."""
    if isinstance(transform, Compose):
        for number, step in enumerate(transform.transforms):
            window = on_window(step, window, randomness.branch(number))
        return window
    if isinstance(transform, Transform):
        window = as_frames(window)
        if len(window) != randomness.frames.shape[1]:  # an earlier step changed the window's length
            randomness = Randomness(randomness.keys, np.arange(len(window))[None])
        return transform.on_batch(window[None], randomness)[0]
    return transform(window)
