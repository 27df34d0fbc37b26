"""Bringing a source from the Hugging Face Hub into the Hub's own cache."""

import glob
import json
import logging
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from playshards.shard_tools.errors import MALFORMED, ShardError
from playshards.shard_tools.extras import require
from playshards.shard_tools.sources.lerobot.description import INFO, VERSIONS
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.storage.locations import Location

_ADDRESS = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?")
_MOST_WAITS, _LONGEST_WAIT = 20, 600  # the Hub counts requests in windows of five minutes


def is_on_hub(location: Location) -> bool:
    return str(location).startswith("hf://")


@dataclass(frozen=True)
class Download:
    folder: Path
    origin: dict[str, str]  # repository, revision and commit
    skipped: list[str]  # the cameras that were not fetched

    def noted(self, split: SourceSplit) -> SourceSplit:
        """A split of this copy that says where it came from, and does not miss what was not asked for."""
        lost = tuple(f"the camera {name} is not carried over" for name in self.skipped)
        taken = "taken from {repository} at {revision}, commit {commit}".format(**self.origin)
        return replace(
            split,
            metadata={**split.metadata, "hub": self.origin},
            notes=[*split.notes, taken],
            gaps=[gap for gap in split.gaps if not gap.startswith(lost)],
            other_fields=sorted({*split.other_fields, *self.skipped}),
        )


def download(location: Location, cache_dir: Location | None = None) -> Path:
    return fetch(location, cache_dir=cache_dir).folder


def fetch(
    location: Location, wanted: Sequence[str] | None = None, cache_dir: Location | None = None
) -> Download:
    """The local copy of `hf://datasets/OWNER/NAME[@REVISION][/PATH]`. Only what it lacks is fetched.

    Without a revision, a LeRobot dataset is taken at the tag of its newest version, as LeRobot takes it.
    """
    if not (address := _ADDRESS.fullmatch(str(location))):
        raise ShardError(f"{location}: expected hf://datasets/OWNER/NAME, then perhaps @REVISION and /PATH")
    name, given, path = address.groups()
    hub, prefix = require("huggingface_hub", "hub"), f"{glob.escape(path)}/" if path else ""
    options: dict[str, Any] = {"repo_id": name, "repo_type": "dataset", "cache_dir": cache_dir}
    try:
        for revision in [unquote(given)] if given else [*reversed(VERSIONS), "main"]:
            is_last = bool(given) or revision == "main"
            try:
                top = _snapshot(hub, revision=revision, allow_patterns=[prefix + INFO], **options)
            except Exception as error:
                status = getattr(_response_to(error), "status_code", None)
                if is_last or status not in (None, 404):
                    raise
                if status is None:  # out of reach, so only the cache can say which tags there are
                    options["local_files_only"] = True
                continue
            if (info := Path(top, path or "", INFO)).exists() or is_last:
                break
        skipped = [camera for camera in _cameras(info) if camera not in wanted] if wanted else []
        _snapshot(
            hub,
            revision=top.name,
            allow_patterns=[prefix[:-1], f"{prefix}*"] if path else None,
            ignore_patterns=[f"{prefix}videos*/{glob.escape(camera)}/*" for camera in skipped],
            **options,
        )
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
        cause = "the Hub is out of reach, and the cache lacks it" if "local_files_only" in options else error
        raise ShardError(f"cannot download {location}: {_without_queries(str(cause))}") from None
    if not (copy := Path(top, path or "")).exists():
        raise ShardError(f"{location} does not exist")
    return Download(copy, {"repository": name, "revision": revision, "commit": top.name}, skipped)


def _snapshot(hub: Any, **options: Any) -> Path:
    """The folder of a commit, after waiting for as long as the Hub asks."""
    waits = 0
    while True:
        try:
            return Path(hub.snapshot_download(**options))
        except Exception as error:
            response = _response_to(error)
            if getattr(response, "status_code", None) != 429 or waits == _MOST_WAITS:
                raise
            headers = f"t={response.headers.get('Retry-After')};{response.headers.get('RateLimit')}"
            told = re.search(r"t=(\d+)", headers)
            seconds = min(_LONGEST_WAIT, int(told[1]) if told else 2**waits)
            logging.getLogger(__name__).warning("The Hub limits our requests. Waiting for %d s.", seconds)
            time.sleep(seconds)
            waits += 1


def _response_to(error: BaseException | None) -> Any:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _cameras(info: Path) -> list[str]:
    with suppress(OSError, *MALFORMED):  # the source says what is wrong
        features = json.loads(info.read_bytes())["features"]
        return [name for name, feature in features.items() if feature["dtype"] == "video"]
    return []


def _without_queries(message: str) -> str:
    """The Hub redirects to signed URLs, whose queries are credentials."""
    return re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", message)
