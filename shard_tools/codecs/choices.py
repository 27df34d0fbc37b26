from playshards.shard_tools.codecs.table import Size as Size  # MOVED
from playshards.shard_tools.codecs.table import stored_fields as stored_fields  # MOVED
