"""Which frame a step gets: the rule on made-up times, and datasets whose frames spell their numbers."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from playshards import ShardError, Split, convert, verify
from playshards.shard_tools.sources.lerobot import steps
from playshards.shard_tools.sources.lerobot.steps import VideoSpan, frame_numbers
from tests.cameras import numbered, spelt, write_video
from tests.lerobot_files import CAMERA, EPISODES, ROWS, SPAN, VIDEO, converted, set_columns, spelling, whole


def paired(times, span, seconds, fps=10):
    return frame_numbers(np.asarray(times), VideoSpan(*span), np.asarray(seconds), fps, "video").tolist()


def test_a_step_gets_the_frame_that_was_recorded_for_it_or_is_refused():
    for seed in range(1000):
        check_recording(seed)


def check_recording(seed):
    """Episodes are recorded into one file with a known frame for each step, and described in many ways."""
    random = np.random.default_rng(seed)
    fps, faster = random.choice([5, 10, 15, 29.97, 30, 50]), random.choice([1, 1, 1, 2, 3, 6])
    lengths, pauses = random.integers(2, 40, 4), random.choice([0, 0, 3], 4)
    firsts = np.r_[0, np.cumsum(lengths + pauses)] * faster
    times = np.arange(firsts[-1]) / (fps * faster)
    begins = [*times[firsts[:-1]], np.inf]
    ends = (
        times[firsts[:-1]] + (lengths - random.choice([0, 1])) / fps
    )  # the end may be the last frame's time
    times = times + random.uniform(-0.1, 0.1, len(times)) / (fps * faster) * random.choice([0, 1])
    late, gap = random.choice([0, 0, 0, 2]), random.choice([None, None, random.integers(1, len(times) - 1)])
    kept = np.delete(np.arange(len(times)), [] if gap is None or faster > 1 else [gap])
    for episode, length in enumerate(lengths):
        truth, stamps = (
            firsts[episode] + faster * np.arange(length),
            random.choice(["exact", "clock", "stuck"]),
        )
        seconds = {
            "exact": (np.arange(length) / fps).astype(np.float32),
            "clock": 1.7e9 + np.cumsum(random.uniform(0.5, 1.5, length)) / fps,
            "stuck": np.zeros(length),
        }[stamps]
        span = begins[episode], ends[episode], begins[episode + 1], 0, ends[-1]
        complete = not late and np.isin(truth, kept).all()
        try:
            frames = kept[paired(times[kept] + late / fps, span, seconds, fps)]
        except ShardError:
            assert not (complete and (stamps == "exact" or (faster == 1 and not pauses[episode]))), seed
        else:
            assert frames.tolist() == truth.tolist(), seed


def test_timestamps_from_a_clock_need_a_frame_for_each_step():
    times, clock = np.arange(12) / 10, 1.7e9 + np.array([0, 0.13, 0.19, 0.33])
    assert paired(times, (0.3, 0.7), clock) == [3, 4, 5, 6]
    with pytest.raises(ShardError, match="video has 5 video frames for 4 steps"):
        paired(times, (0.3, 0.8), clock)
    with pytest.raises(ShardError, match=r"none at 0\.600 s for step 3"):  # that frame is the next episode's
        paired(times, (0.3, 0.6, 0.6), np.arange(4) / 10)


def test_a_slow_camera_may_repeat_frames_but_timestamps_may_not_stand_still():
    assert paired(np.arange(3) / 5, (), [0, 0, 0.2, 0.2, 0.4, 0.4]) == [0, 0, 1, 1, 2, 2]
    for seconds in ([0] * 6, [0, 0.1, 0.2, 0, 0.1, 0.2]):
        with pytest.raises(ShardError, match="stand still or run backwards"):
            paired(np.arange(9) / 10, (), seconds)


def test_a_video_that_starts_late_says_so():
    with pytest.raises(ShardError, match=r"43 video frames for 41 steps, and the video starts 0\.066 s late"):
        paired(0.066 + np.arange(43) / 30, (), np.arange(41) / 30, 30)


@pytest.fixture
def faster(tmp_path):
    source = spelling(tmp_path / "source", [10])
    write_video(source / VIDEO, numbered(60), rate=180)
    return source


def test_a_faster_video_gives_the_nearest_frames(faster):
    assert spelt(whole(converted(faster), CAMERA)) == list(range(0, 60, 6))


def test_verify_tells_the_owner_of_shards_with_another_pairing(faster, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(steps, "frame_numbers", lambda *_: np.maximum(0, 6 * np.arange(10) - 1))
        convert(faster, tmp_path / "shards", jobs=1)
    assert spelt(Split(tmp_path / "shards/train").read(CAMERA, [0, 1, 2])) == [0, 5, 11]
    faults = verify(tmp_path / "shards", faster)
    assert f"frame 1 differs from the source in {CAMERA}" in faults[0]
    assert "Convert it again" in faults.notes[0]
    converted(faster, overwrite=True)
    assert not verify(tmp_path / "shards", faster)


@pytest.mark.parametrize(
    ("file", "columns"),
    [
        (ROWS, {"timestamp": [0.0] * 27}),
        (ROWS, {"timestamp": [np.nan] * 27}),
        (ROWS, {"timestamp": list(range(9)) * 3}),
        (EPISODES, {SPAN + "to_timestamp": [8 / 30, 17 / 30, 26 / 30]}),
        (EPISODES, {SPAN + "to_timestamp": [0.9] * 3}),
        (EPISODES, {SPAN + "to_timestamp": [0.0, None, 0.0]}),
    ],
    ids=["constant", "not numbers", "frames for seconds", "inclusive end", "the file's end", "no end"],
)
def test_sloppy_times_still_give_each_step_its_own_frame(tmp_path, file, columns):
    set_columns((source := spelling(tmp_path / "source", [9] * 3)) / file, **columns)
    assert spelt(whole(converted(source), CAMERA)) == list(range(27))


@pytest.mark.parametrize("begin", [0.0, 0.1])
def test_episodes_that_claim_the_same_seconds_are_refused(tmp_path, begin):
    source = spelling(tmp_path / "source", [9] * 3)
    times = pq.read_table(source / EPISODES)[SPAN + "from_timestamp"].to_pylist()
    set_columns(source / EPISODES, **{SPAN + "from_timestamp": [times[0], begin, times[2]]})
    with pytest.raises(ShardError, match=r"(?s)episode 0: .*same seconds.* episode 1\n.*episode 1: "):
        converted(source)
    assert spelt(whole(converted(source, skip_bad_frames=True), CAMERA)) == list(range(18, 27))
