from playshards.shard_tools.editing.annotation_sets import annotate as annotate  # MOVED
