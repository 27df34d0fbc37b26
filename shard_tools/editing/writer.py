"""Appending episodes to a shard folder from Python, without files in between."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.choices import stored_fields
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.codecs.lossless import check_profile
from playshards.shard_tools.editing.new_episodes import check_takes_episodes, fields_to_append
from playshards.shard_tools.editing.recording import Recording
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import LOSSLESS, Field, Frame, StoredFrame, Value, check_frame, fields_of
from playshards.shard_tools.format.manifest import MANIFEST
from playshards.shard_tools.sources.npz.npy_format import native
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location
from playshards.shard_tools.writing.ownership import FIRST_EPISODE, Ownership, unfinished_plan
from playshards.shard_tools.writing.publishing import settle


class ShardWriter:
    """Starts a split's shard folder, or appends to one.

    Each episode is committed when `add_episode` returns: the folder is then a complete dataset, and an
    error or a kill loses only the episode being written. Short episodes share a shard. A `Split` that is
    open keeps the dataset as it opened it. One episode can be written to a folder at a time.

    Args:
        dest: The split's folder, or an fsspec URL.
        profile: "fast", the default, or "small". An existing split keeps its own.
        split: The split's name, by default the folder's. An existing split keeps its own.
        codec: As for `convert`. An existing split's fields are stored as they were before.
        resize: As for `convert`.
        storage_options: Passed to fsspec.

    Raises:
        ShardError: The folder holds something other than a split.

    Example:
        with ShardWriter("recorded/training", codec={"rgb_static": "jpeg"}) as writer:
            first, last = writer.add_episode({"rgb_static": images, "actions": actions})
    """

    def __init__(
        self,
        dest: Location,
        *,
        profile: str | None = None,
        split: str | None = None,
        codec: Mapping[str, str] | None = None,
        resize: Mapping[str, str | tuple[int, int]] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_profile(profile or "fast")
        self._destination = destination = Destination(dest, storage_options)
        self._profile, self._codec, self._resize = profile or "fast", codec, resize
        self._split = split or PurePosixPath(destination.where("")).name
        self._recording: Recording | None = None
        self._fields: Sequence[Field] = ()  # as they are stored
        self._last_manifest = b""
        if earlier := self._ownership().manifest:
            for key, value in (("profile", profile), ("split", split)):
                if value not in (None, own := getattr(earlier, key)):
                    warnings.warn(
                        f"{key}={value!r} applies to a new folder, and {destination.where('')} keeps "
                        f"{own!r}. Leave it out, or give a new folder.",
                        stacklevel=2,
                    )

    def add_episode(
        self, frames: Iterable[Mapping[str, ArrayLike | bytes]] | Mapping[str, Any]
    ) -> tuple[int, int]:
        """Store an episode.

        Args:
            frames: A dict for each step, drawn one at a time, so its arrays may be reused. All have the
                same names, shapes and dtypes. The bytes of a JPEG or PNG file are stored as they are.
                Or one dict of equally long arrays, with time as their first axis.

        Returns:
            The ids of the episode's first and last frame, as `annotate` takes them.

        Raises:
            ShardError: There is no frame, a frame is unlike the others, or the folder cannot be written.
        """
        steps = _steps(frames) if isinstance(frames, Mapping) else frames
        values = (_values(frame, number) for number, frame in enumerate(steps))
        if (frame := next(values, None)) is None:
            raise ShardError("an episode needs at least one frame")
        with self._destination.locked():
            recording, self._recording = self._up_to_date() or self._begin(frame), None  # until it succeeds
            span = recording.add(self._checked(chain([frame], values)))
            self._recording, self._last_manifest = recording, self._destination.read_unlisted(MANIFEST)
        return span

    def close(self) -> None:
        """Fold the journal into the tables, where other tools and earlier releases can read its rows.

        The dataset is complete without this. Leaving a `with` block calls it, and writing may go on after.
        """
        with self._destination.locked():
            ownership, self._recording = Ownership(self._destination), None
            if (manifest := ownership.manifest) and manifest.journal:
                settle(ownership)
                recording = Recording(ownership, manifest.fields, manifest.profile, manifest.split)
                recording.write_tables([], ranges.as_ranges([]))

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ownership(self) -> Ownership:
        ownership = Ownership(self._destination)
        if not ownership.manifest:
            ownership.check_is_ours_or_empty()
            is_lost = ownership.record_is_lost and FIRST_EPISODE not in ownership.names
            if is_lost or unfinished_plan(self._destination):
                raise ShardError(
                    f"{self._destination.where('')} holds other files: a conversion that is unfinished or "
                    f"has lost its {MANIFEST}. Run `playshards convert` again, or give a new folder."
                )
        return ownership

    def _up_to_date(self) -> Recording | None:
        destination = self._destination
        is_same = destination.exists(MANIFEST) and destination.read_unlisted(MANIFEST) == self._last_manifest
        return self._recording if is_same else None

    def _begin(self, frame: Frame) -> Recording:
        ownership, given = self._ownership(), fields_of(frame, "frame 0 of the episode")
        if earlier := ownership.manifest:
            if earlier.language_only or any(field.short for field in earlier.fields):
                folder = self._destination.where("")
                raise ShardError(f"{folder} is language-only or has short fields, so it takes no episodes")
            check_frame(frame, [field.as_given for field in earlier.fields], "frame 0 of the episode")
            asked, self._fields = fields_to_append(earlier, given, self._codec, self._resize), earlier.fields
            check_takes_episodes(self._destination, earlier, asked, "the episode")
            settle(ownership)
        else:
            self._fields = stored_fields(given, self._codec, self._resize)
        return Recording(ownership, self._fields, earlier.profile if earlier else self._profile, self._split)

    def _checked(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        given = [field.as_given for field in self._fields]
        kept = [field for field in self._fields if field.codec != LOSSLESS and field.quality is None]
        for number, frame in enumerate(frames):
            check_frame(frame, given, where := f"frame {number} of the episode")
            for field in kept:
                if getattr(frame[field.name], "codec", None) != field.codec:
                    raise ShardError(
                        f"{where}: field {field.name!r} is not {field.codec}, as in other frames"
                    )
            yield frame


def _steps(episode: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        lengths = {name: len(values) for name, values in episode.items()}
    except TypeError:
        raise ShardError("an episode that is one dict needs arrays with time as their first axis") from None
    if len(set(lengths.values())) > 1:
        raise ShardError(f"the episode's arrays differ in their number of steps: {lengths}")
    return (dict(zip(episode, step)) for step in zip(*episode.values()))


def _values(frame: Mapping[str, ArrayLike | bytes], number: int) -> dict[str, Value]:
    if not isinstance(frame, Mapping) or not all(isinstance(name, str) for name in frame):
        raise ShardError(f"frame {number} of the episode must be a dict from names to arrays")
    return {
        name: _value(value, f"frame {number} of the episode: field {name!r}") for name, value in frame.items()
    }


def _value(value: ArrayLike | bytes, where: str) -> Value:
    if isinstance(value, bytes):
        return StoredImage(value, where)
    return value if isinstance(value, StoredFrame) else native(np.asarray(value))
