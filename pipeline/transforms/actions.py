"""Transforms that make actions relative to the robot's state."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from playshards.pipeline.arguments import check_choice
from playshards.pipeline.transforms.base import Transform, Transforms, WindowContext, action_keys, steps_of
from playshards.pipeline.transforms.normalizers import Normalizer
from playshards.shard_tools.errors import listed

Columns = Sequence[int | str]

_EULER = ["".join(order) for axes in ("xyz", "XYZ") for order in itertools.permutations(axes)]
# The columns of a pose, with its position.
_POSE_WIDTHS = {"quaternion_xyzw": 7, "quaternion_wxyz": 7, "rotation_vector": 6} | {
    f"euler_{axes}": 6 for axes in _EULER
}


@dataclass
class RelativeToState(Transform):
    """Makes some columns of the actions relative to the state at the window's start.

    The other columns stay absolute. It belongs under "actions", before any normaliser. The state is the
    `state_obs` fields, joined, as they are stored. Called directly, it takes the pair `(actions, state)`.

    Args:
        columns: The action's columns, by number or by joint name. The state's column of the same number or
            name is subtracted from each.
        rotation: Makes the columns one or more poses, each a position and then a rotation, which are
            expressed in the frame of the state's pose. It is "quaternion_xyzw", "quaternion_wxyz",
            "rotation_vector", or Euler angles in radians such as "euler_xyz". As in SciPy, small letters are
            fixed axes and capitals are moving ones.
        state_columns: The state's columns, if they are not the action's.
        state_rotation: The state's kind of rotation, if it is not the action's.

    Raises:
        ValueError: A column is unknown or repeated, or the state does not match the columns.

    Example:
        >>> relative = RelativeToState([0])
        >>> relative((np.array([[5.0, 1.0], [6.0, 0.0]]), np.array([4.0, 9.0]))).tolist()
        [[1.0, 1.0], [2.0, 0.0]]
        >>> relative.inverse(np.array([[1.0, 1.0]]), np.array([4.0, 9.0])).tolist()
        [[5.0, 1.0]]
    """

    NEEDS_STATE = True

    columns: Columns
    rotation: str | None = None
    state_columns: Columns | None = None
    state_rotation: str | None = None

    def __post_init__(self) -> None:
        self.columns = _checked_columns("columns", self.columns)
        if self.state_columns is not None:
            self.state_columns = _checked_columns("state_columns", self.state_columns)
        widths = [1, 1]
        if self.rotation or self.state_rotation:
            kinds = self.rotation, self.state_rotation or self.rotation
            for name, kind in zip(("rotation", "state_rotation"), kinds):
                check_choice(name, kind, tuple(_POSE_WIDTHS))
            widths = [_POSE_WIDTHS[str(kind)] for kind in kinds]
        count, spare = divmod(len(self.columns), widths[0])
        if spare or len(self.state_columns or self.columns) != count * widths[1]:
            raise ValueError(f"{self} needs {widths[1]} state columns for every {widths[0]} of the action")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"{self} names a column twice")

    def resolved(
        self, action_names: Sequence[str | None], state_names: Sequence[str | None]
    ) -> "RelativeToState":
        """A copy that has numbers for names. Both lists have an entry per column, None if it has no name."""
        own = [_number(column, action_names, "action") for column in self.columns]
        other = [_number(column, state_names, "state") for column in self.state_columns or self.columns]
        for column, state_column in zip(own, other) if self.state_columns is None else ():
            name, state_name = [*action_names[column:], None][0], [*state_names[state_column:], None][0]
            if (
                name
                and state_name
                and name != state_name
                and (name in state_names or state_name in action_names)
            ):
                raise ValueError(
                    f"column {column} is {name!r} in the action but {state_name!r} in the state: "
                    "give RelativeToState the joints' names, or state_columns"
                )
        return replace(self, columns=own, state_columns=other)

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        return self._moved(batch, context.state, back=False)

    def inverse(self, values: Any, state: Any) -> Any:
        """Relative actions (..., steps, A) as absolute ones, given the state (..., D) that they start from.

        The state is not normalised. An array gives an array.
        """
        if not isinstance(values, torch.Tensor):
            return self.inverse(torch.tensor(np.asarray(values)), state).numpy()
        return self._moved(values, state, back=True)

    def _moved(self, actions: torch.Tensor, state: Any, *, back: bool) -> torch.Tensor:
        if state is None:
            raise ValueError(
                f"{self} needs the state: call it on (actions, state), and inverse(actions, state)"
            )
        actions = actions.to(torch.promote_types(actions.dtype, torch.float32))
        state = torch.asarray(state, copy=True).to(actions)
        state = state.unsqueeze(-2) if state.ndim < actions.ndim else state
        own = [_number(column, [None] * actions.shape[-1], "action") for column in self.columns]
        other = [_number(c, [None] * state.shape[-1], "state") for c in self.state_columns or self.columns]
        if self.rotation is None:
            shift = state.new_zeros(*state.shape[:-1], actions.shape[-1])
            shift[..., own] = state[..., other]
            return actions + shift if back else actions - shift
        position, turn = _poses(actions[..., own], self.rotation)
        origin, frame = _poses(state[..., other], self.state_rotation or self.rotation)
        if back:
            position, turn = origin + _turned(frame, position), _product(frame, turn)
        else:
            frame = torch.cat([-frame[..., :3], frame[..., 3:]], dim=-1)
            position, turn = _turned(frame, position - origin), _shortest(_product(frame, turn))
        moved = actions.clone()
        moved[..., own] = torch.cat([position, _written_as(self.rotation, turn)], dim=-1).flatten(-2)
        return moved


def _checked_columns(name: str, given: Any) -> list[int | str]:
    columns = [given] if isinstance(given, str) else np.array(given, object).ravel().tolist()
    if not columns or not all(
        isinstance(c, str) or (np.asarray(c).dtype.kind in "iu" and c >= 0) for c in columns
    ):
        raise ValueError(f"{name}={given!r} must list joint names, or column numbers from 0")
    return [str(column) if isinstance(column, str) else operator.index(column) for column in columns]


def _number(column: int | str, names: Sequence[str | None], part: str) -> int:
    if isinstance(column, int):
        if column >= len(names):
            raise ValueError(
                f"RelativeToState needs column {column}, but the {part} has {len(names)} columns"
            )
        return column
    if names.count(column) != 1:
        known = listed([name for name in names if name]) if any(names) else "unknown here, so give numbers"
        raise ValueError(
            f"RelativeToState needs one column {column!r} in the {part}, whose names are: {known}"
        )
    return names.index(column)


def _poses(columns: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions (..., poses, 3), and unit quaternions in the order x, y, z, w."""
    poses = columns.unflatten(-1, (-1, _POSE_WIDTHS[kind]))
    position, values = poses[..., :3], poses[..., 3:]
    if kind.startswith("quaternion"):
        return position, values.roll(-kind.endswith("wxyz"), -1) / values.norm(dim=-1, keepdim=True)
    if kind == "rotation_vector":
        half = values.norm(dim=-1, keepdim=True) / 2
        return position, torch.cat([values * torch.sinc(half / math.pi) / 2, half.cos()], dim=-1)
    turns = []
    for axis, half in zip(kind[-3:].lower(), (values / 2).unbind(-1)):
        parts = [half.sin() if other == axis else torch.zeros_like(half) for other in "xyz"]
        turns.append(torch.stack([*parts, half.cos()], dim=-1))
    first, second, third = turns[::-1] if kind.islower() else turns
    return position, _product(_product(first, second), third)


def _written_as(kind: str, turn: torch.Tensor) -> torch.Tensor:
    if kind.startswith("quaternion"):
        return turn.roll(int(kind.endswith("wxyz")), -1)
    if kind == "rotation_vector":
        axis, w = _shortest(turn).split(3, dim=-1)
        return 2 * axis / torch.sinc(torch.atan2(axis.norm(dim=-1, keepdim=True), w) / math.pi)
    # The method of Bernardes and Viollet (2022), for fixed axes. Moving axes are the same ones in reverse.
    order = 1 if kind.islower() else -1
    i, j, k = ("xyz".index(axis) for axis in kind[-3:].lower()[::order])
    sign, parts = (i - j) * (j - k) * (k - i) // 2, turn.unbind(-1)
    a, c = parts[3] - parts[j], parts[3] + parts[j]
    b, d = sign * parts[k] + parts[i], sign * parts[k] - parts[i]
    mean, half_gap, middle = b.atan2(a), d.atan2(c), 2 * c.hypot(d).atan2(a.hypot(b)) - math.pi / 2
    angles = torch.stack([mean - half_gap, middle, sign * (mean + half_gap)][::order], dim=-1)
    return angles - 2 * math.pi * (angles / (2 * math.pi)).round()


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    (u, s), (v, t) = (turn.split(3, dim=-1) for turn in torch.broadcast_tensors(left, right))
    return torch.cat([s * v + t * u + u.cross(v, dim=-1), s * t - (u * v).sum(-1, keepdim=True)], dim=-1)


def _turned(turn: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    axis, vectors = torch.broadcast_tensors(turn[..., :3], vectors)
    return vectors + 2 * axis.cross(axis.cross(vectors, dim=-1) + turn[..., 3:] * vectors, dim=-1)


def _shortest(turn: torch.Tensor) -> torch.Tensor:
    """Of a rotation's two quaternions, the one nearer to no turn."""
    return torch.where(turn[..., 3:] < 0, -turn, turn)


@dataclass
class RelativeActions:
    """Turns absolute targets into steps from the robot's pose, clipped and scaled to -1..1.

    It belongs under the key "actions", which gives it the arrays `(actions, robot_obs)`. Both begin with a
    position and Euler angles. It returns (T, 7), ending with the gripper's action as it was.

    Args:
        max_pos: The distance that becomes 1.
        max_orn: The angle that becomes 1.

    Raises:
        ValueError: An argument is not above 0, or it is not given both arrays.

    Example:
        >>> RelativeActions(0.02, 0.05)((np.full((1, 7), 0.01), np.zeros((1, 15))))[0, :4].round(2)
        array([0.5, 0.5, 0.5, 0.2])
    """

    max_pos: float
    max_orn: float

    def __post_init__(self) -> None:
        if min(np.min(self.max_pos), np.min(self.max_orn)) <= 0:
            raise ValueError(f"{self} needs arguments above 0")

    def __call__(self, actions_and_robot_obs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        if not isinstance(actions_and_robot_obs, tuple | list) or actions_and_robot_obs[1] is None:
            raise ValueError('RelativeActions must come first under "actions", and needs the field robot_obs')
        actions, robot_obs = actions_and_robot_obs
        move = actions[..., :3] - robot_obs[..., :3]
        turn = (actions[..., 3:6] - robot_obs[..., 3:6] + np.pi) % (2 * np.pi) - np.pi
        scaled = [
            np.clip(step, -most, most) / most for step, most in ((move, self.max_pos), (turn, self.max_orn))
        ]
        return np.concatenate([*scaled, actions[..., -1:]], axis=-1)


def standing_still(transforms: Transforms, fields: Sequence[str], width: int) -> torch.Tensor:
    """What the normalisers make of a relative action of zero, with a row per step if they have."""
    action = torch.zeros(1)
    for key in action_keys(transforms, fields):
        for step in steps_of(transforms[key]):
            if isinstance(step, Normalizer):
                shapes = (values.shape for values in step.centre_and_scale())
                action = step.scaled(action.expand(np.broadcast_shapes(action.shape, *shapes)))
    # A later step of the user's may have added or dropped columns.
    columns = action.shape[-1]
    return (
        action.expand(*action.shape[:-1], width)
        if columns == 1
        else torch.nn.functional.pad(action, (0, width - columns))
    )
