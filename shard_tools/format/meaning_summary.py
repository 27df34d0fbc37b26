"""A split's meaning and exclusions, as `convert` and `info` show them."""

from contextlib import suppress
from typing import Any

from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.format import pixel_scales
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.meaning import STATED, float_cameras
from playshards.shard_tools.format.split import Split

_ACTIONS = {
    True: "deltas, so windows pad them with rest",
    False: "absolute, so windows repeat the last one",
    None: "not known to be deltas or absolute. --relative-actions or --absolute-actions says which",
}


def meaning_as_json(split: Split) -> dict[str, Any]:
    """None stands for what is not known."""
    meaning = split.meaning
    pixel_ranges: dict[str, Any] = dict.fromkeys(_ranged_cameras(split))
    for name in pixel_ranges:
        with suppress(ShardError):
            pixel_ranges[name] = meaning.pixel_range(name)
    return {
        "fps": meaning.fps,
        "relative_actions": meaning.relative_actions(obs_space_of(split.manifest)["actions"]),
        "pixel_ranges": pixel_ranges,
        **meaning.of_episodes(),
    }


def meaning_lines(split: Split) -> list[str]:
    actions = obs_space_of(split.manifest)["actions"]
    lines = [f"rate: {_rate(split)}"]
    if actions:
        lines.append(f"actions are {_ACTIONS[split.meaning.relative_actions(actions)]}")
    lines.append(f"last step: {_last_step(split, actions)}")
    lines += [_pixel_range(split, name) for name in _ranged_cameras(split)]
    if split.exclusions:
        lines.append(f"excluded: {_exclusions(split)}")
    return lines


def _ranged_cameras(split: Split) -> list[str]:
    stated = split.manifest.meaning.get(STATED, {}).get("pixel_ranges", {})
    return sorted({*float_cameras(split.manifest), *stated})


def _rate(split: Split) -> str:
    fps = split.meaning.fps
    if fps is None:
        return "not known. --fps states it"
    sources = split.metadata.get("fps")
    if sources and sources != fps:
        return f"{fps:g} frames a second as stated, where the source says {sources:g}; no frame was dropped"
    return f"{fps:g} frames a second"


def _last_step(split: Split, actions: list[str]) -> str:
    if not split.meaning.include_last_frame:
        return "in no window, by CALVIN's rule"
    if actions and not split.meaning.last_action_valid:
        return "as in RLDS, its action is not valid where is_last is set, and is never served"
    lasts = split.episodes[:, 1]
    lacking = max((int((split.last_valid(name) < lasts).sum()) for name in actions), default=0)
    if lacking:
        return f"it has no action in {counted(lacking, 'episode')}"
    return "valid"


def _pixel_range(split: Split, name: str) -> str:
    counts = split.manifest.pixel_scales.get(name, {})
    try:
        black, white = split.meaning.pixel_range(name)
    except ShardError:
        return f"{pixel_scales.doubt(name, split.meaning.scale_counts(name))}. --pixel-range says which"
    line = f"{name} runs from {black:g} (black) to {white:g} (white)"
    if odd := pixel_scales.odd_frames(counts, (black, white)):
        line += f", which {counted(odd, 'frame')} of it did not fit"
    return line


def _exclusions(split: Split) -> str:
    spans = ranges.union(ranges.as_ranges([(row.first, row.last) for row in split.exclusions]))
    frames = int(ranges.lengths(ranges.intersect(split.clips.ranges, spans)).sum())
    fields = sorted({row.field or "all fields" for row in split.exclusions})
    return f"{counted(frames, 'frame')}, in {listed(fields, 5)}"
