"""The names of the frame cache's entries. A key covers all that an entry's bytes depend on."""

import hashlib
import json
import platform
from typing import Any

import PIL
import simplejpeg
import torch

from playshards import __version__
from playshards.pipeline.reading.frames import ShardFrames
from playshards.shard_tools.codecs.video_decoding import pyav
from playshards.shard_tools.fields import LOSSLESS
from playshards.shard_tools.format.split import Split


def frames_key(stored: ShardFrames, name: str, lasting: bool) -> str:
    """For a field's frames as they are given out."""
    steps = stored.steps.get(name)
    resizing = steps and [repr(steps), str(torch.__version__)]
    return _key("frames", _content(stored.split, name), resizing, _copy(stored.split, lasting))


def planes_key(split: Split, name: str, lasting: bool) -> str:
    return _key("planes", _content(split, name), _copy(split, lasting))


def blocks_key(split: Split, lasting: bool) -> str:
    """For the bytes of a split's shards."""
    return _key("blocks", split.manifest.shards, _copy(split, lasting))


def _content(split: Split, name: str) -> list[Any]:
    """The checksums of all files that say what a field's rows hold, and the libraries that decode them."""
    manifest = split.manifest
    field = split.fields[name]
    shards = [manifest.shards[number] for number in manifest.shards_of(name)]
    index = manifest.indexes[list(split.fields).index(name)]
    content = [field.to_json(), shards, index, manifest.clips, manifest.journal]
    if field.codec == "video":
        content += [manifest.streams, pyav().__version__, pyav().library_versions]
    elif field.codec != LOSSLESS:
        content += [PIL.__version__, simplejpeg.__version__]
    return content


def _copy(split: Split, lasting: bool) -> str | None:
    """Within a job, one copy of a dataset does not stand in for another, whose faults it would hide.

    A lasting cache does serve any copy, since clusters stage the same data to a new path for each job.
    """
    if lasting:
        return None
    return split.store.where("")


def _key(*parts: Any) -> str:
    text = json.dumps([__version__, platform.machine(), *parts], sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
