# The public names. Type checkers read this file, and lazy_loader imports each name on first use.

from .codecs.table import decode_member as decode_member
from .commands.verification import verify as verify
from .conversion.convert import convert as convert
from .editing.added_fields import add_field as add_field
from .editing.annotation_sets import annotate as annotate
from .editing.exclusions import exclude as exclude
from .editing.exclusions import restore as restore
from .editing.writer import ShardWriter as ShardWriter
from .errors import ShardError as ShardError
from .format.exclusion_table import Exclusion as Exclusion
from .format.split import Split as Split
from .sources.frame_texts import FrameTexts as FrameTexts
