"""`make_loader`, without LeRobot. The expected values are those that LeRobot read from the same files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from playshards import ShardError, Split, convert
from playshards.lerobot import make_loader

DATA = Path(__file__).parents[2] / "data/other_formats"
V2, V3, RLDS = DATA / "lerobot-v2.1", DATA / "lerobot-v3.0", DATA / "rlds"
TOP, WRIST, STATE = "observation.images.top", "observation.images.wrist", "observation.state"
ENDS = np.array([0, 7, 18, 26])


def joined(loader):
    batches = list(loader)
    return {
        key: torch.cat([b[key] for b in batches])
        if torch.is_tensor(first)
        else [x for b in batches for x in b[key]]
        for key, first in batches[0].items()
    }


def mixture(folder, *entries):
    rows = [{**entry, "root": str(entry["root"])} if "root" in entry else entry for entry in entries]
    (folder / "mix.yaml").write_text(yaml.safe_dump({"datasets": rows}))
    return folder / "mix.yaml"


def change_info(folder, change):
    info = json.loads((folder / "meta/info.json").read_text())
    change(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(V2, tmp_path / "copy")


@pytest.mark.parametrize("source", [V2, V3, "shards"], ids=["v2.1", "v3.0", "shards"])
def test_samples_are_lerobots(source, tmp_path):
    expected = np.load(DATA / ("lerobot-v2.1.npz" if source == V2 else "lerobot-v3.0.npz"))
    if as_shards := source == "shards":
        convert(V3, source := tmp_path / "shards")
    deltas = {"action": [-0.1, 0, 0.3], TOP: [-0.2, 0], WRIST: [0], "next.done": [0, 0.1]}
    got = joined(make_loader(source, 5, deltas, seed=3))
    index = got["index"].numpy()
    assert sorted(index) == list(range(26)) != list(index)
    episode = expected["episode_index"][index]
    assert set(got) == {*expected, *(f"{key}_is_pad" for key in deltas), *["seat"] * (not as_shards)}
    assert got["task"] == expected["task"][index].tolist()
    assert as_shards or got["seat"] == [f"seat {number}" for number in episode]
    for key in set(expected) - {"task"}:
        rows = index
        if key in deltas:
            wanted = index[:, None] + np.round(np.array(deltas[key]) * 10).astype(int)
            rows = wanted.clip(ENDS[episode, None], ENDS[episode + 1, None] - 1)
            assert np.array_equal(got[f"{key}_is_pad"], rows != wanted)
        values = torch.from_numpy(expected[key][rows])
        values = values.movedim(-1, -3) if key in (TOP, WRIST) else values
        torch.testing.assert_close(got[key], values / 255 if key == WRIST else values, rtol=0, atol=0)


def test_episodes_and_dropped_frames_choose_the_samples_but_not_the_padding():
    loader = make_loader(
        V3,
        4,
        {"action": [0, 0.1, 0.2]},
        episodes=[2, 0],
        shuffle=False,
        drop_n_first_frames=2,
        drop_n_last_frames=1,
    )
    got = joined(loader)
    assert got["index"].tolist() == [2, 3, 4, 5, 20, 21, 22, 23, 24]
    assert got["action_is_pad"].sum(1).tolist() == [0, 0, 0, 1, 0, 0, 0, 0, 1]


def test_every_split_of_a_lerobot_dataset_is_used_once(copy):
    change_info(copy, lambda info: info.update(splits={"train": "0:2", "val": "1:3"}))
    got, expected = joined(make_loader(copy)), np.load(DATA / "lerobot-v2.1.npz")
    assert sorted(got["index"].tolist()) == list(range(26))
    assert np.array_equal(got["action"], expected["action"][got["index"]])


def test_a_partial_download_serves_the_episodes_that_it_has(copy):
    (copy / f"videos/chunk-000/{TOP}/episode_000001.mp4").unlink()
    with pytest.raises(ShardError, match=r"lacks the episodes 1\.(?s:.*)episode_000001.mp4"):
        make_loader(copy)
    assert joined(make_loader(copy, episodes=[2], shuffle=False))["index"].tolist() == list(range(18, 26))


def test_a_feature_that_cannot_be_loaded_is_refused_until_it_is_dropped(copy, tmp_path):
    events = {"language_events": {"dtype": "language", "shape": [1], "names": None}}
    change_info(copy, lambda info: info["features"].update(events))
    with pytest.raises(ShardError, match=r"`rename: .language_events: null.`"):
        make_loader(copy)
    got = joined(
        make_loader(mixture(tmp_path, {"root": "copy", "rename": {"language_events": None, TOP: None}}))
    )
    assert WRIST in got and TOP not in got


def test_another_format_gets_lerobots_keys(tmp_path):
    convert(RLDS, tmp_path)
    split = Split(tmp_path / "train")
    got = joined(make_loader(RLDS, 8, {"action": [0, 0.2]}, fps=5, shuffle=False))
    lengths = np.diff(split.episodes).ravel() + 1
    assert got["index"].tolist() == list(range(22))
    assert got["episode_index"].tolist() == np.repeat(range(4), lengths).tolist()
    assert got["frame_index"].tolist() == [n for length in lengths for n in range(length)]
    assert torch.allclose(got["timestamp"], got["frame_index"] / 5)
    assert np.array_equal(got[STATE], split.read("observation/state", range(22)).astype(np.float32))
    assert np.array_equal(got["action"][:, 0], split.read("action", range(22)))
    assert np.array_equal(
        got["observation.images.image"].movedim(1, -1), split.read("observation/image", range(22))
    )
    sentences = split.annotations()
    for (first, last), text in zip(sentences.ranges, sentences.texts):
        assert set(got["task"][first : last + 1]) == {text}


@pytest.mark.parametrize("marked", [True, False], ids=["is_last", "one action fewer"])
def test_a_last_step_without_a_valid_action_is_in_no_sample(tmp_path, marked):
    for episode in range(2):
        steps = {"state": np.ones((5, 3)), "image": np.ones((5, 8, 8, 3), np.uint8)}
        steps |= {"is_last": np.arange(5) == 4} if marked else {}
        np.savez(tmp_path / f"{episode}a.npz", action=np.arange(4.0 + marked)[:, None].repeat(2, 1), **steps)
    loader = make_loader(tmp_path, 8, {"action": [0, 1]}, fps=1, shuffle=False)
    got = joined(loader)
    assert got["action"][..., 0].tolist() == [[0, 1], [1, 2], [2, 3], [3, 3]] * 2
    assert got["action_is_pad"][:, 1].tolist() == [False, False, False, True] * 2
    assert got["index"].tolist() == list(range(8)) and loader.meta.stats["action"]["max"].tolist() == [3, 3]


def test_calvin_frames_outside_every_sentence_have_an_empty_task(shards):
    loader = make_loader(shards, 64, resize=(8, 8), episodes=[0], shuffle=False)
    got, split = joined(loader), Split(shards / "training")
    ids = got["frame_index"].numpy() + split.episodes[0, 0]
    spans = split.annotations().ranges
    assert [bool(text) for text in got["task"]] == ((spans[:, :1] <= ids) & (ids <= spans[:, 1:])).any(
        0
    ).tolist()
    assert [loader.meta.tasks[n] for n in got["task_index"]] == got["task"]
    assert got["observation.images.rgb_static"].shape[1:] == (3, 8, 8)


def test_resizing_changes_the_frames_and_the_features():
    loader = make_loader(V3, resize={TOP: "16x32"}, shuffle=False)
    whole = torch.from_numpy(np.load(DATA / "lerobot-v3.0.npz")[TOP]).movedim(-1, 1).float()
    expected = torch.nn.functional.interpolate(whole, (16, 32), mode="bilinear", antialias=True)
    assert (joined(loader)[TOP] - expected).abs().max() <= 1.5
    assert [loader.meta.features[key]["shape"] for key in (TOP, WRIST)] == [(16, 32, 3), (6, 8, 3)]


def test_augmentations_follow_from_the_seed_and_survive_a_resume():
    def noisy(frames, generator):
        return frames + torch.rand(1, generator=generator)

    first, second, other = (make_loader(V3, 4, image_transforms=noisy, seed=seed) for seed in (1, 1, 2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    rest, resumed, unrelated = joined(batches), joined(second), joined(other)
    assert torch.equal(rest[TOP], resumed[TOP]) and len(rest[TOP]) == 22
    assert len({*(rest[TOP][:, 0, 0, 0] % 1).tolist(), *(unrelated[TOP][:, 0, 0, 0] % 1).tolist()}) == 48


def test_both_versions_have_lerobots_own_statistics():
    own = json.loads((V3 / "meta/stats.json").read_text())
    ours = make_loader(V3).meta.stats
    for key, stats in own.items():
        assert {kind: values.tolist() for kind, values in ours[key].items()} == stats
    stats, values = make_loader(V2).meta.stats["action"], np.load(DATA / "lerobot-v2.1.npz")["action"]
    for kind in ("mean", "std", "min", "max"):
        assert np.allclose(stats[kind], getattr(values, kind)(0), atol=1e-6)
    assert stats["count"] == [26] and np.allclose(stats["q50"], np.median(values, 0))


class TestMixture:
    @pytest.fixture
    def loader(self, shards, tmp_path):
        rename = {"rgb_static": TOP, "rgb_gripper": None, "rgb_tactile": None}
        rename = {old: new for old, new in rename.items() if old in Split(shards / "training").fields}
        arm = {"root": shards, "weight": 3, "episodes": [1], "rename": rename}
        return make_loader(mixture(tmp_path, {"root": V3, "weight": 1}, arm), 16, {"action": [0, 0.1]})

    def test_sizes_and_widths_meet(self, loader, shards):
        got, split, toy = joined(loader), Split(shards / "training"), np.load(DATA / "lerobot-v3.0.npz")
        of_toy = got["dataset_index"] == 0
        assert abs(of_toy.float().mean() - 0.25) < 0.02
        assert got[TOP].shape[1:] == (3, 64, 64) and got[TOP].dtype == got[WRIST].dtype == torch.uint8
        assert torch.equal(got[f"{WRIST}_padding_mask"], of_toy) and not got[WRIST][~of_toy].any()
        assert np.array_equal(
            got["action"][of_toy, 0], np.pad(toy["action"], [(0, 0), (0, 5)])[got["index"][of_toy]]
        )
        assert set(got["episode_index"][~of_toy].tolist()) == {3 + 1}
        ids = got["frame_index"][~of_toy] + split.episodes[1, 0]
        assert np.array_equal(got[STATE][~of_toy], split.read("robot_obs", ids).astype(np.float32))

    def test_the_statistics_are_those_of_the_weighted_samples(self, loader, shards):
        split = Split(shards / "training")
        arm = split.read("rel_actions", range(split.episodes[1, 0], split.episodes[1, 1] + 1))
        toy = np.pad(np.load(DATA / "lerobot-v3.0.npz")["action"], [(0, 0), (0, 5)])
        drawn = np.concatenate([np.repeat(toy, len(arm), 0), np.repeat(arm, 3 * len(toy), 0)]).astype(float)
        stats = loader.meta.stats["action"]
        for kind in ("mean", "std", "min", "max"):
            assert np.allclose(stats[kind], getattr(drawn, kind)(0))
        for level in (1, 10, 50, 90, 99):
            low, high = np.quantile(drawn, np.clip([level / 100 - 0.01, level / 100 + 0.01], 0, 1), 0)
            assert ((low <= stats[f"q{level:02}"]) & (stats[f"q{level:02}"] <= high)).all()
        assert loader.meta.stats[TOP]["mean"].shape == (3, 1, 1)

    @pytest.mark.parametrize(
        ("entries", "message"),
        [
            ([{"root": V3, "wieght": 1}], "has 'wieght', but can only have"),
            ([{"root": V3, "weight": 1}, {"root": V2}], "dataset 2: give every dataset a weight"),
            ([{"root": V3, "weight": -1}], "a weight above 0"),
            ([{"weight": 1}], "needs a `root`"),
            ([{"root": V3, "episodes": "0-2"}], "episodes must be a list"),
            ([{"root": V3, "episodes": [[0, 2]]}], "episodes must be whole numbers"),
            ([{"root": V3, "episodes": [True]}], "episodes must be whole numbers"),
            ([{"root": V3, "rename": {TOP: False}}], "take names, not False"),
            ([{"root": V3, "state": [["a"]]}], "take names"),
            ([{"root": V3, "episodes": [3]}], "lacks the episodes 3"),
            ([{"root": V3, "rename": {"front": "top"}}], "rename has 'front'"),
            ([{"root": V3, "rename": {WRIST: TOP}}], "two features .* one name"),
            ([{"root": V3}, {"root": V2, "rename": {"grid": None, WRIST: "grid"}}], "grid is image"),
            ([{"root": RLDS, "split": "val"}], "has the splits"),
            ([{"root": "nowhere"}], "nowhere does not exist"),
        ],
    )
    def test_a_wrong_file_is_refused(self, tmp_path, entries, message):
        with pytest.raises((ValueError, ShardError), match=message):
            make_loader(mixture(tmp_path, *entries))


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (V3, {"delta_timestamps": {"action": [0.05]}}, "multiples of 1/10 s"),
        (V3, {"delta_timestamps": {"actoin": [0]}}, "has 'actoin'"),
        (V3, {"resize": 224}, "a height and a width"),
        (V3, {"resize": {"top": (8, 8)}}, "the cameras are"),
        (V3, {"fps": 30}, "this has 10"),
        (V3, {"drop_n_last_frames": 11}, "no sample"),
        (V3, {"cache_dir": V3 / "cache"}, "lies in the source"),
        (RLDS, {"delta_timestamps": {"action": [0, 0.1]}}, "needs fps="),
    ],
)
def test_a_wrong_argument_is_refused(source, keywords, message):
    with pytest.raises(ValueError, match=message):
        make_loader(source, **keywords)


class TestCache:
    def test_a_source_is_converted_once_and_not_written_to(self, copy, tmp_path, capsys):
        before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
        for converts in (True, False):
            make_loader(copy, cache_dir=tmp_path / "cache")
            told = capsys.readouterr().err
            assert ("converting" in told) == converts
            assert f"lie in {tmp_path / 'cache'}" in told and " kB" in told
        assert before == {path: path.stat().st_mtime_ns for path in copy.rglob("*")}

    def test_a_change_that_keeps_size_and_time_is_noticed(self, tmp_path):
        (source := tmp_path / "source").mkdir()
        for value in (1, 2):
            np.savez(source / "a.npz", action=np.full((9, 2), value, np.float32), state=np.ones((9, 3)))
            os.utime(source / "a.npz", (1e9, 1e9))
            assert joined(make_loader(source))["action"].unique().tolist() == [value]

    def test_changed_sentences_are_noticed(self, copy):
        make_loader(copy)
        (copy / "meta/tasks.jsonl").write_text(
            (copy / "meta/tasks.jsonl").read_text().replace("pick", "lift")
        )
        assert joined(make_loader(copy, shuffle=False))["task"][0] == "lift"

    def test_a_repo_id_is_looked_up_in_lerobots_home(self, tmp_path, monkeypatch):
        shutil.copytree(V3, tmp_path / "me/toy")
        monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
        assert len(joined(make_loader("me/toy"))["index"]) == 26

    @pytest.mark.slow
    def test_one_process_converts_while_the_others_wait(self, copy):
        code = "import sys, playshards.lerobot as l; print(len(l.make_loader(sys.argv[1], 2)))"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        runs = [subprocess.Popen([sys.executable, "-c", code, copy], **pipes) for _ in range(2)]
        results = [run.communicate() for run in runs]
        assert [out for out, _ in results] == ["13\n"] * 2
        assert sum("playshards: converting" in told for _, told in results) == 1
