"""Mixtures of datasets that differ in their joints, units, rates and cameras."""

import io
import json
import pickle
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from playshards import Mixture, WindowDataset, WindowLoader, convert
from playshards import transforms as t
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.format.exclusion_table import BLANK_CAMERA, Exclusion

JOINTS = ["pan", "lift", "grip"]
STATE = "observation.state"
TOP = "observation.images.top"
LENGTH = 20
NORMALISED = {"state_obs": t.NormalizeVector(), "actions": t.NormalizeVector()}


def motion(seed, episodes=3):
    """(episodes, LENGTH, 3). The joints swing around 0, 100 and 200, differently for each seed."""
    random = np.random.default_rng(seed)
    times = np.arange(LENGTH)[:, None] / 3 + random.uniform(0, 6, (episodes, 1, 3))
    return ([0, 100, 200] + random.uniform(-3, 3, 3) + random.uniform(5, 15, 3) * np.sin(times)).astype("f4")


def png(picture):
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "png")
    return {"bytes": file.getvalue(), "path": ""}


@pytest.fixture
def recorded(tmp_path):
    """Converts a LeRobot dataset whose action is the next state. It may have one camera."""

    def record(states, names=JOINTS, robot="arm", fps=10, camera=TOP, pictures=None):
        source = tmp_path / f"source-{len(list(tmp_path.iterdir()))}"
        (source / "meta").mkdir(parents=True)
        vector = {"dtype": "float32", "shape": [states.shape[2]], "names": names}
        features = {STATE: vector, "action": vector}
        if pictures is not None:
            features[camera] = {"dtype": "image", "shape": pictures.shape[2:]}
        info = {"codebase_version": "v2.1", "fps": fps, "robot_type": robot, "chunks_size": 1000}
        info |= {"features": features, "data_path": "{episode_index}.parquet"}
        (source / "meta/info.json").write_text(json.dumps(info))
        (source / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "go"}')
        episodes = [{"episode_index": n, "length": LENGTH, "tasks": ["go"]} for n in range(len(states))]
        (source / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, episodes)))
        for number, state in enumerate(states.astype("f4")):
            columns = {STATE: list(state), "action": list(actions_of(state))}
            if pictures is not None:
                columns[camera] = list(map(png, pictures[number]))
            pq.write_table(pa.table(columns), source / f"{number}.parquet")
        return convert(source, source.with_suffix(".shards"), jobs=1)[0].destination

    return record


def actions_of(states):
    return np.concatenate([states[..., 1:, :], states[..., -1:, :]], axis=-2)


def chunks(folder, transforms=None, **keywords):
    offsets = {"rgb_obs": [0], "state_obs": [0], "actions": range(4)}
    return WindowDataset(folder, offsets=offsets, transforms=transforms, **keywords)


def everything(mixture):
    return next(iter(WindowLoader(mixture, len(mixture), shuffle=None)))


def of_part(batch, name):
    """The places of a part's samples, in the order of its windows."""
    places = np.flatnonzero(np.array(batch["source"]) == name)
    return places[batch["idx"].numpy()[places].argsort()]


def real_actions(batch, *names):
    places = np.concatenate([of_part(batch, name) for name in names])
    return batch["actions"][places][batch["mask"]["actions"][places]].double().numpy()


@pytest.mark.parametrize("order", [[2, 1, 0], [1, 2, 0], [2, 0]])
@pytest.mark.parametrize("robot", ["arm", None])
def test_joints_meet_by_name(recorded, order, robot):
    other = recorded(motion(1)[..., order], [JOINTS[n] for n in order], robot)
    mixture = Mixture({"a": chunks(recorded(motion(0), robot=robot)), "b": chunks(other)}, width=4)
    assert [own.joints["actions"] for own in mixture.robots.values()] == [JOINTS]
    batch = everything(mixture)
    has = np.isin(range(4), order)
    states = np.pad(motion(1), [(0, 0), (0, 0), (0, 1)]) * has
    places = of_part(batch, "b")
    assert batch["robot_obs"][places, 0].tolist() == states.reshape(-1, 4).tolist()
    assert batch["actions"][places, 0].tolist() == actions_of(states).reshape(-1, 4).tolist()
    assert batch["field_mask"]["actions"][places].tolist() == [has.tolist()] * 60
    assert mixture[60]["robot_obs"][0].tolist() == states[0, 0].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_statistics_are_pooled_within_a_robot_and_kept_apart_between_robots(recorded, seed):
    random = np.random.default_rng(seed)
    order = random.permutation(3)
    weight = int(random.integers(1, 4))
    relative = t.Compose([t.RelativeToState(["pan", "lift"]), t.NormalizeVector()])
    transforms = {"state_obs": t.NormalizeMinMax(), "actions": relative}
    parts = {
        "a": chunks(recorded(motion(0)), transforms),
        "other": chunks(recorded(motion(2) / 50, robot="small"), transforms),
        "b": chunks(recorded(motion(1)[..., order], [JOINTS[n] for n in order]), transforms),
    }
    alone = parts["a"].transforms
    mixture = Mixture(parts, {"a": 1, "other": 1, "b": weight})
    assert {name: robot.parts for name, robot in mixture.robots.items()} == {
        "arm": ["a", "b"],
        "small": ["other"],
    }
    assert parts["a"].transforms is alone

    states = np.concatenate([motion(0), *[motion(1)] * weight]).astype(float)
    steps = [actions_of(states)[:, n:] - states[:, : LENGTH - n] * [1, 1, 0] for n in range(4)]
    values = np.concatenate(steps, axis=1).reshape(-1, 3)
    robot = mixture.robots["arm"]
    fitted = robot.transforms["actions"].transforms[1]
    assert np.array([fitted.mean, fitted.std]) == pytest.approx(
        np.array([values.mean(0), values.std(0)]), abs=1e-4
    )
    assert robot.transforms[STATE].max == states.max(axis=(0, 1)).tolist()
    measured = robot.measure("actions", ["q10"], after=[t.RelativeToState([0, 1])])
    assert measured["q10"] == pytest.approx(np.quantile(values, 0.1, axis=0), abs=1e-4)

    # The same parts without weights, so that one batch has every window once.
    batch = everything(Mixture(pickle.loads(pickle.dumps(mixture)).parts))
    for drawn in (real_actions(batch, "a", *["b"] * weight), real_actions(batch, "other")):
        assert np.array([drawn.mean(0), drawn.std(0)]) == pytest.approx(
            np.array([[0] * 3, [1] * 3]), abs=1e-4
        )
    predicted = batch["actions"][of_part(batch, "b")[5]]
    targets = robot.transforms["actions"].inverse(predicted, motion(1)[0, 5])
    assert targets.numpy() == pytest.approx(motion(1)[0, 6:10], abs=1e-4)


def test_a_joint_that_one_part_lacks_has_the_statistics_of_the_others(recorded):
    parts = {
        "narrow": chunks(recorded(motion(1)[..., [2, 0]], ["grip", "pan"]), NORMALISED),
        "wide": chunks(recorded(motion(0)), NORMALISED),
    }
    both = np.concatenate([motion(0), motion(1)]).mean(axis=(0, 1))
    expected = [both[0], motion(0)[..., 1].mean(), both[2]]
    assert Mixture(parts).robots["arm"].transforms[STATE].mean == pytest.approx(expected, abs=1e-3)
    unused = Mixture(parts, {"narrow": 1, "wide": 0}).robots["arm"].transforms[STATE]
    expected = [motion(1)[..., 0].mean(), motion(0)[..., 1].mean(), motion(1)[..., 2].mean()]
    assert unused.mean == pytest.approx(expected, abs=1e-3)


def test_which_parts_are_one_robot(recorded):
    def robots(*parts, **keywords):
        mixture = Mixture({name: chunks(part) for name, part in zip("abc", parts)}, **keywords)
        return {name: robot.parts for name, robot in mixture.robots.items()}

    arm = recorded(motion(0))
    renamed = recorded(motion(1), ["x", "y", "z"])
    assert robots(arm, renamed) == {"arm": ["a"], "arm (b)": ["b"]}
    assert robots(arm, renamed, robots={"b": "arm"}) == {"arm": ["a", "b"]}
    assert robots(arm, arm, robots={"b": "other"}) == {"arm": ["a"], "other": ["b"]}
    motors = ["motor_0", "motor_1", "motor_2"]
    unknown = [recorded(motion(seed), motors, "unknown") for seed in range(2)]
    assert robots(*unknown, unknown[0]) == {"a": ["a", "c"], "b": ["b"]}
    with pytest.raises(
        ValueError, match="do not meet: one has pan, lift, claw, and the other pan, lift, grip"
    ):
        robots(arm, recorded(motion(1), ["pan", "lift", "claw"]), robots={"b": "arm"})
    with pytest.raises(ValueError, match="robots has 'z'"):
        robots(arm, robots={"z": "arm"})


def test_transforms_that_would_give_one_pose_two_values_are_refused(recorded):
    first = recorded(motion(0))
    second = recorded(motion(1)[..., ::-1], JOINTS[::-1])
    fitted = chunks(first, NORMALISED)
    by_number = {"actions": t.RelativeToState([0, 1])}
    sliced = {"proprio_state": {"keep_indices": [[0, 2]]}}
    for a, b, message in (
        (fitted, chunks(second), "pan of their robot_obs is normalised differently"),
        (chunks(first, by_number), chunks(second, by_number), "pan of their actions is relative in only one"),
        (chunks(first, fitted.transforms), chunks(second, fitted.transforms), "lies in another column"),
        (chunks(first, **sliced), chunks(second, **sliced), "cannot meet by name"),
    ):
        with pytest.raises(ValueError, match=message):
            Mixture({"a": a, "b": b})
    borrowed = Mixture({"a": fitted, "b": chunks(recorded(motion(2)), fitted.transforms)})
    assert borrowed.parts["b"].transforms == borrowed.parts["a"].transforms == fitted.transforms


@pytest.mark.parametrize(
    ("scale", "shift"),
    [
        (np.pi / 180, 0),
        (1000, 0),
        (11.4, 2048),
        ([np.pi / 180, np.pi / 180, 1], 0),
        ([1, 1, 100], 0),
        (1, 180),
    ],
)
def test_one_robot_in_two_units_is_refused(recorded, scale, shift):
    parts = {"a": chunks(recorded(motion(0))), "b": chunks(recorded(motion(1) * scale + shift))}
    with pytest.raises(
        ValueError, match=r"'a' and 'b' .* different units: .* runs from .* Convert .* robots="
    ):
        Mixture(parts)
    assert list(Mixture(parts, robots={"b": "other"}).robots) == ["arm", "other"]


def test_the_ways_out_of_two_units(recorded):
    degrees = chunks(recorded(motion(0)), NORMALISED)
    converting = t.Compose([torch.rad2deg, t.NormalizeVector()])
    radians = chunks(recorded(np.radians(motion(1))), {STATE: converting, "action": converting})
    mean = Mixture({"a": degrees, "b": radians}).robots["arm"].transforms[STATE].mean
    assert mean == pytest.approx(np.concatenate([motion(0), motion(1)]).mean(axis=(0, 1)), abs=1e-3)
    elsewhere = chunks(recorded(motion(1) + 180), NORMALISED)
    assert list(Mixture({"a": degrees, "b": elsewhere}, robots={"a": "arm", "b": "arm"}).robots) == ["arm"]


def test_parked_joints_and_outliers_are_not_taken_for_other_units(recorded):
    parked = motion(1) * [1e-4, 1e-4, 1]
    wild = motion(2)
    wild[1, 5] = 1e5
    parts = {name: chunks(recorded(states)) for name, states in zip("abc", (motion(0), parked, wild))}
    assert list(Mixture(parts).robots) == ["arm"]


def test_unlike_rates_are_refused_unless_one_is_chosen(recorded):
    folders = {"a": recorded(motion(0), fps=30), "b": recorded(motion(1), fps=10)}
    parts = {name: chunks(folder) for name, folder in folders.items()}
    for fps in (None, 10):
        with pytest.raises(ValueError, match=r"""'a' has 30 Hz, 'b' has 10 Hz.*fps="own\""""):
            Mixture(parts, fps=fps)
    assert Mixture(parts, fps="own")[0]["actions"].tolist() == motion(0)[0, 1:5].tolist()
    slower = Mixture({name: chunks(folder, fps=10) for name, folder in folders.items()})
    assert slower[0]["actions"].tolist() == motion(0)[0, 1:11:3].tolist()
    with pytest.raises(ValueError, match="fps='all'"):
        Mixture(parts, fps="all")


def lit(side):
    return np.random.default_rng(0).integers(17, 256, (3, LENGTH, side, side, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "transforms", [None, {"rgb_obs": t.Compose([t.ScaleImageTensor(), t.Normalize(0.5, 0.5)])}]
)
@pytest.mark.parametrize("excluded", [False, True])
def test_a_camera_that_is_black_for_a_whole_episode_is_masked(recorded, transforms, excluded):
    pictures = lit(24)
    pictures[0, :7] = 0  # only a dark beginning
    pictures[1] //= 64
    folder = recorded(motion(1), pictures=pictures)
    if excluded:
        exclude(folder, [Exclusion(TOP, LENGTH, 2 * LENGTH - 1, BLANK_CAMERA)])
    parts = {"a": chunks(recorded(motion(0), pictures=lit(24)), transforms), "b": chunks(folder, transforms)}
    mixture = Mixture(parts)
    samples = 0
    for batch in WindowLoader(mixture, 16):
        blank = torch.tensor([name == "b" for name in batch["source"]]) & (batch["idx"] // LENGTH == 1)
        assert torch.equal(batch["field_mask"]["rgb_obs"][TOP], ~blank)
        assert torch.equal(batch["mask"][TOP][:, 0], ~blank)
        assert not batch["rgb_obs"][TOP][blank].any()
        samples += len(blank)
    assert samples == 120
    masks = [bool(mixture[60 + idx]["field_mask"]["rgb_obs"][TOP]) for idx in (0, 19, 20, 39, 40)]
    assert masks == [True, True, False, False, True]


def test_a_lit_frame_is_never_masked(recorded):
    pictures = np.zeros_like(lit(24))
    pictures[0, 2, 5, 5] = 255  # between the frames that are probed, and off the values that are glanced at
    batch = everything(Mixture(chunks(recorded(motion(0), pictures=pictures))))
    assert batch["field_mask"]["rgb_obs"][TOP][2]
    assert batch["rgb_obs"][TOP][2].max() == 255


def test_a_mixture_describes_itself(recorded):
    fixed = "observation.images.fixed"
    parts = {
        "kitchen": chunks(recorded(motion(0), pictures=lit(8))),
        "lab": chunks(recorded(motion(1, 1)[..., :2], ["x", "y"], "slider", 5, fixed, lit(8))),
    }
    with pytest.warns(
        UserWarning, match=f"'kitchen' gets black pictures.* for {fixed}.*`rename`.*'lab' gets"
    ):
        mixture = Mixture(parts, {"kitchen": 3, "lab": 1}, fps="own")
    lines = mixture.describe(1000).splitlines()
    assert [line.split() for line in lines[:3]] == [
        ["dataset", "share", "rate", "robot", "state", "action", "cameras", "times", "seen"],
        ["kitchen", "75.0%", "10", "Hz", "arm", "3", "3", TOP, "12.50"],
        ["lab", "25.0%", "5", "Hz", "slider", "2", "2", fixed, "12.50"],
    ]
    assert lines[-1].startswith(f"'lab' gets black pictures, and a false mask, for {TOP}.")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "black" not in Mixture(parts, rename={"lab": {fixed: TOP}}, fps="own").describe()
        assert "black" in Mixture(parts, cameras=[TOP, fixed], fps="own").describe()
