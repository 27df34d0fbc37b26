from playshards.shard_tools.format.conventions import *  # noqa: F403  # MOVED  # noqa: F401
