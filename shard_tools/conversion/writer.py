"""Appending episodes to a shard folder from Python, without npz files in between."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playshards.shard_tools.codecs.lossless import check_profile
from playshards.shard_tools.conversion.publishing import Contents, add_side_files, publish
from playshards.shard_tools.conversion.shard_file import CLIPS_PER_SHARD, ShardFile, clip_length
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Frame, check_frame, fields_of
from playshards.shard_tools.format.manifest import MANIFEST, shard_name
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.sources.npz.npy_format import native
from playshards.shard_tools.storage.destination import DRAFT, Destination
from playshards.shard_tools.storage.store import Location

_STARTED = "first-episode-unfinished"  # tells a crashed start from a dataset that has lost its manifest


class ShardWriter:
    """Starts a split's shard folder, or appends to one. Only one writer may use a folder at a time.

    Each episode is committed when `add_episode` returns: the folder is then a complete dataset, and an
    error or a crash loses only the episode being written. `split` defaults to the folder's name, and
    `profile` applies to a new folder.
    """

    def __init__(
        self,
        dest: Location,
        *,
        profile: str = "fast",
        split: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_profile(profile)
        self._dest, self._options, self._profile = dest, storage_options, profile
        self._destination = destination = Destination(dest, storage_options)
        self._split = split or PurePosixPath(destination.location).name
        names = [name for name in destination.names() if not name.endswith(DRAFT)]
        if names and not {MANIFEST, _STARTED} & set(names):
            raise ShardError(
                f"{destination.where('')} holds other files ({listed(names, 5)}). Give a new folder."
            )
        destination.remove_drafts()

    def add_episode(self, frames: Iterable[Mapping[str, ArrayLike]]) -> tuple[int, int]:
        """Store dicts of arrays, drawn one at a time, and return the episode's first and last frame id."""
        destination = self._destination
        arrays: Iterator[Frame] = ({k: native(np.asarray(v)) for k, v in frame.items()} for frame in frames)
        frame = next(arrays, None)
        if frame is None:
            raise ShardError("an episode needs at least one frame")
        earlier = Split(self._dest, storage_options=self._options) if destination.exists(MANIFEST) else None
        if earlier and (
            earlier.manifest.language_only or any(field.short for field in earlier.fields.values())
        ):
            raise ShardError(
                f"{destination.where('')} is language-only or has short fields, so it takes no episodes"
            )
        contents = Contents.of(earlier) if earlier else Contents(fields_of(frame, "the first frame"))
        fields, profile = contents.fields, earlier.manifest.profile if earlier else self._profile
        first = frame_id = int(earlier.episodes.max()) + 1 if earlier else 0
        if not earlier:
            destination.write(_STARTED, b"")

        clip_frames = clip_length(fields)
        while frame is not None:
            name = shard_name(len(contents.shards))
            with destination.draft(name) as (file, commit):
                shard = ShardFile(file, name, fields, profile)
                for current in chain([frame], islice(arrays, CLIPS_PER_SHARD * clip_frames - 1)):
                    check_frame(current, fields, f"frame {frame_id - first} of the episode")
                    if (frame_id - first) % clip_frames == 0:
                        shard.end_clip()
                    shard.add(frame_id, current)
                    frame_id += 1
                contents.add(shard.finish())
                commit()
            frame = next(arrays, None)

        files: Files = {}
        episodes = np.array([[first, frame_id - 1]])
        entries: dict[str, Any] = {
            "split": self._split, "profile": profile, "language_only": False, "scenes": {}, "annotations": {},
            "side_files": add_side_files(files, {}), "left_out": [],
        }  # fmt: skip
        if earlier:
            entries = {key: getattr(earlier.manifest, key) for key in entries}
            episodes = np.concatenate([earlier.episodes, episodes])
        publish(
            destination,
            contents.manifest(files, episodes, **entries),
            files,
            earlier.manifest if earlier else None,
        )
        destination.remove(_STARTED)
        return first, frame_id - 1
