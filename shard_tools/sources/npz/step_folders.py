"""A folder that is one episode, with an npz for each step."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame, check_frame, fields_of
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sources.browser import NumberedFiles
from playshards.shard_tools.sources.episode_list import Episode, OpenFiles
from playshards.shard_tools.sources.npz.arrays import open_arrays
from playshards.shard_tools.sources.npz.episode_file import Findings
from playshards.shard_tools.sources.npz.frame_files import FILE_BYTES
from playshards.shard_tools.sources.npz.npy_format import array_members, load_npz
from playshards.shard_tools.sources.source import Source
from playshards.shard_tools.sources.tree import Tree, reading


@dataclass(frozen=True)
class FileSteps:
    tree: Tree
    files: NumberedFiles  # in order
    known: frozenset[str]  # the first step's arrays

    def read(self, fields: Sequence[Field], start: int, stop: int, files: OpenFiles) -> Iterator[Frame]:
        for member in self.files.take(np.arange(start, stop)):
            where = self.tree.where(member.name)
            content, unread = self.tree.read(member, FILE_BYTES), self.known - {f.name for f in fields}
            with reading(where):
                frame = load_npz(content, where, array_members(io.BytesIO(content)).keys() - unread)
            check_frame(frame, fields, where)
            yield frame

    def stamp(self) -> Any:
        return checksum_of([self.tree.stamp(member) for member in self.files])


def inspect(source: Source, folder: str, files: NumberedFiles, values: Mapping[str, Any]) -> Findings:
    """The fields and the sentence are those of the first step."""
    tree, where = source.browser.tree, source.browser.tree.where(folder)
    files = files.take(np.argsort(files.numbers))
    gaps = np.diff(files.numbers)
    for row in np.flatnonzero((gaps != gaps.min(initial=1 << 62)) | (gaps == 0)):
        before, after = files.take(np.array([row, row + 1]))
        raise ShardError(f"{where} lacks or repeats steps between {before.name} and {after.name}")
    with open_arrays(tree, list(files.take(np.array([0])))) as arrays:
        texts = [name for name, h in arrays.headers.items() if h.dtype.kind == "U" and not h.shape]
        texts = sentence_names(texts, source.sentences)[:1]
        sentence = "".join(arrays.whole(name).item() for name in texts)
        fields = fields_of({name: arrays.whole(name) for name in arrays.shapes}, arrays.where)
    episode = Episode(
        where,
        len(files.rows),
        fields,
        FileSteps(tree, files, frozenset(arrays.headers)),
        sentence,
        values,
        "".join(texts),
    )
    return Findings(
        [episode],
        set(arrays.shapes),
        arrays.headers.keys() - {*arrays.shapes, *texts},
        cut="one for each folder, with a file per step, of which the first gives any sentence",
    )
