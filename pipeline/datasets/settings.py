"""`WindowDataset`'s arguments: the defaults that follow from the split, and the checks across several."""

import math
import operator
import re
import warnings
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

from playshards.pipeline.arguments import at_least, check_choice
from playshards.pipeline.transforms.base import Transforms, needs_state, runs_on_batches
from playshards.pipeline.windows import rates
from playshards.pipeline.windows.outputs import GROUPS, STATE_INFO, ObsSpace, Outputs, listed_fields
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.conventions import SPLIT_NAMES
from playshards.shard_tools.format.split import Split

LANGUAGE_DEFAULTS = {"skip_frames": 1, "pretrain": False, "aux_lang_loss_window": 1}
USUAL_MIN_SIZE = 16
USUAL_MAX_SIZE = 32

_SLOWEST_FPS = 0.001


def read_only(attribute: str) -> Any:
    """A property that gives this attribute, and says what to do when it is assigned to."""

    def refuse(dataset: object, value: object) -> None:
        raise AttributeError(
            f"this setting cannot become {value!r:.40} now: make a new {type(dataset).__name__}"
        )

    return property(operator.attrgetter(attribute), refuse)


def is_for_validation(split: Split) -> bool:
    """Whether the split has a name such as "validation", "test" or "val_unseen"."""
    name = (split.manifest.split or "").lower()
    if name in SPLIT_NAMES:
        return name not in ("train", "training")
    return bool(re.match("(val|valid|validation)[-_]", name))


def window_sizes(min_size: int | None, max_size: int | None, sizes_matter: bool) -> tuple[int, int]:
    """The least and the greatest size. If nothing in a window depends on its size, one frame will do."""
    if min_size is None and not sizes_matter:
        min_size = 1
        max_size = 1 if max_size is None else max_size
    min_size = at_least(1, "min_window_size", USUAL_MIN_SIZE if min_size is None else min_size)
    max_size = at_least(min_size, "max_window_size", USUAL_MAX_SIZE if max_size is None else max_size)
    return min_size, max_size


def rate_and_pace(split: Split, fps: float | None, stored_fps: float | None) -> tuple[float | None, Fraction]:
    """The windows' rate, if it is known, and how many stored frames one of their steps lasts."""
    for name, rate in (("fps", fps), ("stored_fps", stored_fps)):
        if rate is not None and not (isinstance(rate, Real) and _SLOWEST_FPS <= rate < math.inf):
            raise ValueError(f"{name}={rate!r} must be a number of frames a second, from {_SLOWEST_FPS}")
    folder = _folder(split)
    recorded = split.meaning.fps
    if recorded and stored_fps and rates.pace_of(recorded, stored_fps) != 1:
        raise ValueError(f"{folder} records {recorded:g} frames a second, not {stored_fps:g}")
    stored_fps = recorded or stored_fps
    if fps is None:
        return stored_fps, rates.OWN_RATE
    if stored_fps is None:
        raise ValueError(
            f"fps={fps:g} needs the rate of {folder}, which records none. Record it with "
            f"`playshards convert {folder} {folder} --fps RATE`, or give stored_fps="
        )
    return fps, rates.pace_of(stored_fps, fps)


def actions_are_deltas(split: Split, fields: Sequence[str], stated: bool | None, pace: Fraction) -> bool:
    """An action of unknown kind is padded like an absolute one, but it cannot be resampled."""
    if stated is not None:
        return bool(stated)
    if not fields:
        return False
    known = split.meaning.relative_actions(fields)
    if known is None and pace != 1:
        folder = _folder(split)
        raise ValueError(
            f"at another rate deltas are summed and absolute values are not, but it is unknown which "
            f"{listed(fields)} of {folder} holds. Record it with `playshards convert {folder} {folder}` and "
            "--relative-actions or --absolute-actions, or give relative_actions="
        )
    return bool(known)


def state_info_fields(split: Split, obs_space: ObsSpace, asked_for: bool) -> list[str]:
    """The fields under `state_info`. One that nobody asked for must not cost windows or hold bad frames."""
    if obs_space.get("state_info") is not None:
        return [split.field(name).name for name in listed_fields(obs_space, "state_info")]
    stored = [name for name in STATE_INFO if name in split.fields]
    if asked_for:
        return stored
    loaded = {name for group in GROUPS for name in listed_fields(obs_space, group)}
    faulty = {exclusion.field for exclusion in split.exclusions} - loaded
    if left_out := [name for name in stored if name in faulty]:
        warnings.warn(
            f"state_info lacks {listed(left_out)}, which has excluded frames and was not asked for. "
            'To choose its fields, list them under obs_space["state_info"]',
            stacklevel=3,
        )
    return [name for name in stored if name not in faulty]


def action_needs(transforms: Transforms, action_fields: Sequence[str]) -> list[str]:
    """What the actions' transforms need besides the actions, as `Outputs` calls it."""
    needs = []
    if "actions" in transforms:
        needs.append("pose")
    if transforms.get("actions") is not None and not runs_on_batches(transforms["actions"]):
        needs.append("pair")
    if any(needs_state(transforms.get(key)) for key in ("actions", *action_fields)):
        needs.append("start")
    return needs


def check_language_settings(key: str, **given: Any) -> None:
    for name, default in LANGUAGE_DEFAULTS.items():
        if key != "lang" and given[name] != default:
            raise ValueError(
                f'{name} has no effect without key="lang". For fewer episode windows, use starts='
            )


def check_subset(
    key: str,
    holdout: float,
    holdout_seed: int,
    frames: object,
    fraction: float,
    unannotated: bool,
    trim: bool | None,
) -> None:
    if holdout_seed and not holdout:
        raise ValueError(f"holdout_seed={holdout_seed} needs holdout, the share of episodes to hold out")
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction={fraction} must be above 0 and at most 1")
    if trim and frames is None:
        raise ValueError("trim=True needs frames=, the ranges to keep")
    if unannotated and key == "lang":
        raise ValueError('unannotated=True needs key="vis"')


def check_padding(pad: bool, pad_with: str, outputs: Outputs) -> None:
    """Without `pad`, only offsets beyond a range and missing last values are still padded."""
    check_choice("pad_with", pad_with, ("repeat", "zeros"))
    if pad:
        return
    if any(any(layout.sized) and not all(layout.sized) for layout in outputs.layouts):
        raise ValueError(
            'pad=False has no effect on offsets that add frames to "window". Use the mask to find padding'
        )
    if pad_with == "zeros" and all(all(layout.sized) and not layout.short for layout in outputs.layouts):
        raise ValueError('pad_with="zeros" has no effect with pad=False. Drop one of them')


def _folder(split: Split) -> str:
    return split.store.where("").rstrip("/")
