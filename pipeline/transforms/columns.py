"""The names of a vector's columns, by which the joints of two datasets meet."""

import math
import re
from collections.abc import Sequence

from playshards.shard_tools.format.split import Split

Names = Sequence[str | None]  # an entry for each column, which is None if it has no name


def column_names(split: Split, fields: Sequence[str]) -> list[str | None]:
    """The name of each column of these fields, side by side."""
    recorded = split.metadata.get("names") or {}
    names: list[str | None] = []
    for field in fields:
        width = math.prod(split.field(field).shape)
        own = recorded.get(field) or ()
        if len(own) == width:
            names += own
        else:
            names += [None] * width
    return names


def are_joints(names: Names) -> bool:
    """Whether the names tell the columns apart. "motor_0", "motor_1" and so on are names too."""
    return bool(names) and None not in names and len(set(names)) == len(names)


def only_count(names: Names) -> bool:
    """Whether the names are one word with a number, which any robot could have."""
    return len({re.sub(r"\d+", "", name or "") for name in names}) == 1


def places_among(own: Names, leading: Names) -> list[int] | None:
    """Where each of a vector's columns lies among the leading ones, or None if they do not fit in.

    Columns meet by name. Where no name is shared, vectors of one width meet by position.
    """
    if not own:
        return []
    if are_joints(own) and are_joints(leading) and set(own) & set(leading):
        if set(own) <= set(leading):
            return [leading.index(name) for name in own]
        return None
    if len(own) == len(leading):
        return list(range(len(own)))
    return None
