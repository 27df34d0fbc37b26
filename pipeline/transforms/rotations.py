"""Rotations as unit quaternions in the order x, y, z, w, along the last axis of tensors on any device."""

import itertools
import math

import torch

# As in SciPy, small letters are fixed axes and capitals are moving ones.
_EULER_ORDERS = ["".join(order) for axes in ("xyz", "XYZ") for order in itertools.permutations(axes)]
# The columns that each way of writing a rotation takes.
WIDTHS = {"quaternion_xyzw": 4, "quaternion_wxyz": 4, "rotation_vector": 3}
WIDTHS |= {f"euler_{order}": 3 for order in _EULER_ORDERS}


def quaternions(kind: str, values: torch.Tensor) -> torch.Tensor:
    """Rotations that are written in one of the ways of `WIDTHS`, as quaternions."""
    if kind == "quaternion_wxyz":
        values = values.roll(-1, dims=-1)
    if kind.startswith("quaternion"):
        return values / values.norm(dim=-1, keepdim=True)
    if kind == "rotation_vector":
        half = values.norm(dim=-1, keepdim=True) / 2
        return torch.cat([values * torch.sinc(half / math.pi) / 2, half.cos()], dim=-1)

    axes = kind.removeprefix("euler_")
    turns = [_about(axis, angle) for axis, angle in zip(axes.lower(), values.unbind(-1))]
    if axes.islower():
        turns.reverse()
    first, second, third = turns
    return product(product(first, second), third)


def written_as(kind: str, turn: torch.Tensor) -> torch.Tensor:
    """The reverse of `quaternions`."""
    if kind == "quaternion_xyzw":
        return turn
    if kind == "quaternion_wxyz":
        return turn.roll(1, dims=-1)
    if kind == "rotation_vector":
        axis, w = shortest(turn).split(3, dim=-1)
        half = torch.atan2(axis.norm(dim=-1, keepdim=True), w)
        return 2 * axis / torch.sinc(half / math.pi)

    axes = kind.removeprefix("euler_")
    if axes.islower():
        return _fixed_axis_angles(axes, turn)
    return _fixed_axis_angles(axes.lower()[::-1], turn).flip(-1)  # moving axes are fixed ones in reverse


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The rotation `right`, followed by `left`."""
    left, right = torch.broadcast_tensors(left, right)
    left_axis, left_w = left.split(3, dim=-1)
    right_axis, right_w = right.split(3, dim=-1)
    axis = left_w * right_axis + right_w * left_axis + left_axis.cross(right_axis, dim=-1)
    w = left_w * right_w - (left_axis * right_axis).sum(-1, keepdim=True)
    return torch.cat([axis, w], dim=-1)


def inverse(turn: torch.Tensor) -> torch.Tensor:
    return torch.cat([-turn[..., :3], turn[..., 3:]], dim=-1)


def turned(turn: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    axis, vectors = torch.broadcast_tensors(turn[..., :3], vectors)
    return vectors + 2 * axis.cross(axis.cross(vectors, dim=-1) + turn[..., 3:] * vectors, dim=-1)


def shortest(turn: torch.Tensor) -> torch.Tensor:
    """Of a rotation's two quaternions, the one nearer to no turn."""
    return torch.where(turn[..., 3:] < 0, -turn, turn)


def _about(axis: str, angle: torch.Tensor) -> torch.Tensor:
    half = angle / 2
    parts = [torch.zeros_like(half)] * 3 + [half.cos()]
    parts["xyz".index(axis)] = half.sin()
    return torch.stack(parts, dim=-1)


def _fixed_axis_angles(axes: str, turn: torch.Tensor) -> torch.Tensor:
    """Euler angles from -pi to pi, by the method of Bernardes and Viollet (2022), in its notation."""
    i, j, k = map("xyz".index, axes)
    sign = (i - j) * (j - k) * (k - i) // 2
    q = turn.unbind(-1)
    a = q[3] - q[j]
    b = sign * q[k] + q[i]
    c = q[3] + q[j]
    d = sign * q[k] - q[i]
    half_sum = b.atan2(a)
    half_difference = d.atan2(c)
    middle = 2 * c.hypot(d).atan2(a.hypot(b)) - math.pi / 2
    angles = torch.stack([half_sum - half_difference, middle, sign * (half_sum + half_difference)], dim=-1)
    return angles - 2 * math.pi * (angles / (2 * math.pi)).round()
