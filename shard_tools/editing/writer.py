"""Appending episodes to a shard folder from Python, without files in between."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from numpy.typing import ArrayLike

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.lossless import check_profile
from playshards.shard_tools.codecs.table import stored_fields
from playshards.shard_tools.editing.episode_input import EpisodeInput, Steps, frames_of
from playshards.shard_tools.editing.new_episodes import (
    check_takes_episodes,
    fields_to_append,
    without_journal,
)
from playshards.shard_tools.editing.recording import Recording
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Frame, fields_of
from playshards.shard_tools.format.episode_values import add_episode_values
from playshards.shard_tools.format.field_roles import chosen_fields
from playshards.shard_tools.format.manifest import MANIFEST, Manifest
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.statement import Statement
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location
from playshards.shard_tools.writing.ownership import Ownership, unfinished_plan
from playshards.shard_tools.writing.publishing import check_is_not_cached, publish_edit, settle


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
        fps: The frames a second that are recorded.
        relative_actions: True if the action holds deltas, and False if it is absolute.
        pixel_range: For each float camera named, its values for (black, white).
        storage_options: Passed to fsspec.

    Raises:
        ShardError: The folder holds something other than a split, or one that an argument contradicts.

    Example:
        with ShardWriter("recorded/training", codec={"rgb_static": "jpeg"}) as writer:
            writer.add_episode({"rgb_static": images, "actions": actions}, sentence="open the drawer")
    """

    def __init__(
        self,
        dest: Location,
        *,
        profile: str | None = None,
        split: str | None = None,
        codec: Mapping[str, str] | None = None,
        resize: Mapping[str, str | tuple[int, int]] | None = None,
        fps: float | None = None,
        relative_actions: bool | None = None,
        pixel_range: Mapping[str, str | Sequence[float]] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_profile(profile or "fast")
        self._destination = destination = Destination(dest, storage_options)
        self._profile = profile or "fast"
        self._codec = codec
        self._resize = resize
        self._split = split or PurePosixPath(destination.where("")).name
        self._open: tuple[Recording, EpisodeInput] | None = None
        self._last_manifest = b""
        self._statement = Statement.checked(fps, relative_actions, pixel_range)
        self._short: list[str] = []
        check_is_not_cached(destination)
        if earlier := self._ownership().manifest:
            self._short = [field.name for field in earlier.fields if field.short]
            self._check_arguments(earlier, profile, split)

    def add_episode(
        self,
        frames: Steps,
        *,
        sentence: str | None = None,
        embedding: ArrayLike | None = None,
        values: Mapping[str, Any] | None = None,
    ) -> tuple[int, int]:
        """Store an episode.

        Args:
            frames: A dict for each step, drawn one at a time, so its arrays may be reused. All have the
                same names, shapes and dtypes. Or one dict of equally long arrays, with time first. The
                bytes of a JPEG or PNG file are stored as they are. Arrays for a camera that is stored as
                video or JPEG are encoded so, with a slight loss. Added fields may be left out, and so may
                LeRobot's episode_index, index, frame_index, task_index and timestamp.
            sentence: What the whole episode shows.
            embedding: The sentence's, if the dataset has embeddings and the sentence is new to it.
            values: Numbers, text or lists for `Split.episode_values`, such as {"success": True}. They are
                read after the last frame, so the generator of `frames` may still fill them in.

        Returns:
            The ids of the episode's first and last frame, as `annotate` takes them.

        Raises:
            ShardError: There is no frame, a frame is unlike the others, or the folder cannot be written.
        """
        if not isinstance(sentence, str | None) or (embedding is not None and not sentence):
            raise ValueError(f"sentence={sentence!r} must be text, which an embedding needs too")
        if values is None:
            values = {}
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise ValueError(f"values={values!r} must be a dict with a name as each key")
        given = frames_of(frames, self._short)
        if (first := next(given, None)) is None:
            raise ShardError("an episode needs at least one frame")
        with self._destination.locked():
            recording, fitter = self._up_to_date() or self._begin(first)
            self._open = None  # until it succeeds
            sets = {}
            if sentence:
                sets[fitter.set_name] = fitter.annotation(sentence, embedding)
            span = recording.store(fitter.frames(chain([first], given), sentence or ""))
            add_episode_values({}, {name: [value] for name, value in values.items()}, 1)  # checks them
            sets = {name: replace(found, ranges=ranges.as_ranges(span)) for name, found in sets.items()}
            recording.commit(span, sets, fitter.values(values, sentence or ""))
            self._open = (recording, fitter)
            self._last_manifest = self._destination.read_unlisted(MANIFEST)
        return span

    def close(self) -> None:
        """Fold the journal into the tables, where other tools can read its rows.

        The dataset is complete without this. Leaving a `with` block calls it, and writing may go on after.
        """
        with self._destination.locked():
            ownership = Ownership(self._destination)
            self._open = None
            files = Files()
            if ownership.manifest and (ownership.manifest.journal or self._statement):
                settle(ownership)
                manifest = without_journal(Split.of(self._destination), files)
                publish_edit(ownership, self._statement.applied(manifest, self._destination.where("")), files)

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_arguments(self, earlier: Manifest, profile: str | None, split: str | None) -> None:
        where = self._destination.where("")
        for key, given, own in (("profile", profile, earlier.profile), ("split", split, earlier.split)):
            if given not in (None, own):
                kept = f"{key}={given!r} applies to a new folder, and {where} keeps {own!r}"
                warnings.warn(f"{kept}. Leave it out, or give a new folder.", stacklevel=3)
        if self._statement:
            self._statement.applied(earlier, where)  # refuses now what it would refuse later
            self._statement.check_agrees(Split.of(self._destination))

    def _ownership(self) -> Ownership:
        ownership = Ownership(self._destination)
        if not ownership.manifest:
            ownership.check_is_ours_or_empty()
            if ownership.record_is_lost or unfinished_plan(self._destination):
                raise ShardError(
                    f"{self._destination.where('')} holds other files: a conversion that is unfinished or "
                    f"has lost its {MANIFEST}. Run `playshards convert` again, or give a new folder."
                )
        return ownership

    def _up_to_date(self) -> tuple[Recording, EpisodeInput] | None:
        destination = self._destination
        is_same = destination.exists(MANIFEST) and destination.read_unlisted(MANIFEST) == self._last_manifest
        if not is_same:
            return None
        return self._open

    def _begin(self, frame: Frame) -> tuple[Recording, EpisodeInput]:
        ownership = self._ownership()
        split = None
        profile = self._profile
        if earlier := ownership.manifest:
            fields = earlier.fields
            profile = earlier.profile
            given = [field.as_given if field.lossy else field for field in fields]
            asked = fields_to_append(earlier, given, self._codec, self._resize)
            check_takes_episodes(self._destination, earlier, asked, "the episode")
            settle(ownership)
            split = Split.of(self._destination)
            self._statement.check_agrees(split)
        else:
            fields = stored_fields(fields_of(frame, "frame 0 of the episode"), self._codec, self._resize)
            self._statement.check_fits(fields, chosen_fields(fields, {}, {}), "the episode")
        recording = Recording(ownership, split, fields, profile, self._split, self._statement)
        return recording, EpisodeInput(fields, split, self._statement.fps)
