"""`playshards.shard_tools`, under the name that it had in the first release."""

from typing import TYPE_CHECKING

from playshards.aliases import serve_bare_name

if TYPE_CHECKING:
    from playshards.shard_tools import *  # noqa: F403

serve_bare_name(globals())
