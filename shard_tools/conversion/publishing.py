from playshards.shard_tools.writing.publishing import current_files as current_files  # MOVED
from playshards.shard_tools.writing.publishing import editing as editing
from playshards.shard_tools.writing.publishing import publish as publish
from playshards.shard_tools.writing.publishing import publish_edit as publish_edit
