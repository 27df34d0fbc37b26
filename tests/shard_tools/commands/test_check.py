"""`check` on a seeded dataset with planted faults and on its clean twin, and `preview --episode`."""

import json

import numpy as np
import pytest
from PIL import Image

from playshards import ShardWriter, Split, annotate, convert, verify
from playshards.shard_tools.commands import episode_checks
from playshards.shard_tools.commands.findings import KINDS
from playshards.shard_tools.format.exclusion_table import BLANK_CAMERA
from tests import datasets
from tests.lerobot_files import CAMERA, VIDEO, converted, spelling

EPISODES, STEPS = 16, 120
PLANTED = {  # (kind, episode, field): the first and last step
    ("nan", 0, "state"): (50, 50),
    ("nan", 0, "depth"): (110, 110),
    ("nan", 1, "reward"): (0, 1),
    ("outlier", 2, "action"): (70, 70),
    ("jump", 3, "state"): (59, 60),
    ("idle_start", 4, None): (0, 30),
    ("pause", 5, None): (40, 80),
    ("idle_end", 6, None): (90, 119),
    ("frozen", 7, "camera"): (41, 69),
    ("frozen", 8, "camera"): (1, 119),
    ("black", 9, "camera"): (104, 106),
    ("gap", 10, "timestamp"): (79, 80),
    ("gap", 11, "timestamp"): (29, 30),
    ("duplicate", 13, None): (0, 119),
    ("missing_sentence", 14, None): (0, 119),
    ("too_short", 15, None): (0, 2),
}


def episode(random, times=None):
    """Smooth joints, an angle that wraps, and a gripper. Two cameras see only a wall."""
    times = np.arange(STEPS) if times is None else times
    joints = np.sin(times[:, None] / random.uniform(6, 9, 3) + random.uniform(0, 6, 3))
    angle = (np.pi - 0.3 + random.choice([0.2] * 9 + [0.5]) * joints[:, 0] + np.pi) % (2 * np.pi) - np.pi
    state = np.c_[joints, angle, times > 20]
    stripes = 128 + 100 * np.sin(np.arange(24)[:, None] / 3 + 3 * joints[:, None])
    return {
        "state": state + np.c_[random.normal(0, 1e-4, (STEPS, 3)), np.zeros((STEPS, 2))],
        "action": np.roll(joints, 1, axis=1),
        "camera": stripes[:, None].repeat(16, axis=1).astype(np.uint8),
        "noisy_wall_camera": random.integers(100, 102, (STEPS, 8, 8, 3), np.uint8),
        "drawn_wall_camera": np.full((STEPS, 8, 8, 3), 90, np.uint8),
        "depth": (1 + stripes[:, :8, :1].repeat(8, axis=2) / 255).astype(np.float32),
        "reward": random.random(STEPS),
        "timestamp": np.arange(STEPS) / 15 + random.normal(0, 0.003, STEPS),
    }


def write(folder, seed, faulty):
    random, steps = np.random.default_rng(seed), np.arange(STEPS)
    rests = {4: steps.clip(30), 5: steps - (steps - 40).clip(0, 40), 6: steps.clip(0, 90)} if faulty else {}
    episodes = [episode(random, rests.get(number)) for number in range(EPISODES)]
    if faulty:
        episodes[0]["state"][50, 1], episodes[0]["depth"][110, 3, 3] = np.nan, np.inf
        episodes[1]["reward"][:2] = -np.inf
        episodes[2]["action"][70, 2] = 40
        episodes[3]["state"][60:, 0] += 2
        episodes[7]["camera"][40:70] = episodes[7]["camera"][40]
        episodes[8]["camera"][:] = episodes[8]["camera"][0]
        episodes[9]["camera"][104:107] //= 64
        episodes[10]["timestamp"][80:] += 0.5
        episodes[11]["timestamp"][30:] -= 1
        episodes[13] = episodes[12] | {"timestamp": episodes[13]["timestamp"]}
        episodes[15] = {name: values[:3] for name, values in episodes[15].items()}
    else:  # the same motion in another scene is no duplicate
        episodes[13] = episodes[12] | {"camera": episodes[12]["camera"] // 2 + 20}
    writer = ShardWriter(folder)
    for arrays in episodes:
        writer.add_episode(arrays)
    spans = Split(folder).episodes
    annotate(folder, spans, [" " if faulty and number == 14 else "wave" for number in range(EPISODES)])
    return folder


def findings(command, folder, *flags):
    firsts = Split(folder).episodes[:, 0]
    found = json.loads(command("check", folder, "--json", *flags))
    steps = {
        (f["kind"], f["episode"], f["field"]): np.array(f["frames"]) - firsts[f["episode"]] for f in found
    }
    assert len(steps) == len(found)
    return {key: tuple(span.tolist()) for key, span in steps.items()}


@pytest.fixture
def faulty(tmp_path):
    return write(tmp_path / "faulty", 0, True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_each_planted_fault_is_found_and_none_in_the_clean_twin(tmp_path, command, seed):
    found = findings(command, write(tmp_path / "faulty", seed, True))
    assert found == PLANTED
    assert [kind for kind, _, _ in found] == sorted((kind for kind, _, _ in found), key=KINDS.index)
    assert findings(command, clean := write(tmp_path / "clean", seed, False)) == {}
    assert "no findings in 16 episodes" in command("check", clean)


@pytest.mark.slow
def test_processes_and_flags_choose_among_the_same_findings(faulty, command, monkeypatch):
    monkeypatch.setattr(episode_checks, "_TASK_FRAMES", 300)
    assert findings(command, faulty, "--jobs", 2) == PLANTED
    fewer = {
        key: span for key, span in PLANTED.items() if key[2] not in ("camera", "depth") and key[0] != "gap"
    }
    assert findings(command, faulty, "--jobs", 1, "--cameras", "none", "--ignore", "gap") == fewer
    table = command("check", faulty, "--jobs", 1).splitlines()
    assert table[2].split()[:2] == ["nan", "depth"]
    assert any("frozen" in row and " 8, 7 " in row for row in table)
    assert "holds no pictures" in command("check", faulty, "--cameras", "state", fails=True)


@pytest.mark.slow
def test_exactly_the_faulty_frames_are_excluded_in_the_field_at_fault(faulty, command):
    tars = {path: stamp for path, stamp in datasets.stamps(faulty).items() if path.suffix == ".tar"}
    assert "--exclude would keep" in command("check", faulty, "--jobs", 1)
    assert Split(faulty).exclusions == []
    command("check", faulty, "--exclude", "--jobs", 1)
    split = Split(faulty)
    for name in split.fields:
        expected = set()
        for (kind, number, field), (first, last) in PLANTED.items():
            if field in (None, name) or kind == "gap":
                expected.update(range(number * STEPS + first, number * STEPS + last + 1))
        assert set(datasets.ids_of(split.excluded(name))) == expected, name
    assert tars.items() <= datasets.stamps(faulty).items()
    assert verify(faulty) == []
    assert "excluded already" in command("check", faulty, "--exclude", "--jobs", 1)
    assert Split(faulty).manifest == split.manifest


def recorded(folder, change, episodes=6):
    """A clean dataset, after `change(number, arrays)` has edited each episode."""
    random = np.random.default_rng(0)
    with ShardWriter(folder) as writer:
        for number in range(episodes):
            arrays = episode(random)
            change(number, arrays)
            writer.add_episode(arrays)
    return folder


def test_sound_frames_between_two_faulty_ones_are_kept(tmp_path, command):
    def spoil(number, arrays):
        if number == 0:
            arrays["action"][[20, 23]] = np.nan

    assert findings(command, recorded(tmp_path, spoil), "--exclude") == {("nan", 0, "action"): (20, 23)}
    assert Split(tmp_path).excluded("action").tolist() == [[20, 20], [23, 23]]


def test_a_placeholder_on_the_last_step_is_no_fault_and_an_unused_field_costs_nothing(tmp_path, command):
    def spoil(_, arrays):
        arrays["action"][-1] = np.nan
        arrays["unused"] = np.full(STEPS, np.nan, np.float16)

    assert {field for _, _, field in findings(command, recorded(tmp_path, spoil), "--exclude")} == {"unused"}
    assert {exclusion.field for exclusion in Split(tmp_path).exclusions} == {"unused"}


def test_an_action_that_rlds_calls_invalid_is_no_outlier(tmp_path, command):
    (tmp_path / "source").mkdir()
    random = np.random.default_rng(0)
    for number in range(6):
        arrays = episode(random)
        arrays["action"][-1] = 999
        np.savez(tmp_path / f"source/{number}x.npz", is_last=np.arange(STEPS) == STEPS - 1, **arrays)
    assert json.loads(command("check", tmp_path / "source", "--json", "--jobs", 1)) == []


@pytest.mark.parametrize("blank", [[1, 4], range(6)], ids=["some", "all"])
def test_a_camera_that_is_black_for_whole_episodes_is_excluded_as_blank(tmp_path, command, blank):
    def spoil(number, arrays):
        arrays["camera"] *= number not in blank

    found = findings(command, recorded(tmp_path, spoil), "--exclude")
    assert found == {("black", number, "camera"): (0, STEPS - 1) for number in blank}
    expected = [("camera", n * STEPS, n * STEPS + STEPS - 1, BLANK_CAMERA) for n in blank if len(blank) < 6]
    assert Split(tmp_path).exclusions == expected


def test_black_is_judged_by_a_float_cameras_own_range(tmp_path, command):
    def spoil(number, arrays):
        arrays["camera"] = arrays["camera"].astype(np.float32) / 127.5 - 1
        if number == 2:
            arrays["camera"][30:33] = -1

    assert findings(command, recorded(tmp_path, spoil)) == {("black", 2, "camera"): (30, 32)}


@pytest.mark.parametrize(
    ("action", "note"),
    [
        (lambda state: state, "every action equals its step's state, so"),
        (lambda state: state[:, :3] * [1, 1, 2], "state in action[0], action[1], so"),
        (lambda state: state[::-1, :3] * [1, 0, 1], "the action's action[1] never changes"),
    ],
)
def test_what_is_odd_about_the_whole_dataset_is_a_note_and_excludes_nothing(tmp_path, command, action, note):
    recorded(tmp_path, lambda _, arrays: arrays.update(action=action(arrays["state"])))
    output = command("check", tmp_path, "--exclude", "--jobs", 1)
    assert note in output and "1 note on the dataset" in output
    assert Split(tmp_path).exclusions == []


@pytest.mark.slow
def test_a_frame_that_does_not_decode_is_a_finding(tmp_path, command):
    av = pytest.importorskip("av")
    path = spelling(tmp_path / "source", [40] * 3, options={"g": "2"}) / VIDEO
    with av.open(str(path)) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux(video=0) if packet.size][60]
    content = bytearray(path.read_bytes())
    content[start + 5 : start + size] = bytes(size - 5)
    path.write_bytes(content)
    folder = converted(tmp_path / "source").store.folder
    found = findings(command, folder, "--exclude", "--jobs", 1)
    assert found["undecodable", 1, CAMERA] == (20, 21)  # the second is coded as a change of the first
    assert [kind for kind, _, field in found if field == CAMERA] == ["undecodable"]
    assert Split(folder).excluded(CAMERA).tolist() == [[60, 61]]
    command("preview", folder, "--episode", 1, "--out", tmp_path / "p.png")


def test_a_source_is_checked_through_the_cache_but_takes_no_exclusion(source, tmp_path, command):
    convert(source, tmp_path / "shards")
    before = datasets.stamps(source)
    assert command("check", source, "--json") == command("check", tmp_path / "shards", "--json")
    cached = command("preview", source, "--out", tmp_path / "p.png").split("from ")[-1].strip()
    for folder in (source, cached):
        for arguments in (["check", folder, "--exclude"], ["exclude", folder, "--episodes", 0]):
            refusal = command(*arguments, fails=True)
            assert "playshards convert" in refusal and "exclude_episodes" in refusal
    assert datasets.stamps(source) == before


def test_an_unfinished_conversion_is_not_taken_for_a_source(out, command):
    (out / "manifest.json").unlink()
    assert "manifest.json is missing" in command("check", out, fails=True)


@pytest.mark.slow
def test_a_frozen_camera_is_found_through_a_video_codec(tmp_path, command):
    av = pytest.importorskip("av")
    from benchmarks.generated_lerobot import write_lerobot

    source, random = write_lerobot(tmp_path / "source", [60] * 3, size=(64, 96)), np.random.default_rng(0)
    for number, path in enumerate(sorted(source.rglob("*.mp4"))):
        frames = np.tile(
            random.integers(60, 200, (1, 8, 12, 3), np.uint8).repeat(8, 1).repeat(8, 2), (60, 1, 1, 1)
        )
        for step, frame in enumerate(frames):  # a small thing, which creeps over a still scene
            place = 20 if number == 1 and 20 <= step < 45 else step
            frame[28:36, place : place + 8] = 255
        with av.open(str(path), "w") as file:
            stream = file.add_stream("libx264", 30, {"g": "10", "crf": "23"}, height=64, width=96)
            for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
                file.mux(stream.encode(frame))
    convert(source, tmp_path / "shards")
    ((key, (first, last)),) = findings(command, tmp_path / "shards/train", "--ignore", "duplicate").items()
    assert key == ("frozen", 1, CAMERA)
    assert 19 <= first <= 31
    assert 39 <= last <= 44


def test_a_language_only_split_is_checked_where_it_is_stored(source, tmp_path, command):
    convert(source, tmp_path / "out", language_only=True)
    command("check", tmp_path / "out", "--exclude")
    assert "language-only" in command(
        "preview", tmp_path / "out", "--episode", 0, "-o", tmp_path / "p.png", fails=True
    )


@pytest.mark.slow
def test_the_preview_of_an_episode_marks_its_findings(faulty, tmp_path, command):
    def marks(number):
        command("preview", faulty, "--episode", number, "--out", tmp_path / "p.png")
        pixels = np.asarray(Image.open(tmp_path / "p.png"))
        return [(pixels == colour).all(axis=-1).any() for colour in ((255, 190, 190), (255, 0, 0))]

    assert marks(12) == [False, False]
    assert marks(0) == marks(9) == [True, True]  # between two of the evenly spaced pictures
    assert marks(2) == marks(13) == marks(15) == [True, False]
    command("preview", faulty, "--episode", 15, "--out", tmp_path / "p.gif")
    assert Image.open(tmp_path / "p.gif").n_frames == 3
    for flags, message in (([16], "episodes 0 to 15"), ([0, "--windows", 3], "no effect with --episode")):
        assert message in command(
            "preview", faulty, "-o", tmp_path / "p.png", "--episode", *flags, fails=True
        )
