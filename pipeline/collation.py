"""A `collate_fn` for torch's DataLoader that copies each image once, as it lies in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate


def collate(windows: Sequence[Any]) -> Any:
    """Equal to default collation, but images stay channels-last in memory instead of being transposed."""
    first = windows[0]
    if isinstance(first, Mapping):
        return {name: collate([window[name] for window in windows]) for name in first}
    if isinstance(first, torch.Tensor) and first.ndim >= 3 and first.movedim(-3, -1).is_contiguous():
        return default_collate([window.movedim(-3, -1) for window in windows]).movedim(-1, -3)
    return default_collate(list(windows))
