"""A dataset knows what it means, whatever is done to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from playshards import ShardError, ShardWriter, Split, add_field, annotate, convert, exclude, verify
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_roles import default_obs_space
from tests import datasets

DATA = Path(__file__).parents[2] / "data"


def wandering(seed, steps=60):
    """A smooth path of five joints, far from 0."""
    random = np.random.default_rng(seed)
    speeds = np.cumsum(random.normal(size=(steps + 1, 5)), axis=0) / 20
    return 3 + np.cumsum(speeds, axis=0)


def noise(seed, path):
    return np.random.default_rng(seed + 99).normal(size=path[1:].shape)


def with_gripper(action):
    return np.column_stack([action, np.arange(len(action)) // 20 % 2])


ACTIONS = {
    "the next position": (lambda seed, path: path[1:], False),
    "a position, with noise and a gripper": (
        lambda seed, p: with_gripper(p[1:] + noise(seed, p) / 20),
        False,
    ),
    "the change": (lambda seed, path: np.diff(path, axis=0), True),
    "a speed, with noise and a gripper": (
        lambda seed, path: with_gripper(50 * np.diff(path, axis=0) + 2 * noise(seed, path)),
        True,
    ),
    "noise": (noise, None),
    "a position in other units": (lambda seed, path: np.degrees(path[1:]), None),
    "nothing": (lambda seed, path: np.zeros_like(path[1:]), None),
}


def write_episodes(folder, action=noise, numbers=range(3), name="action"):
    folder.mkdir(exist_ok=True)
    for seed in numbers:
        path = wandering(seed)
        np.savez(folder / f"{seed}.npz", state=path[:-1], **{name: action(seed, path)})
    return folder


def meaning_of(folder):
    meaning = Split(folder).meaning
    return meaning.fps, meaning.relative_actions(["action"]), meaning.include_last_frame


@pytest.mark.parametrize("kind", ACTIONS)
def test_the_state_shows_the_kind_of_action_or_it_stays_unknown(tmp_path, kind):
    action, expected = ACTIONS[kind]
    convert(write_episodes(tmp_path / "npz", action), tmp_path / "out")
    assert Split(tmp_path / "out").manifest.meaning["relative_actions"] == {"action": expected}
    convert(tmp_path / "out", tmp_path / "copy", fields=["action"])
    assert meaning_of(tmp_path / "copy") == (None, expected, True)


@pytest.mark.parametrize("name", ["rel_actions", "rel_actions_world", "delta_action", "action.eef_delta"])
def test_a_name_says_that_an_action_is_a_delta(tmp_path, name):
    convert(write_episodes(tmp_path / "npz", name=name), tmp_path / "out")
    assert Split(tmp_path / "out").meaning.relative_actions([name]) is True


@pytest.mark.slow
def test_bridge_moves_by_deltas_and_the_g1_by_targets(samples, tmp_path):
    for source, relative in (("real/rlds/bridge_dataset", True), ("real/lerobot", False)):
        dest = tmp_path / str(relative)
        for report in convert(samples / source, dest, skip_bad_frames=True):
            assert Split(report.destination).meaning.relative_actions(["action"]) is relative


def test_flags_settle_the_meaning_without_rewriting_a_shard(tmp_path, command):
    source = write_episodes(tmp_path / "npz")
    out = tmp_path / "out"
    output = command("convert", source, out, "--jobs", 1)
    assert "rate: not known. --fps" in output
    assert "--relative-actions or --absolute-actions" in output
    shard = (out / "shard-000000.tar").stat()

    assert "5 frames a second" in command("convert", source, out, "--fps", 5, "--jobs", 1)
    shutil.rmtree(source)
    assert "actions are deltas" in command("convert", out, out, "--relative-actions")
    assert meaning_of(out) == (5, True, True)
    command("convert", out, out, "--absolute-actions", "--fps", 7.5)
    assert "7.5 frames a second\n  actions are absolute" in command("info", out)
    meaning = json.loads(command("info", out, "--json"))["meaning"]
    assert (meaning["fps"], meaning["relative_actions"]) == (7.5, False)
    assert (out / "shard-000000.tar").stat().st_mtime_ns == shard.st_mtime_ns


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fps", "0"], "above 0"),
        (["--fps", "nan"], "above 0"),
        (["--relative-actions", "--absolute-actions"], "not both"),
        (["--relative-actions", "--fields", "state"], "has no action"),
        (["--pixel-range", "state=0:1"], "is for pictures"),
        (["--pixel-range", "state=1:0"], "black and then white"),
    ],
)
def test_a_bad_statement_is_refused_before_anything_is_written(tmp_path, command, flags, message):
    source = write_episodes(tmp_path / "npz")
    assert message in command("convert", source, tmp_path / "out", "--jobs", 1, *flags, fails=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{}, {"fps": 5, "fields": ["action"]}, {"fps": 5, "overwrite": True}])
def test_only_a_statement_works_in_place(converted, options):
    with pytest.raises(ShardError, match="cannot be converted into itself"):
        convert(converted, converted, **options)


def record(out, count=1, **options):
    with ShardWriter(out, **options) as writer:
        for seed in range(50, 50 + count):
            path = wandering(seed, 4)
            writer.add_episode({"state": path[:-1], "action": noise(seed, path)})


def repair(out, source, victim):
    next(out.glob(victim)).unlink()
    convert(source, out)


EDITS = {
    "append": lambda out, source: convert(write_episodes(source, numbers=[3]), out, append=True),
    "record": lambda out, source: record(out, 20),
    "add a field": lambda out, source: add_field(out, "value", lambda split, ids: ids),
    "annotate": lambda out, source: annotate(out, [(0, 5)], ["wave"]),
    "repair a shard": lambda out, source: repair(out, source, "shard-*"),
    "repair a table": lambda out, source: repair(out, source, "tables/statistics-*"),
    "overwrite": lambda out, source: convert(source, out, overwrite=True, profile="small"),
    "overwrite with more": lambda out, source: convert(
        write_episodes(source, numbers=[3]), out, overwrite=True
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_meaning_survives_an_edit_and_a_copy(tmp_path, edit):
    source = write_episodes(tmp_path / "npz")
    convert(source, out := tmp_path / "out", fps=5, relative_actions=True)
    EDITS[edit](out, source)
    convert(out, tmp_path / "copy")
    for folder in (out, tmp_path / "copy"):
        assert meaning_of(folder) == (5, True, True)
        assert Split(folder).meaning.original_episodes == 3
        assert verify(folder) == []


def test_an_action_in_parts_is_stated_without_choosing_them(tmp_path):
    parts = {"action/arm": np.zeros((4, 3)), "action/base": np.zeros((4, 2))}
    ShardWriter(tmp_path, relative_actions=True).add_episode(parts)
    assert Split(tmp_path).meaning.relative_actions(parts) is True


def test_a_statement_does_not_pass_to_other_data(tmp_path):
    convert(write_episodes(tmp_path / "a"), out := tmp_path / "out", fps=5, relative_actions=True)
    (report,) = convert(write_episodes(tmp_path / "b", numbers=range(5, 9)), out, overwrite=True)
    assert meaning_of(out) == (None, None, True)
    assert Split(out).meaning.original_episodes == 4
    assert "dropped what had been stated" in " ".join(report.notes)


def test_new_episodes_must_not_contradict_the_dataset(tmp_path):
    record(out := tmp_path / "out", fps=10, relative_actions=False)
    assert meaning_of(out) == (10, False, True)
    with pytest.raises(ShardError, match="10 frames a second, not 30"):
        ShardWriter(out, fps=30)
    with pytest.raises(ShardError, match="its actions are absolute"):
        convert(write_episodes(tmp_path / "npz"), out, append=True, relative_actions=True)
    convert(tmp_path / "npz", tmp_path / "slow", fps=5)
    with pytest.raises(ShardError, match="frames a second: 5 in the source, but 10"):
        convert(tmp_path / "slow", out, append=True)
    assert len(Split(out).episodes) == 1


@pytest.mark.parametrize(
    ("version", "fps", "include_last_frame"),
    [("version1", None, False), ("version2", 30, True), ("version3", None, True), ("auto", None, False)],
)
def test_older_shards_have_a_meaning_which_an_edit_records(tmp_path, version, fps, include_last_frame):
    out = shutil.copytree(DATA / version / "training", tmp_path / "out")
    old = Split(out)
    annotate(out, old.episodes[:1], ["new"], name="lang_new")
    new = Split(out)
    assert (old.manifest.version < 4, new.manifest.version) == (True, 4)
    assert new.manifest.meaning["include_last_frame"] is include_last_frame
    for split in (old, new):
        assert (split.meaning.fps, split.meaning.include_last_frame) == (fps, include_last_frame)
        assert (split.meaning.original_episodes, split.exclusions) == (len(old.episodes), [])
    assert verify(out) == []


def test_an_older_split_counts_its_episodes_before_it_gains_one(tmp_path):
    out = shutil.copytree(DATA / "version1/training", tmp_path / "out")
    old = Split(out)
    ShardWriter(out).add_episode([{name: old.read(name, 100) for name in old.fields}], values={"good": True})
    meaning = Split(out).meaning
    assert (meaning.original_episodes, meaning.include_last_frame) == (5, False)


def test_calvins_layout_leaves_the_last_frame_out(converted):
    assert Split(converted).meaning.include_last_frame is False


@pytest.mark.parametrize("fields", [None, ["action", "observation/state"]])
def test_rlds_has_no_action_on_its_last_step(tmp_path, fields):
    reports = convert(DATA / "other_formats/rlds", tmp_path, fields=fields)
    split = Split(reports[0].destination)
    assert split.last_valid("action").tolist() == (split.episodes[:, 1] - 1).tolist()
    assert split.last_valid("observation/state").tolist() == split.episodes[:, 1].tolist()


def test_statistics_leave_out_invalid_last_steps_and_excluded_frames(tmp_path):
    values = np.random.default_rng(0).random((3, 20, 2))
    with ShardWriter(tmp_path) as writer:
        for episode in values:
            action = np.r_[episode[:-1], [[999, 999]]]
            force = np.r_[episode[:-1], [[np.nan, np.nan]]]
            writer.add_episode(
                {"action": action, "force": force, "x": episode, "is_last": np.arange(20) == 19}
            )
    exclude(tmp_path, [(None, 0, 19)])
    for name, kept in (("action", values[1:, :-1]), ("force", values[1:, :-1]), ("x", values[1:])):
        rows = kept.reshape(-1, 2)
        statistics = Split(tmp_path).statistics[name]
        expected = {"mean": rows.mean(0), "std": rows.std(0), "max": rows.max(0)}
        expected["q99"] = np.quantile(rows, 0.99, axis=0)
        for kind, numbers in expected.items():
            assert statistics[kind] == pytest.approx(numbers), (name, kind)
    exclude(tmp_path, [("x", 0, 59)])
    assert np.isnan(Split(tmp_path).statistics["x"]["mean"] + Split(tmp_path).statistics["x"]["q01"]).all()


def test_only_a_whole_last_row_of_nan_is_a_placeholder(tmp_path):
    with ShardWriter(tmp_path) as writer:
        for spoilt in (np.s_[-1], np.s_[-1, 0], np.s_[2], np.s_[:0]):
            action = np.ones((5, 3))
            action[spoilt] = np.nan
            writer.add_episode({"action": action, "state": np.ones((5, 3))})
    assert Split(tmp_path).last_valid("action").tolist() == [3, 9, 14, 19]
    assert Split(tmp_path).last_valid("state").tolist() == [4, 9, 14, 19]


def pictures(black, white, count=120):
    return np.random.default_rng(0).uniform(black, white, (count, 6, 8, 3)).astype(np.float32)


def with_frames(frames, places, black, white):
    frames[places] = pictures(black, white)[places]
    return frames


CAMERAS = {
    "0..1": (pictures(0, 1), (0, 1)),
    "0..1 after a sharp resize": (pictures(-0.04, 1.05), (0, 1)),
    "-1..1 that is never darker than -0.4": (pictures(-0.4, 1), (-1, 1)),
    "-1..1 that is dark only at the end": (with_frames(pictures(0, 1), np.s_[-9:], -1, 1), (-1, 1)),
    "0..255": (pictures(0, 255), (0, 255)),
    "0..255 that begins black": (with_frames(pictures(0, 255), np.s_[:90], 0, 0), (0, 255)),
    "one odd frame": (with_frames(pictures(0, 1), 0, 0, 255), (0, 1)),
    "one frame of NaN": (
        pictures(0, 1) + np.where(np.arange(120) == 7, np.nan, 0)[:, None, None, None],
        (0, 1),
    ),
    "half and half": (with_frames(pictures(0, 1), np.s_[:60], 0, 255), None),
    "one negative frame": (with_frames(pictures(0, 1), 50, -0.4, 1), None),
    "standardised": (pictures(-2.1, 2.6), None),
}


@pytest.mark.parametrize("kind", CAMERAS)
def test_a_float_cameras_range_is_decided_from_all_frames_or_refused(tmp_path, kind):
    frames, expected = CAMERAS[kind]
    np.savez(source := tmp_path / "take.npz", image=frames, action=np.zeros((120, 2)))
    if expected:
        (report,) = convert(source, tmp_path / "out")
    else:
        with pytest.raises(ShardError, match=r"unclear.*image.*--pixel-range"):
            convert(source, tmp_path / "out")
        expected = (-2, 3)
        (report,) = convert(source, tmp_path / "out", pixel_range={"image": "-2:3"})
        assert report.shards_written == 0
    assert Split(tmp_path / "out").meaning.pixel_range("image") == expected
    assert f"image runs from {expected[0]} (black) to {expected[1]} (white)" in " ".join(report.meaning)


def test_a_recording_is_kept_although_its_range_is_unclear(tmp_path):
    ShardWriter(tmp_path).add_episode({"image": pictures(-2.1, 2.6)})
    with pytest.raises(ShardError, match="--pixel-range image="):
        Split(tmp_path).meaning.pixel_range("image")
    convert(tmp_path, tmp_path, pixel_range={"image": (-2.2, 2.7)})
    assert Split(tmp_path).meaning.pixel_range("image") == (-2.2, 2.7)


def test_later_episodes_count_towards_the_range_and_must_have_the_same_scale(tmp_path):
    writer = ShardWriter(out := tmp_path / "out")
    for black in [0] * 20 + [-1] * 2:
        writer.add_episode({"image": pictures(black, 1, count=2)})
    assert Split(out).manifest.journal
    assert Split(out).meaning.pixel_range("image") == (-1, 1)
    with pytest.raises(ShardError, match=r"new frames in 0\.\.255"):
        writer.add_episode({"image": pictures(0, 255, count=2)})
    np.savez(tmp_path / "take.npz", image=pictures(0, 255, count=7))
    with pytest.raises(ShardError, match=r"new frames in 0\.\.255"):
        convert(tmp_path / "take.npz", out, append=True)
    assert (len(Split(out).episodes), verify(out)) == (22, [])
    convert(out, tmp_path / "bright", episodes=[0])
    assert Split(tmp_path / "bright").meaning.pixel_range("image") == (-1, 1)


def test_a_tactile_sensor_is_no_default_camera_beside_real_ones():
    shapes = {"rgb_static": (200, 200, 3), "rgb_tactile": (160, 120, 6), "observation": (9, 84, 84)}
    fields = {name: Field(name, np.dtype(np.uint8), shape) for name, shape in shapes.items()}
    fields["depth_static"] = Field("depth_static", np.dtype(np.float32), (200, 200))
    fields["depth_tactile"] = Field("depth_tactile", np.dtype(np.float32), (160, 120, 2))
    space = default_obs_space(fields)
    assert (space["rgb_obs"], space["depth_obs"]) == (["rgb_static"], ["depth_static"])
    assert default_obs_space({"observation": fields["observation"]})["rgb_obs"] == ["observation"]


def test_info_takes_a_source(tmp_path, command):
    source = write_episodes(tmp_path / "npz")
    before = datasets.contents(tmp_path)
    assert "180 frames, 3 episodes" in command("info", source, "--jobs", 1)
    assert datasets.contents(tmp_path) == before
