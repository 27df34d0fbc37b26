from playshards.shard_tools.limits import available_cores  # MOVED  # noqa: F401
