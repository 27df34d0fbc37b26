"""Finding the folder of a dataset that describes itself, and the files that its description names."""

import re
from collections.abc import Callable, Iterator

from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.sources.browser import Browser
from playshards.shard_tools.sources.source import Source
from playshards.shard_tools.sources.zip_format import Member
from playshards.shard_tools.storage.locations import is_url

_DEPTH = 3  # enough for an archive's top folder, and owner/name or name/version below it
_TEMPLATE = re.compile(r"(?:[^{}]|\{\w+(?::0?\d{0,2}d?)?\}){1,1000}")


def dataset_folders(source: Source, is_dataset: Callable[[Browser, str], bool]) -> list[str]:
    """The source's top folder if it is a dataset, or the datasets below it if it holds nothing else."""

    def search(folder: str, depth: int) -> list[str]:
        if is_dataset(source.browser, folder):
            return [folder]
        if (listing := source.browser[folder]).has_npz():
            return []
        found: list[str] = []
        for name in sorted(listing.folders) if depth else ():
            if not name.startswith(".") and name != "downloads":  # TFDS leaves that beside its datasets
                if not (inner := search(f"{folder}{name}/", depth - 1)):
                    return []
                found += inner
        return found

    return [] if is_url(source.location) else search("", _DEPTH)


def only_folder(source: Source, folders: list[str]) -> str:
    if len(folders) > 1:
        where = source.browser.tree.where("")
        raise ShardError(f"{where} holds several datasets. Convert one at a time: {listed(folders)}")
    return folders[0]


def find_file(browser: Browser, name: str) -> Member | None:
    """A listed file. A name taken from a dataset's description thus never leads outside the source."""
    *parents, last = name.split("/")
    folder = ""
    for parent in parents:
        if parent not in browser[folder].folders:
            return None
        folder += f"{parent}/"
    return browser[folder].files.get(last)


def file_name(template: str, **values: object) -> str:
    """Fill in a description's template, in which a value may be padded to under 100 places, and no more."""
    if not _TEMPLATE.fullmatch(template):
        raise ValueError(f"{template[:200]!r} is not a template for file names")
    return template.format(**values)


def needed_file(browser: Browser, name: str) -> Member:
    if (member := find_file(browser, name)) is None:
        raise ShardError(f"{browser.tree.where(name)} is missing")
    return member


def files_below(browser: Browser, folder: str, name: str) -> Iterator[Member]:
    """Every file in a folder's subfolder `name`, if there is one, and further down."""
    if name in browser[folder].folders:
        for inner in browser.walk(f"{folder}{name}/"):
            yield from sorted(browser[inner].files.values())
