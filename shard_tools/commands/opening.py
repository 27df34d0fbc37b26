"""Opening what a command was given: shards as they are, and any other source through the cache."""

import shlex
from collections.abc import Iterable

from playshards.shard_tools.conversion.cache import is_cached, shards_of
from playshards.shard_tools.conversion.cache_source import is_source
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.storage.locations import Location, local_path, shown


def open_splits(dataset: Location, jobs: int = 1, episodes: Iterable[int] | None = None) -> list[Split]:
    """Each split, to be read. A source of another format is converted, or at least its `episodes` are."""
    return [Split(location) for location in shards_of(dataset, jobs=jobs, episodes=episodes)]


def open_own_splits(dataset: Location) -> list[Split]:
    """Each split, for exclusions. Those need shards that last, so a source is refused."""
    path = local_path(dataset)
    if path and not path.exists():
        raise ShardError(f"{path} does not exist")
    if is_cached(dataset):
        problem = f"{shown(dataset)} lies in the cache, which is rebuilt when its source changes"
        source = "SOURCE"
    elif is_source(dataset):
        problem = f"{shown(dataset)} is not a folder of shards, and playshards never changes a source"
        source = shlex.quote(shown(dataset))
    else:
        return [Split(location) for location in split_locations(dataset)]
    raise ShardError(
        f"{problem}, so an exclusion would be lost. There are two ways on:\n"
        f"  run `playshards convert {source} shards`, exclude in those shards, and train on them;\n"
        "  or leave whole episodes out when you train, as with `--dataset.exclude_episodes=[3,7]`."
    )
