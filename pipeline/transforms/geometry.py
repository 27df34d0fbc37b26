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

_CROP_ATTEMPTS = 10
_TORCH_RESIZES_BYTES = torch.__version__ >= "2.1"  # torch's version compares by its numbers


def _check_size(size: Size) -> None:
    sides = np.ravel(size)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iuf" or sides.min() < 1:
        raise ValueError(f"size={size!r} must be a number of pixels, or (height, width)")


def _check_interpolation(interpolation: str) -> None:
    if interpolation not in ("bilinear", "bicubic", "nearest"):
        raise ValueError(f"interpolation={interpolation!r} must be bilinear, bicubic or nearest")


def _drawn_corners(
    keys: np.ndarray, spare: Sequence[int], context: WindowContext, least: int = 0
) -> list[np.ndarray]:
    """Each position's top and left, drawn from `least` to `least + spare`."""
    corners = (least + draws.below(draws.mix(keys, axis), spare[axis] + 1) for axis in range(2))
    return [np.broadcast_to(corner, context.frames.shape) for corner in corners]


def _cut(
    batch: torch.Tensor, corners: Sequence[np.ndarray], height: int, width: int, pad: int
) -> torch.Tensor:
    """Cut each frame at its own (top, left), which may lie up to `pad` outside it, repeating the edges."""
    if batch.ndim not in (4, 5):
        raise ValueError(f"expected a window of (T, C, H, W) or (T, H, W), not {tuple(batch.shape[1:])}")
    if batch.ndim == 4:
        return _cut(batch[:, :, None], corners, height, width, pad)[:, :, 0]
    pixels = batch.movedim(2, -1).flatten(0, 1)
    frames, rows, _, channels = pixels.shape
    left, right = (edge.expand(-1, -1, pad, -1) for edge in (pixels[:, :, :1], pixels[:, :, -1:]))
    widened = torch.cat([left, pixels, right], dim=2).contiguous()
    # Every output row is one contiguous run of the widened frames, so the cut is one gather of rows.
    tops, lefts = (corner.reshape(-1, 1) for corner in corners)
    source_rows = np.arange(frames)[:, None] * rows + np.clip(tops + np.arange(height), 0, rows - 1)
    starts = torch.from_numpy((source_rows * widened.shape[2] + lefts + pad).ravel()).to(batch.device)
    runs = widened.view(-1).unfold(0, width * channels, channels).index_select(0, starts)
    return runs.view(*batch.shape[:2], height, width, channels).movedim(-1, 2)


def _cutting(corners: Sequence[np.ndarray], before: tuple[int, int, int], height: int, width: int) -> Kernel:
    """`_cut` in NumPy. Rows are gathered past their ends, and the columns outside are then written over."""
    channels, rows, columns = before
    length = corners[0].shape[1]
    tops = corners[0].reshape(-1, 1)
    lefts = np.clip(corners[1], 1 - width, columns - 1).reshape(-1, 1)

    # All places are worked out here, since each small call in the kernel would hand the GIL over.
    numbers = np.arange(len(tops) + 1)
    source_rows = numbers[:-1, None] * rows + np.clip(tops + np.arange(height), 0, rows - 1)
    starts = source_rows * columns + lefts  # the first pixel of each row of each cut
    source_columns = lefts + np.arange(width)
    # For each column that lies outside: its frame, its place in the cut, and the edge that it repeats.
    owners, outside = ((source_columns < 0) | (source_columns >= columns)).nonzero()
    edges = np.clip(outside, -lefts[owners, 0], columns - 1 - lefts[owners, 0])
    firsts = owners.searchsorted(numbers).tolist()

    def kernel(frames: np.ndarray, window: int, positions: slice) -> np.ndarray:
        count = len(frames)
        first = window * length + positions.start
        memory = np.empty((count * rows + 2, columns, channels), np.uint8)  # with a spare row at each end
        memory[1:-1].reshape(count, rows, columns, channels)[...] = frames.transpose(0, 2, 3, 1)
        # Element n of `runs` is the row of `width` pixels that begins at pixel n.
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
        if self.per_window:
            keys = context.keys[:, None]
        else:
            keys = context.frame_keys()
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
        size = self.output_size(*fused.shape[1:])
        corners = self._corners(context, *fused.shape[1:])
        return fused.add_kernel(_cutting(corners, fused.shape, *size), size)

    def on_piece(self, piece: torch.Tensor, context: WindowContext) -> torch.Tensor:
        height, width = self.output_size(*piece.shape[-2:])
        return _cut(piece, self._corners(context, *piece.shape[-2:]), height, width, 0)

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
    antialias = antialias and mode != "nearest"
    if as_bytes or frames.is_floating_point():
        resized = torch.nn.functional.interpolate(images, size, mode=mode, antialias=antialias)
    else:
        resized = torch.nn.functional.interpolate(images.float(), size, mode=mode, antialias=antialias)
        resized = resized.clamp_(0, torch.iinfo(frames.dtype).max).round_().to(frames.dtype)
    return resized.reshape(*frames.shape[:-2], *size)


@dataclass
class RandomResizedCrop(ImageTransform):
    """Cuts the same random rectangle from every frame of (T, C, H, W) or (T, H, W), and resizes it.

    The rectangle is drawn as torchvision draws it. The dtype is kept.

    Args:
        size: The side of a square, or (height, width).
        scale: The least and the greatest share of the image's area that the rectangle has.
        ratio: The least and the greatest ratio of its width to its height.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.

    Raises:
        ValueError: The size or the interpolation is unknown, or a pair is not (low, high) above 0.

    Example:
        >>> RandomResizedCrop(64, scale=(0.8, 1.0))(torch.zeros(8, 3, 70, 90)).shape
        torch.Size([8, 3, 64, 64])
    """

    size: Size
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        _check_size(self.size)
        _check_interpolation(self.interpolation)
        for name, pair in (("scale", self.scale), ("ratio", self.ratio)):
            if np.shape(pair) != (2,) or not 0 < pair[0] <= pair[1] < np.inf:
                raise ValueError(f"{name}={pair!r} must be a pair (low, high) of numbers above 0")

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = np.broadcast_to(self.size, 2).tolist()
        return int(rows), int(columns)

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        rectangles = self._rectangles(context, *fused.shape[1:])

        def kernel(frames: np.ndarray, window: int, _: slice) -> np.ndarray:
            return self._cut_and_resized(torch.from_numpy(frames), rectangles[window]).numpy()

        return fused.add_kernel(kernel, self.output_size(*fused.shape[1:]))

    def on_piece(self, piece: torch.Tensor, context: WindowContext) -> torch.Tensor:
        rectangles = self._rectangles(context, *piece.shape[-2:])
        return torch.stack([self._cut_and_resized(*pair) for pair in zip(piece, rectangles)])

    def _cut_and_resized(self, frames: torch.Tensor, rectangle: list[int]) -> torch.Tensor:
        top, left, height, width = rectangle
        cut = frames[..., top : top + height, left : left + width]
        return _resized(cut, self.output_size(height, width), self.interpolation, bool(self.antialias))

    def _rectangles(self, context: WindowContext, height: int, width: int) -> list[list[int]]:
        """Each window's top, left, height and width. Of several attempts, the first that fits counts."""
        attempts = draws.mix(context.keys[:, None], np.arange(_CROP_ATTEMPTS))
        areas = height * width * _between(self.scale, draws.mix(attempts, 0))
        ratios = np.exp(_between(np.log(self.ratio).tolist(), draws.mix(attempts, 1)))
        heights = np.sqrt(areas / ratios).round().astype(np.int64)
        widths = np.sqrt(areas * ratios).round().astype(np.int64)
        fits = (heights > 0) & (heights <= height) & (widths > 0) & (widths <= width)

        tops = draws.below(draws.mix(attempts, 2), (height - heights + 1).clip(1))
        lefts = draws.below(draws.mix(attempts, 3), (width - widths + 1).clip(1))
        rectangles = np.stack([tops, lefts, heights, widths], axis=2)
        chosen = rectangles[np.arange(len(fits)), fits.argmax(axis=1)]
        chosen[~fits.any(axis=1)] = self._central_rectangle(height, width)
        return chosen.tolist()

    def _central_rectangle(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The largest one of an allowed ratio."""
        rows = min(height, max(1, round(width / self.ratio[0])))
        columns = min(width, max(1, round(height * self.ratio[1])))
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def _between(ends: Sequence[float], keys: np.ndarray) -> np.ndarray:
    low, high = ends
    return low + (high - low) * draws.uniform(keys)


class Resizing(FixedTransform, ImageTransform):
    """Gives the same for a frame in every window, so a loader may run it once, where the frame is decoded."""

    def on_bytes(self, frames: np.ndarray) -> np.ndarray:
        """Resize uint8 (N, C, H, W)."""
        raise NotImplementedError

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        size = self.output_size(*fused.shape[1:])
        if size == fused.shape[1:]:
            return True
        return fused.add_kernel(lambda frames, *_: self.on_bytes(frames), size)

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        size = self.output_size(*frames.shape[-2:])
        if size == frames.shape[-2:]:
            return frames
        if frames.ndim == 3:  # a window of (T, H, W)
            batch = frames[None]
        else:
            batch = frames[(None,) * max(0, 5 - frames.ndim)]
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
        _check_interpolation(self.interpolation)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        size = np.ravel(self.size).tolist()
        if len(size) == 2:
            return int(size[0]), int(size[1])
        shorter = min(height, width)
        return int(size[0] * height / shorter), int(size[0] * width / shorter)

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
        if ratio < 1 and frames.dtype == torch.uint8:  # enlarging in bytes can end two levels from openpi's
            picture = _resized(frames.float(), inner, "bilinear", True).round_().to(torch.uint8)
        else:
            picture = _resized(frames, inner, "bilinear", True)
        return picture, size, (..., *place)


@dataclass(frozen=True)
class FixedSteps:
    """The resizing at the head of a camera's transform, for uint8 frames as they are stored."""

    steps: tuple[Resizing, ...]
    channels_first: bool = False  # in the frames that it gives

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
            if not self.channels_first:
                piece = piece.transpose(0, 2, 3, 1)
            out[begin : begin + count] = piece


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
    if not list(steps_of(rest)):
        rest = None
    return FixedSteps(tuple(head)), rest
