"""The ways in which reinforcement learning saves npz files. No episode may hold a reset."""

import gc
import tarfile
import tempfile
import zipfile

import numpy as np
import pyarrow.feather
import pytest

from playshards import ShardError, Split, WindowDataset, convert, verify
from playshards.shard_tools import ranges
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.npz import npz_file
from playshards.shard_tools.sources.table import find_splits
from playshards.shard_tools.sources.tree import Tree
from tests import datasets

LENGTHS = np.array([7, 12, 9])
ENDS = np.cumsum(LENGTHS)
EPISODES = [[0, 6], [7, 18], [19, 27]]


def steps(*leading, seed=0):
    random = np.random.default_rng(seed)
    return {"observations": random.normal(size=(*leading, 5)), "actions": random.normal(size=(*leading, 2))}


def flags(rows, dtype=bool):
    return np.isin(np.arange(28), rows).astype(dtype)


def saved(path, save=np.savez_compressed, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    save(path, **arrays)
    return path


def column(split, name):
    """One field as the source yields it."""
    frames = split.frames.part(split.episodes).frames()
    return np.array([frame[name] for _, frame in frames if name in frame])


MARKS = {
    "D4RL": {"terminals": flags([6]), "timeouts": flags([18, 27])},
    "Gymnasium, as floats": {
        "terminated": flags([6], "f4")[:, None],
        "truncated": flags([18], "f4")[:, None],
    },
    "dones": {"Dones": flags([6, 18, 27], "i8")},
    "Dreamer": {"is_first": flags([0, 7, 19]), "is_last": flags([6, 18, 27])},
    "Stable Baselines": {"episode_starts": flags([0, 7, 19]), "episode_returns": np.ones(3)},
    "dm_env": {"step_type": np.concatenate([[0, *[1] * (n - 2), 2] for n in LENGTHS])},
    "ids": {"episode_index": np.repeat([4, 2, 9], LENGTHS)},
    "lengths": {"traj_lengths": LENGTHS},
    "ends": {"episode_ends": ENDS},
    "last rows": {"episode_ends": ENDS - 1},
    "first rows": {"episode_starts": ENDS - LENGTHS},
    "offsets": {"offsets": np.r_[0, ENDS].astype("u4")},
    "cuts": {"indices": ENDS[:-1]},
}


@pytest.mark.parametrize("marks", MARKS)
def test_episodes_end_to_end_are_cut_where_the_file_says(tmp_path, marks):
    path = saved(tmp_path / "all.npz", **steps(28), **MARKS[marks])
    (split,) = find_splits(path)
    assert split.episodes.tolist() == EPISODES
    assert np.array_equal(column(split, "observations"), steps(28)["observations"])
    assert find_splits(path, ["observations"])[0].episodes.tolist() == EPISODES
    assert find_splits(path, ["actions"], npz_layout="whole")[0].episodes.tolist() == [[0, 27]]


@pytest.mark.parametrize("seed", range(10))
def test_any_part_of_any_episodes_reads_the_right_rows(tmp_path, seed):
    random, extra = np.random.default_rng(seed), seed % 2
    lengths = random.integers(2, 9, size=random.integers(2, 12))
    count, frames = lengths.sum(), lengths.sum() + extra * len(lengths)
    marks = {"lengths": lengths} if seed % 3 else {"dones": np.isin(np.arange(count) + 1, lengths.cumsum())}
    path = saved(tmp_path / "all.npz", obs=np.arange(frames)[:, None], acts=np.arange(count), **marks)
    (split,) = find_splits(path)
    assert ranges.lengths(split.episodes).tolist() == (lengths + extra).tolist()
    ids = np.flatnonzero(random.random(frames) < 0.6)
    read = dict(split.frames.part(ranges.runs(ids)).frames())
    assert [frame["obs"].item() for frame in read.values()] == list(read) == ids.tolist()
    acting = [i for i in range(frames) if not (extra and i in split.episodes[:, 1])]
    found = {i: frame["acts"].item() for i, frame in read.items() if "acts" in frame}
    assert found == {i: row for row, i in enumerate(acting) if i in ids}


def test_no_window_crosses_a_reset(tmp_path):
    state = np.repeat([0.0, 1, 2], LENGTHS)[:, None]
    saved(tmp_path / "data/all.npz", observations=state, actions=state, terminals=flags([6, 18, 27]))
    convert(tmp_path / "data", tmp_path / "out")
    windows = WindowDataset(tmp_path / "out", min_window_size=4, max_window_size=4, include_last_frame=True)
    held = [set(windows[i]["robot_obs"].ravel().tolist()) for i in range(len(windows))]
    assert held == [{0}] * 4 + [{1}] * 9 + [{2}] * 6
    assert verify(tmp_path / "out", tmp_path / "data") == []


def test_a_flag_that_stays_on_to_the_end_is_no_reset(tmp_path):
    (split,) = find_splits(saved(tmp_path / "one.npz", **steps(28), dones=flags([25, 26, 27])))
    assert split.episodes.tolist() == [[0, 27]]


def test_marks_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(ShardError, match=r"episode_lengths seems to mark its episodes.*--npz-layout whole"):
        find_splits(saved(tmp_path / "all.npz", **steps(28), episode_lengths=[7, 12, 5]))


def test_an_observation_more_in_each_episode(tmp_path):
    arrays = {"obs": steps(31)["observations"], "acts": np.arange(28), "infos": np.array([{}] * 28)}
    path = saved(tmp_path / "final.npz", **arrays, indices=ENDS[:-1], terminal=[True, False, True])
    (split,) = find_splits(path)
    assert split.episodes.tolist() == [[0, 7], [8, 20], [21, 30]]
    assert [(field.name, field.short) for field in split.frames.fields] == [("acts", True), ("obs", False)]
    assert all(np.array_equal(column(split, name), arrays[name]) for name in ("obs", "acts"))
    assert split.episode_values == {"terminal": [True, False, True]}
    assert "infos" in split.gaps[0]


def test_an_observation_more_in_the_whole_file_is_named(tmp_path):
    arrays = {**steps(28), "observations": steps(29)["observations"], "dones": flags([6, 18, 27])}
    (split,) = find_splits(saved(tmp_path / "all.npz", **arrays))
    assert split.episodes.tolist() == EPISODES
    assert "the row after the last episode in observations" in " ".join(split.notes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lift", ["lift"] * 3),
        (np.array(["a", "b", "c"], object), ["a", "b", "c"]),
        (np.repeat([b"a", b"b", b"", b"d"], [7, 6, 6, 9]), ["a", "b", "d"]),
    ],
)
def test_sentences_and_values_are_kept(tmp_path, text, expected):
    small = {"goal": [1.5, 2], "joint_names": ["hip", "knee"], "success": [1, 0, 1]}
    path = saved(tmp_path / "all.npz", **steps(28), lengths=LENGTHS, language_instruction=text, **small)
    (split,) = find_splits(path)
    assert split.annotations["lang_annotations"].sentences.texts == expected
    assert split.episode_values == {
        "goal": [[1.5, 2]] * 3,
        "joint_names": [["hip", "knee"]] * 3,
        "success": [1, 0, 1],
    }


@pytest.mark.parametrize("odd", [{"rewards": np.zeros(9)}, {"force": np.zeros((20, 6))}])
def test_an_array_that_stops_early_is_no_value(tmp_path, odd):
    with pytest.raises(ShardError, match="arrays of different lengths"):
        find_splits(saved(tmp_path / "one.npz", **steps(28), **odd))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_stack_is_ambiguous_without_marks(tmp_path, order):
    arrays = {name: np.asarray(array, order=order) for name, array in steps(3, 10).items()}
    path = saved(tmp_path / "all.npz", **arrays, returns=[1, 2, 3])
    with pytest.raises(ShardError, match=r"\(3, 10, 2\) is ambiguous.*--npz-layout whole"):
        find_splits(path)
    assert find_splits(path, npz_layout="whole")[0].episodes.tolist() == [[0, 2]]
    (points,) = find_splits(saved(tmp_path / "points.npz", points=np.ones((5, 100, 3))))
    assert points.episodes.tolist() == [[0, 4]]
    assert "(5, 100, 3) is ambiguous" in points.notes[0]
    (split,) = find_splits(path, npz_layout="stacked")
    assert split.episodes.tolist() == [[0, 9], [10, 19], [20, 29]]
    assert np.array_equal(column(split, "actions"), arrays["actions"].reshape(30, 2))
    assert split.episode_values == {"returns": [1, 2, 3]}


def test_an_array_beside_a_stack_belongs_to_each_episode(tmp_path):
    path = saved(tmp_path / "all.npz", **steps(3, 4), times=np.arange(4), returns=[1, 2, 3])
    (split,) = find_splits(path, npz_layout="stacked")
    assert split.episode_values["times"] == [[0, 1, 2, 3]] * 3
    with pytest.raises(ShardError, match="returns has no time axis"):
        find_splits(path, ["actions", "returns"], npz_layout="stacked")


def test_a_stack_is_known_by_its_flags_or_lengths(tmp_path):
    dones = np.zeros((3, 12), bool)
    dones[1, 4] = True
    with pytest.raises(ShardError, match=r"dones marks resets, but .* is ambiguous"):
        find_splits(saved(tmp_path / "a.npz", **steps(3, 12), dones=dones))
    dones[:, -1] = True
    (split,) = find_splits(saved(tmp_path / "b.npz", **steps(3, 12), dones=dones))
    assert ranges.lengths(split.episodes).tolist() == [12, 5, 7, 12]
    arrays = {**steps(3, 12), "observations": steps(3, 13)["observations"]}
    (split,) = find_splits(saved(tmp_path / "c.npz", **arrays, lengths=LENGTHS, goal=np.zeros(5)[:2]))
    for name, more in (("actions", 0), ("observations", 1)):
        rows = [row[: length + more] for row, length in zip(arrays[name], LENGTHS)]
        assert np.array_equal(column(split, name), np.concatenate(rows))


def file_per_step(folder, arrays):
    for step in range(len(arrays["actions"])):
        saved(folder / f"step_{step}.npz", **{name: array[step] for name, array in arrays.items()})


FOLDERS = {
    "per episode": lambda top, n, arrays: saved(top / f"traj{n}/data.npz", **arrays),
    "per task": lambda top, n, arrays: saved(top / f"task{n // 10}/runs/ep_{n}.npz", **arrays),
    "a file per array": lambda top, n, arrays: [
        saved(top / f"traj{n}/{name}.npz", **{name: array}) for name, array in arrays.items()
    ],
    "a file per step": lambda top, n, arrays: file_per_step(top / f"traj{n}", arrays),
}


@pytest.mark.parametrize("layout", FOLDERS)
def test_folders_of_episodes(tmp_path, layout):
    episodes = [steps(length, seed=length) for length in LENGTHS]
    for number, arrays in zip((1, 2, 10), episodes):
        FOLDERS[layout](tmp_path, number, arrays)
    (tmp_path / "videos").mkdir()
    (split,) = find_splits(tmp_path)
    assert split.episodes.tolist() == EPISODES
    assert np.array_equal(column(split, "actions"), np.concatenate([e["actions"] for e in episodes]))
    assert split.episode_values["folder"][-1] in ("traj10", "task1/runs")
    assert split.notes[-1] == "not carried over: videos/"


def test_a_missing_step_is_named(tmp_path):
    for name in "ab":
        file_per_step(tmp_path / name, steps(5))
    (tmp_path / "b/step_2.npz").unlink()
    assert "between b/step_1.npz and b/step_3.npz" in find_splits(tmp_path)[0].bad_files[0]


def test_whole_datasets_are_not_taken_for_episodes(tmp_path):
    for name in "AB":
        datasets.write_split(tmp_path / name / "training", [(0, 2)])
    with pytest.raises(ShardError, match="holds whole datasets"):
        find_splits(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("train.npz", "val.npz"),
        ("cube-v0.npz", "cube-v0-val.npz"),
        ("train/ep_0.npz", "val/ep_0.npz"),
        ("lift/train/ep_0.npz", "push/val/ep_0.npz"),
    ],
)
def test_the_sources_splits_become_splits(tmp_path, names):
    for name, length in zip(names, (9, 4)):
        saved(tmp_path / name, **steps(length))
    found = [(split.subfolder, split.episodes.tolist()) for split in find_splits(tmp_path)]
    assert found == [("train", [[0, 8]]), ("val", [[0, 3]])]


def tarred(folder, target, mode):
    with tarfile.open(target, mode) as archive:
        archive.add(folder, f"./{folder.name}")
    return target


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_a_tar_gives_the_same_shards_and_leaves_nothing_behind(tmp_path, mode, monkeypatch):
    first = saved(tmp_path / "eps/ep_1.npz", **steps(28), terminals=flags([6, 18, 27]))
    (tmp_path / "eps/ep_2.npz").hardlink_to(first)
    (tmp_path / "eps/ep_3.npz").symlink_to("ep_1.npz")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    convert(tarred(first.parent, tmp_path / "download", mode), tmp_path / "packed")
    convert(first.parent, tmp_path / "plain")
    assert len(Split(tmp_path / "packed").episodes) == 9
    assert datasets.contents(tmp_path / "packed") == datasets.contents(tmp_path / "plain")
    gc.collect()
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_workers_read_a_compressed_tar_of_frames(tmp_path):
    source = datasets.write_split(tmp_path / "set/training", [(0, 299)], [(3, 50)], side=2)
    convert(tarred(source.parent, tmp_path / "set.tgz", "w:gz"), tmp_path / "out", jobs=2)
    assert verify(tmp_path / "out", source.parent) == []


@pytest.mark.parametrize(("mode", "size"), [("w", 1024), ("w", 1700), ("w:gz", 500)])
def test_a_truncated_tar_is_refused(tmp_path, mode, size):
    archive = tarred(saved(tmp_path / "eps/ep_1.npz", **steps(28)).parent, tmp_path / "eps.tar", mode)
    archive.write_bytes(archive.read_bytes()[:size])
    with pytest.raises(ShardError, match=r"eps\.tar cannot be read: it is truncated"):
        find_splits(archive)


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        (b"7z\xbc\xaf\x27\x1c", "a 7z archive"),
        (b"version https://git-lfs.github.com", "only a Git LFS pointer"),
    ],
)
def test_an_unsupported_file_is_called_by_its_name(tmp_path, head, kind):
    (tmp_path / "data.npz").write_bytes(head + bytes(99))
    for source in (tmp_path / "data.npz", tmp_path):
        with pytest.raises(ShardError, match=f"data.npz.* is {kind}"):
            find_splits(source)


@pytest.mark.slow
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_rows_are_read_from_anywhere_in_any_order(tmp_path, method, monkeypatch):
    monkeypatch.setattr(npz_file, "_PIECE", 5000)
    random = np.random.default_rng(method)
    array = random.integers(256, size=(400, 701), dtype=np.uint8)
    array[100:250] = 0
    with zipfile.ZipFile(tmp_path / "a.npz", "w", method) as archive, archive.open("x.npy", "w") as file:
        np.save(file, array)
    with npz_file.open_npz(Tree(tmp_path, zipped=False), SourceFile("a.npz")) as opened:
        for start in [399, 0, *random.integers(400, size=30).tolist()]:
            for expected, row in zip(array[start : start + 20], opened.rows("x", start)):
                assert np.array_equal(row, expected)


@pytest.mark.slow
def test_a_flipped_byte_in_an_episode_gives_the_right_data_or_its_name(tmp_path):
    path = saved(tmp_path / "all.npz", **steps(28), terminals=flags([6, 18, 27]))
    original, refused = path.read_bytes(), 0
    for position in range(0, len(original), 7):
        datasets.flip_byte(path, position)
        try:
            (split,) = find_splits(path)
            frames = [frame for _, frame in split.frames.part(split.episodes).frames()]
            for error in (frame for frame in frames if isinstance(frame, ShardError)):
                raise error
        except ShardError as error:
            assert "all.npz" in str(error)
            refused += 1
        else:
            assert split.episodes.tolist() == EPISODES
            assert np.array_equal([frame["actions"] for frame in frames], steps(28)["actions"])
        path.write_bytes(original)
    assert refused > 150


def test_a_grey_camera_is_no_single_frame(tmp_path):
    for side in (8, 3):
        frames = np.arange(28 * 8 * side, dtype="u1").reshape(28, 8, side)
        (split,) = find_splits(saved(tmp_path / "episode_0.npz", **steps(28), rgb_grey=frames))
        assert np.array_equal(column(split, "rgb_grey"), frames)


@pytest.mark.parametrize("names", [["left_demo", "right_demo"], ["demo"], ["ep_0", "ep_1"]])
@pytest.mark.parametrize(
    "other", [{"mean": np.zeros(2)}, {"actions": np.zeros(2), "observations": np.zeros(5)}, {"K": np.eye(3)}]
)
def test_statistics_beside_episodes_are_left_out_and_named(tmp_path, names, other):
    for name in names:
        saved(tmp_path / f"{name}.npz", **steps(9))
    for name in ("calibration", "stats_v2"):
        saved(tmp_path / f"{name}.npz", **other)
    (split,) = find_splits(tmp_path)
    assert (len(split.episodes), split.bad_files) == (len(names), [])
    assert "not carried over: calibration.npz, stats_v2.npz" in split.notes


def test_a_spoilt_episode_is_not_taken_for_statistics(tmp_path):
    saved(tmp_path / "left.npz", **steps(9))
    saved(tmp_path / "middle.npz", **{**steps(9), "observations": np.ones((20, 5))})
    saved(tmp_path / "right.npz", **steps(9)).write_bytes(b"PK")
    faults = find_splits(tmp_path)[0].bad_files
    assert [name in fault for name, fault in zip(("middle.npz", "right.npz"), faults)] == [True, True]


def test_one_bad_length_sentence_or_range_spoils_only_its_episode(tmp_path):
    (split,) = find_splits(saved(tmp_path / "all.npz", **steps(3, 12), lengths=[7, 99, 9]))
    assert ranges.lengths(split.episodes).tolist() == [7, 9]
    assert "row 1 has 12 steps, but lengths gives it 99" in split.bad_files[0]
    (split,) = find_splits(
        saved(tmp_path / "all.npz", **steps(28), lengths=LENGTHS, task=["a", "\ud800", "c"])
    )
    assert "episode 1 has a sentence that is not Unicode" in split.bad_files[0]
    source = datasets.write_split(tmp_path / "frames", [(0, 3), (7, 4), (8, 9)], side=2)
    with pytest.raises(ShardError, match=r"range 1 is reversed"):
        convert(source, tmp_path / "out")
    convert(source, tmp_path / "out", skip_bad_frames=True)
    assert Split(tmp_path / "out").episodes.tolist() == [[0, 3], [8, 9]]


@pytest.mark.parametrize("zipped", [False, True])
def test_minaris_arrow_storage_is_called_by_its_name(tmp_path, zipped):
    for number in "01":
        (folder := tmp_path / "pen-v2/data" / number).mkdir(parents=True)
        pyarrow.feather.write_feather(pyarrow.table({"rewards": [1.0]}), folder / "part-0.arrow")
    (folder.parent / "metadata.json").write_text('{"data_format": "arrow"}')
    with pytest.raises(ShardError, match=r"part-0\.arrow is .* Minari's Arrow storage.*hdf5"):
        find_splits(
            datasets.zipped(tmp_path / "pen-v2", tmp_path / "a.zip") if zipped else tmp_path / "pen-v2"
        )


@pytest.mark.parametrize("lengths", [(100, 58, 70), (29, 28, 30, 7, 6, 12)])
def test_start_poses_are_values_also_without_an_action(tmp_path, lengths):
    for number, length in enumerate(lengths):
        tables = {
            "time": np.arange(length) / 50,
            "robot": np.ones((length, 29)),
            "object": np.ones((length, 7)),
        }
        saved(
            tmp_path / f"eps/lift_{number}.npz",
            **tables,
            robot_init=np.full(29, number),
            object_init=np.ones(7),
        )
    convert(tmp_path / "eps", tmp_path / "dest")
    split = Split(tmp_path / "dest")
    assert list(split.fields) == ["object", "robot", "time"]
    assert (np.diff(split.episodes).ravel() + 1).tolist() == list(lengths)
    assert split.episode_values["robot_init"].tolist() == [[number] * 29 for number in range(len(lengths))]


@pytest.mark.parametrize(
    ("arrays", "value"),
    [
        ({"robot": np.ones((20, 29)), "q0": np.ones(29)}, "q0"),
        ({"time": np.arange(50.0), "robot": np.ones((50, 6)), "intrinsics": np.eye(3)}, "intrinsics"),
    ],
)
def test_small_arrays_under_any_name_are_values(tmp_path, arrays, value):
    (split,) = find_splits(saved(tmp_path / "episode.npz", **arrays))
    assert split.episode_values == {value: [arrays[value].tolist()]}
    assert split.episodes.tolist() == [[0, len(arrays["robot"]) - 1]]
