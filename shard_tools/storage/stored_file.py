from playshards.shard_tools.storage.store import StoredFile as StoredFile  # MOVED
