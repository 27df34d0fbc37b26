"""What a mixture says of itself: a row for each part, and a line for the cameras that a part lacks."""

from collections.abc import Sequence

from playshards.pipeline.batching.mixed_layout import CAMERA_GROUPS, MixedLayout
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.shard_tools.errors import listed

HEADINGS = ("dataset", "share", "rate", "robot", "state", "action", "cameras", "times seen")


def row(
    layout: MixedLayout, name: str, part: WindowDataset, robot: str, share: float, samples: int
) -> list[str]:
    """A part's cells, under `HEADINGS`."""
    number = layout.names.index(name)
    widths = [str(layout.holders((key,))[number].sum()) for key in ("robot_obs", "actions")]
    cameras = listed(_cameras_of(layout)[number])
    times_seen = share * samples / part.drawn_windows
    return [name, f"{share:.1%}", rate_of(part), robot, *widths, cameras, f"{times_seen:,.2f}"]


def rate_of(part: WindowDataset) -> str:
    if part.fps is None:
        return "no rate"
    return f"{part.fps:g} Hz"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(cells, widths)).rstrip() for cells in rows]


def missing_camera_lines(layout: MixedLayout) -> dict[str, str]:
    """For each part that lacks some of the batch's cameras, a sentence that says so."""
    every = [path[1] for path in layout.leaves if path[0] in CAMERA_GROUPS]
    lines = {}
    for name, own in zip(layout.names, _cameras_of(layout)):
        lacking = [camera for camera in every if camera not in own]
        if not lacking:
            continue
        lines[name] = f"{name!r} gets black pictures, and a false mask, for {listed(lacking)}."
        if own:
            lines[name] += f" If that is another name for one of its own ({listed(own)}), use `rename`."
    return lines


def parts_with_other_names(layout: MixedLayout) -> list[str]:
    """The parts that lack a camera of some other part, which in turn lacks one of theirs."""
    cameras = [set(own) for own in _cameras_of(layout)]
    return [
        name
        for name, own in zip(layout.names, cameras)
        if any(own - other and other - own for other in cameras)
    ]


def _cameras_of(layout: MixedLayout) -> list[list[str]]:
    """For each part, the batch's names of the cameras that it has."""
    paths = [path for path in layout.leaves if path[0] in CAMERA_GROUPS]
    return [[path[1] for path in paths if layout.holders(path)[part]] for part in range(len(layout.names))]
