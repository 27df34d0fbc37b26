"""Transforms that move pixels. The last two axes are height and width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.arguments import at_least
from playshards.pipeline.transforms.base import (
    Compose,
    FixedTransform,
    ImageTransform,
    WindowContext,
    steps_of,
)
from playshards.pipeline.transforms.pieces import FusedSteps, Kernel, frames_at_once

Size = int | Sequence[int]

_TORCH_RESIZES_BYTES = torch.__version__ >= "2.1"  # torch's version compares by its numbers


def _check_size(size: Size) -> None:
    sides = np.ravel(size)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iuf" or sides.min() < 1:
        raise ValueError(f"size={size!r} must be a number of pixels, or (height, width)")


def _drawn_corners(
    keys: np.ndarray, spare: Sequence[int], context: WindowContext, least: int = 0
) -> list[np.ndarray]:
    """Each position's top and left, from `least` to `spare` pixels more."""
    corners = (least + draws.below(draws.mix(keys, axis), spare[axis] + 1) for axis in range(2))
    return [np.broadcast_to(corner, context.frames.shape) for corner in corners]


def _cut(
    batch: torch.Tensor, corners: Sequence[np.ndarray], height: int, width: int, pad: int
) -> torch.Tensor:
    """Cut each frame at its own (top, left), which may lie up to `pad` outside it, repeating the edges."""
    if batch.ndim not in (4, 5):
        raise ValueError(f"expected a window of (T, C, H, W) or (T, H, W), not {tuple(batch.shape[1:])}")
    pixels = (batch.movedim(2, -1) if batch.ndim == 5 else batch[..., None]).flatten(0, 1)
    frames, rows, _, channels = pixels.shape
    left, right = (edge.expand(-1, -1, pad, -1) for edge in (pixels[:, :, :1], pixels[:, :, -1:]))
    widened = torch.cat([left, pixels, right], dim=2).contiguous()
    # Every output row is one contiguous run of the widened frames, so the cut is one gather of rows.
    tops, lefts = (corner.reshape(-1, 1) for corner in corners)
    source_rows = np.arange(frames)[:, None] * rows + np.clip(tops + np.arange(height), 0, rows - 1)
    starts = torch.from_numpy((source_rows * widened.shape[2] + lefts + pad).ravel()).to(batch.device)
    runs = widened.view(-1).unfold(0, width * channels, channels).index_select(0, starts)
    cut = runs.view(*batch.shape[:2], height, width, channels)
    return cut.movedim(-1, 2) if batch.ndim == 5 else cut[..., 0]


def _cutting(corners: Sequence[np.ndarray], before: tuple[int, int, int], height: int, width: int) -> Kernel:
    """`_cut` in NumPy. Rows are gathered past their ends, and the columns outside are then written over."""
    channels, rows, columns = before
    length = corners[0].shape[1]
    tops, lefts = corners[0].reshape(-1, 1), np.clip(corners[1], 1 - width, columns - 1).reshape(-1, 1)
    # All places are worked out here, since each small call in the kernel would hand the GIL over.
    numbers = np.arange(len(tops) + 1)
    starts = (np.clip(tops + np.arange(height), 0, rows - 1) + numbers[:-1, None] * rows) * columns + lefts
    owners, outside = ((np.arange(width) < -lefts) | (np.arange(width) >= columns - lefts)).nonzero()
    edges = np.clip(outside, -lefts[owners, 0], columns - 1 - lefts[owners, 0])
    firsts = owners.searchsorted(numbers).tolist()

    def kernel(frames: np.ndarray, window: int, positions: slice) -> np.ndarray:
        count, first = len(frames), window * length + positions.start
        memory = np.empty((count * rows + 2, columns, channels), np.uint8)  # with a spare row at each end
        memory[1:-1].reshape(count, rows, columns, channels)[...] = frames.transpose(0, 2, 3, 1)
        runs = np.ndarray(len(memory) * columns - width + 1, f"V{width * channels}", memory, 0, channels)
        cut = runs[starts[first : first + count] - (first * rows - 1) * columns]
        pixels = cut.view(f"V{channels}").reshape(count, height, width)
        own = slice(firsts[first], firsts[first + count])
        frame = owners[own] - first
        pixels[frame, :, outside[own]] = pixels[frame, :, edges[own]]
        return cut.view(np.uint8).reshape(count, height, width, channels).transpose(0, 3, 1, 2)

    return kernel


@dataclass
class RandomShiftsAug(ImageTransform):
    """Shifts (T, C, H, W) or (T, H, W) at random, repeating the edges. It gives float32, like HULC's.

    Args:
        pad: Each axis moves by a whole number of pixels from -pad to pad.
        per_window: Whether all frames of a window move alike. By default each frame has its own shift.

    Raises:
        ValueError: `pad` is negative.

    Example:
        >>> shifted = RandomShiftsAug(4)(torch.zeros(32, 3, 84, 84, dtype=torch.uint8))
    """

    pad: int
    per_window: bool = False

    def __post_init__(self) -> None:
        at_least(0, "pad", self.pad)

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        added = fused.add_kernel(_cutting(self._corners(context), fused.shape, *fused.shape[1:]))
        fused.arithmetic = []  # floats from here on
        return added

    def on_piece(self, piece: torch.Tensor, context: WindowContext) -> torch.Tensor:
        return _cut(piece, self._corners(context), piece.shape[-2], piece.shape[-1], self.pad).float()

    def _corners(self, context: WindowContext) -> list[np.ndarray]:
        keys = context.keys[:, None] if self.per_window else context.frame_keys()
        return _drawn_corners(keys, [2 * self.pad] * 2, context, -self.pad)


@dataclass
class RandomCrop(ImageTransform):
    """Cuts the same random rectangle from every frame of (T, C, H, W) or (T, H, W), keeping the dtype.

    Args:
        size: The side of a square, or (height, width).

    Raises:
        ValueError: The size is not one or two positive numbers, or exceeds the images'.

    Example:
        >>> RandomCrop(64)(torch.zeros(8, 3, 70, 90)).shape
        torch.Size([8, 3, 64, 64])
    """

    size: Size

    def __post_init__(self) -> None:
        _check_size(self.size)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = np.broadcast_to(self.size, 2).tolist()
        if rows > height or columns > width:
            raise ValueError(f"cannot crop {rows}x{columns} from images of {height}x{width}")
        return rows, columns

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        size, corners = self.output_size(*fused.shape[1:]), self._corners(context, *fused.shape[1:])
        return fused.add_kernel(_cutting(corners, fused.shape, *size), size)

    def on_piece(self, piece: torch.Tensor, context: WindowContext) -> torch.Tensor:
        return _cut(piece, self._corners(context, *piece.shape[-2:]), *self.output_size(*piece.shape[-2:]), 0)

    def _corners(self, context: WindowContext, height: int, width: int) -> list[np.ndarray]:
        rows, columns = self.output_size(height, width)
        return _drawn_corners(context.keys[:, None], (height - rows, width - columns), context)


def _resized(frames: torch.Tensor, size: tuple[int, int], mode: str, antialias: bool) -> torch.Tensor:
    if size == frames.shape[-2:]:
        return frames
    # Bicubic in uint8 would clip its overshoot between the two axes, which moves pixels by many levels.
    as_bytes = _TORCH_RESIZES_BYTES and frames.dtype == torch.uint8 and frames.is_cpu and mode != "bicubic"
    if as_bytes and frames.shape[-3] == 3 and frames.stride(-3) == 1:
        # The quick kernel wants channels last, which it tells by all strides, even a lone frame's.
        images = frames.movedim(-3, -1).reshape(-1).view(-1, *frames.shape[-2:], 3).movedim(3, 1)
    else:
        images = frames.reshape(-1, 1, *frames.shape[-2:])
    as_they_are = as_bytes or frames.is_floating_point()
    resized = torch.nn.functional.interpolate(
        images if as_they_are else images.float(), size, mode=mode, antialias=antialias and mode != "nearest"
    )
    if not as_they_are:
        resized = resized.clamp_(0, torch.iinfo(frames.dtype).max).round_().to(frames.dtype)
    return resized.reshape(*frames.shape[:-2], *size)


class Resizing(FixedTransform, ImageTransform):
    """Gives the same for a frame in every window, so a loader may run it once, where the frame is decoded."""

    def on_bytes(self, frames: np.ndarray) -> np.ndarray:
        """Resize uint8 (N, C, H, W)."""
        raise NotImplementedError

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        size = self.output_size(*fused.shape[1:])
        return size == fused.shape[1:] or fused.add_kernel(lambda frames, *_: self.on_bytes(frames), size)

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        size = self.output_size(*frames.shape[-2:])
        if size == frames.shape[-2:]:
            return frames
        batch = frames[(None,) * max(0, 5 - frames.ndim)] if frames.ndim != 3 else frames[None]
        held = np.broadcast_to(np.arange(batch.shape[1]), batch.shape[:2])
        resized = ImageTransform.on_batch(self, batch, WindowContext(np.zeros(len(batch), np.uint64), held))
        return resized.reshape(*frames.shape[:-2], *size)


@dataclass
class Resize(Resizing):
    """Resizes images (..., H, W), keeping the dtype, like torchvision's from version 0.17.

    Args:
        size: (height, width), or one number: the length of the shorter side.
        interpolation: "bilinear", "bicubic" or "nearest".
        antialias: Whether to filter when shrinking. Earlier versions of torchvision did not.

    Raises:
        ValueError: The size or the interpolation is none of these.

    Example:
        >>> Resize(24)(torch.zeros(8, 3, 48, 64)).shape
        torch.Size([8, 3, 24, 32])
    """

    size: Size
    interpolation: str = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        _check_size(self.size)
        if self.interpolation not in ("bilinear", "bicubic", "nearest"):
            raise ValueError(f"interpolation={self.interpolation!r} must be bilinear, bicubic or nearest")

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        size = np.ravel(self.size).tolist()
        rows, columns = (
            size if len(size) == 2 else (size[0] * side / min(height, width) for side in (height, width))
        )
        return int(rows), int(columns)

    def on_bytes(self, frames: np.ndarray) -> np.ndarray:
        return self.on_piece(torch.from_numpy(frames)).numpy()

    def on_piece(self, piece: torch.Tensor, context: WindowContext | None = None) -> torch.Tensor:
        return _resized(piece, self.output_size(*piece.shape[-2:]), self.interpolation, bool(self.antialias))


@dataclass
class Letterbox(Resizing):
    """Scales images (..., H, W) to fit a size without distortion, and centres them on zeros.

    It keeps the dtype. On uint8 it is within one level of openpi's `resize_with_pad`.

    Args:
        size: The side of a square, or (height, width).

    Raises:
        ValueError: The size is not one or two positive numbers.

    Example:
        >>> Letterbox((4, 4))(torch.full((1, 3, 4, 8), 9, dtype=torch.uint8))[0, 0, :, 0].tolist()
        [0, 9, 9, 0]
    """

    size: Size

    def __post_init__(self) -> None:
        _check_size(self.size)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = np.broadcast_to(self.size, 2).tolist()
        return int(rows), int(columns)

    def on_bytes(self, frames: np.ndarray) -> np.ndarray:
        picture, size, place = self._fitted(torch.from_numpy(frames))
        boxed = np.zeros_like(picture.numpy(), shape=(*frames.shape[:2], *size))
        boxed[place] = picture.numpy()
        return boxed

    def on_piece(self, piece: torch.Tensor, context: WindowContext) -> torch.Tensor:
        picture, size, place = self._fitted(piece)
        boxed = picture.new_zeros(*piece.shape[:-2], *size)
        boxed[place] = picture
        return boxed

    def _fitted(self, frames: torch.Tensor) -> tuple[torch.Tensor, tuple[int, int], tuple[Any, ...]]:
        """The scaled picture, the size of the box, and the picture's place in it."""
        height, width = frames.shape[-2:]
        size = self.output_size(height, width)
        ratio = max(height / size[0], width / size[1])
        inner = max(1, int(height / ratio)), max(1, int(width / ratio))  # rounded just as openpi does
        place = [slice((side - own) // 2, (side - own) // 2 + own) for side, own in zip(size, inner)]
        return _resized(frames, inner, "bilinear", True), size, (..., *place)


@dataclass(frozen=True)
class FixedSteps:
    """The resizing at the head of a camera's transform, for uint8 frames as they are stored."""

    steps: tuple[Resizing, ...]

    def __hash__(self) -> int:
        return hash(len(self.steps))

    def size(self, height: int, width: int) -> tuple[int, int]:
        for step in self.steps:
            height, width = step.output_size(height, width)
        return height, width

    def apply(self, frames: np.ndarray, out: np.ndarray) -> None:
        """Write the frames (N, H, W, C) into `out`, just as the whole transform would resize them."""
        count = frames_at_once(max(frames[:1].size, out[:1].size))
        for begin in range(0, len(frames), count):
            piece = np.require(frames[begin : begin + count], requirements=["C", "W"]).transpose(0, 3, 1, 2)
            for step in self.steps:
                piece = step.on_bytes(piece)
            out[begin : begin + count] = piece.transpose(0, 2, 3, 1)


def split_fixed(transform: Any) -> tuple[FixedSteps | None, Callable[[Any], Any] | None]:
    """A transform's leading `Resize` and `Letterbox` steps, and the rest, which draws as it did."""
    head: list[Resizing] = []
    leading = True

    def without_head(step: Any) -> Any:
        nonlocal leading
        if type(step) is Compose:
            return Compose(map(without_head, step.transforms))
        leading = leading and type(step) in (Resize, Letterbox)
        if not leading:
            return step
        head.append(replace(step, size=tuple(np.ravel(step.size).tolist())))
        return Compose([])  # a step's draws depend on its place

    rest = without_head(transform)
    if not head:
        return None, transform
    return FixedSteps(tuple(head)), rest if list(steps_of(rest)) else None
