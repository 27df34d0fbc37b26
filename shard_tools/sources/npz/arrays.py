"""The named arrays that hold one or more episodes, and reading an episode's steps from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.sources.episode_list import OpenFiles
from playshards.shard_tools.sources.npz.npy_format import Header
from playshards.shard_tools.sources.npz.npz_file import open_npz
from playshards.shard_tools.sources.tree import Tree
from playshards.shard_tools.sources.zip_format import Member

Homes = Mapping[str, tuple[Member, str]]  # each array's file, and its name there


@dataclass(frozen=True)
class Arrays:
    """The arrays of an npz, of several that each hold some of them, or of one row of a stack."""

    where: str
    homes: Homes
    headers: Mapping[str, Header]
    whole: Callable[[str], Any]
    other_files: list[str]  # what else the zips hold
    stack_row: int | None = None
    shared: frozenset[str] = frozenset()  # the arrays beside a stack, which belong to each of its rows

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the arrays of numbers that are not shared."""
        own = ((name, header) for name, header in self.headers.items() if name not in self.shared)
        return {name: header.shape for name, header in own if header.dtype.kind in "biufc"}

    def renamed(self, number: int, names: Mapping[str, str]) -> "Arrays":
        """The episode of this number, given the file's name for each of its arrays."""
        homes, headers = (
            {name: own[stored] for name, stored in names.items()} for own in (self.homes, self.headers)
        )
        where = f"{self.where}, episode {number}"
        return Arrays(where, homes, headers, lambda name: self.whole(names[name]), [])  # type: ignore[arg-type]

    def row(self, number: int, count: int) -> "Arrays":
        """One of `count` stacked episodes."""
        stacked = {
            n: h._replace(shape=h.shape[1:]) for n, h in self.headers.items() if h.shape[:1] == (count,)
        }
        return replace(
            self,
            where=f"{self.where}, row {number}",
            headers={**self.headers, **stacked},
            whole=lambda name: self.whole(name)[number] if name in stacked else self.whole(name),
            stack_row=number,
            shared=frozenset(self.headers.keys() - stacked.keys()),
        )


@contextmanager
def open_arrays(tree: Tree, members: Sequence[Member]) -> Iterator[Arrays]:
    """Where two of the files use one name, every name starts with its file's."""
    with ExitStack() as stack:
        files = {member: stack.enter_context(open_npz(tree, member)) for member in members}
        held = [(member, name) for member, file in files.items() for name in file.headers]
        homes = {name: (member, name) for member, name in held}
        if len(homes) < len(held):
            homes = {f"{PurePosixPath(member.name).stem}/{name}": (member, name) for member, name in held}
        yield Arrays(
            tree.where(members[0].name.rpartition("/")[0] if members[1:] else members[0].name),
            homes,
            {key: files[member].headers[name] for key, (member, name) in homes.items()},
            lambda key: files[homes[key][0]].whole(homes[key][1]),
            [name for file in files.values() for name in file.other_files],
        )


@dataclass(frozen=True)
class ArraySteps:
    """The `Steps` of an episode that is a run of rows in each array."""

    tree: Tree
    homes: Homes
    length: int
    first_row: int  # in the arrays that have a row for each action
    earlier: int  # the episodes before it, where the other arrays have a row more for each
    stack_row: int | None

    def read(self, fields: Sequence[Field], start: int, stop: int, files: OpenFiles) -> Iterator[Frame]:
        columns = []
        for field in fields:
            member, name = self.homes[field.name]
            file = files.get(open_npz, self.tree, member)
            row = self.first_row + start + (0 if field.short else self.earlier)
            if self.stack_row is None:
                columns.append((field, file.rows(name, row)))
            else:
                row += self.stack_row * file.headers[name].shape[1]
                columns.append((field, file.rows(name, row, axes=2)))
        for step in range(start + 1, stop + 1):
            yield {f.name: next(rows) for f, rows in columns if not f.short or step < self.length}

    def stamp(self) -> Any:
        members = sorted({member for member, _ in self.homes.values()})
        return [number for member in members for number in self.tree.stamp(member)]
