"""What a transform is, which one a field gets, and how it is run on a window or on a batch."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, ClassVar, cast

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.transforms.pieces import Allocate, FusedSteps, in_pieces

Numbers = float | Sequence[float]
Transforms = Mapping[str, Callable[..., Any]]  # a step may also take a `generator`
Loaded = Mapping[str, Sequence[str]]  # the fields of each group

GROUPS = ("rgb_obs", "depth_obs", "state_obs", "actions", "extra")


def constant(values: Numbers | np.ndarray, like: torch.Tensor) -> torch.Tensor:
    """A transform's numbers as float32 on a tensor's device.

    Even one number goes there: CUDA divides by a number on the host by multiplying with its reciprocal,
    which can differ from the CPU's result in the last bit.
    """
    if not isinstance(values, list):
        values = np.ravel(values).tolist()
    return _cached_constant(tuple(values), like.device)


@lru_cache(256)
def _cached_constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """One number stays a scalar, which torch applies much faster than a broadcast axis."""
    with torch.inference_mode(False):  # the tensor outlives the caller's mode
        return torch.tensor(values, dtype=torch.float32).squeeze(0).to(device)


def as_frames(window: Any) -> torch.Tensor:
    """A window as a tensor. Of CALVIN's pair `(actions, robot_obs)` that is the actions, as float32."""
    if isinstance(window, tuple):
        return torch.asarray(window[0], copy=True).float()
    return torch.as_tensor(window)


@dataclass(frozen=True)
class WindowContext:
    """What a transform knows of its windows besides their values: their random keys, and the robot's state.

    Positions that hold one frame share a key, so padding stays padding.
    """

    keys: np.ndarray  # (windows,)
    frames: np.ndarray  # (windows, positions): which frame each position holds
    state: Any = None  # (windows, columns): as stored at each start, if a step needs it

    @classmethod
    def fresh(cls, frames: int, state: Any = None) -> "WindowContext":
        """The context of one window outside a loader, whose key comes from torch's global generator."""
        key = torch.randint(1 << 62, (1,)).numpy().astype(np.uint64)
        return cls(key, np.arange(frames)[None], state)

    def branch(self, number: int) -> "WindowContext":
        """The same windows with keys of their own, for one field or step."""
        return WindowContext(draws.mix(self.keys, number), self.frames, self.state)

    def part(self, windows: slice, positions: slice | np.ndarray) -> "WindowContext":
        state = None if self.state is None else self.state[windows]
        return WindowContext(self.keys[windows], self.frames[windows, positions], state)

    def window(self, number: int) -> "WindowContext":
        return self.part(slice(number, number + 1), slice(None))

    def frame_keys(self) -> np.ndarray:
        return draws.mix(self.keys[:, None], self.frames)


class Transform:
    """Called on a window, it draws from torch's global generator. Loaders call `on_batch` instead."""

    FRAMEWISE: ClassVar[bool] = False  # whether some of a window's frames give what they do in the whole
    NEEDS_STATE: ClassVar[bool] = False

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        return height, width

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        """Add this step to those for uint8 images on the CPU, or give False if it cannot follow them."""
        return False

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        """Transform (windows, positions, ...) without changing it in place."""
        raise NotImplementedError

    def __call__(self, window: Any) -> torch.Tensor:
        frames = as_frames(window)
        if needs_state(self) and isinstance(window, tuple) and window[1] is not None:
            state = torch.atleast_2d(torch.asarray(window[1], copy=True))[:1]
            return on_window(self, window, WindowContext.fresh(len(frames), state))
        return on_window(self, frames, WindowContext.fresh(len(frames)))


class ImageTransform(Transform):
    """Keeps its temporaries small, by giving `on_piece` a few frames at a time."""

    FRAMEWISE = True

    def on_piece(self, piece: torch.Tensor, context: WindowContext) -> torch.Tensor:
        raise NotImplementedError

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        return _piecewise(self.on_piece, [(self, context)], batch, context, np.empty)


class FixedTransform(Transform):
    """Draws nothing and works on trailing axes, so its `__call__` serves windows and batches alike."""

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        return self(batch)

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class Compose(Transform):
    """Several transforms, one after the other.

    In a loader it runs on whole batches, on the loader's device, if every step is one of ours. Otherwise it
    runs on the CPU, window by window. A step with a `generator` argument gets a seeded `torch.Generator`.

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

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        for number, step in enumerate(self.transforms):
            assert isinstance(step, Transform)
            batch = step.on_batch(batch, context.branch(number))
        return batch

    def __call__(self, window: Any) -> Any:
        if needs_state(self):
            return super().__call__(window)
        for step in self.transforms:
            window = called(step, window)
        return window

    def inverse(self, values: Any, state: Any = None) -> Any:
        """Undo the steps, last one first. Our random steps, such as noise, are passed over.

        Args:
            values: A tensor or an array, such as a policy's actions.
            state: The robot's state, not normalised, if a step is `RelativeToState`.

        Raises:
            TypeError: Some other step has no `inverse`.
        """
        for step in reversed(self.transforms):
            if hasattr(step, "inverse") and needs_state(step):
                values = step.inverse(values, state)
            elif hasattr(step, "inverse"):
                values = step.inverse(values)
            elif isinstance(step, FixedTransform) or not isinstance(step, Transform):
                raise TypeError(f"{step!r} has no inverse")
        return values

    def __repr__(self) -> str:
        return f"Compose({self.transforms})"


def runs_on_batches(transform: object) -> bool:
    """Whether all its steps are ours, which take whole batches on any device."""
    if isinstance(transform, Compose):
        return all(map(runs_on_batches, transform.transforms))
    return isinstance(transform, Transform)


def needs_state(transform: object) -> bool:
    return any(getattr(step, "NEEDS_STATE", False) for step in steps_of(transform))


def on_images(
    transform: Any, frames: torch.Tensor, context: WindowContext, allocate: Allocate = np.empty
) -> torch.Tensor:
    """Run a transform that `runs_on_batches` on a camera's (windows, positions, ...), on any device.

    All steps are run on one piece before the next is begun. On the CPU the result lies in what `allocate`
    gives. The frames are never changed, but may be the result if no step changes anything.
    """
    steps = list(_with_contexts(transform, context))
    if not all(type(step).__module__.startswith(f"{__package__}.") for step, _ in steps):
        steps = [(Transform(), context)]  # a user's subclass may do anything to a window, so assume nothing
    return _piecewise(transform.on_batch, steps, frames, context, allocate)


def _with_contexts(transform: Any, context: WindowContext) -> Iterator[tuple[Transform, WindowContext]]:
    """Each single step, with the context that `Compose.on_batch` would give it."""
    if type(transform) is Compose:
        for number, step in enumerate(transform.transforms):
            yield from _with_contexts(step, context.branch(number))
    else:
        yield transform, context


def _piecewise(
    on_piece: Callable[[torch.Tensor, WindowContext], torch.Tensor],
    steps: Sequence[tuple[Transform, WindowContext]],
    batch: torch.Tensor,
    context: WindowContext,
    allocate: Allocate,
) -> torch.Tensor:
    """Fuse the steps if all of them can be. Otherwise `on_piece` does their work."""
    if batch.ndim < 4 or not batch.numel():
        return on_piece(batch, context)
    height, width = batch.shape[-2:]
    if batch.ndim == 5 and batch.dtype == torch.uint8 and batch.device.type == "cpu":
        fused = FusedSteps((batch.shape[2], height, width))
        if all(step.fuse(fused, own) for step, own in steps):
            return fused.run(batch, context.frames, allocate)
    pixels = height * width
    for step, _ in steps:
        height, width = step.output_size(height, width)
        pixels = max(pixels, height * width)
    whole_windows = not all(step.FRAMEWISE for step, _ in steps)
    frame_values = math.prod(batch.shape[2:-2]) * pixels

    def make(windows: slice, positions: slice) -> torch.Tensor:
        return on_piece(batch[windows, positions], context.part(windows, positions))

    return in_pieces(make, batch, frame_values, whole_windows, allocate)


def on_window(transform: Callable[[Any], Any], window: Any, context: WindowContext) -> Any:
    """Run any callable on one window. Our own steps in it draw as they would on a batch."""
    if isinstance(transform, Compose):
        for number, step in enumerate(transform.transforms):
            window = on_window(step, window, context.branch(number))
        return window
    if isinstance(transform, Transform):
        window = as_frames(window)
        if len(window) != context.frames.shape[1]:  # an earlier step changed the window's length
            context = replace(context, frames=np.arange(len(window))[None])
        return transform.on_batch(window[None], context)[0]
    if _takes_generator(transform):
        generator = torch.Generator().manual_seed(int(context.keys[0]))
        return cast(Any, transform)(window, generator=generator)
    return transform(window)


def called(transform: Callable[..., Any], window: Any) -> Any:
    """Run any callable on one window outside a loader, where draws follow torch's global generator."""
    if _takes_generator(transform):
        return on_window(transform, window, WindowContext.fresh(0))
    return transform(window)


def _takes_generator(transform: Any) -> bool:
    function = getattr(transform, "forward", transform)
    if not (inspect.isroutine(function) or isinstance(function, partial)):
        function = type(function).__call__
    return _has_free_generator(getattr(function, "__func__", function))


@lru_cache(256)  # reading a signature takes longer than many a transform
def _has_free_generator(function: Callable[..., Any]) -> bool:
    """Whether it has a `generator` argument, to which the user has not bound a generator of their own."""
    try:
        parameter = inspect.signature(function).parameters.get("generator")
    except ValueError:  # built-in functions have no signature
        return False
    return parameter is not None and parameter.default in (None, parameter.empty)


def holds_steps(transform: Any) -> bool:
    """Whether it is our `Compose`, or torchvision's, which CALVIN's data module builds."""
    return isinstance(getattr(transform, "transforms", None), list)


def steps_of(transform: Any) -> Iterator[Any]:
    """The single steps of a transform, however they are nested."""
    if holds_steps(transform):
        for step in transform.transforms:
            yield from steps_of(step)
    else:
        yield transform


def transform_for(transforms: Transforms | None, name: str, group: str) -> Callable[[Any], Any] | None:
    """A field's own transform, or else its group's."""
    if not transforms:
        return None
    return transforms.get(name, transforms.get(group))


def extra_key(transforms: Transforms, name: str, loaded: Loaded) -> str:
    """The key of an extra field's transform."""
    if name in transforms and not spoken_for(name, loaded):
        return name
    return "extra"


def spoken_for(name: str, loaded: Loaded) -> bool:
    """Whether an extra field's name is also a group's, or that of a field in another group."""
    return name in (*GROUPS, "language") or any(name in loaded[group] for group in loaded if group != "extra")


def action_keys(transforms: Transforms, fields: Sequence[str]) -> list[str]:
    """The keys whose transforms the actions get, in their order."""
    keys = [key for key in dict.fromkeys(("actions", *fields)) if transforms.get(key) is not None]
    if len(fields) > 1 and set(keys) - {"actions"}:
        raise ValueError(
            f'the parts of an action are joined first: move the transform of {keys[-1]!r} to "actions"'
        )
    return keys
