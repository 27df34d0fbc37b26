"""`playshards.pipeline`, under the name that it had in the first release."""

from typing import TYPE_CHECKING

from playshards.aliases import serve_bare_name

if TYPE_CHECKING:
    from playshards.pipeline import *  # noqa: F403

serve_bare_name(globals())
