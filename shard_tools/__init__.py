"""npz datasets to shards, and the shard format. Nothing here imports torch."""

from shard_tools.annotating import annotate
from shard_tools.codec import decode_member
from shard_tools.conversion.job import convert
from shard_tools.errors import ShardError
from shard_tools.split import Split
from shard_tools.verification import verify
from shard_tools.writer import ShardWriter

__all__ = ["ShardError", "ShardWriter", "Split", "annotate", "convert", "decode_member", "verify"]
