"""npz datasets to shards, and the shard format. Nothing here imports torch."""

from typing import TYPE_CHECKING

from playshards.bare_names import serve_bare_name
from playshards.lazy_names import lazy_names

if TYPE_CHECKING:
    from playshards.shard_tools.codecs.table import decode_member
    from playshards.shard_tools.commands.verification import verify
    from playshards.shard_tools.conversion.convert import convert
    from playshards.shard_tools.editing.added_fields import add_field
    from playshards.shard_tools.editing.annotation_sets import annotate
    from playshards.shard_tools.editing.writer import ShardWriter
    from playshards.shard_tools.errors import ShardError
    from playshards.shard_tools.format.split import Split

__all__ = [
    "ShardError",
    "ShardWriter",
    "Split",
    "add_field",
    "annotate",
    "convert",
    "decode_member",
    "verify",
]

__getattr__, __dir__ = lazy_names(globals())
serve_bare_name(globals())
