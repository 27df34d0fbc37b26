from playshards.shard_tools.storage.store import MissingFileError as MissingFileError  # MOVED
