"""Fields that pass through as stored, and data that looks nothing like CALVIN's."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from playshards import (
    ShardError,
    ShardWriter,
    WindowDataset,
    WindowLoader,
    WindowStream,
    collate,
    process_actions,
)
from playshards import transforms as t
from tests.datasets import assert_same

RANDOM = np.random.default_rng(0)
CAMERA = "observation.images.top"
EXTRA = {
    "time/stamp": 1_700_000_000_000_000_001 + np.arange(20),
    "next.reward": RANDOM.normal(size=20),
    "done": np.arange(20) % 3 == 0,
    "idx": RANDOM.integers(1 << 16, size=(20, 3), dtype=np.uint16).view(
        "u2" if hasattr(torch, "uint16") else "i2"
    ),
    "segments": RANDOM.integers(9, size=(20, 5, 6, 2), dtype=np.int32),
}
FIELDS = EXTRA | {
    CAMERA: RANDOM.integers(256, size=(20, 7, 13, 3), dtype=np.uint8),
    "obs/pose": RANDOM.normal(size=(20, 2, 2)),
    "obs/grip": RANDOM.normal(size=20),
    "action": RANDOM.normal(size=(20, 2)),
}
SPACE = {"rgb_obs": [CAMERA], "state_obs": ["obs/pose", "obs/grip"], "actions": ["action"]}


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    ShardWriter(folder).add_episode(
        {name: np.asarray(rows[n]) for name, rows in FIELDS.items()} for n in range(20)
    )
    return lambda extra=tuple(EXTRA), **keywords: WindowDataset(
        folder, {**SPACE, "extra": extra}, min_window_size=3, max_window_size=5, **keywords
    )


@pytest.mark.parametrize("pad_with", ["repeat", "zeros"])
def test_extra_fields_come_as_stored(windows, pad_with):
    window = windows(pad_with=pad_with)[2, 3]
    for name, stored in EXTRA.items():
        expected = stored[[2, 3, 4, 4, 4]]
        expected[3:] *= pad_with == "repeat"
        assert_same(window["extra"][name], torch.from_numpy(expected))
    assert window["robot_obs"].shape == (5, 5)
    assert "extra" not in windows(extra=[])[0]


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize("decoded_bytes", [None, 1 << 20])
def test_the_loader_equals_the_stream(windows, shuffle, decoded_bytes):
    transforms = {CAMERA: t.RandomShiftsAug(1), "obs/grip": t.NormalizeMinMax()}
    stream = WindowStream(windows(transforms=transforms), shuffle, decoded_bytes=decoded_bytes)
    first = next(iter(WindowLoader(stream, 4)))
    assert np.array_equal(first["extra"]["segments"][:, 0], EXTRA["segments"][first["idx"]])
    assert_same(list(WindowLoader(stream, 4)), list(DataLoader(stream, 4, collate_fn=collate)))


def test_extra_fields_have_offsets_and_masks(windows):
    window = windows(offsets={"extra": [-1, 0], "done": [2]})[0]
    assert window["extra"]["time/stamp"].tolist() == EXTRA["time/stamp"][[0, 0]].tolist()
    assert window["mask"]["time/stamp"].tolist() == [False, True]
    assert window["extra"]["done"].tolist() == [False]


def test_a_field_in_two_groups_stays_as_stored_under_extra(windows):
    transforms = {"action": torch.neg, CAMERA: lambda x: x.zero_(), "next.reward": lambda x: x * 2}
    extra = ["action", CAMERA, "next.reward"]
    window = windows(extra, transforms=transforms, relative_actions=True)[0, 4]
    assert np.array_equal(window["extra"]["action"], FIELDS["action"][[0, 1, 2, 3, 3]])
    assert np.array_equal(window["extra"][CAMERA], FIELDS[CAMERA][[0, 1, 2, 3, 3]])
    assert np.array_equal(window["extra"]["next.reward"][:4], 2 * FIELDS["next.reward"][:4])
    plain = windows([CAMERA])[0, 4]
    plain["rgb_obs"][CAMERA].zero_()
    assert plain["extra"][CAMERA].any()


def test_an_unknown_extra_is_refused(windows):
    with pytest.raises(ShardError, match=r"no field 'reward'. It has: .*next\.reward"):
        windows(["reward"])


def test_an_extra_named_like_a_group_stays_as_stored(shards):
    obs_space = {"actions": ["rel_actions"], "extra": ["actions"]}
    dataset = WindowDataset(shards / "training", obs_space, transforms={"actions": t.NormalizeVector()})
    assert np.array_equal(dataset[0]["extra"]["actions"][0], dataset.split.read("actions", 5200))


def test_the_parts_of_an_action_are_joined(windows):
    folder, obs_space = windows().abs_datasets_dir, {"actions": ["action", "obs/grip"]}
    joined = torch.from_numpy(np.column_stack([FIELDS["action"], FIELDS["obs/grip"]])).float()
    expected = joined[[*range(18), 17, 17]]
    expected[18:, :2] = 0
    keywords = {"max_window_size": 20, "relative_actions": True}
    assert_same(WindowDataset(folder, obs_space, **keywords)[0, 18]["actions"], expected)
    assert_same(process_actions(FIELDS, obs_space, {"actions": lambda pair: -pair[0]})["actions"], -joined)
    scaled = WindowDataset(folder, obs_space, transforms={"actions": t.NormalizeMinMax()}, **keywords)
    assert scaled.transforms["actions"].max == pytest.approx(joined.amax(0))
    torch.testing.assert_close(scaled.transforms["actions"].inverse(scaled[0, 18]["actions"]), expected)
    for keyword in ({"transforms": {"obs/grip": abs}}, {"offsets": {"obs/grip": [0]}}):
        with pytest.raises(ValueError, match=r"parts of an action.*obs/grip"):
            WindowDataset(folder, obs_space, **keyword)
