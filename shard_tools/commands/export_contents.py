"""What an export to LeRobot holds: which frames, and which fields as which features."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.commands.episode_numbers import EpisodeNumbers
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_roles import channels_last, obs_space_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.choices import ROLES
from playshards.shard_tools.sources.frame_texts import FrameTexts

STATE = "observation.state"
ACTION = "action"
COUNTERS = {  # that LeRobot gives every row, with their dtypes
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
_MEANS_MORE_TO_LEROBOT = re.compile(r"observation|action|(task|timestamp|language_(events|persistent))$")


@dataclass(frozen=True)
class Feature:
    fields: list[Field]  # several are joined
    entry: dict[str, Any]  # of info.json
    is_depth: bool = False

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    @property
    def is_camera(self) -> bool:
        return self.entry["dtype"] in ("image", "video")


class ExportContents:
    """Decides all that can be refused.

    Attributes:
        spans: The first and last frame id of each exported episode.
        origins: The split's episode that each is, or is a piece of.
        features: By LeRobot's key, all but the counters and the columns of text.
        declared: The info.json of the LeRobot dataset that the split was converted from, if it was.
        notes: Sentences on what was left out or changed.
    """

    def __init__(self, split: Split, episodes: list[int] | None, fps: float | None, as_video: bool) -> None:
        self.split = split
        self.notes: list[str] = []
        self.declared = split.metadata.get("lerobot", {}).get("info", {})
        self.texts = FrameTexts.columns(split)
        self._where = split.store.where("")
        self._space = obs_space_of(split.manifest)
        self._as_video = as_video
        self.fps = self._rate(fps)
        self.spans, self.origins = self._choose_frames(episodes)
        self.features = self._choose_features()

    def relative_actions(self) -> dict[str, bool]:
        """For the features that make up the action, whether they are deltas, if that is known."""
        actions = self._space["actions"]
        is_relative = self.split.meaning.relative_actions(actions)
        if is_relative is None:
            return {}
        return {key: is_relative for key, feature in self.features.items() if feature.names[0] in actions}

    def declared_entry(self, key: str) -> dict[str, Any]:
        """What the source said of a feature. LeRobot merges only datasets that say exactly the same."""
        entry = self.declared.get("features", {}).get(key)
        if not isinstance(entry, dict):
            return {}
        if "fps" in entry and self.fps != self.declared.get("fps"):
            return entry | {"fps": self.fps}
        return dict(entry)

    def _rate(self, given: float | None) -> float:
        known = self.split.meaning.fps
        rate = given or known
        if not rate:
            raise ShardError(f"LeRobot needs a frame rate, and {self._where} has none. Give it with --fps.")
        if known and rate != known:
            self.notes.append(f"every frame is kept, but the rate is stated as {rate:g} instead of {known:g}")
        if float(rate).is_integer():
            return int(rate)
        return rate

    def _choose_frames(self, episodes: list[int] | None) -> tuple[np.ndarray, list[int]]:
        """The frames at which the cameras, the state and the action are all valid and not excluded."""
        split = self.split
        numbers = np.arange(len(split.episodes))
        if episodes is not None:
            numbers = np.array(EpisodeNumbers(split).rows(episodes))
        inputs = [name for names in self._space.values() for name in names]

        valid = split.episodes.copy()
        for name in inputs:
            valid[:, 1] = np.minimum(valid[:, 1], split.last_valid(name))
        if shortened := (valid[numbers, 1] < split.episodes[numbers, 1]).sum():
            self.notes.append(
                f"left out: the last step of {counted(shortened, 'episode')}, which is not valid"
            )
        numbers = numbers[ranges.lengths(valid[numbers]) > 0]

        stored = ranges.union(split.clips.ranges)  # after --language-only, an episode is in pieces
        usable = ranges.subtract(stored, np.concatenate([split.excluded(name) for name in (None, *inputs)]))
        pieces = [ranges.intersect(valid[number, None], usable) for number in numbers]
        counts = np.array(list(map(len, pieces)), int)
        if not counts.any():
            raise ShardError(
                f"{self._where}: every frame of these episodes is excluded, invalid or not stored"
            )
        spans = np.concatenate(pieces)
        lost = ranges.lengths(ranges.intersect(valid[numbers], stored)).sum() - ranges.lengths(spans).sum()
        if lost:
            self.notes.append(f"left out: {counted(lost, 'excluded frame')}")
        if (counts > 1).any():
            self.notes.append(f"{counted((counts > 1).sum(), 'episode')} became several, cut at the gaps")
        return spans, np.repeat(numbers, counts).tolist()

    def _choose_features(self) -> dict[str, Feature]:
        """LeRobot feeds a policy every picture, and all that is named like an observation or an action."""
        split = self.split
        # A LeRobot dataset keeps its keys, unless the user has given fields other roles.
        keeps_keys = bool(self.declared) and not any(role in split.manifest.choices for role in ROLES)
        features = {}
        for key, group in ((STATE, "state_obs"), (ACTION, "actions")):
            if self._space[group] and not keeps_keys:
                features[key] = self._numbers(key, self._space[group], is_flat=True)
        joined = {name for feature in features.values() for name in feature.names}

        faulty = []
        unfit = []
        for name, field in split.fields.items():
            if name in joined or self._is_counter(name):
                continue
            if len(ranges.intersect(self.spans, split.excluded(name))):
                faulty.append(name)
                continue
            if self._is_camera(field, keeps_keys):
                key = name if keeps_keys else _camera_key(name)
                feature = self._camera(key, field)
            elif _fits_a_table(field):
                key = _key_of_numbers(name, keeps_keys, features)
                feature = self._numbers(key, [name], is_flat=False)
            else:
                unfit.append(name)
                continue
            if key in features:
                raise ShardError(f"{self._where}: {name} and {features[key].names[0]} would both be {key}")
            features[key] = feature

        for key, flag in ((STATE, "--state"), (ACTION, "--action")):
            if key not in features:
                self.notes.append(
                    f"there is no {key}, which LeRobot's policies need. `convert {flag}` names one"
                )
        if faulty:
            self.notes.append(f"left out, being no input and having excluded frames: {listed(faulty)}")
        if unfit:
            self.notes.append(f"not carried over, being neither chosen cameras nor numbers: {listed(unfit)}")
        if padded := [name for each in features.values() for name in each.names if self._is_padded(name)]:
            self.notes.append(f"an episode's last step has only a placeholder for {listed(padded)}")
        return features

    def _is_padded(self, name: str) -> bool:
        return bool((self.spans[:, 1] > self.split.last_valid(name)[self.origins]).any())

    def _is_counter(self, name: str) -> bool:
        """Whether a field is one that the export counts anew. Times count only if they are regular."""
        if name != "timestamp":
            return name in COUNTERS
        rate = self.split.meaning.fps or self.fps
        for (first, last), origin in zip(self.spans.tolist(), self.origins):
            ids = np.arange(first, last + 1)
            times = self.split.read(name, ids).ravel()
            regular = (ids - self.split.episodes[origin, 0]) / rate
            if len(times) != len(ids) or not np.allclose(times, regular, rtol=1e-6, atol=1e-4):
                return False
        return True

    def _is_depth(self, field: Field) -> bool:
        is_deep_video = field.codec == "video" and field.dtype != np.uint8
        return is_deep_video or field.name in self.split.metadata.get("depth", {})

    def _is_camera(self, field: Field, keeps_keys: bool) -> bool:
        if self._is_depth(field):
            return True
        if keeps_keys:
            return self.declared_entry(field.name).get("dtype") in ("image", "video")
        if field.name not in self._space["rgb_obs"]:
            return False
        return (field.dtype == np.uint8 or field.dtype.kind == "f") and _picture_shape(field)[2] <= 4

    def _camera(self, key: str, field: Field) -> Feature:
        height, width, channels = _picture_shape(field)
        is_depth = self._is_depth(field)
        if field.dtype.kind == "f" and not is_depth:
            black, white = self.split.meaning.pixel_range(field.name)
            self.notes.append(f"{field.name} is rounded from {black:g}..{white:g} to the levels 0..255")
        is_video = field.codec == "video" or (self._as_video and channels == 3 and not is_depth)
        entry = {
            "dtype": "video" if is_video else "image",
            "shape": [height, width, channels],
            "names": ["height", "width", "channels"],
            "info": {"is_depth_map": is_depth, **self.split.metadata.get("depth", {}).get(field.name, {})},
        }
        declared = self.declared_entry(field.name)
        has_that_shape = declared.get("shape") in (entry["shape"], [channels, height, width])
        if key == field.name and declared.get("dtype") == entry["dtype"] and has_that_shape:
            entry = declared
        return Feature([field], entry, is_depth)

    def _numbers(self, key: str, names: list[str], is_flat: bool) -> Feature:
        fields = [self.split.fields[name] for name in names]
        shape = list(fields[0].shape or (1,))
        if is_flat:
            shape = [sum(int(np.prod(field.shape)) for field in fields)]
        dtype = np.result_type(*(field.dtype for field in fields)).name
        declared = self.declared_entry(key)
        if names == [key] and declared.get("shape") == shape:
            return Feature(fields, declared | {"dtype": dtype})
        labels = [label for name in names for label in self.split.metadata.get("names", {}).get(name, ())]
        return Feature(
            fields, {"dtype": dtype, "shape": shape, "names": labels if [len(labels)] == shape else None}
        )


def _picture_shape(field: Field) -> tuple[int, ...]:
    """Height, width and channels."""
    return channels_last(np.empty((0, *field.shape))).shape[1:]


def _camera_key(name: str) -> str:
    if name.startswith("observation.") and "/" not in name:
        return name
    return "observation.images." + re.sub(r"^(obs(ervations?)?\.)?(images\.)?", "", name.replace("/", "."))


def _fits_a_table(field: Field) -> bool:
    is_picture = field.dtype == np.uint8 and len(field.shape) > 2
    counts_tasks = field.name.startswith("annotation.")  # GR00T's numbers, of which the texts are not stored
    is_plain = field.dtype.kind != "c" and field.frame_bytes > 0 and len(field.shape) <= 5
    return is_plain and not is_picture and not counts_tasks


def _key_of_numbers(name: str, keeps_keys: bool, taken: dict[str, Feature]) -> str:
    """A field's own name, unless LeRobot would take it for something that it is not."""
    key = name.replace("/", ".")
    if keeps_keys and name != "timestamp":
        return key
    is_lerobots_own = name.startswith(("observation.", "action.")) and key not in taken
    if _MEANS_MORE_TO_LEROBOT.match(key) and not is_lerobots_own:
        return f"extra.{key}"
    return key
