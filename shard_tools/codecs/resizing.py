from playshards.shard_tools.codecs.images import height_axis as height_axis  # MOVED
from playshards.shard_tools.codecs.images import resized as resized  # MOVED
