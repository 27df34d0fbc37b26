"""A dataset on the Hugging Face Hub at one commit, and downloading its files."""

import glob
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from tqdm.contrib.concurrent import thread_map

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require
from playshards.shard_tools.sources.lerobot.description import INFO, VERSIONS
from playshards.shard_tools.storage.locations import Location, without_credentials
from playshards.shard_tools.storage.remote import response_to, retry_after

T = TypeVar("T")

_ADDRESS = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?")
_CONNECTIONS = 8
_MOST_WAITS = 20
_LONGEST_WAIT = 600  # seconds; the Hub counts requests in windows of five minutes


@dataclass(frozen=True)
class Repository:
    """Names of files count from the dataset's folder, which may lie below the top of the repository."""

    address: str  # as it was given
    name: str
    revision: str
    subfolder: str
    snapshot: Path  # the commit's folder in the cache
    cache_dir: Location | None
    is_offline: bool

    @classmethod
    def find(
        cls, location: Location, cache_dir: Location | None = None, versions: Sequence[str] = VERSIONS
    ) -> "Repository":
        """The commit that `hf://datasets/OWNER/NAME[@REVISION][/PATH]` names. Only info.json is fetched.

        Without a revision, a LeRobot dataset is taken at the tag of the newest of the `versions`, as
        LeRobot takes it. Anything else is taken at the main branch.
        """
        address = _ADDRESS.fullmatch(str(location))
        if not address:
            raise ShardError(
                f"{location}: expected hf://datasets/OWNER/NAME, then perhaps @REVISION and /PATH"
            )
        name, given, subfolder = address.groups(default="")
        revisions = [*reversed(versions), "main"]
        if given:
            revisions = [unquote(given)]
        fetch_info = partial(
            _client().snapshot_download,
            name,
            repo_type="dataset",
            cache_dir=cache_dir,
            allow_patterns=[glob.escape(_below(subfolder, INFO))],
        )
        is_offline = bool(_client().constants.HF_HUB_OFFLINE)
        for revision in revisions:
            is_last = revision == revisions[-1]
            try:
                snapshot = Path(_patiently(fetch_info, revision=revision, local_files_only=is_offline))
            except Exception as error:
                if is_last or _status_of(error) not in (None, 404):
                    raise _failure(location, error, is_offline) from None
                # Without a reply, only the cache can say which tags there are.
                is_offline = _status_of(error) is None
                continue
            if is_last or (snapshot / subfolder / INFO).exists():
                break
        return cls(str(location), name, revision, subfolder, snapshot, cache_dir, is_offline)

    @property
    def commit(self) -> str:
        return self.snapshot.name

    @property
    def folder(self) -> Path:
        """The dataset's folder in the cache."""
        return self.snapshot / self.subfolder

    @property
    def url(self) -> str:
        """Where fsspec finds the dataset's folder at this commit."""
        return f"hf://datasets/{self.name}@{self.commit}/{self.subfolder}".rstrip("/")

    def file_names(self) -> list[str]:
        with self._downloading():
            list_files = _client().HfApi().list_repo_files
            names = _patiently(list_files, self.name, repo_type="dataset", revision=self.commit)
        prefix = _below(self.subfolder, "")
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def download_all(self, ignored: Iterable[str] = ()) -> None:
        self.download_matching("*", ignored)
        if not self.folder.exists():
            raise ShardError(f"{self.address} does not exist")

    def download_matching(self, pattern: str, ignored: Iterable[str] = ()) -> None:
        """Bring into the cache the files that match a pattern, and none of the `ignored` patterns."""
        top = glob.escape(self.subfolder)
        with self._downloading():
            _patiently(
                _client().snapshot_download,
                self.name,
                allow_patterns=[top, _below(top, pattern)],  # the path may be that of a single file
                ignore_patterns=[_below(top, other) for other in ignored],
                **self._options(),
            )

    def download_absent(self, names: Iterable[str], root: Path | None = None) -> None:
        """Bring those of these files that are not there into the cache, or into a copy at `root`.

        No file is replaced. One that the Hub lacks too is passed over, and is named by whoever needs it.
        """

        def download(name: str) -> None:
            try:
                _patiently(_client().hf_hub_download, self.name, name, local_dir=root, **self._options())
            except Exception as error:
                if _status_of(error) != 404:
                    raise

        paths = [_below(self.subfolder, name) for name in names]
        absent = [path for path in paths if not ((root or self.snapshot) / path).exists()]
        if absent:
            with self._downloading():
                thread_map(download, absent, max_workers=_CONNECTIONS, desc="downloading", unit="file")

    def _options(self) -> dict[str, Any]:
        return {
            "repo_type": "dataset",
            "revision": self.commit,
            "cache_dir": self.cache_dir,
            "local_files_only": self.is_offline,
        }

    @contextmanager
    def _downloading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
            raise _failure(self.address, error, self.is_offline) from None


def _client() -> Any:
    return require("huggingface_hub", "hub")


def _below(folder: str, name: str) -> str:
    if not folder:
        return name
    return f"{folder}/{name}"


def _patiently(request: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """The result of a request, after waiting for as long as the Hub asks."""
    for waits in range(_MOST_WAITS):
        try:
            return request(*arguments, **options)
        except Exception as error:
            if _status_of(error) != 429:
                raise
            seconds = min(_LONGEST_WAIT, retry_after(error) or 2**waits)
        logging.getLogger(__name__).warning("The Hub limits our requests. Waiting for %d s.", seconds)
        time.sleep(seconds)
    return request(*arguments, **options)


def _status_of(error: BaseException) -> int | None:
    return getattr(response_to(error), "status_code", None)


def _failure(location: Location, error: Exception, is_offline: bool) -> ShardError:
    if is_offline:
        return ShardError(f"cannot download {location}: the Hub is out of reach, and the cache lacks it")
    # The Hub redirects to signed URLs, whose queries are credentials.
    return ShardError(f"cannot download {location}: {without_credentials(str(error))}")
