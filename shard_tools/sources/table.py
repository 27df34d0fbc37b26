"""The formats that can be converted, and finding out from its content which one a source has."""

from collections.abc import Mapping, Sequence
from typing import Any

from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.sources import hub, rlds, shards
from playshards.shard_tools.sources.array_stores import hdf5, replay_buffer
from playshards.shard_tools.sources.choices import checked, with_choices
from playshards.shard_tools.sources.lerobot import layout as lerobot
from playshards.shard_tools.sources.npz import layout as npz
from playshards.shard_tools.sources.source import NPZ_LAYOUTS, Source, SourceSplit
from playshards.shard_tools.storage.locations import Location, is_url

# The first module that finds splits has read the source. What is left is npz, or is explained there.
FORMATS = {"RLDS": rlds, "LeRobot": lerobot, "Zarr": replay_buffer, "HDF5": hdf5, "shards": shards}


def find_splits(
    location: Location,
    wanted: Sequence[str] | None = None,
    *,
    npz_layout: str = "auto",
    choices: Mapping[str, Any] | None = None,
) -> list[SourceSplit]:
    """The splits of a source of any format, with the `wanted` fields or all.

    `choices` has `convert`'s arguments cameras, state, action, sentences, channels and episodes, by name,
    and as "resized" the names of the cameras that will be resized.
    """
    choices = checked({**(choices or {}), **({} if npz_layout == "auto" else {"npz_layout": npz_layout})})
    npz_layout = choices.get("npz_layout", "auto")
    if npz_layout not in NPZ_LAYOUTS:
        raise ValueError(f"npz_layout={npz_layout!r} must be one of {NPZ_LAYOUTS}")
    if copy := hub.fetch(location, wanted) if hub.is_on_hub(location) else None:
        location = copy.folder
    sentences, resized = choices.get("sentences") or None, choices.get("resized", ())
    source = Source(location, wanted, npz_layout, sentences, resized)
    tried = (
        (name, FORMATS[name].find_splits(source)) for name in (["shards"] if is_url(location) else FORMATS)
    )
    name, splits = next((found for found in tried if found[1]), None) or ("npz", npz.find_splits(source))
    if npz_layout != "auto" and name != "npz" and (name, npz_layout) != ("HDF5", "whole"):
        raise ValueError(f"npz_layout={npz_layout!r} is for npz files, but the source is {name}")
    if "episodes" in choices and len(splits) > 1:
        names = listed(split.name for split in splits)
        raise ShardError(f"--episodes counts within one split, not {names}. Choose from one split's shards.")
    return [with_choices(copy.noted(split) if copy else split, choices) for split in splits]
