"""Finding a dataset by its name as LeRobot does, and fetching from the Hub what this machine lacks of it."""

import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.sources.browser import Browser
from playshards.shard_tools.sources.hub_repository import Repository
from playshards.shard_tools.sources.lerobot.description import INFO, VERSIONS, Description
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.storage.locations import Location, is_url, local_path

_REPO_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_OLD_DOWNLOAD = ".cache/huggingface/download"  # what LeRobot tells a copy of unknown revision by
_SCORES = "scores/"  # LeRobot fetches these only for a program that asks for them


def is_on_hub(location: Location) -> bool:
    return str(location).startswith("hf://")


def find_source(
    root: Location | None,
    repo_id: str | None,
    revision: str | None = None,
    subfolder: str | None = None,
    *,
    episodes: Iterable[int] | None = None,
) -> Location:
    """Where the dataset lies that LeRobot's flags of these names mean, after any download that it needs.

    A `root` is used as it is. What it lacks of a LeRobot dataset is downloaded into it, and no file in it is
    replaced. Without a root, a whole dataset in `$HF_LEROBOT_HOME/REPO_ID` comes first, unless it is an old
    download. Then `repo_id` is tried as a path, and last on the Hub, through LeRobot's cache of downloads.

    Args:
        episodes: The `episode_index` of those that are needed. Only their files and meta/ are fetched.

    Returns:
        A `Path`, or the URL that was given if it is not on the Hub.
    """
    chosen = None
    if episodes is not None:
        chosen = set(episodes)
    name = root or repo_id or ""
    path = local_path(name)
    if path is None:
        if revision or subfolder:
            raise ValueError("a URL takes no revision or subfolder: write them into it")
        if is_on_hub(name):
            return _cached_copy(name, chosen)
        return name

    address = _address_of(repo_id, revision, subfolder)
    if root or is_url(name):
        return _given_root(path, subfolder or "", address, chosen)
    return _without_root(_lerobot_home() / name, path, subfolder or "", address, chosen)


def _lerobot_home() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hf_home = Path(os.environ.get("HF_HOME") or user_cache / "huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME") or hf_home / "lerobot").expanduser()


def _address_of(repo_id: str | None, revision: str | None, subfolder: str | None) -> str | None:
    """The hf:// URL of a dataset, or None if `repo_id` cannot be a name on the Hub."""
    if not _REPO_ID.fullmatch(repo_id or ""):
        return None
    address = f"hf://datasets/{repo_id}"
    if revision:
        address += f"@{quote(revision, safe='')}"
    if subfolder:
        address += f"/{subfolder}"
    return address


def _given_root(root: Path, subfolder: str, address: str | None, episodes: Collection[int] | None) -> Path:
    folder = root / subfolder
    has_data = _holds_data(folder)
    if address is None:
        if not has_data:
            raise ShardError(f"{folder} does not exist, or is empty")
        return folder
    is_lerobot = (folder / INFO).exists() or (folder / "data/chunk-000").is_dir()
    if has_data and (not is_lerobot or _is_whole(folder, episodes)):
        return folder
    try:
        _complete(root, subfolder, address, episodes)
    except ShardError as error:
        if not has_data:
            raise ShardError(f"{folder} holds no dataset, and we {error}") from None
        # The conversion can tell whether the absent files matter, and names them if they do.
        logging.getLogger(__name__).warning("%s lacks files that its meta names, and we %s", folder, error)
    return folder


def _without_root(
    in_home: Path, as_path: Path, subfolder: str, address: str | None, episodes: Collection[int] | None
) -> Path:
    own = in_home / subfolder
    is_there = (own / INFO).exists()
    is_old_download = (in_home / _OLD_DOWNLOAD).exists()
    if is_there and (address is None or (not is_old_download and _is_whole(own, episodes))):
        return own
    folder = as_path / subfolder
    if _holds_data(folder):
        return folder
    if address is None:
        raise ShardError(f"{folder} does not exist, or is empty")
    try:
        return _cached_copy(address, episodes)
    except ShardError as error:
        if not is_there:
            raise ShardError(f"{folder} holds no dataset, and we {error}") from None
        if is_old_download:
            cause = "is an old download of unknown revision, which LeRobot ignores"
        else:
            cause = "lacks some of its files"
        raise ShardError(f"{own} {cause}, and we {error}\nTo use it, give {in_home} as the root.") from None


def _holds_data(path: Path) -> bool:
    """Whether this is a file, or a folder with more than a download begins with."""
    if not path.is_dir():
        return path.is_file()
    names = {entry.name for entry in path.iterdir() if not entry.name.startswith(".")}
    return bool(names - {"meta", "README.md"})


def _description_of(folder: Path) -> Description | None:
    try:
        return Description(Browser(folder), "")
    except ShardError:  # a conversion says what is wrong
        return None


def _is_whole(folder: Path, episodes: Collection[int] | None) -> bool:
    """Whether a LeRobot dataset has its meta folder, and every file of these episodes or of all."""
    description = _description_of(folder)
    if description is None:
        return False
    if len(description.episodes) + len(description.bad_episodes) < description.total_episodes:
        return False
    absent = [name for name in description.files_of(episodes) if not (folder / name).exists()]
    if absent and description.shared_files and all(name.endswith(".parquet") for name in absent):
        # Merged datasets often name the wrong data file, and LeRobot looks for an episode's rows in all.
        needed = description.indices if episodes is None else description.indices & set(episodes)
        return needed <= _episodes_with_rows(folder)
    return not absent


def _episodes_with_rows(folder: Path) -> set[int]:
    found = set()
    for path in folder.glob("data/*/*.parquet"):
        with suppress(pa.ArrowException, OSError):  # a conversion says what is wrong
            found.update(pq.read_table(path, columns=["episode_index"])[0].unique().to_pylist())
    return found


def _complete(root: Path, subfolder: str, address: str, episodes: Collection[int] | None) -> None:
    """Download into a copy of a repository what it lacks."""
    folder = root / subfolder
    versions: Sequence[str] = VERSIONS
    if begun := _description_of(folder):
        versions = [begun.version]
    with tempfile.TemporaryDirectory() as cache:  # so that nothing is written outside the root
        repository = Repository.find(address, cache, versions)
        names = repository.file_names()
        if not names:
            raise ShardError(f"cannot download {address}: it does not exist")
        repository.download_absent((name for name in names if name.startswith("meta/")), root)
        if episodes is not None and (description := _description_of(folder)):
            names = description.files_of(episodes)
        repository.download_absent((name for name in names if not name.startswith(_SCORES)), root)


def _cached_copy(address: Location, episodes: Collection[int] | None) -> Path:
    """A dataset's folder in LeRobot's cache of downloads, with the files of these episodes or of all."""
    repository = Repository.find(address, _lerobot_home() / "hub")
    description = None
    if episodes is not None and (repository.folder / INFO).exists():
        repository.download_matching("meta/*")
        description = _description_of(repository.folder)
    if description:
        repository.download_absent(description.files_of(episodes))
    else:
        repository.download_all(ignored=[f"{_SCORES}*"])
    return repository.folder


def is_cached(repository: Repository, episodes: Collection[int] | None) -> bool:
    """Whether the Hub's cache has all that is needed of a LeRobot dataset."""
    return (repository.folder / INFO).exists() and _is_whole(repository.folder, episodes)


def with_origin(split: SourceSplit, repository: Repository) -> SourceSplit:
    """A split that says which commit it came from."""
    origin = {"repository": repository.name, "revision": repository.revision, "commit": repository.commit}
    taken = f"taken from {repository.name} at {repository.revision}, commit {repository.commit}"
    name = split.name
    if name.endswith(f"@{repository.commit}"):  # named after its folder, which in the cache is the commit
        name = repository.commit
    return replace(split, name=name, metadata={**split.metadata, "hub": origin}, notes=[*split.notes, taken])
