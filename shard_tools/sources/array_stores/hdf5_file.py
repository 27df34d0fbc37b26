"""One HDF5 file: which of its groups are episodes, what arrays they hold, and reading their steps."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.conventions import ACTION_NAMES, LAST_ACTIONS, is_from_opencv
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.array_stores.arrays import RowReader, field_of, sentence_in, small_values
from playshards.shard_tools.sources.episode_frames import KeptOpen
from playshards.shard_tools.sources.resets import numbered_episodes
from playshards.shard_tools.sources.source import Source
from playshards.shard_tools.sources.tree import Tree, reading

ACTIONS = (*ACTION_NAMES, *(row[0] for row in LAST_ACTIONS))
_EPISODE = re.compile(r"(?i)(.*[-_ ])?(demo(nstration)?|ep(isode)?|traj(ectory)?|trial|rollout)[-_ ]?\d.*")
_EPISODE_LISTS = ("", "data", "demos", "demonstrations", "episodes", "trajectories", "rollouts")
_DEEPEST = 16


def h5py() -> Any:
    module = require("h5py", "hdf5")
    require("hdf5plugin", "hdf5")  # importing it teaches h5py Blosc, LZ4 and Zstandard
    return module


class Hdf5File(NamedTuple):
    tree: Tree
    member: SourceFile

    @property
    def where(self) -> str:
        return self.tree.where(self.member.name)

    def place(self, group: str) -> str:
        """How messages name one of its groups, or the whole file for the empty path."""
        if not group:
            return self.where
        return f"{self.where}:{group}"


@contextmanager
def opened(file: Hdf5File) -> Iterator[Any]:
    with ExitStack() as stack:
        target: Any = stack.enter_context(file.tree.open(file.member))
        if not file.tree.zipped and not file.tree.is_remote:
            target = file.where  # links to other files need a path
        with reading(file.where):
            root = stack.enter_context(h5py().File(target, "r"))
        yield root


class Array(NamedTuple):
    shape: tuple[int, ...]
    field: Field | ShardError | None  # what it would be as a field, if its first axis is time
    unwritten: bool  # in part or whole, so that it reads as its fill value there
    path: str
    is_text: bool = False


@dataclass(frozen=True)
class Group:
    """An episode's group, as its headers describe it."""

    file: Hdf5File
    path: str  # empty if the whole file is the episode
    arrays: dict[str, Array]
    values: dict[str, Any]
    shared_values: Mapping[str, Any]  # of the groups above it
    sentence: tuple[str, str] | None  # with its name
    steps: int
    counted_from: str
    where: str
    is_numbered: bool  # it is not a group of the file, but the arrays whose names have one number


def episode_groups(root: Any, where: str) -> tuple[list[str], dict[str, Any]]:
    """The paths of a file's episodes, and the arrays that lie outside them."""
    paths: list[str] = []
    outside: dict[str, Any] = {}

    def search(group: Any, path: str) -> None:
        _check_nesting(path, len(outside), where)
        is_list = path.rstrip("/").rpartition("/")[2].lower() in _EPISODE_LISTS
        is_robomimic = path == "data/" and "env_args" in group.attrs
        for name in group:
            kind = type(group.get(name))
            if kind is h5py().Dataset:
                outside[path + name] = group[name]
            elif is_robomimic or _EPISODE.fullmatch(name) or (is_list and name.isdigit()):
                paths.append(path + name)
            elif kind is h5py().Group:
                search(group[name], f"{path}{name}/")

    search(root, "")
    if not paths:
        return [""], {}
    return paths, outside


def groups_in(
    source: Source, file: Hdf5File, root: Any, path: str, shared: Mapping[str, Any], not_carried: set[str]
) -> Iterator[Group]:
    """Read the headers of a group's episodes. `shared` has the values of the groups above it."""
    where = file.place(path)
    with reading(where):
        group = root[path or "/"]
        datasets = {}
        found = attributes(group)
        for count, (name, entry) in enumerate(_entries(group, "", where)):
            _check_nesting(name, count, where)
            found.update(attributes(entry, f"{name}/"))
            if isinstance(entry, h5py().Dataset):
                datasets[name] = entry
        own = small_values(found, not_carried)
        sentence = sentence_in(found, source.sentences)
        shapes = {name: dataset.shape or () for name, dataset in datasets.items()}
        numbered = {}
        if not path and source.npz_layout != "whole":
            numbered = numbered_episodes(shapes, source.wanted or ())
        for number, names in numbered.items() or [(0, dict(zip(shapes, shapes)))]:
            place = f"{where}, episode {number}" if numbered else where
            arrays = {n: _describe(n, datasets[s], f"{path}/{s}", names, place) for n, s in names.items()}
            steps, sign = _steps(arrays, own)
            yield Group(file, path, arrays, own, shared, sentence, steps, sign, place, bool(numbered))


def _steps(arrays: Mapping[str, Array], own: Mapping[str, Any]) -> tuple[int, str]:
    """How many steps an episode has, and what says so."""
    if name := next((name for name in ACTIONS if name in arrays and arrays[name].shape), ""):
        return arrays[name].shape[0], name
    if isinstance(own.get("num_samples"), int):
        return own["num_samples"], "num_samples"
    lengths = Counter(a.shape[0] for a in arrays.values() if a.field and a.shape[0] > 1)
    steps = max(lengths, key=lambda length: (lengths[length], length), default=0)
    return steps, next((name for name, array in arrays.items() if array.shape[:1] == (steps,)), "")


def attributes(entry: Any, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: value for name, value in entry.attrs.items()}


def _entries(group: Any, path: str, where: str) -> Iterator[tuple[str, Any]]:
    """All that a group holds. h5py's own visit leaves out soft links, and the second name of an array."""
    for name in group:
        if group.get(name) is None:
            raise ShardError(f"{where}: {path}{name} is a link to something that is not there")
        entry = group[name]
        yield path + name, entry
        if isinstance(entry, h5py().Group):
            yield from _entries(entry, f"{path}{name}/", where)


def _check_nesting(path: str, count: int, where: str) -> None:
    limits.check_count(path.count("/"), _DEEPEST, "levels of groups, or a loop of links", where)
    limits.check_count(count, limits.ARRAYS, "groups and arrays in one place", where)


def _describe(name: str, dataset: Any, path: str, beside: Collection[str], where: str) -> Array:
    shape = dataset.shape if dataset.shape is not None else (0,)
    if dataset.is_virtual:
        home = Path(dataset.file.filename).parent
        unwritten = not all((home / part.file_name).exists() for part in dataset.virtual_sources())
    elif dataset.chunks:
        unwritten = dataset.id.get_num_chunks() < math.prod(map(ceil_div, shape, dataset.chunks))
    else:
        unwritten = bool(dataset.size) and not dataset.id.get_storage_size()
    if not all(shape):
        return Array(shape, None, unwritten, path)
    try:
        with reading(f"{where}: {name}"):
            field = field_of(name, dataset, where, bgr=is_from_opencv(name, beside))
    except ShardError as error:  # which matters only if the array is wanted
        return Array(shape, error, unwritten, path)
    return Array(shape, field, unwritten, path, is_text=bool(h5py().check_string_dtype(dataset.dtype)))


class GroupSteps(NamedTuple):
    """The `Steps` of a group, or of the stretch of its rows that is one episode."""

    file: Hdf5File
    path: str
    moved: Mapping[str, str]  # the paths of the arrays that do not lie under their own names
    first: int
    last: int

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        root = files.get(opened, self.file)
        where = self.file.place(self.path)
        paths = (self.moved.get(field.name, f"{self.path}/{field.name}") for field in fields)
        rows = {field.name: files.get(_rows, root, path, field, where) for field, path in zip(fields, paths)}
        for row in range(self.first + start, self.first + stop):
            yield {f.name: rows[f.name][row] for f in fields if not (f.short and row == self.last)}

    def stamp(self) -> Any:
        return [
            self.path,
            sorted(self.moved.values()),
            self.first,
            self.last,
            self.file.tree.stamp(self.file.member),
        ]


def _rows(root: Any, path: str, field: Field, where: str) -> AbstractContextManager[RowReader]:
    return nullcontext(RowReader(root[path], field, where))
