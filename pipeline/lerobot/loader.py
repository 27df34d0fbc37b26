"""`make_loader`: LeRobot's batches from a `WindowLoader`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from playshards.pipeline import Mixture, WindowDataset, WindowLoader, WindowStream
from playshards.pipeline.lerobot.cache import find_source, say
from playshards.pipeline.lerobot.cameras import Augment, camera_steps, holds_distances
from playshards.pipeline.lerobot.corpus import Corpus, Size
from playshards.pipeline.lerobot.view import ACTION, COUNTERS, STATE
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.storage.locations import Location

Offsets = Mapping[str, Sequence[int]]
_TOLERANCE_SECONDS = 1e-4
_RESERVED = ("actions", "robot_obs", "state_obs", "state_info", "rgb_obs", "depth_obs", "extra")  # in offsets


def make_loader(
    source: Location,
    batch_size: int = 32,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    *,
    episodes: Sequence[int] | None = None,
    resize: Size | Mapping[str, Size] | None = None,
    depth_output_unit: str = "mm",
    fps: float | None = None,
    cache_dir: Location | None = None,
    **options: Any,
) -> "LeRobotLoader":
    """The batches that `lerobot-train` gets, for your own loop. LeRobot need not be installed.

    Args:
        source: A LeRobot dataset's folder or repo id, any other source that `convert` reads, shards, or a
            mixture's YAML file. A source is converted into the cache on first use.
        batch_size: Samples per batch and rank.
        delta_timestamps: For each key that gets a time axis, the seconds from the sample's own frame.
        episodes: The numbers of the episodes to use. By default all.
        resize: (height, width) or "HxW" for all cameras, or a dict of those by key.
        depth_output_unit: "mm" or "m".
        fps: The frame rate of data that records none.
        cache_dir: Where converted sources lie. By default ~/.cache/playshards/converted.
        options: The keywords of `LeRobotLoader`, such as `shuffle`, `seed`, `image_transforms`,
            `drop_n_last_frames`, `decoded_bytes` and `device`.

    Raises:
        ShardError: The source is missing or damaged, lacks a chosen episode, or has a feature that cannot
            be loaded.
        ValueError: An argument or the mixture's file is wrong.

    Example:
        >>> loader = make_loader("lerobot/pusht", 32, {"action": [n / 10 for n in range(16)]})
        >>> next(iter(loader))["action"].shape, loader.meta.stats["action"]["mean"].shape
        (torch.Size([32, 16, 2]), (2,))
    """
    found = find_source(None, source) if isinstance(source, str) else find_source(source, None)
    corpus = Corpus(found, resize, depth_output_unit, fps, cache_dir)
    if not corpus.knows_fps and any(any(seconds) for seconds in (delta_timestamps or {}).values()):
        raise ValueError("this data records no frame rate, so delta_timestamps needs fps=")
    offsets = frame_offsets(delta_timestamps, corpus.fps)
    return LeRobotLoader(corpus, corpus.chosen(episodes), offsets, batch_size, **options)


def frame_offsets(delta_timestamps: Mapping[str, Sequence[float]] | None, fps: float) -> Offsets:
    offsets = {}
    for key, seconds in (delta_timestamps or {}).items():
        frames = np.array(seconds, np.float64) * fps
        on_frames = abs(frames - frames.round()) / fps <= _TOLERANCE_SECONDS
        if frames.ndim != 1 or not len(frames) or not on_frames.all():
            raise ValueError(f"delta_timestamps[{key!r}] must list multiples of 1/{fps:g} s, not {seconds}")
        offsets[key] = frames.round().astype(int).tolist()
    return offsets


class LeRobotLoader(WindowLoader):
    """A `WindowLoader` whose batches equal `LeRobotDataset`'s, collated. `make_loader` makes one.

    Args:
        meta, episodes, offsets: The data, each dataset's episodes, and `delta_timestamps` in frames.
        batch_size: Samples per batch and rank.
        shuffle: Whether to shuffle and to follow a mixture's weights. If not, each sample comes once.
        seed: The same on all ranks.
        image_transforms: A function of each sample's (T, C, H, W) from each colour camera. If it takes a
            `generator`, as LeRobot's does, its draws follow from the seed and the epoch.
        drop_n_first_frames, drop_n_last_frames: So many frames of each episode begin no sample.
        max_samples: Keep about so many samples, the first ones of each task. With 0, keep all.
        decoded_bytes, rank, world_size: As for `WindowStream`. Decoded frames stay in the host's memory.
        options: `device`, `threads`, `prefetch` and `drop_last`, as for `WindowLoader`.

    Attributes:
        meta: The `features`, `camera_keys`, `fps`, `tasks` and `stats` to make a policy with.

    Example:
        >>> loader = make_loader("shards/training", shuffle=False, drop_n_last_frames=7)
        >>> loader.meta.features["action"]["shape"]
        (7,)
    """

    def __init__(
        self,
        meta: Corpus,
        episodes: list[list[int]],
        offsets: Offsets,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        image_transforms: Augment | None = None,
        drop_n_first_frames: int = 0,
        drop_n_last_frames: int = 0,
        max_samples: int = 0,
        decoded_bytes: int | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if min(drop_n_first_frames, drop_n_last_frames, max_samples) < 0:
            raise ValueError("drop_n_first_frames, drop_n_last_frames and max_samples cannot be negative")
        self.meta = meta
        pieces = [
            SplitSamples(meta, number, split, chosen, (drop_n_first_frames, drop_n_last_frames))
            for number, (view, chosen) in enumerate(zip(meta.views, episodes))
            for split in view.splits
        ]
        if max_samples:
            _keep_first_of_each_task(pieces, max_samples)
        pieces = [piece for piece in pieces if len(piece.starts)]
        counts = [sum(len(p.starts) for p in pieces if p.view is view) for view in meta.views]
        if not pieces or (shuffle and 0 in counts):
            raise ValueError(f"no sample of {meta.views[counts.index(0)].name} is left after dropping frames")
        timed = {key for piece in pieces for key in piece.places}
        if unknown := [repr(key) for key in offsets if key not in timed]:
            raise ValueError(f"delta_timestamps has {listed(unknown)}, but takes {listed(sorted(timed))}")

        parts = {piece.name: piece.windows(offsets, image_transforms) for piece in pieces}
        windows: WindowDataset | Mixture = parts[pieces[0].name]
        if len(pieces) > 1:
            weights = {p.name: (p.view.entry.weight or 0) * len(p.starts) / counts[p.number] for p in pieces}
            rename = {p.name: {name: key for key, (_, name) in p.places.items() if name} for p in pieces}
            windows = Mixture(parts, weights if shuffle and any(weights.values()) else None, rename=rename)
        stream = WindowStream(
            windows, "auto" if shuffle else None, seed, rank, world_size, decoded_bytes=decoded_bytes
        )
        super().__init__(
            stream, batch_size, frames_on_host=True, on_batch=Flattening(meta, pieces, offsets), **options
        )


class SplitSamples:
    """The chosen frames of one split. `places` has each key's group in a window, and its name there."""

    def __init__(
        self, meta: Corpus, number: int, split: Split, chosen: list[int], drop: tuple[int, int]
    ) -> None:
        self._meta, self._split, self.number, self.view = meta, split, number, meta.views[number]
        self.name = f"dataset {number + 1}" + f" {split.manifest.split}" * (len(self.view.splits) > 1)
        episodes = ((n, self.view.episodes[n]) for n in chosen)
        own = sorted((e.first, e.length, e.row, n) for n, e in episodes if e.split is split)
        self._firsts, lengths, self._rows, numbers = np.array(own, np.int64).reshape(-1, 4).T
        self._numbers = numbers + meta.first_episodes[number]
        self._first_indices = (np.cumsum(meta.lengths) - meta.lengths)[self._numbers]
        if len(short := numbers[lengths <= sum(drop)]):
            say(f"dropping frames leaves nothing of the episodes {listed(short)} of {self.view.name}")
        spans = np.stack([self._firsts, self._firsts + lengths - 1], axis=1)
        self._spans = spans[lengths > 0]
        self.starts = ranges.frame_ids(spans[lengths > sum(drop)] + np.array([drop[0], -drop[1]]))
        self.tasks = self._task_numbers()
        self.places = self._places()

    def _task_numbers(self) -> np.ndarray:
        """Where sentences overlap, the later one counts."""
        numbers = {text: number for number, text in enumerate(self._meta.tasks)}
        tasks, own = np.full(len(self.starts), numbers.get("", 0), np.int32), self.view.sentences[self._split]
        for (begin, end), text in zip(self.starts.searchsorted(own.ranges + np.array([0, 1])), own.texts):
            tasks[begin:end] = numbers[text]
        return tasks

    def _places(self) -> dict[str, tuple[str, str]]:
        view, places = self.view, {}
        # Windows need an action, and openpi's datasets call theirs "actions".
        action = next((key for key in (ACTION, "actions") if key in self._meta.features), ACTION)
        if action not in view.fields:
            raise ShardError(
                f"{view.name} has no action among its fields, {listed(self._split.fields)}. "
                "List it in a mixture's file, with `action: [FIELD, ...]`"
            )
        for key, (name, *_) in view.fields.items():
            if key in (STATE, action):
                places[key] = ("robot_obs" if key == STATE else "actions", "")
            elif name in _RESERVED:
                raise ShardError(f"the field {name!r} of {view.name} can only be the state or the action")
            elif key in self._meta.camera_keys:
                places[key] = ("depth_obs" if holds_distances(view, key) else "rgb_obs", name)
            elif name in self._split.fields and not (self._meta.mixed and key in COUNTERS):
                places[key] = ("extra", name)
        return places

    def windows(self, offsets: Offsets, augment: Augment | None) -> WindowDataset:
        meta, transforms, space = self._meta, dict[str, Any](), dict[str, list[str]]()
        for key, (group, _) in self.places.items():
            space.setdefault("state_obs" if group == "robot_obs" else group, []).extend(self.view.fields[key])
            if key in meta.camera_keys:
                transforms |= camera_steps(self.view, key, meta.features[key], meta.depth_unit, augment)
        frames = {name or group: offsets.get(key, [0]) for key, (group, name) in self.places.items()}
        windows = WindowDataset(
            self._split.store.location,
            space,
            transforms=transforms,
            offsets={**frames, "state_info": [0]},
            min_window_size=1,
            max_window_size=1,
            include_last_frame=True,
            relative_actions=False,
            validation=False,
            frames=self._spans,
            starts=self.starts if len(self.starts) < ranges.lengths(self._spans).sum() else None,
        )
        self._window_starts = windows.episode_lookup
        return windows

    def labels(self, idx: int) -> dict[str, Any]:
        """What a window's place says of it. Stored counters take precedence over these."""
        start = self._window_starts[idx]
        at = self._firsts.searchsorted(start, "right") - 1
        frame, task = int(start - self._firsts[at]), int(self.tasks[self.starts.searchsorted(start)])
        seconds, index = frame / self._meta.rates[self.number], self._first_indices[at] + frame
        counters = seconds, frame, self._numbers[at], index, task
        texts = {
            key: str(self._split.episode_values[self.view.fields[key][0]][self._rows[at]])
            for key, feature in self.view.features.items()
            if feature["dtype"] == "string"
        }
        return {**dict(zip(COUNTERS, counters)), **texts, "task": self._meta.tasks[task]}


def _keep_first_of_each_task(pieces: list[SplitSamples], total: int) -> None:
    tasks = {task for piece in pieces for task in np.unique(piece.tasks).tolist()}
    room = Counter(dict.fromkeys(tasks, max(1, total // max(1, len(tasks)))))
    for piece in pieces:
        keep = np.zeros(len(piece.starts), bool)
        for task in np.unique(piece.tasks).tolist():
            keep[taken := np.flatnonzero(piece.tasks == task)[: room[task]]] = True
            room[task] -= len(taken)
        piece.starts, piece.tasks = piece.starts[keep], piece.tasks[keep]


class Flattening:
    """From a batch of windows to LeRobot's keys, dtypes and shapes."""

    def __init__(self, meta: Corpus, pieces: list[SplitSamples], offsets: Offsets) -> None:
        self._meta, self._offsets, self._pieces = meta, offsets, {piece.name: piece for piece in pieces}
        self._places = {
            key: (group, key if name and len(pieces) > 1 else name)
            for piece in pieces
            for key, (group, name) in piece.places.items()
        }
        # LeRobot gives a vector of one number as a scalar, which policies cannot use as state or action.
        plain = not meta.mixed and meta.views[0].from_lerobot
        self._shapes = {key: feature["shape"] for key, feature in meta.features.items()}
        for key, shape in self._shapes.items():
            if shape == (1,) and (plain or key not in (STATE, ACTION)):
                self._shapes[key] = ()

    def __call__(self, windows: dict[str, Any]) -> dict[str, Any]:
        idx = windows["idx"].tolist()
        pieces = [self._pieces[name] for name in windows.get("source") or [*self._pieces] * len(idx)]
        labels = [piece.labels(n) for piece, n in zip(pieces, idx)]
        batch: dict[str, Any] = {"task": [own["task"] for own in labels]}
        for key, feature in self._meta.features.items():
            dtype = {"float32": torch.float32, "bool": torch.bool}.get(feature["dtype"], torch.int64)
            if feature["dtype"] == "string":
                batch[key] = [own.get(key, "") for own in labels]
                continue
            if key in COUNTERS and key not in self._places:
                batch[key] = torch.tensor([own[key] for own in labels], dtype=dtype)
                continue
            group, name = self._places[key]
            values, timed = windows[group][name] if name else windows[group], key in self._offsets
            if timed:
                batch[f"{key}_is_pad"] = ~windows["mask"][name or group]
            if key not in self._meta.camera_keys:
                values = values.reshape(*values.shape[:2], *self._shapes[key]).to(dtype)
            elif any(key not in view.features for view in self._meta.views):
                batch[f"{key}_padding_mask"] = torch.tensor([key in piece.places for piece in pieces])
            if values.device.type != "cpu":  # some policies need it, and only on a CPU does it cost much
                values = values.contiguous()
            # LeRobot drops the time axis of a video's single frame, even if that was asked for.
            lone_frame = feature["dtype"] == "video" and values.shape[1] == 1
            batch[key] = values if timed and not lone_frame else values[:, 0]
        if self._meta.mixed:
            batch["dataset_index"] = torch.tensor([piece.number for piece in pieces])
        return batch
