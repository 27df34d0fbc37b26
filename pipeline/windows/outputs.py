"""From `obs_space` and `offsets` to the list of tensors that a window has."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from playshards.pipeline.windows.offsets import WINDOW, Layout
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import ACTION_NAMES
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split

STATE_INFO = ("robot_obs", "scene_obs")
IMAGE_GROUPS = ("rgb_obs", "depth_obs")
_GROUPS = (*IMAGE_GROUPS, "state_obs", "actions", "extra")


@dataclass(frozen=True)
class Output:
    """One field, read at one layout's offsets. `layout` is a position in `Outputs.layouts`."""

    field: str
    layout: int
    alias: str = ""  # the name in the window, if it is not the field's
    apart: bool = False  # it shares no memory with another output of the same frames

    @property
    def name(self) -> str:
        return self.alias or self.field


class Outputs:
    """What to read for each part of a window. A field needed twice at the same offsets is read once.

    `aliases` gives the stored field of each camera in `obs_space` that is only another name for one.
    `action_needs` says what the actions' transforms get: "pair" is CALVIN's, with the state at every step,
    and "start" is the state at the window's start. Any transform under "actions" gives "pose".
    """

    def __init__(
        self,
        split: Split,
        obs_space: Mapping[str, Sequence[str]],
        offsets: Mapping[str, Any],
        max_size: int,
        action_needs: Collection[str],
        aliases: Mapping[str, str],
    ) -> None:
        self.names = names = _checked_names(split, obs_space, aliases)
        given = {name: Layout.parse(value, name, max_size) for name, value in offsets.items()}
        allowed = [
            *_GROUPS,
            "robot_obs",
            "state_info",
            *names["rgb_obs"],
            *names["depth_obs"],
            *names["actions"],
            *names["extra"],
        ]
        if unknown := [repr(name) for name in given if name not in allowed]:
            raise ValueError(
                f"offsets has {listed(unknown)}, but can only have {listed(dict.fromkeys(allowed))}"
            )
        self.layouts: list[Layout] = []
        self.reads: list[Output] = []

        def outputs(named: Sequence[str], *keys: str, apart: bool = False) -> list[Output]:
            """Fields that share the first layout given under these keys."""
            fields = {name: aliases.get(name, name) for name in named}
            layout = next((given[key] for key in keys if key in given), Layout.parse(WINDOW, "", max_size))
            layout = replace(layout, short=any(split.field(field).short for field in fields.values()))
            if fields and layout not in self.layouts:
                self.layouts.append(layout)
            found = [
                Output(fields[name], self.layouts.index(layout), name if name in aliases else "", apart)
                for name in named
            ]
            self.reads += [output for output in dict.fromkeys(found) if output not in self.reads]
            return found

        if len(names["actions"]) > 1 and (parts := set(names["actions"]) & set(given)):
            raise ValueError(
                f'the parts of an action share their offsets: move those of {listed(parts)} to "actions"'
            )
        self.images = {
            group: [outputs([name], name, group)[0] for name in names[group]] for group in IMAGE_GROUPS
        }
        self.state = outputs(names["state_obs"], "robot_obs", "state_obs")
        held = [name for name in STATE_INFO if name in split.fields]
        self.state_info = outputs(held, "state_info", "robot_obs", "state_obs")
        # The actions, then the robot's pose at the same frames if a transform needs it.
        pose = ["robot_obs"] if "pose" in action_needs and names["actions"] and "robot_obs" in held else []
        self.actions = outputs([*names["actions"], *pose], *names["actions"], "actions")
        self.extra = [outputs([name], name, "extra", apart=True)[0] for name in names["extra"]]

        # The released orders count only these reads, so those below must not enter their arithmetic.
        self.counted_reads = list(self.reads)
        self.start_state: list[Output] = []
        if names["actions"] and {"pair", "start"} & set(action_needs):
            state = names["state_obs"] or obs_space_of(split.manifest, warn=False)["state_obs"]
            if "pair" in action_needs and not pose:
                self.actions += (more := [Output(name, self.actions[0].layout) for name in state])
                self.reads += [output for output in more if output not in self.reads]
            if "start" in action_needs:
                given["start"] = Layout.parse([0], "", max_size)
                self.start_state = outputs(state, "start")

    @property
    def fields(self) -> list[str]:
        return sorted({output.field for output in self.reads})

    @property
    def counted_fields(self) -> list[str]:
        return sorted({output.field for output in self.counted_reads})

    @property
    def vectors(self) -> list[Output]:
        """All that is not an image."""
        return [*self.state, *self.state_info, *self.actions, *self.extra, *self.start_state]

    def by_mask_name(self) -> dict[str, Output]:
        groups = {"robot_obs": self.state, "actions": self.actions, "state_info": self.state_info}
        images = {output.name: output for outputs in self.images.values() for output in outputs}
        named = images | {name: outputs[0] for name, outputs in groups.items() if outputs}
        return named | {f"extra/{o.field}" if o.field in named else o.field: o for o in self.extra}


def check_action_fields(names: Sequence[str]) -> None:
    """Several fields are joined, which makes sense for the parts of an action but not for two whole ones."""
    if not names or len(set(names) & set(ACTION_NAMES)) > 1:
        raise ValueError(
            f"obs_space needs exactly one action under 'actions', whole or in parts, not {list(names)}"
        )


def _checked_names(
    split: Split, obs_space: Mapping[str, Sequence[str]], aliases: Mapping[str, str]
) -> dict[str, list[str]]:
    if unknown := [repr(group) for group in obs_space if group not in (*_GROUPS, "language")]:
        raise ValueError(
            f"obs_space has {listed(unknown)}, but can only have {listed([*_GROUPS, 'language'])}"
        )
    names = {}
    for group in _GROUPS:
        if isinstance(obs_space.get(group), str):
            raise ValueError(f"obs_space[{group!r}] must be a list of field names, not {obs_space[group]!r}")
        names[group] = list(obs_space.get(group) or ())
        for field in (split.field(aliases.get(name, name)) for name in names[group]):
            if group in IMAGE_GROUPS and len(field.shape) not in (2, 3):
                raise ShardError(f"{field} is not an image, so it cannot be under {group}")
    return names
