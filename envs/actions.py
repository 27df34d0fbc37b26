"""A model's outputs as a simulator's actions."""

from typing import Any

import numpy as np


def float_array(values: Any) -> np.ndarray:
    """A copy of a tensor or array, which a simulator may write into.

    Floats keep their precision: CALVIN scales an action in the dtype that it came in, and contacts
    amplify the difference.
    """
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if str(values.dtype) == "torch.bfloat16":  # which NumPy lacks
            values = values.float()
        values = values.numpy()
    array = np.array(values)
    if array.dtype.kind == "f":
        return array
    return array.astype(np.float64)


def check_actions(values: np.ndarray, relative: bool, given_shape: tuple[int, ...], axes: int = 1) -> None:
    """Refuse all but finite actions along the last of `axes` axes."""
    if relative:
        widths = [7]
        needed = "A relative action needs 7 values"
    else:
        widths = [7, 8]
        needed = "An absolute action needs 7 values (Euler angles) or 8 (a quaternion)"
    if values.ndim != axes or not values.size or values.shape[-1] not in widths:
        raise ValueError(f"{needed}, got {values.size} in shape {given_shape}")
    if not (finite := np.isfinite(values).all(axis=-1)).all():
        raise ValueError(f"The action must be finite, got {values[~finite][0].tolist()}")


def simulator_action(values: np.ndarray, relative: bool) -> Any:
    """Seven relative values, or (position, orientation, gripper), with the gripper at +1 or -1."""
    values = values.copy()
    gripper = 1 if values[-1] > 0 else -1
    values[-1] = gripper
    if relative:
        return values
    return values[:3], values[3:-1], gripper
