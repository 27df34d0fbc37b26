from playshards.shard_tools.writing.ownership import Ownership as Ownership  # MOVED
