"""A mixture's file, through `make_loader`."""

import itertools
import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from playshards import ShardError, Split, convert
from playshards.lerobot import make_loader
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.format.exclusion_table import BLANK_CAMERA, Exclusion
from tests.pipeline.training.arms import (
    DATA,
    JOINTS,
    RLDS,
    STATE,
    STEPS,
    TOP,
    V2,
    V3,
    WRIST,
    following,
    joined,
    mixture,
    poses,
    write_arm,
)


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    """Three datasets of one arm, and one of a wider robot that moves a hundred times less."""
    folder = tmp_path_factory.mktemp("arms")
    write_arm(folder / "a")
    write_arm(folder / "fast", fps=30, camera=None)
    write_arm(
        folder / "reversed",
        lambda episode: {key: values[:, ::-1] for key, values in following(episode + 7).items()},
        names=JOINTS[::-1],
        camera=None,
    )
    names = ["gripper", *"abcd"]
    write_arm(
        folder / "wide", partial(following, width=5, scale=0.01), names=names, robot="wide", camera=None
    )
    return folder


def test_sizes_and_widths_meet(shards, tmp_path):
    split = Split(shards / "training")
    rename = {"rgb_static": TOP, "rgb_gripper": None, "rgb_tactile": None}
    rename = {old: new for old, new in rename.items() if old in split.fields}
    arm = {"root": shards, "weight": 3, "episodes": [1], "rename": rename, "fps": 10}
    got = joined(make_loader(mixture(tmp_path, {"root": V3, "weight": 1}, arm), 16, {"action": [0, 0.1]}))
    toy = np.load(DATA / "lerobot-v3.0.npz")
    of_toy = got["dataset_index"] == 0
    assert abs(of_toy.float().mean() - 0.25) < 0.02
    assert got[TOP].shape[1:] == (3, 64, 64) and got[TOP].dtype == got[WRIST].dtype == torch.uint8
    assert torch.equal(got[f"{WRIST}_padding_mask"], of_toy) and not got[WRIST][~of_toy].any()
    padded = np.pad(toy["action"], [(0, 0), (0, 5)])
    assert np.array_equal(got["action"][of_toy, 0], padded[got["index"][of_toy]])
    assert set(got["episode_index"][~of_toy].tolist()) == {3 + 1}
    assert torch.allclose(got["timestamp"], got["frame_index"] / 10)
    assert [bool(seat) for seat in got["seat"]] == of_toy.tolist()


def test_one_robots_joints_meet_by_name_and_share_weighted_statistics(arms):
    loader = make_loader(mixture(arms, {"root": "a", "weight": 1}, {"root": "reversed", "weight": 3}))
    got = joined(loader)
    episodes = got["episode_index"] + 4 * got["dataset_index"]
    expected = np.stack([poses(episode) for episode in range(10)])[episodes, got["frame_index"]]
    assert np.array_equal(got[STATE], expected)
    drawn = np.concatenate([poses(episode) for episode in (0, 1, 2, *[7, 8, 9] * 3)])
    assert np.allclose(loader.meta.stats[STATE]["mean"], drawn.mean(0), atol=1e-4)
    assert list(loader.meta.robot_stats) == ["arm"]


def normalised(values, stats, mode):
    if mode == "MEAN_STD":
        return (values.numpy() - stats["mean"]) / stats["std"]
    low, high = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99")}[mode]
    return 2 * (values.numpy() - stats[low]) / (stats[high] - stats[low]) - 1


@pytest.mark.parametrize("mode", ["MEAN_STD", "MIN_MAX", "QUANTILES"])
@pytest.mark.parametrize("order", [("a", "wide"), ("wide", "a")], ids="+".join)
@pytest.mark.parametrize("relative", [False, True], ids=["absolute", "relative"])
def test_the_first_robots_normaliser_gives_each_robot_its_own_values(arms, order, mode, relative):
    def load(source):
        keywords = {"shuffle": False, "normalization": mode, "use_relative_actions": relative}
        loader = make_loader(source, 32, {"action": [0, 0.1, 0.2]}, **keywords)
        got = joined(loader)
        targets = got["action"]
        if relative:  # as LeRobot's processor does it, with the first robot's names
            names = loader.meta.features["action"]["names"]
            moved = torch.tensor([name != "gripper" for name in names])
            targets = targets - got[STATE][:, None] * moved
        stats = loader.meta.stats
        return got, normalised(targets, stats["action"], mode), normalised(got[STATE], stats[STATE], mode)

    got, *mixed = load(mixture(arms, *({"root": name} for name in order)))
    for number, name in enumerate(order):
        alone, *expected = load(arms / name)
        own = (got["dataset_index"] == number).numpy()
        for values, wanted in zip(mixed, expected):
            width = wanted.shape[-1]
            assert np.allclose(values[own][..., :width], wanted, atol=0.06)
            assert np.allclose(values[own][..., width:], 0, atol=1e-3)
        if number == 0:
            assert torch.allclose(
                got["action"][own][..., : alone["action"].shape[-1]], alone["action"], atol=1e-5
            )


def test_a_joint_that_the_first_robot_never_moves_still_carries_the_others(arms, tmp_path):
    def columns(episode):
        return {key: values * np.float32([1, 0, 1]) + 200 for key, values in following(episode).items()}

    write_arm(tmp_path / "stiff", columns, camera=None, robot="stiff")
    loader = make_loader(mixture(tmp_path, {"root": "stiff"}, {"root": arms / "wide"}))
    got = joined(loader)
    values = normalised(got["action"], loader.meta.stats["action"], "MEAN_STD")
    assert np.allclose(values[got["dataset_index"] == 1].std(0), 1, atol=0.01)
    assert not values[got["dataset_index"] == 0, 1].any()


def test_one_robot_in_two_units_is_refused_until_they_are_kept_apart(arms, tmp_path):
    write_arm(tmp_path / "radians", partial(following, scale=np.float32(np.pi / 180)), camera=None)
    with pytest.raises(ValueError, match="`robot:`"):
        make_loader(mixture(tmp_path, {"root": arms / "a"}, {"root": "radians"}))
    loader = make_loader(mixture(tmp_path, {"root": arms / "a"}, {"root": "radians", "robot": "other"}))
    assert list(loader.meta.robot_stats) == ["arm", "other"]


class TestRates:
    def steps_apart(self, file, seconds):
        """For each dataset, how many stored frames lie between the two actions of a chunk."""
        got = joined(make_loader(file, 32, {"action": [0, seconds]}, shuffle=False))
        found = []
        for number in range(2):
            first = (got["dataset_index"] == number).nonzero()[0, 0]
            found.append(int(abs(poses(0) + 0.5 - got["action"][first, 1].numpy()).sum(1).argmin()))
        return found

    def test_unlike_ones_need_a_word(self, arms):
        with pytest.raises(ValueError, match="own"):
            make_loader(mixture(arms, {"root": "a"}, {"root": "fast"}))

    @pytest.mark.parametrize(("fps", "expected"), [(10, [2, 6]), (5, [2, 6]), (30, [2, 6]), ("own", [2, 2])])
    def test_seconds_are_seconds_unless_each_keeps_its_own(self, arms, fps, expected):
        assert self.steps_apart(mixture(arms, {"root": "a"}, {"root": "fast"}, fps=fps), 0.2) == expected

    def test_an_entry_can_have_a_rate_of_its_own(self, arms):
        assert self.steps_apart(
            mixture(arms, {"root": "a"}, {"root": "fast", "fps": 15}, fps="own"), 0.1
        ) == [1, 2]

    @pytest.mark.parametrize("top", [{}, {"fps": 10}])
    def test_an_unknown_one_is_not_guessed(self, arms, top):
        with pytest.raises(ValueError, match="rate"):
            make_loader(mixture(arms, {"root": "a"}, {"root": RLDS}, **top))

    def test_deltas_keep_their_path(self, arms, tmp_path):
        (tmp_path / "deltas").mkdir()
        np.savez(tmp_path / "deltas/a.npz", action=np.ones((20, 3), "f4"), state=np.ones((20, 2), "f4"))
        entry = {"root": "deltas", "fps": 20, "relative_actions": True}
        got = joined(make_loader(mixture(tmp_path, entry, fps=10), shuffle=False))
        assert got["action"][0].tolist() == [2, 2, 1]  # the gripper holds


def test_a_camera_under_two_names_is_told(arms, tmp_path, capsys):
    write_arm(tmp_path / "other", camera="observation.images.fixed")
    make_loader(mixture(tmp_path, {"root": arms / "a"}, {"root": "other"}))
    told = capsys.readouterr().err
    assert "black" in told and "rename" in told


def test_a_camera_is_masked_in_the_episodes_in_which_it_is_black(arms, tmp_path):
    (tmp_path / "dark").mkdir()
    for episode in range(3):
        pictures = np.random.default_rng(0).integers(0, 256, (STEPS, 32, 48, 3), np.uint8) * (episode != 1)
        np.savez(
            tmp_path / f"dark/{episode}a.npz", image=pictures, state=poses(episode), action=poses(episode) + 1
        )
    convert(tmp_path / "dark", tmp_path / "shards")
    file = mixture(tmp_path, {"root": arms / "a"}, {"root": "shards", "fps": 10, "rename": {"image": TOP}})
    for _ in ("as converted", "after check has excluded it"):
        got = joined(make_loader(file))
        assert len(got["index"]) == 6 * STEPS
        assert torch.equal(got[f"{TOP}_padding_mask"], got["episode_index"] != 3 + 1)
        split = next((tmp_path / "shards").glob("**/manifest.json")).parent
        exclude(split, [Exclusion("image", *Split(split).episodes[1].tolist(), BLANK_CAMERA)])


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_sample_of_weight_0_never_comes(tmp_path, shuffle):
    keep = np.arange(STEPS) % 3 > 0
    write_arm(tmp_path / "arm", lambda episode: following(episode) | {"keep": keep}, 1, camera=None)
    loader = make_loader(mixture(tmp_path, {"root": "arm", "weights": "keep"}), shuffle=shuffle)
    assert sorted(joined(loader)["index"].tolist()) == np.flatnonzero(keep).tolist()
    assert np.allclose(loader.meta.stats[STATE]["mean"], poses(0)[keep].mean(0), atol=1e-4)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"a": 1, "wide": 1}, {"wide": 1, "a": 3}),
        ({"a": 1, "wide": 1}, {"reversed": 1, "a": 1}),
        ({"a": 1}, {"wide": 1, "a": 1}),
        ({"wide": 2, "a": 1}, {"a": 1}),
    ],
    ids=["weights and order", "exchanged", "added", "removed"],
)
def test_a_dataset_goes_on_where_it_was(arms, before, after):
    state = None
    seen = []
    for weights, batches in ((before, 5), (after, 100)):
        loader = make_loader(mixture(arms, *({"root": name, "weight": w} for name, w in weights.items())), 8)
        if state:
            loader.load_state_dict(state)
        got = joined(itertools.islice(itertools.chain(loader, loader, loader), batches))
        number = list(weights).index("a")
        own = got.get("dataset_index", 0 * got["index"]) == number
        seen += (got["index"][own] - 3 * STEPS * number).tolist()
        state = json.loads(json.dumps(loader.state_dict()))
    assert Counter(seen[: 3 * STEPS]) == Counter(range(3 * STEPS))


def test_one_folder_can_be_listed_twice(arms):
    file = mixture(arms, {"root": "a", "episodes": [0]}, {"root": "a", "episodes": [2]})
    assert set(joined(make_loader(file))["episode_index"].tolist()) == {0, 3 + 2}


def test_info_prints_the_table_that_a_run_begins_with(arms, command, capsys):
    file = mixture(arms, {"root": "a", "weight": 3}, {"root": "wide", "weight": 1})
    make_loader(file)
    told = capsys.readouterr().err
    table = command("info", file).splitlines()
    described = json.loads(command("info", file, "--json"))
    assert "75.0%" in table[1] and all(line in told for line in table)
    assert [(own["robot"], own["share"]) for own in described["datasets"]] == [("arm", 0.75), ("wide", 0.25)]


def test_numbers_are_read_as_they_are_typed(tmp_path):
    write_arm(tmp_path / "no", episodes=12, camera=None)
    (tmp_path / "mix.yaml").write_text(
        "datasets:\n- root: no\n  weight: 1e-1\n  episodes: [000003, 000010, 08]"
    )
    assert set(joined(make_loader(tmp_path / "mix.yaml"))["episode_index"].tolist()) == {3, 10, 8}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"datasets:\n- root: a\n  rename: {{{TOP}: None}}", "YAML's word is null"),
        ("datasets:\n- root: a\n  root: b", "duplicate key"),
        ("fps: fast\ndatasets:\n- root: a", "a number above 0, or `own`"),
        ("rate: 5\ndatasets:\n- root: a", "beside it only `fps:`"),
        ("", "must hold `datasets:`"),
    ],
)
def test_wrong_yaml_is_refused(tmp_path, text, message):
    (tmp_path / "mix.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_loader(tmp_path / "mix.yaml")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"root": V3, "wieght": 1}], "has 'wieght', but can only have"),
        ([{"root": V3, "weight": 1}, {"root": V2}], "dataset 2: give every dataset a weight"),
        ([{"root": V3, "weight": -1}], "a weight above 0"),
        ([{"root": V3, "weights": 2}], "weights must be text"),
        ([{"weight": 1}], "needs a `root`"),
        ([{"root": V3, "episodes": "0-2"}], "episodes must be a list"),
        ([{"root": V3, "episodes": [[0, 2]]}], "episodes must be whole numbers"),
        ([{"root": V3, "episodes": [True]}], "episodes must be whole numbers"),
        ([{"root": V3, "episodes": []}], "no episode of"),
        ([{"root": V3, "fps": 0}], "fps must be above 0"),
        ([{"root": V3, "rename": {TOP: False}}], "take names, not False"),
        ([{"root": V3, "state": [["a"]]}], "take names"),
        ([{"root": V3, "episodes": [3]}], "episodes? 3"),
        ([{"root": V3, "rename": {"front": "top"}}], "rename has 'front'"),
        ([{"root": V3, "rename": {WRIST: TOP}}], "two features .* one name"),
        ([{"root": V3}, {"root": V2, "rename": {"grid": None, WRIST: "grid"}}], "grid is image"),
        ([{"root": RLDS, "split": "val"}], "has the splits"),
        ([{"root": "nowhere"}], "nowhere does not exist"),
    ],
)
def test_a_wrong_entry_is_refused(tmp_path, entries, message):
    with pytest.raises((ValueError, ShardError), match=message):
        make_loader(mixture(tmp_path, *entries))
