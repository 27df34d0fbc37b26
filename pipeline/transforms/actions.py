"""Transforms that make actions relative to the robot's state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from playshards.pipeline.arguments import check_choice
from playshards.pipeline.transforms import rotations
from playshards.pipeline.transforms.base import Transform, Transforms, WindowContext, action_keys, steps_of
from playshards.pipeline.transforms.columns import Names
from playshards.pipeline.transforms.normalizers import Normalizer
from playshards.shard_tools.errors import listed

Columns = Sequence[int | str]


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
        width = state_width = 1
        if self.rotation or self.state_rotation:
            width = _pose_width("rotation", self.rotation)
            state_width = _pose_width("state_rotation", self.state_rotation or self.rotation)
        count, spare = divmod(len(self.columns), width)
        if spare or len(self.state_columns or self.columns) != count * state_width:
            raise ValueError(f"{self} needs {state_width} state columns for every {width} of the action")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"{self} names a column twice")

    def resolved(self, action_names: Names, state_names: Names) -> "RelativeToState":
        """A copy that has column numbers in place of joint names."""
        own, of_state = self._numbers(action_names, state_names)
        if self.state_columns is None:
            for column, state_column in zip(own, of_state):
                _check_same_joint(action_names, column, state_names, state_column)
        return replace(self, columns=own, state_columns=of_state)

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
        if state.ndim < actions.ndim:
            state = state.unsqueeze(-2)
        own, of_state = self._numbers([None] * actions.shape[-1], [None] * state.shape[-1])
        if self.rotation is None:
            shift = state.new_zeros(*state.shape[:-1], actions.shape[-1])
            shift[..., own] = state[..., of_state]
            return actions + shift if back else actions - shift

        position, turn = _poses(actions[..., own], self.rotation)
        origin, frame = _poses(state[..., of_state], self.state_rotation or self.rotation)
        if back:
            position = origin + rotations.turned(frame, position)
            turn = rotations.product(frame, turn)
        else:
            undoing = rotations.inverse(frame)
            position = rotations.turned(undoing, position - origin)
            turn = rotations.shortest(rotations.product(undoing, turn))
        moved = actions.clone()
        moved[..., own] = torch.cat([position, rotations.written_as(self.rotation, turn)], dim=-1).flatten(-2)
        return moved

    def _numbers(self, action_names: Names, state_names: Names) -> tuple[list[int], list[int]]:
        """The columns of the action, and those of the state."""
        own = [_number(column, action_names, "action") for column in self.columns]
        of_state = [_number(column, state_names, "state") for column in self.state_columns or self.columns]
        return own, of_state


def _pose_width(argument: str, kind: str | None) -> int:
    """The columns of a position and a rotation of this kind."""
    check_choice(argument, kind, tuple(rotations.WIDTHS))
    return 3 + rotations.WIDTHS[str(kind)]


def _poses(columns: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions (..., poses, 3), and their rotations as quaternions."""
    poses = columns.unflatten(-1, (-1, 3 + rotations.WIDTHS[kind]))
    return poses[..., :3], rotations.quaternions(kind, poses[..., 3:])


def _checked_columns(argument: str, given: Any) -> list[int | str]:
    columns = np.array(given, object).ravel().tolist()
    if not columns or not all(map(_is_column, columns)):
        raise ValueError(f"{argument}={given!r} must list joint names, or column numbers from 0")
    return [np.asarray(column).item() for column in columns]


def _is_column(column: Any) -> bool:
    return isinstance(column, str) or (np.asarray(column).dtype.kind in "iu" and column >= 0)


def _check_same_joint(action_names: Names, column: int, state_names: Names, state_column: int) -> None:
    """Refuse a number that stands for one joint in the action and for another in the state."""
    name = action_names[column]
    state_name = state_names[state_column]
    if name and state_name and name != state_name and (name in state_names or state_name in action_names):
        raise ValueError(
            f"column {column} is {name!r} in the action but {state_name!r} in the state: "
            "give RelativeToState the joints' names, or state_columns"
        )


def _number(column: int | str, names: Names, vector: str) -> int:
    if isinstance(column, int):
        if column >= len(names):
            raise ValueError(
                f"RelativeToState needs column {column}, but the {vector} has {len(names)} columns"
            )
        return column
    if names.count(column) == 1:
        return names.index(column)
    known = "unknown here, so give numbers"
    if any(names):
        known = listed([name for name in names if name])
    raise ValueError(f"RelativeToState needs one column {column!r} in the {vector}, whose names are: {known}")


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
        scaled_move = np.clip(move, -self.max_pos, self.max_pos) / self.max_pos
        scaled_turn = np.clip(turn, -self.max_orn, self.max_orn) / self.max_orn
        return np.concatenate([scaled_move, scaled_turn, actions[..., -1:]], axis=-1)


def standing_still(transforms: Transforms, fields: Sequence[str], width: int) -> torch.Tensor:
    """What the normalisers make of a relative action of zero, with a row per step if they have."""
    action = torch.zeros(1)
    for key in action_keys(transforms, fields):
        for step in steps_of(transforms[key]):
            if isinstance(step, Normalizer):
                shapes = (values.shape for values in step.centre_and_scale())
                action = step.scaled(action.expand(np.broadcast_shapes(action.shape, *shapes)))
    columns = action.shape[-1]
    if columns == 1:
        return action.expand(*action.shape[:-1], width)
    # A later step of the user's may have added or dropped columns.
    return torch.nn.functional.pad(action, (0, width - columns))
