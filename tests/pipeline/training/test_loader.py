"""`make_loader`, without LeRobot. The expected values are those that LeRobot read from the same files."""

import itertools
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from playshards import ShardError, Split, convert
from playshards.lerobot import make_loader
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.format.exclusion_table import Exclusion
from tests.cameras import write_video
from tests.pipeline.training.arms import (
    DATA,
    RLDS,
    STATE,
    STEPS,
    TOP,
    V2,
    V3,
    WRIST,
    change_json,
    following,
    joined,
    mixture,
    poses,
    tag_quarter_turn,
    write_arm,
)
from tests.servers import Hub

ENDS = np.array([0, 7, 18, 26])


def change_info(folder, change):
    change_json(folder / "meta/info.json", change)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(V2, tmp_path / "copy")


@pytest.mark.parametrize("source", [V2, V3, "shards"], ids=["v2.1", "v3.0", "shards"])
def test_samples_are_lerobots(source, tmp_path):
    expected = np.load(DATA / ("lerobot-v2.1.npz" if source == V2 else "lerobot-v3.0.npz"))
    if source == "shards":
        convert(V3, source := tmp_path / "shards")
    deltas = {"action": [-0.1, 0, 0.3], TOP: [-0.2, 0], WRIST: [0], "next.done": [0, 0.1]}
    got = joined(make_loader(source, 5, deltas, seed=3))
    index = got["index"].numpy()
    assert sorted(index) == list(range(26)) != list(index)
    episode = expected["episode_index"][index]
    assert set(got) == {*expected, *(f"{key}_is_pad" for key in deltas), "seat"}
    assert got["task"] == expected["task"][index].tolist()
    assert got["seat"] == [f"seat {number}" for number in episode]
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
    sound = {"sound": {"dtype": "audio", "shape": [1], "names": None}}
    change_info(copy, lambda info: info["features"].update(sound))
    with pytest.raises(ShardError, match=r"`rename: .sound: null.`"):
        make_loader(copy)
    got = joined(make_loader(mixture(tmp_path, {"root": "copy", "rename": {"sound": None, TOP: None}})))
    assert WRIST in got and TOP not in got


def test_another_format_gets_lerobots_keys(tmp_path):
    convert(RLDS, tmp_path)
    split = Split(tmp_path / "train")
    got = joined(make_loader(RLDS, 8, {"action": [0, 0.2]}, fps=5, shuffle=False))
    lengths = np.diff(split.episodes).ravel()  # in RLDS, the last step has no action
    ids = np.delete(np.arange(22), split.episodes[:, 1])
    assert got["index"].tolist() == list(range(18))
    assert got["episode_index"].tolist() == np.repeat(range(4), lengths).tolist()
    assert got["frame_index"].tolist() == [n for length in lengths for n in range(length)]
    assert torch.allclose(got["timestamp"], got["frame_index"] / 5)
    assert np.array_equal(got[STATE], split.read("observation/state", ids).astype(np.float32))
    assert np.array_equal(got["action"][:, 0], split.read("action", ids))
    assert np.array_equal(
        got["observation.images.image"].movedim(1, -1), split.read("observation/image", ids)
    )
    sentences = split.annotations()
    for (first, last), text in zip(sentences.ranges, sentences.texts):
        assert set(np.array(got["task"])[(first <= ids) & (ids <= last)]) == {text}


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


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (V3, {"delta_timestamps": {"action": [0.05]}}, "multiples of 1/10 s"),
        (V3, {"delta_timestamps": {"actoin": [0]}}, "has 'actoin'"),
        (V3, {"resize": 224}, "a height and a width"),
        (V3, {"resize": {"top": (8, 8)}}, "the cameras are"),
        (V3, {"fps": 0}, "above 0"),
        (V3, {"normalization": "mean"}, "can only be MEAN_STD"),
        (V3, {"drop_n_last_frames": 11}, "no sample"),
        (V3, {"cache_dir": V3 / "cache"}, "lies in the source"),
        (RLDS, {"delta_timestamps": {"action": [0, 0.1]}}, "needs fps="),
    ],
)
def test_a_wrong_argument_is_refused(source, keywords, message):
    with pytest.raises(ValueError, match=message):
        make_loader(source, **keywords)


def test_a_repo_id_is_looked_up_in_lerobots_home(tmp_path, monkeypatch):
    shutil.copytree(V3, tmp_path / "me/toy")
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    assert len(joined(make_loader("me/toy"))["index"]) == 26


def test_only_the_chosen_episodes_are_converted_and_need_to_be_whole(tmp_path):
    source = write_arm(tmp_path / "arm")
    (source / f"{TOP}_2.mp4").write_bytes(b"cut short")
    loader = make_loader(source, episodes=[1], shuffle=False)
    assert joined(loader)["index"].tolist() == list(range(STEPS, 2 * STEPS))
    assert len(loader.dataset.split.episodes) == 1


@pytest.mark.slow
def test_only_the_chosen_episodes_are_fetched_from_the_hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    code = "from playshards.lerobot import make_loader as m; assert len(m('lab/toy', 1, episodes=[1])) == 11"
    with Hub({"main": V2}) as hub:
        subprocess.run([sys.executable, "-c", code], env=hub.environment(tmp_path), check=True)
    of_episodes = [Path(name).stem for name in hub.fetched if not name.startswith("meta/")]
    assert of_episodes == ["episode_000001"] * 2  # its rows and its video


def test_chosen_episodes_of_another_format_have_the_same_labels_whatever_the_cache_holds(tmp_path):
    def labels():
        got = joined(make_loader(RLDS, episodes=[2], shuffle=False, cache_dir=tmp_path))
        return got["episode_index"].tolist(), got["index"].tolist(), got["action"].tolist()

    first = labels()
    whole = joined(make_loader(RLDS, shuffle=False, cache_dir=tmp_path))
    assert labels() == first
    assert first[2] == whole["action"][whole["episode_index"] == 2].tolist()


def test_batches_can_hold_arrays_and_go_through_a_function():
    loader = make_loader(V3, 26, shuffle=False, numpy=True, on_batch=lambda batch: batch["action"])
    (actions,) = loader
    assert type(actions) is np.ndarray and np.array_equal(
        actions, np.load(DATA / "lerobot-v3.0.npz")["action"]
    )


def test_a_loader_can_be_pickled():
    loader = make_loader(V3, 4)
    assert joined(pickle.loads(pickle.dumps(loader)))["index"].tolist() == joined(loader)["index"].tolist()


class TestKeys:
    def test_the_fields_that_convert_was_told_are_followed(self, tmp_path, command):
        def columns(episode):
            more = {
                "action.delta": np.full((STEPS, 2), -5, "f4"),
                "observation.speed": poses(episode) * 0 + 7,
            }
            return following(episode) | more

        flags = ["--action=action.delta", f"--state={STATE},observation.speed", "--cameras=none"]
        command("convert", write_arm(tmp_path / "arm", columns), tmp_path / "shards", *flags)
        loader = make_loader(tmp_path / "shards", shuffle=False)
        got = joined(loader)
        assert got["action"].unique(dim=0).tolist() == [[-5, -5]]
        assert np.array_equal(got[STATE][:STEPS], np.c_[poses(0), np.full((STEPS, 3), 7)])
        assert TOP not in got and not loader.meta.camera_keys
        assert loader.meta.stats["action"]["mean"].tolist() == [-5, -5]

    def test_an_action_in_parts_is_joined_as_the_refusal_advises(self, tmp_path):
        def columns(episode):
            return {
                STATE: poses(episode),
                "action.arm": poses(episode) + 1,
                "action.hand": poses(episode)[:, 0],
            }

        source = write_arm(tmp_path / "arm", columns, camera=None)
        with pytest.raises(ShardError, match=r"`action: \[FIELD"):
            make_loader(source)
        file = mixture(tmp_path, {"root": "arm", "action": ["action.arm", "action.hand"]})
        got = joined(make_loader(file, shuffle=False))
        assert np.array_equal(got["action"][:STEPS], np.c_[poses(0) + 1, poses(0)[:, 0]])

    @pytest.fixture
    def openpi(self, tmp_path):
        def columns(episode):
            return {"state": poses(episode), "actions": poses(episode) + 1}

        return write_arm(tmp_path / "openpi", columns, camera="image")

    @pytest.mark.parametrize("asked", ["actions", "action"])
    def test_openpis_keys_come_beside_the_usual_ones(self, openpi, asked):
        loader = make_loader(openpi, 4, {asked: [0, 0.1]}, shuffle=False)
        batch = next(iter(loader))
        assert np.array_equal(batch["actions"][:, 1], poses(0)[1:5] + 1)
        for own, usual in (("actions", "action"), ("state", STATE), ("image", "observation.images.image")):
            assert torch.equal(batch[own], batch[usual])
        assert torch.equal(batch["actions_is_pad"], batch["action_is_pad"])
        assert loader.meta.stats["action"] is loader.meta.stats["actions"]

    @pytest.mark.parametrize("said", [{}, {"action": ["actions"]}], ids=["unsaid", "said"])
    def test_openpis_keys_meet_the_usual_ones_in_a_mixture(self, openpi, tmp_path, said):
        write_arm(tmp_path / "arm")
        got = joined(
            make_loader(mixture(tmp_path, {"root": "arm"}, {"root": "openpi", **said}), shuffle=False)
        )
        own = (got["dataset_index"] == 1) & (got["episode_index"] == 3)
        assert np.array_equal(got["action"][own], poses(0) + 1)
        assert np.array_equal(got[STATE][own], poses(0))
        assert not {"actions", "state"} & set(got)


class TestRate:
    def test_none_is_guessed(self):
        loader = make_loader(RLDS)
        assert loader.meta.fps is None
        assert "timestamp" not in joined(loader)

    def test_the_one_that_convert_was_told_counts(self, tmp_path):
        convert(RLDS, tmp_path, fps=4)
        got = joined(make_loader(tmp_path, 4, {"action": [0, 0.25]}))
        assert torch.equal(got["timestamp"], got["frame_index"] / 4)

    def test_another_one_gives_its_steps(self, tmp_path):
        source = write_arm(tmp_path / "arm", fps=30, camera=None)
        loader = make_loader(source, 4, {"action": [0, 0.1]}, fps=10, shuffle=False, drop_n_last_frames=1)
        got = joined(loader)
        frames = got["frame_index"][got["episode_index"] == 0]
        assert loader.meta.fps == 10 and frames.max() < STEPS - 3
        assert np.array_equal(
            got["action"][: len(frames)], poses(0)[frames.numpy()[:, None] + np.array([0, 3])] + 0.5
        )


def test_deltas_are_padded_with_rest(shards):
    got = joined(make_loader(shards, 64, {"action": [0, 1, 2]}, fps=1, episodes=[0], resize=(8, 8)))
    padding = got["action"][got["action_is_pad"]]
    assert len(padding) == 3 and not padding[:, :-1].any()


def test_a_rotation_tag_is_ignored_as_in_lerobot(tmp_path):
    source = write_arm(tmp_path / "arm", episodes=1)
    tag_quarter_turn(source / f"{TOP}_0.mp4")
    for resize, scale in ((None, 1), ("16x24", 2)):
        loader = make_loader(source, resize=resize)
        picture = next(iter(loader))[TOP][0, 0]
        assert picture.shape == loader.meta.features[TOP]["shape"][:2] == (32 // scale, 48 // scale)
        assert loader.dataset.split.fields[TOP].shape == (48, 32, 3)
        assert picture[: 6 // scale, : 14 // scale].min() > 170


@pytest.mark.parametrize("full_range", [False, True])
def test_av1_in_full_range_is_named(tmp_path, capsys, full_range):
    source = write_arm(tmp_path / "arm", episodes=1)
    frames = np.full((STEPS, 64, 64, 3), 90, np.uint8)
    write_video(source / f"{TOP}_0.mp4", frames, "libsvtav1", rate=10, color_range=1 + full_range)
    make_loader(source)
    assert ("LeRobot's own decoder takes it for limited range" in capsys.readouterr().err) == full_range


@pytest.mark.parametrize("seed", range(4))
def test_no_sample_or_statistic_has_an_excluded_frame(tmp_path, seed):
    random = np.random.default_rng(seed)
    bad = {key: random.random(3 * STEPS) < 0.04 for key in ("action", STATE)}

    def columns(episode):
        arrays = following(episode)
        for key, values in arrays.items():
            values[bad[key].reshape(3, STEPS)[episode]] = random.choice([1e5, np.nan])
        return arrays

    convert(write_arm(tmp_path / "arm", columns, camera=None), tmp_path / "shards")
    exclusions = [Exclusion(key, n, n) for key in bad for n in np.flatnonzero(bad[key]).tolist()]
    exclude(tmp_path / "shards/train", exclusions)
    episodes = random.permutation(3)[:2].tolist()
    offsets = {"action": np.arange(4), STATE: np.array([-1, 0])}
    deltas = {key: steps / 10 for key, steps in offsets.items()}
    loader = make_loader(tmp_path / "shards", 8, deltas, episodes=episodes, shuffle=bool(seed % 2))
    got = joined(loader)

    def is_clean(index):
        first = index - index % STEPS
        return not any(
            bad[key][(index + own).clip(first, first + STEPS - 1)].any() for key, own in offsets.items()
        )

    assert sorted(got["index"].tolist()) == [
        n for n in range(3 * STEPS) if n // STEPS in episodes and is_clean(n)
    ]
    for key in offsets:
        real = got[key][~got[f"{key}_is_pad"]].double()
        assert np.allclose(loader.meta.stats[key]["mean"], real.mean(0), atol=1e-4)
        assert np.allclose(loader.meta.stats[key]["max"], real.amax(0))


def test_a_fault_in_a_field_that_makes_no_key_costs_no_sample(shards, tmp_path):
    folder = shutil.copytree(shards / "training", tmp_path / "training")
    count = len(make_loader(folder, 1))
    exclude(folder, [Exclusion("scene_obs", *Split(folder).episodes[0].tolist())])
    assert len(make_loader(folder, 1)) == count


@pytest.mark.parametrize("name", ["lerobot", "rlds", "mixture"])
def test_a_state_of_version_1_resumes_with_each_remaining_sample_once(tmp_path, name):
    frozen = json.loads(Path(__file__).with_name("states_of_version_1.json").read_text())[name]
    source, keywords = {
        "lerobot": (V3, {"drop_n_last_frames": 1, "resize": "16x16"}),
        "rlds": (RLDS, {"fps": 10}),
        "mixture": (mixture(tmp_path, {"root": V3}, {"root": V2, "episodes": [0, 2]}), {}),
    }[name]
    state = frozen["state"]
    indices = []
    for batches in (1, None):  # the state that it saves in between must resume too
        loader = make_loader(
            source, 4, {"action": [0, 0.1]}, seed=5, cache_dir=tmp_path / "cache", **keywords
        )
        loader.load_state_dict(state)
        indices += joined(itertools.islice(loader, batches))["index"].tolist()
        state = json.loads(json.dumps(loader.state_dict()))
    without_action = loader.dataset.split.episodes[:, 1] if name == "rlds" else ()
    assert sorted(indices) == [index for index in frozen["remaining"] if index not in without_action]
