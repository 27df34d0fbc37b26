"""A CALVIN-layout split of a chosen size, made from the frames of any source."""

import json
import shutil
import tempfile
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from playshards import ShardError
from playshards.shard_tools.format.annotations import SENTENCES_FILE, Annotations
from playshards.shard_tools.format.conventions import RANGES_FILE, SCENES_FILE
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import ROOT_SET
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.sources.table import find_splits

DEMO_DATA = Path("out/demo/npz")
RECEIPT = ".repeated.json"  # what the folder was made from, and which files were made
NOISE_SIGMA = 2.0  # grey levels


class _Episode(NamedTuple):
    first: int
    source_first: int
    length: int


def repeated_dataset(source: Path, folder: Path, frames: int = 3200, noise: bool = False) -> Path:
    """Write `folder/training` with frames 0 .. frames-1, taking the source's episodes in turn, and return it.

    `noise` adds seeded Gaussian noise to the colour cameras, independently for each frame. An earlier result
    is reused if it has the same origin, and replaced if not. A folder with other files in it is refused.
    """
    if frames < 1:
        raise ValueError(f"frames={frames} must be at least 1")
    split = find_splits(source)[0]
    if len(split.missing):
        raise ShardError(f"{split.where} lacks frames: {', '.join(split.missing_names[:5])}")
    episodes = _episodes(split, frames)
    annotations = _annotations(split, episodes)
    origin = checksum_of(
        [
            split.where,
            episodes,
            noise,
            split.scenes,
            [split.frames.part(_span(e)).stamp() for e in episodes],
            {name: [a.ranges.tolist(), a.texts, a.embeddings.tolist()] for name, a in annotations.items()},
            {name: content.hex() for name, content in split.side_files.items()},
        ]
    )

    result = folder / "training"
    if result.exists():
        receipt = json.loads((result / RECEIPT).read_text()) if (result / RECEIPT).exists() else None
        if receipt and receipt["origin"] == origin and set(receipt["files"]) <= _files(result):
            return result
        if not receipt or not _files(result) <= set(receipt["files"]):
            raise ShardError(f"{result} holds files that no benchmark made: give another folder")
        shutil.rmtree(result)

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "training")
        draft.mkdir()
        _write_frames(split, episodes, draft, noise)
        _write_metadata(split, episodes, annotations, draft)
        (draft / RECEIPT).write_text(json.dumps({"origin": origin, "files": sorted(_files(draft))}))
        draft.rename(result)
    return result


def origin_of(folder: Path) -> int:
    """A checksum of what a repeated dataset was made from."""
    return json.loads((folder / RECEIPT).read_text())["origin"]


def _files(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()} - {RECEIPT}


def _span(episode: _Episode) -> np.ndarray:
    return np.array([[episode.source_first, episode.source_first + episode.length - 1]])


def _episodes(split: SourceSplit, frames: int) -> list[_Episode]:
    incomplete = any(field.short for field in split.frames.fields)  # the last frame lacks such a field
    episodes = []
    done = 0
    for first, last in cycle(split.episodes.tolist()):
        episodes.append(_Episode(done, first, min(max(1, last + 1 - first - incomplete), frames - done)))
        done += episodes[-1].length
        if done == frames:
            break
    return episodes


def _annotations(split: SourceSplit, episodes: list[_Episode]) -> dict[str, Annotations]:
    """Each set's annotations that lie wholly in a copied episode, once for each copy."""
    sets = {}
    for name, found in split.annotations.items():
        if sentences := found.sentences:
            rows = []
            spans = []
            for episode in episodes:
                inside = sentences.ranges - episode.source_first
                kept = np.flatnonzero((inside[:, 0] >= 0) & (inside[:, 1] < episode.length))
                rows += kept.tolist()
                spans.append(inside[kept] + episode.first)
            if rows:
                texts = [sentences.texts[row] for row in rows]
                tasks = [sentences.tasks[row] for row in rows]
                sets[name] = Annotations(np.concatenate(spans), texts, tasks, sentences.embeddings[rows])
    return sets


def _write_frames(split: SourceSplit, episodes: list[_Episode], folder: Path, noise: bool) -> None:
    written: dict[int, Path] = {}
    for episode in episodes:
        paths = [folder / f"episode_{episode.first + step:07d}.npz" for step in range(episode.length)]
        if episode.source_first in written and not noise:
            # Copies and not links, which would share their pages in the page cache.
            for source_id, path in enumerate(paths, episode.source_first):
                shutil.copyfile(written[source_id], path)
            continue
        for step, (source_id, frame) in enumerate(split.frames.part(_span(episode)).frames()):
            if isinstance(frame, ShardError):
                raise frame
            arrays: dict = {name: np.asarray(value) for name, value in frame.items()}
            if noise:
                generator = np.random.default_rng(episode.first + step)
                arrays |= {n: _noisy(image, generator) for n, image in arrays.items() if n.startswith("rgb_")}
            np.savez_compressed(paths[step], **arrays)
            written[source_id] = paths[step]


def _noisy(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    noisy = image + NOISE_SIGMA * generator.standard_normal(image.shape, np.float32)
    return noisy.round().clip(0, 255).astype(image.dtype)


def _write_metadata(
    split: SourceSplit, episodes: list[_Episode], annotations: dict[str, Annotations], folder: Path
) -> None:
    np.save(folder / RANGES_FILE, [[e.first, e.first + e.length - 1] for e in episodes])
    np.save(folder / "ep_lens.npy", [e.length for e in episodes])
    # A scene is one range of ids, which repeats would break up, so all frames count as the first one's.
    for scene, (first, last) in split.scenes.items():
        if first <= episodes[0].source_first <= last:
            np.save(
                folder / SCENES_FILE, np.array({scene: [0, episodes[-1].first + episodes[-1].length - 1]})
            )
    for name, sentences in annotations.items():
        home = folder if name == ROOT_SET else folder / name
        home.mkdir(exist_ok=True)
        np.save(home / SENTENCES_FILE, np.array(sentences.to_calvin()))
    for name, content in split.side_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
