"""What conversions and edits share: writing a shard, knowing which files are ours, and publishing."""
