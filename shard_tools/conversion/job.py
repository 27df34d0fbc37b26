from playshards.shard_tools.conversion.convert import convert as convert  # MOVED
