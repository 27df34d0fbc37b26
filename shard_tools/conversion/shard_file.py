from playshards.shard_tools.writing.shard_file import CLIP_FRAMES as CLIP_FRAMES  # MOVED
from playshards.shard_tools.writing.shard_file import ShardFile as ShardFile
from playshards.shard_tools.writing.shard_file import ShardRecord as ShardRecord
