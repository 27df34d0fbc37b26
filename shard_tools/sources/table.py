"""The formats that can be converted, and finding out from its content which one a source has."""

from collections.abc import Mapping, Sequence
from typing import Any

from playshards.shard_tools.sources import hub
from playshards.shard_tools.sources.array_stores import hdf5, replay_buffer
from playshards.shard_tools.sources.lerobot import layout as lerobot
from playshards.shard_tools.sources.npz import layout as npz
from playshards.shard_tools.sources.rlds import layout as rlds
from playshards.shard_tools.sources.source import NPZ_LAYOUTS, Format, Source, SourceSplit
from playshards.shard_tools.storage.locations import Location

# The first to recognise a source reads it. npz comes last, and explains a source that is none of these.
FORMATS: dict[str, Format] = {
    "RLDS": rlds,
    "LeRobot": lerobot,
    "Zarr": replay_buffer,
    "HDF5": hdf5,
    "npz": npz,
}


def find_splits(
    location: Location,
    wanted: Sequence[str] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    npz_layout: str = "auto",
) -> list[SourceSplit]:
    """The splits of a source of any format, with the `wanted` fields or all."""
    if npz_layout not in NPZ_LAYOUTS:
        raise ValueError(f"npz_layout={npz_layout!r} must be one of {NPZ_LAYOUTS}")
    if hub.is_on_hub(location):
        location = hub.download(location)
    source = Source(location, wanted, storage_options, npz_layout)
    name = next(name for name, known in FORMATS.items() if known.recognises(source))
    if npz_layout != "auto" and name != "npz" and (name, npz_layout) != ("HDF5", "whole"):
        raise ValueError(f"npz_layout={npz_layout!r} is for npz files, but the source is {name}")
    return FORMATS[name].find_splits(source)
