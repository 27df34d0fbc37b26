from playshards.shard_tools.sources.archives import SourceFile as Member  # MOVED  # noqa: F401
