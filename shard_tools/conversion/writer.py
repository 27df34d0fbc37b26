from playshards.shard_tools.editing.writer import ShardWriter as ShardWriter  # MOVED
