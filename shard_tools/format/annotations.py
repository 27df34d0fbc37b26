"""An annotation set: sentences over frame ranges, and the goals that rollouts are given."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.errors import MALFORMED, ShardError
from playshards.shard_tools.format.manifest import AnnotationEntry, checksum_of
from playshards.shard_tools.format.tables import Files, add_table, read_table
from playshards.shard_tools.ranges import parse_ranges, subtract, union
from playshards.shard_tools.storage.store import Store, StoredFile

DEFAULT_SET = "lang_annotations"
SENTENCES_FILE = "auto_lang_ann.npy"
GOALS_FILE = "embeddings.npy"

Goals = dict[str, dict[str, Any]]  # task -> {"ann": [sentence], "emb": array}


@dataclass(frozen=True)
class Annotations:
    """Row i says that frames `ranges[i]` show `texts[i]`, an instance of `tasks[i]`."""

    ranges: np.ndarray
    texts: list[str]
    tasks: list[str]
    embeddings: np.ndarray  # (N, 1, D); D is 0 for a set of plain text

    @classmethod
    def checked(cls, ranges: Any, texts: Any, tasks: Any, embeddings: Any, where: str) -> "Annotations":
        ranges = parse_ranges(ranges, where)
        texts = _strings(texts, where)
        tasks = [""] * len(texts) if tasks is None else _strings(tasks, where)
        vectors = _numbers([] if embeddings is None else embeddings, where)
        if vectors.ndim == 1 and not vectors.size:
            vectors = np.empty((len(texts), 1, 0), np.float32)
        if vectors.ndim < 2:
            raise ShardError(f"{where}: expected embeddings of shape (N, 1, D), found {vectors.shape}")
        if not len(ranges) == len(texts) == len(tasks) == len(vectors):
            raise ShardError(
                f"{where} has {len(ranges)} ranges, {len(texts)} sentences, {len(tasks)} tasks "
                f"and {len(vectors)} embeddings; these must agree"
            )
        if vectors.ndim == 2:
            vectors = vectors[:, None]
        return cls(ranges, texts, tasks, vectors)

    @classmethod
    def from_calvin(cls, content: Any, where: str) -> "Annotations":
        try:
            language = content["language"]
            ranges = content["info"]["indx"]
            return cls.checked(ranges, language["ann"], language.get("task"), language.get("emb"), where)
        except MALFORMED:
            raise ShardError(f"{where}: expected a dict with language/ann and info/indx") from None

    def to_calvin(self) -> dict[str, Any]:
        return {
            "language": {"ann": self.texts, "task": self.tasks, "emb": self.embeddings},
            "info": {"episodes": [], "indx": [tuple(pair) for pair in self.ranges.tolist()]},
        }

    def select(self, keep: np.ndarray) -> "Annotations":
        return self._rows(np.flatnonzero(keep))

    def without(self, holes: np.ndarray) -> "Annotations":
        """With each annotation cut into its pieces around these ranges of frames."""
        holes = union(holes)
        pieces = list(self.ranges[:, None])
        first_hole = np.searchsorted(holes[:, 1], self.ranges[:, 0])
        end_hole = np.searchsorted(holes[:, 0], self.ranges[:, 1], side="right")
        for row in np.flatnonzero(first_hole < end_hole):
            pieces[row] = subtract(pieces[row], holes[first_hole[row] : end_hole[row]])
        owners = np.array([row for row, own in enumerate(pieces) for _ in own], np.int64)
        return replace(self._rows(owners), ranges=np.concatenate([self.ranges[:0], *pieces]))

    def _rows(self, rows: np.ndarray) -> "Annotations":
        texts = [self.texts[row] for row in rows]
        tasks = [self.tasks[row] for row in rows]
        return Annotations(self.ranges[rows], texts, tasks, self.embeddings[rows])


@dataclass(frozen=True)
class AnnotationSet:
    sentences: Annotations | None
    goals: Goals | None

    def agrees_with(self, stored: AnnotationEntry) -> bool:
        """Whether a source's set is the stored one. One attached after conversion need not be."""
        return stored.attached or stored.content == self.entry({}, attached=False).content

    def entry(self, files: Files, *, attached: bool) -> AnnotationEntry:
        """Serialise the set into `files`, and return its manifest entry."""
        sentences = goals = None
        content: list[Any] = []
        if found := self.sentences:
            vectors = _npy_column(found.embeddings)
            columns = {"first": found.ranges[:, 0], "last": found.ranges[:, 1]}
            text = {"text": pa.array(found.texts, pa.string()), "task": pa.array(found.tasks, pa.string())}
            sentences = add_table(files, "sentences", {**columns, **text, "embedding": vectors})
            content += [found.ranges.tolist(), found.texts, found.tasks, _fingerprint(found.embeddings)]
        if self.goals:
            texts = [goal["ann"] for goal in self.goals.values()]
            vectors = _npy_column(goal["emb"] for goal in self.goals.values())
            goals = add_table(
                files, "goals", {"task": list(self.goals), "texts": texts, "embedding": vectors}
            )
            content += [list(self.goals), texts, [_fingerprint(goal["emb"]) for goal in self.goals.values()]]
        return AnnotationEntry(sentences, goals, checksum_of(content), attached)


def goals_from_calvin(content: Any, where: str) -> Goals:
    try:
        return {
            str(task): {"ann": _strings(goal["ann"], where), "emb": _numbers(goal["emb"], where)}
            for task, goal in content.items()
        }
    except MALFORMED:
        raise ShardError(f"{where}: expected a dict from task to ann and emb") from None


def read_sentences(store: Store, file: StoredFile) -> Annotations:
    table = read_table(store, file)
    ranges = np.stack([np.array(table["first"]), np.array(table["last"])], axis=1)
    rows = table["embedding"].to_pylist()
    embeddings = np.empty((0, 1, 0), np.float32)
    if rows:
        # Every row has the same header, and parsing it once saves a second on ABCD.
        first = _from_npy(rows[0], store.where(file.name))
        values = bytearray().join(row[len(row) - first.nbytes :] for row in rows)
        embeddings = np.frombuffer(values, first.dtype).reshape(len(rows), *first.shape)
    return Annotations(ranges, table["text"].to_pylist(), table["task"].to_pylist(), embeddings)


def read_goals(store: Store, file: StoredFile) -> Goals:
    rows = read_table(store, file).to_pylist()
    where = store.where(file.name)
    return {row["task"]: {"ann": row["texts"], "emb": _from_npy(row["embedding"], where)} for row in rows}


def _strings(values: Any, where: str) -> list[str]:
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if isinstance(values, str):
        values = [values]
    try:
        if isinstance(values, Mapping) or not all(isinstance(value, str | bytes) for value in values):
            raise TypeError
        # The round trip refuses what Parquet could not hold, such as lone surrogates.
        return [(value.encode() if isinstance(value, str) else value).decode() for value in values]
    except (TypeError, UnicodeError):
        raise ShardError(f"{where}: sentences and tasks must be lists of Unicode text") from None


def _numbers(values: Any, where: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ShardError(f"{where}: the embeddings differ in shape") from None
    if array.dtype.kind not in "biuf":
        raise ShardError(f"{where}: embeddings must be numbers, found {array.dtype}")
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _fingerprint(array: np.ndarray) -> list[Any]:
    return [array.dtype.name, array.shape, crc32(array.tobytes())]


def npy_bytes(array: np.ndarray) -> bytes:
    np.save(packed := io.BytesIO(), array)
    return packed.getvalue()


def _npy_column(arrays: Iterable[np.ndarray]) -> pa.Array:
    return pa.array(list(map(npy_bytes, arrays)), pa.large_binary())


def _from_npy(content: bytes, where: str) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(content))
    except (ValueError, MemoryError):  # its header may claim any size
        raise ShardError(f"{where} is damaged: an embedding is not a whole array") from None
