"""A split made from a list of episodes. The rules that hold for every format are kept here."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field, check_fields
from playshards.shard_tools.format.annotations import DEFAULT_SET, AnnotationSet
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources.common_fields import common_dtypes, common_sizes, unlike
from playshards.shard_tools.sources.episode_frames import EpisodeFrames, Reader, Steps
from playshards.shard_tools.sources.frame_texts import (
    LANGUAGE_COLUMNS,
    SUBTASKS,
    Runs,
    as_annotations,
    runs_of,
)
from playshards.shard_tools.sources.source import Numbering, Source, SourceSplit, check_wanted
from playshards.shard_tools.sources.tree import Piece

TRAINING_NAMES = ("train", "training")
_NO_SPLIT = "unsplit"
_MOST_NOTES = 20
_ALWAYS_SETS = (*LANGUAGE_COLUMNS, SUBTASKS)  # even if they never change within an episode


@dataclass(frozen=True)
class SourceEpisode:
    where: str  # names it in messages, and gives its place in the natural order
    length: int
    fields: Sequence[Field]
    steps: Steps
    sentence: str | Sequence[str] = ""  # one for the episode, or one for each step
    values: Mapping[str, Any] = field(default_factory=dict)  # numbers, text, or small arrays of these
    sentence_from: str = ""  # the name of its text in the source
    texts: Mapping[str, Runs] = field(default_factory=dict)  # its other columns of text
    pieces: Sequence[Piece] = ()  # what to fetch ahead, if the source is remote
    skipped_frames: int = 0  # of the episodes just before it that were not chosen, and so not listed


class Fault(NamedTuple):
    """Why some episodes cannot be converted. Their place and count let `--episodes` number the others."""

    message: str
    where: str = ""  # as the first of them would be named
    episodes: int | None = None  # None if that is not known


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts demo_2 before demo_10."""
    parts: list[Any] = re.split(r"([0-9]{1,99})", name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


@dataclass
class Survey:
    """What a format found in a source. Episodes and faults are by split, or under ""."""

    episodes: dict[str, list[SourceEpisode]] = field(default_factory=lambda: defaultdict(list))
    faults: dict[str, list[Fault]] = field(default_factory=lambda: defaultdict(list))
    arrays: set[str] = field(default_factory=set)  # that could be fields, but that the episodes may not list
    lost_arrays: set[str] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)  # about other data that is not converted
    not_carried: set[str] = field(default_factory=set)  # attributes and other files
    cuts: set[str] = field(default_factory=set)  # the ways in which episodes were told apart
    notes: dict[str, None] = field(default_factory=dict)  # each once, in order
    metadata: dict[str, Any] = field(default_factory=dict)
    declared_dtypes: dict[str, np.dtype] = field(default_factory=dict)  # these settle it where files differ
    last_action_valid: bool | None = None  # None leaves it to RLDS's field `is_last`

    def note(self, remark: str) -> None:
        self.notes[remark] = None

    def add(self, other: "Survey") -> None:
        self.episodes[""] += other.episodes[""]
        self.arrays |= other.arrays
        self.lost_arrays |= other.lost_arrays
        self.cuts |= other.cuts
        self.notes |= other.notes
        self.faults[""] += other.faults[""]

    def filled_splits(self) -> list[str]:
        """The splits that have episodes, or else "". The first gets the faults of all that have none."""
        keys = [key for key, episodes in self.episodes.items() if episodes] or [""]
        for empty in sorted(self.faults.keys() - keys):
            self.faults[keys[0]] += self.faults.pop(empty)
        return keys

    def splits(self, source: Source) -> list[SourceSplit]:
        """The splits by name, with their episodes in natural order."""
        self.episodes = {
            key: sorted(episodes, key=lambda episode: natural_key(episode.where))
            for key, episodes in sorted(self.episodes.items())
        }
        keys = self.filled_splits()
        where = source.browser.where
        if keys == [""]:
            return [self.split(source, "", source.browser.path.name.partition(".")[0], "", where)]
        return [self.split(source, key, key or _NO_SPLIT, key or _NO_SPLIT, where) for key in keys]

    def split(self, source: Source, key: str, name: str, subfolder: str, where: str) -> SourceSplit:
        """The episodes of one split, with their frames numbered from 0.

        Empty episodes, and those whose fields are not the usual ones, join its faults.
        """
        faults = list(self.faults[key])
        sound = _sound_episodes(self.episodes.get(key, []), faults)
        if not sound:
            causes = [fault.message for fault in faults[:20]]
            raise ShardError("\n".join([f"{where} has no episode that can be read", *causes]))
        present = {field.name for episode in sound for field in episode.fields}
        check_wanted(source.wanted, present, where)
        agreed = _agree_on_fields(sound, source, self.declared_dtypes, faults)
        check_fields(agreed.fields, where)
        episodes = agreed.episodes
        spans = _frame_spans(episodes, where)

        gaps = list(self.gaps)
        if self.lost_arrays:
            lost = listed(sorted(self.lost_arrays), 10)
            gaps.append(f"not carried over, being neither numbers per step nor small values: {lost}")
        other_fields = []
        if source.wanted:
            other_fields = sorted((present | self.arrays) - set(source.wanted))
        meaning = {}
        if self.last_action_valid is False or (self.last_action_valid is None and "is_last" in present):
            meaning["last_action_valid"] = False
        sentences = annotations_of([episode.sentence for episode in episodes], spans, where)
        tree = source.browser.tree
        return SourceSplit(
            name,
            subfolder,
            where,
            spans,
            EpisodeFrames(tree, agreed.fields, agreed.readers, spans, spans, tuple(source.resized)),
            bad_files=[fault.message for fault in faults],
            numbering=_numbering(episodes, faults),
            annotations=sentences | _text_sets(episodes, spans, where),
            episode_values=_episode_values(episodes),
            metadata=plain(self.metadata),
            meaning=meaning,
            other_fields=other_fields,
            notes=list(self._notes(subfolder, agreed)),
            gaps=gaps,
            cut="; or ".join(sorted(self.cuts)[:3]),
            sentences_from=", ".join(sorted({episode.sentence_from for episode in episodes} - {""})),
        )

    def _notes(self, subfolder: str, agreed: "_Agreement") -> Iterator[str]:
        if subfolder == _NO_SPLIT:
            yield "these episodes belong to none of the source's splits"
        yield from islice(self.notes, _MOST_NOTES)
        if len(self.notes) > _MOST_NOTES:
            yield f"and {counted(len(self.notes) - _MOST_NOTES, 'more such remark')}"
        yield from agreed.notes
        for short in (each.name for each in agreed.fields if each.short):
            yield f"{short} is a step shorter than its episodes; windows pad that step"
        if self.not_carried:
            yield f"not carried over: {listed(sorted(self.not_carried, key=natural_key), 10)}"


def kept_apart(members: Mapping[str, Sequence[Any]], survey: Survey) -> dict[str, list[Any]]:
    """Lists of episodes by split, with none that is both trained on and held out.

    Such an episode is held out. But if that would leave nothing to train on, it is only trained on.
    """
    apart = {name: list(own) for name, own in members.items()}
    training = [name for name in members if name in TRAINING_NAMES]
    others = [name for name in members if name not in TRAINING_NAMES]
    trained = dict.fromkeys(episode for name in training for episode in members[name])
    shared = trained.keys() & {episode for name in others for episode in members[name]}
    if not shared:
        return apart
    sharing = [name for name in others if not shared.isdisjoint(members[name])]
    losing = training
    if len(shared) == len(trained):
        losing = sharing
    for name in losing:
        apart[name] = [episode for episode in members[name] if episode not in shared]
    survey.note(
        f"the source lists {counted(len(shared), 'episode')} under both {listed(training)} and "
        f"{listed(sharing)}: {listed((episode for episode in trained if episode in shared), 10)}. So that "
        f"nothing is both trained and validated on, these are left out of {listed(losing)}"
    )
    return apart


def _sound_episodes(episodes: Sequence[SourceEpisode], faults: list[Fault]) -> list[SourceEpisode]:
    """Those that have steps and proper text. The others join the `faults`."""
    sound = []
    for episode in episodes:
        texts = [*episode.sentence, *(text for runs in episode.texts.values() for text, _ in runs)]
        if re.search(r"[\ud800-\udfff]", "".join(texts)):
            faults.append(Fault(f"{episode.where} has a sentence that is not Unicode text", episode.where, 1))
        elif episode.length < 1:
            faults.append(Fault(f"{episode.where} has no steps", episode.where, 1))
        else:
            sound.append(episode)
    return sound


class _Agreement(NamedTuple):
    fields: list[Field]
    episodes: list[SourceEpisode]  # that have them
    readers: list[Reader]
    notes: list[str]


def _agree_on_fields(
    episodes: Sequence[SourceEpisode], source: Source, declared: Mapping[str, np.dtype], faults: list[Fault]
) -> _Agreement:
    """The wanted fields as most episodes have them. The other episodes join the `faults`."""
    owned = [tuple(f for f in episode.fields if source.wants(f.name)) for episode in episodes]
    variants = Counter(owned)
    counts: Counter[Field] = Counter()
    for own, count in variants.items():
        counts.update(dict.fromkeys(own, count))
    sizes = common_sizes(counts, source.resized)
    dtypes = common_dtypes(counts, declared)
    common = dtypes | sizes
    kinds = {own: frozenset(common.get(field, field) for field in own) for own in variants}
    votes: Counter[frozenset[Field]] = Counter()
    for own, count in variants.items():
        votes[kinds[own]] += count
    usual = votes.most_common(1)[0][0]

    agreed = _Agreement(sorted(usual, key=lambda field: field.name), [], [], [])
    in_order = {own: sorted(own, key=lambda field: field.name) for own in variants}
    for episode, own in zip(episodes, owned):
        if kinds[own] == usual:
            agreed.episodes.append(episode)
            agreed.readers.append(Reader(episode.where, episode.steps, in_order[own], episode.pieces))
        else:
            message = unlike(episode.where, [dtypes.get(field, field) for field in own], agreed.fields)
            faults.append(Fault(message, episode.where, 1))
    for each in agreed.fields:
        found = sorted({own.dtype.name for own, stored in dtypes.items() if stored == each})
        if each in sizes.values():
            agreed.notes.append(f"{each.name} has several sizes, which are all resized")
        elif len(found) > 1:
            agreed.notes.append(
                f"{each.name} comes as {' and as '.join(found)}, and is stored as {each.dtype}"
            )
    return agreed


def _frame_spans(episodes: Sequence[SourceEpisode], where: str) -> np.ndarray:
    limits.check_count(len(episodes), limits.EPISODES, "episodes", where)
    lengths = [episode.length for episode in episodes]
    skipped = [episode.skipped_frames for episode in episodes]
    limits.check_count(sum(lengths) + sum(skipped), limits.FRAMES, "frames", where)
    return ranges.end_to_end(lengths) + np.cumsum(skipped)[:, None]


def _numbering(episodes: Sequence[SourceEpisode], faults: Sequence[Fault]) -> Numbering | None:
    if not faults:
        return None
    numbering = Numbering([], {})
    places: list[tuple[str, int | Fault]] = [(episode.where, row) for row, episode in enumerate(episodes)]
    places += [(fault.where, fault) for fault in faults]
    for _, entry in sorted(places, key=lambda place: natural_key(place[0])):
        if isinstance(entry, int):
            numbering.rows.append(entry)
        elif entry.episodes is None or len(numbering.rows) + entry.episodes > limits.EPISODES:
            return numbering._replace(doubt=entry.message)
        else:
            first = len(numbering.rows)
            numbering.faults.update(dict.fromkeys(range(first, first + entry.episodes), entry.message))
            numbering.rows.extend([-1] * entry.episodes)
    return numbering


def _episode_values(episodes: Sequence[SourceEpisode]) -> dict[str, list[Any]]:
    rows = [{**_steady_texts(episode), **episode.values} for episode in episodes]
    names = sorted({name for row in rows for name in row})
    return {name: [plain(row.get(name)) for row in rows] for name in names}


def _steady_texts(episode: SourceEpisode) -> dict[str, str]:
    texts = episode.texts
    return {name: texts[name][0][0] for name in texts if len(texts[name]) == 1 and name not in _ALWAYS_SETS}


def _text_sets(episodes: Sequence[SourceEpisode], spans: np.ndarray, where: str) -> dict[str, AnnotationSet]:
    """A set for each text that changes within some episode."""
    names = set()
    for episode in episodes:
        names.update(episode.texts.keys() - _steady_texts(episode).keys())
    sets = {}
    for name in sorted(names - {DEFAULT_SET}):
        if found := as_annotations([episode.texts.get(name, ()) for episode in episodes], spans, where):
            sets[check_name(name, where)] = found
    return sets


def annotations_of(
    sentences: Sequence[str | Sequence[str]], episodes: np.ndarray, where: str
) -> dict[str, AnnotationSet]:
    """The default set, from a sentence for each episode or for each of its steps. Blank ones are left out."""
    runs = []
    for sentence, length in zip(sentences, ranges.lengths(episodes).tolist()):
        own: Runs = [(sentence, length)] if isinstance(sentence, str) else runs_of(sentence)
        runs.append([(text if text.strip() else "", count) for text, count in own])
    found = as_annotations(runs, episodes, where)
    if not found:
        return {}
    return {DEFAULT_SET: found}


def as_sentences(column: Any) -> list[str]:
    """The text in each row: a string, or UTF-8 bytes padded with zeros. Empty if the rows are neither."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
        return _spelt_texts(column)
    texts = []
    for row in plain(column):
        text = only_item(row)
        if not isinstance(text, str):
            return []
        texts.append(text)
    return texts


def _spelt_texts(column: np.ndarray) -> list[str]:
    if column.ndim != 2 or column.shape[1] < 16 or not ((column >= 0) & (column < 256)).all():
        return []
    texts = [row.tobytes().rstrip(b"\0").decode(errors="surrogateescape") for row in column.astype("u1")]
    if any(texts) and all(text.isprintable() for text in set(texts)):
        return texts
    return []


def only_item(value: Any) -> Any:
    """The item of a list of one, and any other value as it is."""
    if isinstance(value, list) and len(value) == 1:
        return value[0]
    return value


def plain(value: Any) -> Any:
    """NumPy's values and bytes as JSON values."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)
