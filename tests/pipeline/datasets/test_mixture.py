import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from playshards import Mixture, ShardWriter, WindowDataset, WindowLoader, WindowStream
from playshards.pipeline.batching.collation import separated
from playshards.transforms import Resize
from tests.datasets import OBS_SPACE, assert_same
from tests.pipeline.reading.test_decoded import on_device

SIZES = {"min_window_size": 3, "max_window_size": 5, "validation": True}  # sizes that follow from the index
ARM_SPACE = {"rgb_obs": ["top"], "state_obs": ["joints"], "actions": ["action"]}
RENAME = {"arm": {"top": "rgb_static"}}
STREAMS = [
    {"shuffle": "global"},
    {"shuffle": "streaming"},
    {"shuffle": None},
    {"shuffle": "auto"},
    {"shuffle": "auto", "decoded_bytes": 20_000},
    {"shuffle": "streaming", "decoded_bytes": 90_000},
    {"shuffle": "global", "decoded_bytes": 60_000},
]


@pytest.fixture(scope="module")
def arm_shards(tmp_path_factory):
    """Another robot: one camera, 4 joints and 9 actions."""
    folder, random = tmp_path_factory.mktemp("arm") / "training", np.random.default_rng(0)
    writer = ShardWriter(folder)
    for length in (30, 12, 25):
        top = random.integers(256, size=(length, 8, 10, 3), dtype=np.uint8)
        writer.add_episode(
            {"top": image, "joints": random.random(4), "action": random.random(9)} for image in top
        )
    return folder


@pytest.fixture
def parts(short_shards, arm_shards):
    return {
        "calvin": WindowDataset(short_shards, OBS_SPACE, key="lang", **SIZES),
        "arm": WindowDataset(arm_shards, ARM_SPACE, **SIZES),
    }


def samples(batches):
    return [window for batch in batches for window in separated(batch)]


def draws(batches):
    return Counter((s["source"], s["idx"], s["is_repeat"]) for s in samples(batches))


def check_sample(sample, parts):
    own, mask = parts[sample["source"]][sample["idx"]], sample["field_mask"]
    for name, width in (("robot_obs", 15), ("actions", 9), ("lang", 6)):
        real = own[name].shape[-1]
        assert sample[name].shape[-1] == width
        assert torch.equal(sample[name][..., :real], own[name])
        assert not sample[name][..., real:].any()
        assert mask[name].tolist() == [True] * real + [False] * (width - real)
    images = {"rgb_static" if name == "top" else name: value for name, value in own["rgb_obs"].items()}
    for group, present in (("rgb_obs", images), ("depth_obs", own["depth_obs"])):
        for name, frames in sample[group].items():
            assert bool(mask[group][name]) == (name in present)
            assert torch.equal(frames, present.get(name, torch.zeros_like(frames)))
    assert sample["lang_text"] == own.get("lang_text", "")
    assert sample["window_size"] == own["window_size"]


@pytest.mark.slow
@pytest.mark.parametrize("keywords", STREAMS)
def test_each_window_comes_once_padded_and_masked(parts, keywords):
    stream = WindowStream(Mixture(parts, rename=RENAME), **keywords)
    batches = list(WindowLoader(stream, 8, threads=3))
    assert draws(batches) == {(name, idx, False): 1 for name in parts for idx in range(len(parts[name]))}
    for sample in samples(batches):
        check_sample(sample, parts)
    assert_same(list(DataLoader(stream, 8)), batches)
    assert_same(list(on_device(WindowLoader(stream, 8))), batches)


def test_a_batch_from_one_part_has_the_keys_of_all(parts):
    mixture = Mixture(parts, {"calvin": 0, "arm": 1}, rename=RENAME)
    batch = next(iter(WindowLoader(WindowStream(mixture), 4)))
    assert batch["source"] == ["arm"] * 4
    assert batch["rgb_obs"]["rgb_gripper"].shape == (4, 5, 3, 5, 5)
    assert batch["state_info"]["scene_obs"].shape == (4, 5, 24)
    check_sample(mixture[0], parts)
    check_sample(mixture[-1], parts)


def test_parts_keep_their_own_transforms(short_shards, arm_shards):
    parts = {
        "calvin": WindowDataset(
            short_shards, OBS_SPACE, key="lang", transforms={"rgb_static": Resize([5, 5])}, **SIZES
        ),
        "arm": WindowDataset(arm_shards, ARM_SPACE, transforms={"top": lambda x: x[..., :5, :5]}, **SIZES),
    }
    for sample in samples(WindowLoader(WindowStream(Mixture(parts, rename=RENAME)), 16)):
        check_sample(sample, parts)


@pytest.mark.slow
@pytest.mark.parametrize("keywords", STREAMS)
def test_weights_hold_and_other_ranks_carry_on(parts, keywords):
    mixture = Mixture(parts, {"calvin": 1, "arm": 4}, rename=RENAME)

    def job(ranks, state=None):
        loaders = [
            WindowLoader(WindowStream(mixture, rank=r, world_size=ranks, **keywords), 5) for r in range(ranks)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loaders

    whole = list(job(1)[0])
    assert Counter(name for batch in whole for name in batch["source"]) == mixture.draws
    assert abs(mixture.draws["arm"] - 0.8 * len(mixture)) < 1
    first = job(2)
    before = [batch for loader in first for batch in islice(loader, 3)]
    assert_same(list(job(2, first[0].state_dict())[1]), list(job(2)[1])[3:])
    after = [batch for loader in job(3, first[0].state_dict()) for batch in loader]
    for name, part in parts.items():
        idx = [sample["idx"] for sample in samples(before + after) if sample["source"] == name]
        assert abs(len(idx) - mixture.draws[name]) < 3  # the ranks end together
        if keywords["shuffle"]:
            assert np.ptp(np.bincount(idx, minlength=len(part))) <= 1


@pytest.mark.slow
def test_dataloader_workers(parts):
    stream = pickle.loads(
        pickle.dumps(WindowStream(Mixture(parts), "streaming", decoded_bytes=200_000, batch_size=8))
    )
    loader = DataLoader(stream, 8, num_workers=2)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert draws(batches) == draws(WindowLoader(WindowStream(Mixture(parts))))


def test_a_state_names_the_part_that_changed(parts, arm_shards):
    state = WindowLoader(WindowStream(Mixture(parts))).state_dict()
    parts["arm"] = WindowDataset(arm_shards, ARM_SPACE, **SIZES, pad_with="zeros")
    with pytest.raises(ValueError, match="arm/pad_with was 'repeat'"):
        WindowLoader(WindowStream(Mixture(parts))).load_state_dict(state)


def test_the_parts_share_one_budget(parts):
    many = Mixture({str(number): parts["calvin"] for number in range(10)})
    assert sum(stored.resident_bytes for stored in WindowLoader(many).planner.stored) <= 256 << 20


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": {"calvin": 1}}, "lacks 'arm'"),
        ({"weights": {"calvin": 1, "arm": 1, "amr": 1}}, "has 'amr', but the parts are"),
        ({"weights": {"calvin": -1, "arm": 2}}, r"weights\['calvin'\]=-1"),
        ({"weights": {"calvin": float("nan"), "arm": 2}}, "finite number"),
        ({"weights": {"calvin": "3", "arm": 2}}, "finite number"),
        ({"weights": {"calvin": 0, "arm": 0}}, "all weights are 0"),
        ({"rename": {"amr": {}}}, "rename has 'amr'"),
        ({"rename": {"arm": {"tpo": "x"}}}, "has 'tpo', but that part's named fields are top"),
        ({"rename": {"calvin": {"rgb_static": "rgb_gripper"}}}, "two fields one name: rgb_obs/rgb_gripper"),
        ({"rename": {"arm": {"top": "rgb_gripper"}}}, "rgb_obs/rgb_gripper cannot be mixed.*Resize"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(parts, keywords, message):
    with pytest.raises(ValueError, match=message):
        Mixture(parts, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_window_size": 6}, "same max_window_size"),
        ({"pad": False}, "use pad=True"),
        ({"offsets": {}}, "but not 'calvin'"),
        ({"min_window_size": 40, "max_window_size": 40}, "'arm' has no windows"),
    ],
)
def test_parts_that_cannot_be_mixed_are_refused(parts, arm_shards, keywords, message):
    with pytest.raises(ValueError, match=message):
        Mixture({**parts, "arm": WindowDataset(arm_shards, ARM_SPACE, **{**SIZES, **keywords})})


def test_a_sampler_that_would_ignore_the_weights_is_refused(parts):
    with pytest.raises(ValueError, match=r"WindowStream\(mixture\)"):
        next(iter(DataLoader(Mixture(parts, {"calvin": 1, "arm": 2}), 4)))
    assert next(iter(DataLoader(Mixture(parts), 4)))["source"] == ["calvin"] * 4


@pytest.mark.parametrize("offsets", [None, {}])
def test_width_and_cameras_fix_the_shapes_even_of_one_dataset(arm_shards, offsets):
    arm = WindowDataset(arm_shards, ARM_SPACE, **SIZES, offsets=offsets)
    mixture = Mixture(arm, rename={"dataset": {"top": "left"}}, width=12, cameras=["base", "left"])
    for sample in [*samples(WindowLoader(WindowStream(mixture, "auto"), 16)), mixture[3]]:
        own, mask = arm[sample["idx"]], sample["field_mask"]
        assert list(sample["rgb_obs"]) == ["base", "left"]
        assert_same(sample["rgb_obs"], {"base": own["rgb_obs"]["top"] * 0, "left": own["rgb_obs"]["top"]})
        assert [bool(mask["rgb_obs"][name]) for name in ("base", "left")] == [False, True]
        for name, width in (("robot_obs", 4), ("actions", 9)):
            assert_same(sample[name], torch.nn.functional.pad(own[name], (0, 12 - width)))
            assert mask[name].tolist() == [column < width for column in range(12)]
        assert offsets is None or not sample["mask"]["base"].any()


def test_what_does_not_fit_the_width_or_the_cameras_is_refused(parts):
    with pytest.raises(ValueError, match="robot_obs has 15 columns in 'calvin', more than width=9"):
        Mixture(parts, width=9)
    with pytest.raises(ValueError, match="'arm' has the camera 'top'"):
        Mixture(parts, cameras=["rgb_static", "rgb_gripper"])
