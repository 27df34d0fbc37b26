"""Finding the settings of a dataset that can have no effect, so that it can warn of them."""

from collections.abc import Iterator, Mapping
from typing import Any

from playshards.pipeline.batching.processing import PROPRIO_KEYS
from playshards.pipeline.windows.outputs import Outputs
from playshards.shard_tools.errors import listed

LANGUAGE_DEFAULTS = {"skip_frames": 1, "pretrain": False, "aux_lang_loss_window": 1}

_FOR_MODELS = "n_state_obs"  # CALVIN's models read it from the same configuration


def idle_settings(dataset: Any, outputs: Outputs) -> Iterator[str]:
    """A sentence for each, which says what to do instead."""
    for name, default in LANGUAGE_DEFAULTS.items():
        if not dataset.with_lang and getattr(dataset, name) != default:
            yield f'{name} has no effect without key="lang". For fewer episode windows, use starts='
    if dataset.pad_with == "zeros" and not dataset.pad and not dataset.offsets:
        yield 'pad_with="zeros" has no effect with pad=False. Drop one of them'
    if not dataset.pad and any(len(set(layout.sized)) > 1 for layout in outputs.layouts):
        yield 'pad=False has no effect on offsets that add frames to "window". Use the mask to find padding'
    if {"robot_obs", "state_obs"} <= set(dataset.offsets or ()):
        yield 'offsets["state_obs"] has no effect beside offsets["robot_obs"]. Give one of them'
    if dataset.observation_space.get("language") not in (None, [], (), ["language"], ("language",)):
        yield 'obs_space["language"] chooses nothing. For sentences use key="lang", and lang_folder for a set'
    yield from _idle_proprio_keys(dataset.proprio_state)


def _idle_proprio_keys(settings: Mapping[str, Any]) -> Iterator[str]:
    if unknown := [repr(key) for key in settings if key not in (*PROPRIO_KEYS, _FOR_MODELS)]:
        yield f"proprio_state has {listed(unknown)}, which has no effect. Use {listed(PROPRIO_KEYS)}"
    exempt = settings.get("normalize", True) and settings.get("normalize_robot_orientation") is False
    if exempt and settings.get("robot_orientation_idx") is None:
        yield "normalize_robot_orientation=False has no effect until robot_orientation_idx gives the columns"
