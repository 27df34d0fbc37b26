"""The formats that can be converted, and finding out from its content which one a source has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.manifest import MANIFEST
from playshards.shard_tools.sources import hub, rlds, shards
from playshards.shard_tools.sources.array_stores import hdf5, replay_buffer
from playshards.shard_tools.sources.choices import checked, with_choices
from playshards.shard_tools.sources.hub_repository import Repository
from playshards.shard_tools.sources.lerobot import layout as lerobot
from playshards.shard_tools.sources.npz import layout as npz
from playshards.shard_tools.sources.source import NPZ_LAYOUTS, Source, SourceSplit
from playshards.shard_tools.storage.locations import Location, is_web, local_path

# The first module that finds splits has read the source. The last finds some, or says what the source is.
FORMATS = {
    "RLDS": rlds,
    "LeRobot": lerobot,
    "Zarr": replay_buffer,
    "HDF5": hdf5,
    "shards": shards,
    "npz": npz,
}
_READ_ON_THE_HUB = ("RLDS", "LeRobot")  # the others are downloaded first

Found = tuple[str, list[SourceSplit]]  # with the name of their format


def find_splits(
    location: Location,
    wanted: Sequence[str] | None = None,
    *,
    npz_layout: str = "auto",
    choices: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[SourceSplit]:
    """The splits of a source of any format, with the `wanted` fields or all.

    `choices` has `convert`'s arguments cameras, state, action, sentences, channels and episodes, by name,
    and as "resized" the names of the cameras that will be resized. `storage_options` go to fsspec.
    """
    choices = checked(choices or {})
    if npz_layout != "auto":
        choices["npz_layout"] = npz_layout
    npz_layout = choices.get("npz_layout", "auto")
    if npz_layout not in NPZ_LAYOUTS:
        raise ValueError(f"npz_layout={npz_layout!r} must be one of {NPZ_LAYOUTS}")
    source = Source(
        location,
        wanted,
        npz_layout,
        sentences=choices.get("sentences") or None,
        resized=choices.get("resized", ()),
        episodes=choices.get("episodes"),
        storage_options=storage_options,
    )
    if hub.is_on_hub(location):
        name, splits = _on_the_hub(source)
    elif local_path(location):
        if storage_options:
            raise ValueError(f"source_options are for a source at a URL, and {location} is local")
        name, splits = _first_found(source, list(FORMATS))
    else:
        name, splits = _at_a_url(source)
    if npz_layout != "auto" and name != "npz" and (name, npz_layout) != ("HDF5", "whole"):
        raise ValueError(f"npz_layout={npz_layout!r} is for npz files, but the source is {name}")
    if "episodes" in choices and len(splits) > 1 and name != "LeRobot":  # which numbers all splits through
        names = listed(split.name for split in splits)
        raise ShardError(f"--episodes counts within one split, not {names}. Choose from one split's shards.")
    return [with_choices(split, choices) for split in splits]


def _first_found(source: Source, names: Sequence[str]) -> Found:
    tree = source.browser.tree
    try:
        for name in names:
            if splits := FORMATS[name].find_splits(source):
                return name, splits
        return "", []
    finally:
        tree.check_reachable()  # a format takes whatever it cannot read for damage


def _at_a_url(source: Source) -> Found:
    """Shards need no listing, so they may lie where none is given."""
    names = list(FORMATS)
    if is_web(source.location):
        if splits := shards.find_splits(source):
            return "shards", splits
        return _first_found(source, [name for name in names if name != "shards"])
    try:
        top = source.browser[""]
    except ShardError:
        if splits := _unlisted_shards(source):
            return "shards", splits
        raise
    if MANIFEST in top.files:
        names.sort(key=lambda name: name != "shards")
    elif source.browser.lone or top.has_npz():
        names.remove("shards")
    return _first_found(source, names)


def _unlisted_shards(source: Source) -> list[SourceSplit]:
    try:
        return shards.find_splits(source)
    except ShardError:  # the failure to list says more
        return []


def _on_the_hub(source: Source) -> Found:
    if source.storage_options:
        raise ValueError("an hf:// source takes no source_options: set HF_TOKEN and HF_ENDPOINT instead")
    repository = Repository.find(source.location)
    name = ""
    splits: list[SourceSplit] = []
    if not hub.is_cached(repository, source.episodes):
        if not repository.is_offline:
            name, splits = _first_found(replace(source, location=repository.url), _READ_ON_THE_HUB)
        if not splits:
            repository.download_all()
    if not splits:
        name, splits = _first_found(replace(source, location=repository.folder), list(FORMATS))
    return name, [hub.with_origin(split, repository) for split in splits]
