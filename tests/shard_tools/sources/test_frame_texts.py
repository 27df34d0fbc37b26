"""LeRobot's language columns, and text that changes within an episode."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from playshards import FrameTexts, ShardError, Split, WindowDataset, convert
from tests.lerobot_files import ROWS, converted, set_columns, set_info
from tests.shard_tools.sources.test_conventions import STEPS, write

pytest.importorskip("av")
from benchmarks.generated_lerobot import FPS, TASK, write_lerobot

WRITTEN = Path(__file__).parents[2] / "data/other_formats"
SAY = {"type": "function", "function": {"name": "say", "arguments": {"text": "Grüß dich"}}}
SPEECH = {"role": "assistant", "content": None, "style": None, "camera": None, "tool_calls": [SAY]}


def persistent(content, step, style="subtask"):
    seconds = float(np.float32(step / FPS))
    row = {"role": "assistant", "content": content, "style": style, "timestamp": seconds}
    return row | {"camera": None, "tool_calls": None}


FIRST = [persistent("a plan", 0, "plan"), persistent("reach", 0), persistent("grasp", 7)]
PERSISTENT = [FIRST] * 12 + [[]] * 5 + [[persistent("reach", 2)]] * 8
EVENTS = [[SPEECH] if step in (3, 4, 24) else [] for step in range(25)]


def with_columns(folder, dtypes, **columns):
    source = write_lerobot(folder / "source", [12, 5, 8], "v3.0")
    set_columns(source / ROWS, **columns)
    features = json.loads((source / "meta/info.json").read_text())["features"]
    set_info(source, features=features | {name: {"dtype": dtypes, "shape": [1]} for name in columns})
    return source


@pytest.fixture
def annotated(tmp_path):
    return with_columns(tmp_path, "language", language_persistent=PERSISTENT, language_events=EVENTS)


def test_language_columns_read_back_row_for_row(annotated):
    split = converted(annotated)
    assert FrameTexts.columns(split) == ["language_persistent", "language_events"]
    assert FrameTexts(split, "language_persistent").read(range(25)) == PERSISTENT
    events = pickle.loads(pickle.dumps(FrameTexts(split, "language_events")))
    assert events.read(range(24, -1, -1)) == EVENTS[::-1]
    events.read([3])[0].clear()
    assert events.read([3]) == [[SPEECH]]
    with pytest.raises(ShardError, match="does not hold frames 25"):
        events.read([25])


def test_tool_calls_that_are_stored_as_json_come_back_as_tables(tmp_path):
    events = [[row | {"tool_calls": [json.dumps(SAY)]} for row in rows] for rows in EVENTS]
    split = converted(with_columns(tmp_path, "language", language_events=events))
    assert FrameTexts(split, "language_events").read(range(25)) == EVENTS


def test_columns_that_are_merely_declared_give_empty_lists(tmp_path):
    source = with_columns(tmp_path, "language", language_persistent=[[]] * 25, language_events=pa.nulls(25))
    (report,) = convert(source, tmp_path / "shards")
    assert "language" not in " ".join(report.notes)
    split = Split(report.destination)
    assert split.annotation_sets == ["lang_annotations"]
    assert [FrameTexts(split, name).read([0, 24]) for name in FrameTexts.columns(split)] == [[[], []]] * 2


def test_subtasks_are_a_set_for_language_windows(annotated, tmp_path):
    split = converted(annotated)
    subtasks = split.annotations("subtasks")
    assert subtasks.texts == ["reach", "grasp", "reach"]
    assert subtasks.ranges.tolist() == [[0, 6], [7, 11], [19, 24]]
    assert split.annotations().texts == [TASK] * 3
    sizes = {"min_window_size": 2, "max_window_size": 2}
    windows = WindowDataset(
        tmp_path / "shards/train", key="lang", lang_folder="subtasks", tasks=["grasp"], **sizes
    )
    assert {int(windows[number]["robot_obs"][0, 1]) for number in range(len(windows))} == {7, 8, 9, 10}
    convert(annotated, tmp_path / "other", sentences="subtasks")
    assert Split(tmp_path / "other/train").annotations().texts == subtasks.texts


def test_language_follows_its_frames_through_a_choice_an_append_and_a_copy(annotated, tmp_path):
    convert(annotated, tmp_path / "shards", episodes=[2])
    convert(annotated, tmp_path / "shards", append=True)
    convert(tmp_path / "shards", tmp_path / "copy")
    split = Split(tmp_path / "copy/train")
    ids = np.concatenate([np.arange(first, last + 1) for first, last in split.episodes])
    assert FrameTexts(split, "language_events").read(ids) == EVENTS[17:] + EVENTS[:17]


@pytest.mark.parametrize("seed", range(3))
def test_a_lerobot_column_of_any_runs_reads_back(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("playshards.shard_tools.sources.lerobot.text_columns._BATCH_ROWS", 7)
    random = np.random.default_rng(seed)
    remarks = np.repeat(random.choice(["a", "b", " ", ""], 25), random.integers(1, 6, 25))[:25].tolist()
    seats = ["left"] * 12 + ["right"] * 13
    split = converted(with_columns(tmp_path, "string", remark=remarks, seat=seats))
    assert FrameTexts(split, "remark").read(range(25)) == remarks
    assert FrameTexts(split, "seat").read(range(25)) == seats
    assert split.episode_values["seat"].tolist() == ["left", "right", "right"]


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("suffix", [".npz", ".hdf5", ".zarr"])
def test_changing_text_is_kept_in_every_format(tmp_path, suffix):
    phases = ["open"] * 15 + ["shut"] * 25
    arrays = {"action": STEPS, "phase": np.array(phases), "operator": np.array(["kim"] * 40)}
    (report,) = convert(write(tmp_path / f"episode{suffix}", arrays), tmp_path / "shards")
    split = Split(report.destination)
    assert FrameTexts(split, "phase").read(range(40)) == phases
    assert split.episode_values["operator"].tolist() == ["kim"]
    assert "not carried over" not in " ".join(report.notes)


def test_changing_text_of_rlds_is_kept(tmp_path):
    pytest.importorskip("google_crc32c")
    convert(WRITTEN / "rlds", tmp_path)
    split = Split(tmp_path / "train")
    assert FrameTexts(split, "remark").read(range(4, 9)) == list("01234")
    with pytest.raises(ShardError, match=r"no text 'other'\. It has: .*remark"):
        FrameTexts(split, "other")
