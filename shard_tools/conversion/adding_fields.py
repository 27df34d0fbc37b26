from playshards.shard_tools.editing.added_fields import add_field as add_field  # MOVED
from playshards.shard_tools.editing.added_fields import added_fields as added_fields
