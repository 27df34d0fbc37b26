from playshards.shard_tools.editing.added_fields import add_field as add_field  # MOVED
from playshards.shard_tools.editing.new_episodes import added_fields as added_fields  # MOVED
