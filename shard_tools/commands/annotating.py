"""Adding or replacing an annotation set in a finished shard folder. No shard is touched."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from playshards.shard_tools.conversion.plan import stray_annotations
from playshards.shard_tools.conversion.publishing import publish
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.annotations import (
    DEFAULT_SET,
    GOALS_FILE,
    SENTENCES_FILE,
    Annotations,
    AnnotationSet,
)
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.sources.npz.layout import read_annotation_set
from playshards.shard_tools.sources.tree import Tree
from playshards.shard_tools.sources.zip_format import Member
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.store import Location


def annotate(
    dest: Location,
    ranges: ArrayLike,
    texts: Sequence[str],
    tasks: Sequence[str] | None = None,
    embeddings: ArrayLike | None = None,
    *,
    name: str = DEFAULT_SET,
    replace: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Give a split the annotation set `name`: per (first, last) range a sentence, a task and an embedding."""
    where = f"the annotation set {name}"
    found = AnnotationSet(Annotations.checked(ranges, texts, tasks, embeddings, where), None)
    _attach(dest, name, found, where, replace, storage_options)


def annotate_from_files(dest: Location, source: Path, name: str | None, replace: bool) -> str:
    """Attach a CALVIN annotation folder, or its auto_lang_ann.npy. Returns the set's name."""
    source = source.absolute()
    folder, sentences = (source, SENTENCES_FILE) if source.is_dir() else (source.parent, source.name)
    has_goals = sentences == SENTENCES_FILE and (folder / GOALS_FILE).exists()
    found = read_annotation_set(
        Tree(folder, zipped=False), Member(sentences), Member(GOALS_FILE) if has_goals else None
    )
    name = name or (
        folder.resolve().name if source.is_dir() or folder.name.startswith("lang") else DEFAULT_SET
    )
    _attach(dest, name, found, str(folder / sentences), replace, None)
    return name


def _attach(
    dest: Location,
    name: str,
    found: AnnotationSet,
    where: str,
    replacing: bool,
    options: Mapping[str, Any] | None,
) -> None:
    split = Split(dest, storage_options=options)
    check_name(name, "the annotation set's name")
    assert found.sentences is not None
    if outside := stray_annotations(found.sentences.ranges, split.clips.ranges):
        raise ShardError(f"{where} has annotations outside the frames of {split.store.where('')}: {outside}")
    files: Files = {}
    entry, earlier = found.entry(files, attached=True), split.manifest.annotations.get(name)
    if earlier and earlier.content != entry.content and not replacing:
        raise ShardError(
            f"{split.store.where('')} has another annotation set named {name}. Pass --replace to replace it."
        )
    if earlier and earlier.content == entry.content:
        entry = replace(entry, attached=earlier.attached)
    if earlier and not entry.goals:  # correcting the sentences must not lose the rollout goals
        entry = replace(entry, goals=earlier.goals)
    manifest = replace(split.manifest, annotations={**split.manifest.annotations, name: entry})
    publish(Destination(dest, options), manifest, files, replacing=split.manifest)
