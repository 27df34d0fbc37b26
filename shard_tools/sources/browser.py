"""Listing a source's folders, the same way whether it is a folder, a URL, an archive or a lone file."""

import json
import os
import re
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import RANGES_FILE
from playshards.shard_tools.format.manifest import MANIFEST, check_name
from playshards.shard_tools.sources import archives
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.remote_tree import RemoteTree
from playshards.shard_tools.sources.tree import Tree, file_head, reading
from playshards.shard_tools.storage.lfs import check_not_pointer
from playshards.shard_tools.storage.listed_store import Entry
from playshards.shard_tools.storage.locations import Location, local_path, split_folder

_DEEPEST = 8  # of the folders in which HDF5 files and Zarr stores are looked for
_WRAPPERS = 3  # enough for an archive's top folder, and owner/name or name/version below it
_NUMBERED = re.compile(r"(.*\D|)([0-9]{1,15})(\.npz)", re.IGNORECASE | re.DOTALL)
_DESKTOP_LITTER = re.compile(
    r"\._.*|__MACOSX|\.DS_Store|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints|@eaDir|.*:Zone\.Identifier"
)


@dataclass(frozen=True)
class NumberedFiles:
    """The files `<stem><number><suffix>` as one array, since there can be millions.

    A row is the number, its count of digits, and the rest of its `SourceFile`.
    """

    stem: str
    suffix: str
    rows: np.ndarray

    @property
    def numbers(self) -> np.ndarray:
        return self.rows[:, 0]

    def take(self, rows: np.ndarray) -> "NumberedFiles":
        return NumberedFiles(self.stem, self.suffix, self.rows[rows])

    def name(self, number: int, digits: int) -> str:
        return f"{self.stem}{number:0{digits}d}{self.suffix}"

    def __iter__(self) -> Iterator[SourceFile]:
        return (SourceFile(self.name(number, digits), *rest) for number, digits, *rest in self.rows.tolist())


@dataclass
class Listing:
    """One folder's entries, without what desktops leave behind."""

    files: dict[str, SourceFile] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    _numbered: dict[tuple[str, str], array] = field(default_factory=lambda: defaultdict(partial(array, "q")))

    def add(self, folder: str, name: str, member: SourceFile) -> None:
        if match := _NUMBERED.fullmatch(name):
            prefix, digits, suffix = match.groups()
            self._numbered[folder + prefix, suffix].extend((int(digits), len(digits), *member[1:]))
        else:
            self.files[name] = member

    def numbered(self) -> list[NumberedFiles]:
        groups = sorted(self._numbered.items())
        return [NumberedFiles(*key, np.frombuffer(rows, np.int64).reshape(-1, 7)) for key, rows in groups]

    def npz_count(self) -> int:
        return sum(len(group.rows) for group in self.numbered()) + len(self.other_npz())

    def npz(self) -> list[SourceFile]:
        return [*(member for group in self.numbered() for member in group), *self.other_npz()]

    def other_npz(self) -> list[SourceFile]:
        return [member for name, member in sorted(self.files.items()) if name.lower().endswith(".npz")]

    def has_npz(self) -> bool:
        return bool(self._numbered or self.other_npz())


class Browser:
    """Lists the folders of a source. Folder names end with a slash, and the top is the empty name.

    A file that is no archive, or is an npz, appears as a folder that holds that file alone.
    """

    def __init__(self, source: Location, storage_options: Mapping[str, Any] | None = None) -> None:
        self.lone = False
        self.head = b""  # the first bytes of a source that is a file
        self._listings: dict[str, Listing] = {}
        path = local_path(source)
        self.tree: Tree
        if path is None:
            self.tree = RemoteTree(str(source), storage_options)
        elif path.exists():
            self.tree = Tree(path, zipped=not path.is_dir())
        else:
            raise ShardError(f"{path} does not exist")
        self.path = self.tree.path  # of a URL, only its name is of use
        self.where = self.tree.where("")
        if isinstance(self.tree, RemoteTree):
            self._list_url(self.tree, str(source), storage_options)
        elif self.tree.zipped:
            with reading(self.where):
                self._list_file(self.path)

    def __getitem__(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = self._list_folder(folder)
        return self._listings[folder]

    @property
    def is_folder(self) -> bool:
        return not self.lone and not self.tree.zipped

    def walk(self, top: str, enters: Callable[[str], bool] | None = None) -> Iterator[str]:
        """A folder and those below it, the shallowest first. One that links lead to again is visited once.

        `enters` chooses among the folders. Without it all count, so that a loop of links is refused.
        """
        real_top = os.path.realpath(self.tree.where(top))
        folders = [(top, real_top)]
        seen = {real_top: top}
        for folder, real in folders:
            yield folder
            self._check_depth(folder)
            names = sorted(name for name in self[folder].folders if not enters or enters(f"{folder}{name}/"))
            if self.tree.is_remote:  # it has no links, and each listing is worth asking for early
                inner = [f"{folder}{name}/" for name in names]
                list(self.tree.map(self.__getitem__, inner))
                folders += zip(inner, inner)
                continue
            for is_link, own in sorted((os.path.islink(f"{real}/{name}"), name) for name in names):  # noqa: PTH114
                name = f"{folder}{own}/"
                path = f"{real}/{own}"
                if is_link:
                    path = os.path.realpath(path)
                first = seen.setdefault(path, name)
                if first == name:
                    folders.append((name, path))
                elif name.startswith(first) and not enters:
                    raise ShardError(
                        f"{self.tree.where(name)} is a link to a folder that holds it, so its folders "
                        f"nest deeper than the limit of {limits.FOLDER_DEPTH}. Remove the link."
                    )

    def search(self, find: Callable[[str], list[str]]) -> list[str]:
        """The files and folders that `find` picks in each folder, unless npz files are the dataset."""
        found: dict[str, None] = {}
        npz_files = 0

        def enters(folder: str) -> bool:
            path = PurePosixPath(folder)
            if len(path.parts) > _DEEPEST or path.name[0] == "." or {"", f"{path.parent}/"} & found.keys():
                return False
            with suppress(ShardError):  # such as lost+found. It is named among the leftovers
                files = self[folder].files
                return not (MANIFEST in files and any(name.endswith(".tar") for name in files))
            return False

        for folder in self.walk("", enters):
            if RANGES_FILE in self[folder].files or self[folder].numbered():
                return []
            npz_files += len(self[folder].other_npz())
            found |= dict.fromkeys(find(folder))
        if len(found) > npz_files or "" in found:
            return list(found)
        return []

    def dataset_folders(self, is_dataset: Callable[["Browser", str], bool], top: str = "") -> list[str]:
        """The top folder if it is a dataset, or the datasets below it if it holds nothing else."""
        if is_dataset(self, top):
            return [top]
        if top.count("/") >= _WRAPPERS or self[top].has_npz():
            return []
        found: list[str] = []
        for name in sorted(self[top].folders):
            if not name.startswith(".") and name != "downloads":  # TFDS leaves that beside its datasets
                if not (inner := self.dataset_folders(is_dataset, f"{top}{name}/")):
                    return []
                found += inner
        return found

    def only(self, datasets: list[str]) -> str:
        if len(datasets) > 1:
            raise ShardError(
                f"{self.where} holds several datasets. Convert one at a time: {listed(datasets)}"
            )
        return datasets[0]

    def leftovers(self, used: Collection[str], top: str = "") -> Iterator[str]:
        """The files and whole folders below `top` that hold none of the `used` files or folders."""
        homes = {top, *(f"{parent}/" for name in used for parent in PurePosixPath(name).parents[:-1])}
        for home in (home for home in homes.difference(used) if home.startswith(top)):
            listing = self[home]
            names = {file.name for file in (*listing.files.values(), *listing.npz())}
            names |= {f"{home}{name}/" for name in listing.folders}
            yield from (name for name in names if name not in used and name not in homes)

    def _check_depth(self, folder: str) -> None:
        where = f"{self.tree.where(folder[:100])}..."
        limits.check_count(folder.count("/"), limits.FOLDER_DEPTH, "nested folders", where)

    def _list_folder(self, folder: str) -> Listing:
        listing = Listing()
        if self.tree.zipped:  # its folders were all entered at the start
            return listing
        if isinstance(self.tree, RemoteTree):
            with self.tree.requesting():
                return _listing_of(folder, self.tree.store.entries(folder))
        with reading(self.tree.where(folder)), os.scandir(self.tree.path / folder) as entries:
            for entry in entries:
                if _DESKTOP_LITTER.fullmatch(entry.name):
                    continue
                # Unlike the entry's own test, isdir does not raise for a link that leads to itself.
                if entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and os.path.isdir(entry)):  # noqa: PTH112
                    listing.folders.add(entry.name)
                else:
                    listing.add(folder, entry.name, SourceFile(folder + entry.name))
        return listing

    def _list_url(self, tree: RemoteTree, url: str, storage_options: Mapping[str, Any] | None) -> None:
        entries = tree.store.entries("")
        if not entries:
            raise ShardError(f"{self.where} does not exist, is empty, or cannot be listed")
        if entries[0].name:
            self._listings[""] = _listing_of("", entries)
            return
        path, rest = split_folder(url)
        parent, _, name = path.rpartition("/")
        member = SourceFile(name, size=entries[0].size, crc32=entries[0].version)
        self.tree = RemoteTree(parent + rest, storage_options)
        self.lone = True
        self.head = self.tree.head(member)
        self._listings[""] = Listing({name: member})
        if archives.is_archive(self.head) and not name.endswith(".npz"):
            raise ShardError(
                f"{self.where} is an archive, which is read only from a local disk. "
                "Download it, or give the URL of a folder with its files."
            )

    def _list_file(self, path: Path) -> None:
        self.head = head = file_head(path)
        check_not_pointer(head, self.where)
        if archives.is_tar(head):
            self._enter(archives.tar_members(path))
        elif copy := archives.unpacked_tar(path, head):
            self.tree = Tree(path, zipped=True, copy=copy)
            self._enter(archives.tar_members(copy.path))
        elif (head.startswith(b"PK") or not head or zipfile.is_zipfile(path)) and not _is_npz(path):
            with path.open("rb") as archive:
                self._enter(archives.zip_members(archive))
        else:
            self.tree = Tree(path.parent, zipped=False)
            self.lone = True
            self._listings[""] = Listing({path.name: SourceFile(path.name)})

    def _enter(self, members: Iterator[SourceFile]) -> None:
        homes: dict[str, str | None] = {}
        for member in members:
            spelled, _, name = member.name.replace("\\", "/").rpartition("/")
            if spelled not in homes:
                homes[spelled] = self._register(spelled)
            folder = homes[spelled]
            if folder is not None and name and not _DESKTOP_LITTER.fullmatch(name):
                self[folder].add(folder, name, SourceFile(folder + name, *member[1:]))

    def _register(self, spelled: str) -> str | None:
        """Enter an archive's folder and its parents, and return its name unless it is litter."""
        self._check_depth(f"{spelled}/")
        folder = ""
        for part in spelled.split("/"):
            if _DESKTOP_LITTER.fullmatch(part):
                return None
            if part not in ("", "."):
                check_name(folder + part, str(self.tree.path))
                self[folder].folders.add(part)
                folder += f"{part}/"
        return folder


def _listing_of(folder: str, entries: list[Entry]) -> Listing:
    listing = Listing()
    for entry in entries:
        if _DESKTOP_LITTER.fullmatch(entry.name) or entry.name in ("", ".", ".."):
            continue
        if entry.is_folder:
            listing.folders.add(entry.name)
        else:
            member = SourceFile(folder + entry.name, size=entry.size, crc32=entry.version)
            listing.add(folder, entry.name, member)
    return listing


def _is_npz(path: Path) -> bool:
    with path.open("rb") as archive:
        names = (member.name for member in archives.zip_members(archive))
        if path.suffix == ".npz":
            return not any(name.lower().endswith(".npz") for name in names)
        return all(name.endswith(".npy") for name in names)


def find_file(browser: Browser, name: str) -> SourceFile | None:
    """A listed file. A name taken from a dataset's description thus never leads outside the source."""
    *parents, last = name.split("/")
    folder = ""
    for parent in parents:
        if parent not in browser[folder].folders:
            return None
        folder += f"{parent}/"
    return browser[folder].files.get(last)


def needed_file(browser: Browser, name: str) -> SourceFile:
    if (member := find_file(browser, name)) is None:
        raise ShardError(f"{browser.tree.where(name)} is missing")
    return member


def read_json(browser: Browser, name: str, limit: int = limits.MANIFEST_BYTES) -> Any:
    with reading(browser.tree.where(name)):
        return json.loads(bytes(browser.tree.read(needed_file(browser, name), limit)))


def files_below(browser: Browser, folder: str, name: str) -> Iterator[SourceFile]:
    """Every file in a folder's subfolder `name`, if there is one, and further down."""
    if name in browser[folder].folders:
        for inner in browser.walk(f"{folder}{name}/"):
            yield from sorted(browser[inner].files.values())
