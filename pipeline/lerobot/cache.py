"""From the name of a dataset to its shards, converting it into a cache on first use."""

import hashlib
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import filelock

from playshards.shard_tools.conversion.convert import convert
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.manifest import MANIFEST
from playshards.shard_tools.format.split import split_locations
from playshards.shard_tools.sizes import describe_size
from playshards.shard_tools.sources import hub
from playshards.shard_tools.sources.lerobot.description import INFO
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location, absolute_path, is_url, local_path

_NO_DATA = (".git", ".cache", "scores")  # folders that other tools change
# Notes on CALVIN's rule for windows, and on LeRobot's statistics, which are read from the source.
_OF_NO_CONCERN = re.compile(r"last step|step shorter|^not carried over: .*meta/\w*stats\.json")


def say(message: str) -> None:
    """Once per machine, beside the progress bar."""
    if not int(os.environ.get("LOCAL_RANK") or 0):
        print(f"playshards: {message}", file=sys.stderr, flush=True)


def find_source(
    root: Location | None, repo_id: str | None, revision: str | None = None, subfolder: str | None = None
) -> Location:
    """A local path, or the URL of shards. The look-up is LeRobot's, and so is the cache of downloads."""
    hf_home = Path(os.environ.get("HF_HOME") or _user_cache() / "huggingface")
    home = Path(os.environ.get("HF_LEROBOT_HOME") or hf_home / "lerobot").expanduser()
    name, below = root or repo_id or "", subfolder or ""
    if is_url(name) and not local_path(name):
        if revision or subfolder:
            raise ValueError("a URL takes no revision or subfolder: write them into it")
        return hub.download(name, home / "hub") if hub.is_on_hub(name) else name
    if not root and (home / name / below / INFO).exists():
        return home / name / below
    path = (local_path(name) or Path()) / below
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo_id or ""):
        raise ShardError(f"{path} does not exist, or is empty")
    at = f"@{revision.replace('/', '%2F')}" if revision else ""
    try:
        return hub.download(f"hf://datasets/{repo_id}{at}/{below}", home / "hub")
    except ShardError as error:
        raise ShardError(f"{path} holds no dataset, and we {error}") from None


def shards_of(source: Location, cache_dir: Location | None, jobs: int) -> list[Location]:
    """The folder of each split. Of the processes that share the cache, one converts and the others wait."""
    if not isinstance(source, Path):
        return split_locations(source)
    manifests = [source / MANIFEST] if (source / MANIFEST).is_file() else sorted(source.glob(f"*/{MANIFEST}"))
    if own := [file.parent for file in manifests if b'"playshards"' in file.read_bytes()]:
        return list(own)
    source = source.resolve()
    cache = absolute_path(cache_dir or _user_cache() / "playshards/converted")
    if cache.resolve().is_relative_to(source):
        raise ValueError(f"the cache {cache} lies in the source {source}: choose another cache folder")
    folder = cache / f"{source.name[:80]}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    stamp, record_file = _stamp(source), folder / "source.json"
    lock = filelock.FileLock(folder / "lock")
    try:
        held = lock.acquire(timeout=1)
    except filelock.Timeout:
        say(f"waiting for another process, which is converting {source}")
        held = lock.acquire()
    with held:
        record = json.loads(record_file.read_bytes()) if record_file.exists() else {}
        whole = all((folder / name / MANIFEST).exists() for name in record.get("splits", ()))
        if record.get("stamp") != stamp or not whole:
            say(f"{source} has changed, so its shards are made anew" if record else f"converting {source}")
            record_file.unlink(missing_ok=True)
            # LeRobot trains on chosen episodes of a partial download, so absent ones are refused later.
            partial, dest = (source / INFO).exists(), folder / "shards"
            reports = convert(source, dest, jobs=jobs, overwrite=True, progress=True, skip_bad_frames=partial)
            record = {
                "source": str(source),
                "stamp": stamp,
                "splits": [os.path.relpath(report.destination, folder) for report in reports],
                "bytes": sum(report.stored_bytes for report in reports),
                "notes": [n for report in reports for n in report.notes if not _OF_NO_CONCERN.search(n)],
            }
            Destination(folder).write(record_file.name, json.dumps(record, indent=1).encode())
    where = f"the shards of {source} lie in {folder / 'shards'}, and take {describe_size(record['bytes'])}"
    say("\n  ".join([where, *dict.fromkeys(record["notes"])]))
    return [folder / name for name in record["splits"]]


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _stamp(source: Path) -> str:
    """Changes with any file. Copying tools can keep the time of modification, but not that of change."""
    files = [source] if source.is_file() else []
    for folder, below, names in os.walk(source, followlinks=True):
        below[:] = sorted(name for name in below if name not in _NO_DATA)
        files += [Path(folder, name) for name in sorted(names)]
    digest = hashlib.sha256()
    for file in files:
        with suppress(FileNotFoundError):  # a link to nothing
            status = file.stat()
            digest.update(ascii((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
