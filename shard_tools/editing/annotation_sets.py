"""Adding or replacing an annotation set in a finished shard folder. No shard is touched."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playshards.shard_tools.editing.new_episodes import joined, without_journal
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.annotations import (
    DEFAULT_SET,
    GOALS_FILE,
    SENTENCES_FILE,
    Annotations,
    AnnotationSet,
)
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.ranges import covered
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.npz.calvin import read_annotation_set
from playshards.shard_tools.sources.tree import Tree
from playshards.shard_tools.storage.locations import Location
from playshards.shard_tools.writing.publishing import editing, publish_edit


def annotate(
    dest: Location,
    ranges: ArrayLike,
    texts: Sequence[str],
    tasks: Sequence[str] | None = None,
    embeddings: ArrayLike | None = None,
    *,
    name: str = DEFAULT_SET,
    replace: bool = False,
    append: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Give a split an annotation set, without touching a shard.

    Args:
        dest: The split's folder, or an fsspec URL.
        ranges: For each annotation its first and last frame id, of shape (N, 2).
        texts: N sentences.
        tasks: N task names. By default they are empty.
        embeddings: Of shape (N, D) or (N, 1, D). By default the set is plain text.
        name: The set's name, which `lang_folder` selects when loading.
        replace: Replace the sentences of a set of that name. Its rollout goals stay.
        append: Add to a set of that name those annotations that it does not have yet.
        storage_options: Passed to fsspec.

    Raises:
        ShardError: A range is not stored, the lengths disagree, or the name is taken.
        ValueError: Both `replace` and `append` are given.

    Example:
        annotate("shards/training", [(0, 63)], ["open the drawer"], append=True)
    """
    where = f"the annotation set {name}"
    found = AnnotationSet(Annotations.checked(ranges, texts, tasks, embeddings, where), None)
    _attach(dest, name, found, where, append, replace, "{}=True", storage_options)


def annotate_from_files(dest: Location, source: Path, name: str | None, replace: bool, append: bool) -> str:
    """Attach a CALVIN annotation folder, or its auto_lang_ann.npy. Returns the set's name."""
    source = source.absolute()
    folder, sentences = (source, SENTENCES_FILE) if source.is_dir() else (source.parent, source.name)
    goals = SourceFile(GOALS_FILE) if sentences == SENTENCES_FILE and (folder / GOALS_FILE).exists() else None
    found = read_annotation_set(Tree(folder, zipped=False), SourceFile(sentences), goals)
    is_named = source.is_dir() or folder.name.startswith("lang")
    name = name or (folder.resolve().name if is_named else DEFAULT_SET)
    _attach(dest, name, found, str(folder / sentences), append, replace, "--{}", None)
    return name


def _attach(
    dest: Location,
    name: str,
    found: AnnotationSet,
    where: str,
    append: bool,
    replace: bool,
    spelling: str,  # of an option, for this caller
    options: Mapping[str, Any] | None,
) -> None:
    appending = spelling.format("append")
    replacing = spelling.format("replace")
    if append and replace:
        raise ValueError(f"pass either {appending} or {replacing}, not both")
    check_name(name, "the annotation set's name")
    sentences = found.sentences
    assert sentences is not None
    with editing(dest, options) as (ownership, split):
        files = Files()
        manifest = split.manifest
        if split.journal and split.journal.sentences:
            manifest = without_journal(split, files)
        folder = split.store.where("")
        earlier = manifest.annotations.get(name)
        if outside := stray_annotations(sentences.ranges, split.clips.ranges):
            raise ShardError(f"{where} has annotations outside the frames of {folder}: {outside}")
        if earlier and append:
            if earlier.sentences:
                sentences = _appended(split.annotations(name), sentences, f"{folder}: the set {name}")
            found = AnnotationSet(sentences, (found.goals or {}) | split.goals(name))
        entry = found.entry(files, attached=True)
        if earlier and earlier.content != entry.content and not (append or replace):
            raise ShardError(
                f"{folder} has another annotation set named {name}. Pass {appending} to add to "
                f"it, or {replacing} to drop its sentences for these."
            )
        if earlier and earlier.content == entry.content:
            entry = dataclasses.replace(entry, attached=earlier.attached)
        if earlier and not entry.goals:  # correcting the sentences must not lose the rollout goals
            entry = dataclasses.replace(entry, goals=earlier.goals)
        annotations = {**manifest.annotations, name: entry}
        publish_edit(ownership, dataclasses.replace(manifest, annotations=annotations), files)


def _appended(earlier: Annotations, more: Annotations, where: str) -> Annotations:
    """Annotations that are there already are not repeated, so that a killed call can be run again."""

    def rows(found: Annotations) -> list[tuple]:
        return list(zip(*found.ranges.T.tolist(), found.texts, found.tasks))

    known = set(rows(earlier))
    return joined(earlier, more.select(np.array([row not in known for row in rows(more)], bool)), where)


def stray_annotations(spans: np.ndarray, cover: np.ndarray) -> str:
    rows = np.flatnonzero(~covered(spans, cover))
    if len(rows):
        return listed(f"number {n} (frames {spans[n, 0]}-{spans[n, 1]})" for n in rows)
    return ""
