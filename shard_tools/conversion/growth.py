from playshards.shard_tools.writing.publishing import growing_files as growing_files  # MOVED
from playshards.shard_tools.writing.publishing import has_grown as has_grown
from playshards.shard_tools.writing.publishing import published_fault as published_fault
