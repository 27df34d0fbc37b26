"""An open shard folder."""

import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, Value
from playshards.shard_tools.format import annotations
from playshards.shard_tools.format.annotations import DEFAULT_SET, Annotations, Goals
from playshards.shard_tools.format.chunk_index import Clips
from playshards.shard_tools.format.conventions import SPLIT_NAMES
from playshards.shard_tools.format.episode_values import values_of
from playshards.shard_tools.format.exclusion_table import Exclusion, read_exclusions
from playshards.shard_tools.format.field_reader import FieldReader
from playshards.shard_tools.format.frame_names import frame_name, numbered_episodes
from playshards.shard_tools.format.journal import Journal
from playshards.shard_tools.format.manifest import MANIFEST, PLAN_FILE, WORK_FOLDER, Manifest, shard_name
from playshards.shard_tools.format.meaning import Meaning, last_valid_frames
from playshards.shard_tools.format.statistics import (
    Moments,
    WithQuantiles,
    measure_moments,
    measure_quantiles,
)
from playshards.shard_tools.format.tables import frame_ranges, read_columns, read_in_parts, read_table
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.disk_cache import DiskCache
from playshards.shard_tools.storage.lfs import check_not_pointer
from playshards.shard_tools.storage.locations import Location, is_web, join
from playshards.shard_tools.storage.store import MissingFileError, Store

ROOT_SET = "auto_lang_ann"  # the set whose file lay directly in the split's folder
CACHE_BYTES = 50 << 30


def open_manifest(store: Store) -> Manifest:
    try:
        content = store.read_unlisted(MANIFEST, limits.MANIFEST_BYTES)
        check_not_pointer(content, store.where(MANIFEST))
        return Manifest.from_bytes(content, store.where(MANIFEST))
    except MissingFileError:
        raise MissingFileError(
            f"{store.where(MANIFEST)} is missing. Give one split's shard folder, such as shards/training. "
            "If a conversion was interrupted, run the same `playshards convert` again."
        ) from None


def split_locations(dest: Location, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """The folder itself if it is a split, or else the splits in it, finished or not."""
    folder = Destination(dest, storage_options)
    if folder.exists(MANIFEST):
        return [dest]
    # A web server need not list folders, so the usual splits are asked for by name.
    names = SPLIT_NAMES if is_web(dest) else folder.names()
    signs = (MANIFEST, shard_name(0), PLAN_FILE)
    return [join(dest, name) for name in names if any(folder.exists(f"{name}/{s}") for s in signs)] or [dest]


class Split:
    """The frames, episodes and annotations of one split.

    Opening reads only the manifest, and tables load on first use. A `Split` keeps the dataset as it opened
    it: open another to see episodes or fields that were added since. Threads may share one, and it can be
    forked and pickled.

    Args:
        location: The split's shard folder, such as "shards/training", as a path or an fsspec URL.
        storage_options: Passed to fsspec, for a URL.
        timeout: Seconds that one remote request may take.
        retries: How often a failed remote request is repeated.
        cache_dir: A local folder in which to keep the bytes that were fetched.
        cache_bytes: The most that `cache_dir` may hold, as a number or as text such as "50GiB".

    Attributes:
        fields: Each field's name to its `dtype`, its `shape` in one frame and its `codec`.
        manifest: The contents of manifest.json.

    Raises:
        ShardError: The folder holds no split, or a damaged one, or one from a newer playshards.

    Example:
        split = Split("shards/training")
        first, last = split.episodes[0]
        actions = split.read("actions", range(first, last + 1))
    """

    def __init__(
        self,
        location: Location,
        *,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = 60.0,
        retries: int = 4,
        cache_dir: Location | None = None,
        cache_bytes: int | str = CACHE_BYTES,
    ) -> None:
        if cache_dir is None and cache_bytes != CACHE_BYTES:
            warnings.warn("cache_bytes has no effect without cache_dir: give both, or neither", stacklevel=2)
        cache = None if cache_dir is None else DiskCache(cache_dir, cache_bytes)
        store = Store(location, storage_options, timeout=timeout, retries=retries, cache=cache)
        self._open(store, open_manifest(store))

    def _open(self, store: Store, manifest: Manifest) -> None:
        self.store = store
        self.manifest = manifest
        self.fields: dict[str, Field] = {field.name: field for field in self.manifest.fields}
        self._readers: dict[str, FieldReader] = {}
        self._quantiles: dict[str, dict[str, list[float]]] = {}
        self._measured: dict[tuple[str, str], Any] = {}
        self._last_valid: dict[str, np.ndarray] = {}

    @classmethod
    def of(cls, folder: Destination) -> "Split":
        """The split that a folder which is being written to holds now."""
        return cls(folder.location, storage_options=folder.options)

    @classmethod
    def over(cls, store: Store, manifest: Manifest) -> "Split":
        """The split that a manifest describes, whether or not it is the folder's current one."""
        split = cls.__new__(cls)
        cls._open(split, store, manifest)
        return split

    @cached_property
    def journal(self) -> Journal | None:
        """The rows that a `ShardWriter` has added since the tables were written."""
        if not self.manifest.journal:
            return None
        return Journal.read(self.store, self.manifest.journal)

    @cached_property
    def episodes(self) -> np.ndarray:
        """An int64 array with a row of (first, last) frame id per episode, in the source's order."""
        where = self.store.where(self.manifest.episodes.name)
        episodes = frame_ranges(self._columns(0), where)
        if not (self.manifest.language_only or ranges.covered(episodes, self.clips.ranges).all()):
            raise ShardError(f"{where} is damaged: it has frames that no clip holds")
        return episodes

    @cached_property
    def clips(self) -> Clips:
        """The runs of frames that are stored together. `clips.ranges` covers every stored frame id."""
        columns = self._columns(1)
        where = self.store.where(self.manifest.clips.name)
        spans = frame_ranges(columns, where)
        shards = columns.get("shard", np.array([-1]))
        if not np.isin(shards, np.arange(len(self.manifest.frame_shards))).all():
            raise ShardError(f"{where} is damaged: it names shards that are not listed")
        return Clips(spans, shards)

    @property
    def scenes(self) -> dict[str, list[int]]:
        """Scene name to its [first, last] frame id."""
        return self.manifest.scenes

    @cached_property
    def moments(self) -> dict[str, Moments]:
        """The statistics as they are stored and merged, which include what is excluded or invalid."""
        if self.journal:
            return self.journal.moments
        rows = read_table(self.store, self.manifest.statistics).to_pylist()
        return {row.pop("field"): Moments(**row) for row in rows}

    @property
    def statistics(self) -> dict[str, dict[str, list[float]]]:
        """`mean`, `std`, `min` and `max` of each low-dimensional field.

        Excluded frames and invalid last steps do not count, so the first use reads the fields that have any.
        `statistics[name]["q01"]` and `["q99"]` give the 1% and 99% quantiles: see `quantiles`.
        """
        return {
            name: WithQuantiles(moments.summary(), partial(self.quantiles, name))
            for name, moments in self._usable_moments.items()
        }

    @cached_property
    def _usable_moments(self) -> dict[str, Moments]:
        usable = dict(self.moments)
        for name, stored in self.moments.items():
            spans = self._usable_frames(name)
            if ranges.lengths(spans).sum() != stored.count:
                usable[name] = measure_moments(self.reader(name), self.clips, spans)
        return usable

    def _usable_frames(self, field: str) -> np.ndarray:
        """The clips, without the frames at which a field is excluded or has no valid value."""
        ends = self.episodes[self.last_valid(field) < self.episodes[:, 1]][:, [1, 1]]
        return ranges.subtract(self.clips.ranges, np.concatenate([ends, self.excluded(field)]))

    @cached_property
    def episode_values(self) -> dict[str, np.ndarray]:
        """What the source says of each episode, such as its success, in the order of `episodes`.

        Text, values of differing shapes and values that some episodes lack (None) are arrays of objects.
        """
        if not (file := self.manifest.episode_values):
            return {}
        table = read_table(self.store, file)
        return values_of(self.journal.with_values(table) if self.journal else table, len(self.episodes))

    @property
    def metadata(self) -> dict[str, Any]:
        """What the source says of the whole split, such as its frame rate and the names of its joints."""
        return self.manifest.metadata

    @property
    def meaning(self) -> Meaning:
        """The frame rate, whether actions are deltas, and what else it takes to read the data rightly."""
        return Meaning(self, self._measured)

    def last_valid(self, field: str) -> np.ndarray:
        """For each episode, the id of the last frame at which a field has a valid value.

        That is the frame before the episode's last if the field is a step short, if it is an action that
        RLDS calls invalid, or if the last step holds only NaN. The array is shared, and cannot be changed.
        """
        if field not in self._last_valid:
            lasts = last_valid_frames(self, self.meaning, field)
            lasts.flags.writeable = False
            self._last_valid[field] = lasts
        return self._last_valid[field]

    @cached_property
    def exclusions(self) -> list[Exclusion]:
        """What must not be trained on, in order of frame id."""
        file = self.manifest.exclusions
        if not file:
            return []
        return read_exclusions(self.store, file)

    def excluded(self, field: str | None) -> np.ndarray:
        """The frames that are excluded in a field, as sorted, disjoint rows of (first, last) frame id.

        For None, those that are excluded in all fields at once.
        """
        if field is not None:
            self.field(field)
        spans = [(row.first, row.last) for row in self.exclusions if row.field in (None, field)]
        return ranges.union(ranges.as_ranges(spans))

    @property
    def annotation_sets(self) -> list[str]:
        """The names of the sets of sentences, such as "lang_annotations"."""
        return list(self.manifest.annotations)

    def annotation_set(self, name: str) -> str:
        """The set that answers to a name. As in CALVIN, a file in the split's own folder answers to any."""
        present = [other for other, entry in self.manifest.annotations.items() if entry.sentences]
        if name in present or ROOT_SET in present:
            if name in present:
                return name
            return ROOT_SET
        raise ShardError(f"{self.store.where('')} has no annotation set {name!r}. It has: {listed(present)}")

    def annotations(self, name: str = DEFAULT_SET) -> Annotations:
        """A set's `ranges` (N, 2) of frame ids, `texts`, `tasks` and `embeddings` (N, 1, D).

        Raises:
            ShardError: There is no such set.
        """
        file = self.manifest.annotations[name := self.annotation_set(name)].sentences
        assert file is not None
        found = annotations.read_sentences(self.store, file)
        if not self.journal:
            return found
        return self.journal.with_sentences(name, found)

    def goals(self, name: str = DEFAULT_SET) -> Goals:
        """The set's embeddings.npy: task to {"ann": [sentence], "emb": array}. Empty if it had none."""
        entry = self.manifest.annotations.get(name) or self.manifest.annotations[self.annotation_set(name)]
        if not entry.goals:
            return {}
        return annotations.read_goals(self.store, entry.goals)

    def side_file(self, name: str) -> bytes | None:
        """A file carried over from the source, such as statistics.yaml, if there was one."""
        names = (name, f"{WORK_FOLDER}/{name}")  # where it lies while it replaces an older one
        files = [file for file in self.manifest.side_files if file.name in names]
        if not files:
            return None
        return self.store.read_file(files[0])

    def field(self, name: str) -> Field:
        """A field by name, or a `ShardError` that lists the fields."""
        if name not in self.fields:
            raise ShardError(f"{self.store.where('')} has no field {name!r}. It has: {listed(self.fields)}")
        return self.fields[name]

    def index_columns(self, name: str) -> dict[str, np.ndarray]:
        """A field's index table, as new arrays."""
        return self._columns(2 + list(self.fields).index(name))

    def _index_parts(self, name: str) -> Iterator[dict[str, np.ndarray]]:
        place = list(self.fields).index(name)
        part = {}
        for part in read_in_parts(self.store, self.manifest.indexes[place]):
            yield part
        if self.journal:
            yield self.journal.extended(2 + place, {key: column[:0] for key, column in part.items()})

    def _columns(self, table: int) -> dict[str, np.ndarray]:
        """A table by its place in the journal's rows."""
        manifest = self.manifest
        columns = read_columns(self.store, [manifest.episodes, manifest.clips, *manifest.indexes][table])
        if self.journal:
            return self.journal.extended(table, columns)
        return columns

    def reader(self, name: str) -> FieldReader:
        """What loaders read a field through: by row instead of frame id, and into their own arrays."""
        if name not in self._readers:
            field = self.field(name)
            parts = self._index_parts(name) if field.codec == "video" else [self.index_columns(name)]
            clips = Clips(self.clips.ranges, np.array(self.manifest.shards_of(name))[self.clips.shards])
            name_row = partial(_row_name, self.store, self.manifest)
            self._readers[name] = FieldReader(self.store, self.manifest, field, parts, clips, name_row)
        return self._readers[name]

    def quantiles(self, name: str) -> dict[str, list[float]]:
        """`q01` and `q99` of a field, each with a number per component. The first call reads the field.

        Raises:
            ShardError: There is no such field, or it is not a vector of up to 1,024 real numbers.
        """
        if name not in self._quantiles:
            self._quantiles[name] = measure_quantiles(
                self.reader(name), self.clips, self._usable_frames(name)
            )
        return self._quantiles[name]

    def read(self, field: str, frame_ids: ArrayLike) -> np.ndarray:
        """One field of some frames, exactly as the source had it unless a lossy codec was asked for.

        Args:
            field: The field's name.
            frame_ids: Whole numbers, in any shape and order. Consecutive ids are the quickest to read.

        Returns:
            A new array of shape (*shape of frame_ids, *field shape), in the field's dtype.

        Raises:
            ShardError: The field or a frame is not stored, or its bytes are damaged.
            ValueError: An id is not a whole number.
        """
        reader = self.reader(field)
        rows = self._rows(frame_ids)
        frames = np.empty((rows.size, *reader.field.shape), reader.field.dtype)
        reader.read_into(rows.ravel(), frames)
        return frames.reshape((*rows.shape, *reader.field.shape))

    def stored(self, field: str, frame_ids: ArrayLike) -> Iterator[Value]:
        """What `read` gives, a frame at a time, but with pictures and video still compressed, for copying."""
        return self.reader(field).stored(self._rows(frame_ids).ravel())

    def _rows(self, frame_ids: ArrayLike) -> np.ndarray:
        ids = np.asarray(frame_ids, dtype=np.int64)
        if (given := np.asarray(frame_ids)).dtype.kind == "f" and (given != ids).any():
            raise ValueError(f"frame ids must be whole numbers, unlike {given[given != ids].flat[0]}")
        flat = ids.ravel()
        stored = ranges.covered(np.stack([flat, flat], axis=1), self.clips.ranges)
        if not stored.all():
            raise ShardError(f"{self.store.where('')} does not hold frames {listed(flat[~stored])}")
        return self.clips.rows(flat).reshape(ids.shape)


def _row_name(store: Store, manifest: Manifest, row: int) -> str:
    """It loads the tables anew, so that a reader need not carry them to other processes."""
    split = Split.over(store, manifest)
    clip = split.clips.first_rows.searchsorted(row, "right") - 1
    frame_id = split.clips.ranges[clip, 0] + row - split.clips.first_rows[clip]
    return frame_name(numbered_episodes(split.episodes, split.episode_values), int(frame_id))
