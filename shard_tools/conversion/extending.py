from playshards.shard_tools.editing.new_episodes import APPENDED as APPENDED  # MOVED
