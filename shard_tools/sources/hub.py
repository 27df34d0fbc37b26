"""Bringing a source from the Hugging Face Hub into the Hub's own cache."""

import glob
import re
from pathlib import Path
from urllib.parse import unquote

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require
from playshards.shard_tools.storage.locations import Location

_ADDRESS = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?")


def is_on_hub(location: Location) -> bool:
    return str(location).startswith("hf://")


def download(location: Location) -> Path:
    """The local copy of `hf://datasets/OWNER/NAME[@REVISION][/PATH]`. Only what it lacks is fetched."""
    if not (address := _ADDRESS.fullmatch(str(location))):
        raise ShardError(f"{location}: expected hf://datasets/OWNER/NAME, then perhaps @REVISION and /PATH")
    name, revision, path = address.groups()
    hub = require("huggingface_hub", "hub")
    try:
        folder = hub.snapshot_download(
            name,
            repo_type="dataset",
            revision=revision and unquote(revision),
            allow_patterns=[glob.escape(path), f"{glob.escape(path)}/*"] if path else None,
        )
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
        raise ShardError(f"cannot download {location}: {_without_queries(str(error))}") from None
    if not (copy := Path(folder, path or "")).exists():
        raise ShardError(f"{location} does not exist")
    return copy


def _without_queries(message: str) -> str:
    """The Hub redirects to signed URLs, whose queries are credentials."""
    return re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", message)
