"""npz datasets to shards, and the shard format. Nothing here imports torch."""

from typing import TYPE_CHECKING

from playshards.aliases import serve_bare_name
from playshards.lazy_names import lazy_exports

if TYPE_CHECKING:
    from playshards.shard_tools.codecs.table import decode_member as decode_member
    from playshards.shard_tools.commands.verification import verify as verify
    from playshards.shard_tools.conversion.convert import convert as convert
    from playshards.shard_tools.editing.added_fields import add_field as add_field
    from playshards.shard_tools.editing.annotation_sets import annotate as annotate
    from playshards.shard_tools.editing.writer import ShardWriter as ShardWriter
    from playshards.shard_tools.errors import ShardError as ShardError
    from playshards.shard_tools.format.split import Split as Split
else:
    __all__, __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "codecs.table": ["decode_member"],
            "editing.annotation_sets": ["annotate"],
            "commands.verification": ["verify"],
            "editing.added_fields": ["add_field"],
            "conversion.convert": ["convert"],
            "editing.writer": ["ShardWriter"],
            "errors": ["ShardError"],
            "format.split": ["Split"],
        },
    )

serve_bare_name(globals())
