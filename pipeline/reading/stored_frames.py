"""Frames straight from the shards: each window decodes its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from playshards.pipeline.reading.frames import Frames, Read
from playshards.pipeline.reading.resident import ResidentField
from playshards.shard_tools.format.field_reader import Fetcher
from playshards.shard_tools.format.split import Split


class StoredFrames:
    """Some fields of a split. The narrowest stay decoded in memory, as far as `resident_bytes` allows."""

    def __init__(self, split: Split, fields: Sequence[str], resident_bytes: int) -> None:
        self.split, self.resident_bytes = split, resident_bytes
        self.readers = {name: split.reader(name) for name in fields}

    @cached_property
    def resident(self) -> dict[str, ResidentField]:
        resident = {}
        room = self.resident_bytes // int(self.split.clips.first_rows[-1])
        for name, reader in sorted(self.readers.items(), key=lambda item: item[1].field.frame_bytes):
            if reader.field.low_dimensional and reader.field.frame_bytes <= room:
                resident[name], room = ResidentField(reader), room - reader.field.frame_bytes
        return resident

    def resident_needs(self) -> int:
        """The bytes that would keep every low-dimensional field in memory."""
        fields = [reader.field for reader in self.readers.values() if reader.field.low_dimensional]
        return sum(field.frame_bytes for field in fields) * int(self.split.clips.first_rows[-1])

    def request(self, field: str, rows: np.ndarray, fetcher: Fetcher | None = None) -> Read:
        return (self.resident.get(field) or self.readers[field]).request(rows, fetcher)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "resident"}


@dataclass(frozen=True)
class DirectSupply:
    stored: StoredFrames
    fetcher: Fetcher | None

    def horizon(self, begin: int, wanted: int) -> int:
        return begin if self.fetcher else wanted  # planning starts the fetching

    def frames_for(self, begin: int, end: int) -> Frames:
        return partial(self.stored.request, fetcher=self.fetcher)

    def done_before(self, position: int) -> None:
        """Nothing is held."""
