"""Images are transformed a few frames at a time, so temporaries stay small, and on the CPU in its cache.

uint8 frames on the CPU go through NumPy, which releases the GIL and has no threads of its own to compete
with the loader's.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]
# Gets uint8 frames (N, C, H, W), their window and their positions in it, and gives new frames. These are
# uint8 too, or floats whose fractions are yet to be cut off, which the copy into the batch does for free.
Kernel = Callable[[np.ndarray, int, slice], np.ndarray]

_CPU_VALUES = 1 << 20  # in one piece
_DEVICE_VALUES = 1 << 22


def frames_at_once(frame_values: int, on_cpu: bool = True) -> int:
    """How many frames of so many values make a piece."""
    room = _CPU_VALUES if on_cpu else _DEVICE_VALUES
    return max(1, room // max(1, frame_values))


def in_pieces(
    make: Callable[[slice, slice], torch.Tensor],
    batch: torch.Tensor,
    frame_values: int,
    whole_windows: bool,
    allocate: Allocate,
) -> torch.Tensor:
    """Join what `make` gives for the windows and positions of each piece of a batch, which is not empty."""
    windows, positions = batch.shape[:2]
    on_cpu = batch.device.type == "cpu"
    frames = frames_at_once(frame_values, on_cpu)
    piece_positions = min(frames, positions)
    if whole_windows:
        piece_positions = positions
    piece_windows = max(1, frames // positions)
    if on_cpu:  # a window is then rounded alike in any batch, since it shares no piece
        piece_windows = 1

    first = make(slice(piece_windows), slice(piece_positions))
    if piece_positions == positions:
        if piece_windows >= windows:
            return first
        out = _empty((windows, first.shape[1]), first, allocate)  # a user's step may change the length
        out[:piece_windows] = first
        for begin in range(piece_windows, windows, piece_windows):
            own = slice(begin, begin + piece_windows)
            out[own] = make(own, slice(positions))
        return out

    out = _empty((windows, positions), first, allocate)
    out[:1, :piece_positions] = first
    corners = itertools.product(range(windows), range(0, positions, piece_positions))
    for window, position in itertools.islice(corners, 1, None):
        place = (slice(window, window + 1), slice(position, position + piece_positions))
        out[place] = make(*place)
    return out


def _empty(leading: tuple[int, int], piece: torch.Tensor, allocate: Allocate) -> torch.Tensor:
    """Room for frames like the piece's and in their memory order, so that a piece is one plain copy."""
    shape = (*leading, *piece.shape[2:])
    values = math.prod(piece.shape[2:])
    strides = (leading[1] * values, values, *torch.empty_like(piece[0, 0], device="meta").stride())
    if piece.device.type != "cpu":
        return piece.new_empty_strided(shape, strides)
    memory = allocate((leading[0], leading[1] * values * piece.element_size()), np.uint8)
    return torch.from_numpy(memory).view(piece.dtype).as_strided(shape, strides)


@dataclass
class FusedSteps:
    """Steps on uint8 frames in the CPU's memory: kernels, and then arithmetic in the batch's own buffer."""

    shape: tuple[int, int, int]  # of a frame after the kernels so far
    kernels: list[Kernel] = field(default_factory=list)
    # Each operand has one number, or one per channel. It is None for as long as the frames are uint8.
    arithmetic: list[tuple[np.ufunc, np.ndarray]] | None = None

    def add_kernel(self, kernel: Kernel, size: tuple[int, int] | None = None) -> bool:
        """False if the frames are no longer uint8."""
        self.kernels.append(kernel)
        if size is not None:
            self.shape = (self.shape[0], *size)
        return self.arithmetic is None

    def run(self, batch: torch.Tensor, held: np.ndarray, allocate: Allocate) -> torch.Tensor:
        """`held` says which frame each position holds. The repeats that end a window are only copied."""
        if not self.kernels and self.arithmetic is None:
            return batch
        frames = batch.numpy()
        out = None  # made after the first piece, whose memory order it takes
        operands = []
        step = frames_at_once(max(math.prod(self.shape), frames[0, 0].size))
        for window, count in enumerate(_lengths_without_repeats(held)):
            for begin in range(0, count, step):
                positions = slice(begin, min(count, begin + step))
                piece = frames[window, positions]
                for kernel in self.kernels:
                    piece = kernel(piece.astype(np.uint8, copy=False), window, positions)
                if self.arithmetic is not None:
                    piece = piece.astype(np.uint8, copy=False)
                if out is None:
                    out = self._room(frames.shape[:2], piece, allocate)
                    operands = [(apply, _row(values, out[0, 0])) for apply, values in self.arithmetic or ()]
                place = out[window, positions]
                place[...] = piece
                for apply, operand in operands:
                    apply(place, operand, out=place)
            assert out is not None
            out[window, count:] = out[window, count - 1]
        return torch.from_numpy(out)

    def _room(self, leading: tuple[int, ...], piece: np.ndarray, allocate: Allocate) -> np.ndarray:
        """Memory for the whole result, with its channels first or last like the piece's."""
        dtype = np.uint8 if self.arithmetic is None else np.float32
        if piece.strides[1] > piece.strides[3]:
            return allocate((*leading, *self.shape), dtype)
        return allocate((*leading, *self.shape[1:], self.shape[0]), dtype).transpose(0, 1, 4, 2, 3)


def _lengths_without_repeats(held: np.ndarray) -> list[int]:
    """For each window, the number of positions after which it only repeats its last frame."""
    differs = held != held[:, -1:]
    last_differing = (differs * np.arange(1, held.shape[1] + 1)).max(axis=1)
    return (last_differing + 1).tolist()


def _row(values: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Numbers per channel as a whole row of pixels: NumPy is slow to broadcast along an axis of three."""
    if values.size == 1:
        return values.reshape(())
    row = np.empty_like(frame[:, :1])
    row[...] = values[:, None, None]
    return row
