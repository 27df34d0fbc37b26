"""One list of fields for episodes that do not quite agree on theirs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from playshards.shard_tools.errors import listed
from playshards.shard_tools.fields import LOSSLESS, Field
from playshards.shard_tools.sources.episode_frames import differs_in_size_at_most


def common_sizes(fields: Collection[Field], resized: Collection[str]) -> dict[Field, Field]:
    """For each camera to resize that comes in several sizes, one field for them all: the largest, decoded."""
    cameras = {field for field in fields if field.name in resized}
    common = {}
    for camera in cameras:
        sizes = {other.shape for other in cameras if differs_in_size_at_most(other, camera)}
        if len(sizes) > 1:
            common[camera] = replace(camera, shape=max(sizes), codec=LOSSLESS)
    return common


def common_dtypes(counts: Counter[Field], declared: Mapping[str, np.dtype]) -> dict[Field, Field]:
    """For numbers that episodes store in several ways, one field for them all.

    It has the dtype that the source declares. Failing that, floats or whole numbers of several widths get
    the widest, which loses nothing. A lone number and a list of one count as alike.
    """
    groups = defaultdict(list)
    for field, _ in counts.most_common():
        # A picture's dtype says what its values mean.
        if field.codec == LOSSLESS and (len(field.shape) < 2 or field.dtype.kind == "f"):
            groups[field.name, field.shape or (1,), field.short].append(field)
    common: dict[Field, Field] = {}
    for (name, _, _), alike in groups.items():
        dtypes = {field.dtype for field in alike}
        if len(alike) == 1:
            continue
        if len(dtypes) > 1 and name in declared:
            dtype = declared[name]
        elif len({dtype.kind for dtype in dtypes}) == 1:
            dtype = np.result_type(*dtypes)
        else:
            continue
        common |= dict.fromkeys(alike, replace(alike[0], dtype=dtype))
    return common


def unlike(where: str, own: Sequence[Field], usual: Sequence[Field]) -> str:
    """The message for an episode whose fields are not the usual ones."""
    odd = _described(field for field in own if field not in usual)
    absent = _described(field for field in usual if field not in own)
    message = f"{where} has {odd} where others have {absent}"
    for field in own:
        if any(field.shape != other.shape and differs_in_size_at_most(field, other) for other in usual):
            message += f"; --resize {field.name}=HxW makes them alike"
    return message


def _described(fields: Iterable[Field]) -> str:
    return listed(f"{field} a step short" if field.short else field for field in fields)
