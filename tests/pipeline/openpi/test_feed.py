"""All of the launcher that needs no openpi. The steps here stand where a configuration's own would."""

import importlib.util
import json
import shutil
import threading
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from playshards import ShardError
from playshards.pipeline.openpi import feed as feed_module
from playshards.pipeline.openpi import norm_stats
from playshards.pipeline.openpi.checkpoints import Progress, latest_checkpoint, read_progress
from playshards.pipeline.openpi.feed import Feed
from playshards.pipeline.openpi.recipe import Recipe
from tests.pipeline.training.arms import STATE, STEPS, TOP, V3, WRIST, following, mixture, poses, write_arm

pytest.importorskip("av")
HORIZON = 4
SIDE = 24
SAMPLES = 3 * STEPS
KEYS = {"base": TOP, "state": STATE, "actions": "action", "prompt": "prompt"}


def picked(keys, sample):
    picked = {new: sample[old] for new, old in keys.items()}
    images = {slot: as_bytes(picked.pop(slot)) for slot in ("base", "wrist") if slot in picked}
    picked.pop("spare", None)
    vectors = {key: np.asarray(picked[key]) for key in ("state", "actions")}
    return picked | vectors | {"image": images, "image_mask": dict.fromkeys(images, np.True_)}


def as_bytes(picture):
    picture = np.asarray(picture)
    if picture.dtype != np.uint8:
        picture = np.rint(picture * 255).astype(np.uint8)
    return picture.transpose(1, 2, 0)


def less_state(sample):
    sample["actions"][:, :2] -= sample["state"][:2]
    return sample


def boxed(sample):
    for slot, picture in sample["image"].items():
        height, width = (side * SIDE // max(picture.shape[:2]) for side in picture.shape[:2])
        box = Image.new("RGB", (SIDE, SIDE))
        scaled = Image.fromarray(picture).resize((width, height), Image.BILINEAR)
        box.paste(scaled, ((SIDE - width) // 2, (SIDE - height) // 2))
        sample["image"][slot] = np.asarray(box)
    return sample


def normalised(stats, sample):
    scores = {key: (sample[key] - own["mean"]) / (own["std"] + 1e-6) for key, own in stats.items()}
    return sample | scores | {"stored": sample["state"][:2], "columns": len(sample["state"])}


def widened(sample):
    for key in ("state", "actions"):
        padding = np.zeros((*sample[key].shape[:-1], max(0, 16 - sample[key].shape[-1])))
        sample[key] = np.concatenate([sample[key], padding], axis=-1)
    return sample


def recipe(keys=KEYS, before=(), after=(), **changes):
    usual = Recipe(
        name="mine",
        repo_id=None,
        keys=list(keys.values()),
        chunk_keys=[keys["actions"]],
        horizon=HORIZON,
        prompt_from_task="prompt" in keys,
        data_steps=[*before, partial(picked, keys), less_state, *after],
        normaliser=lambda stats: partial(normalised, stats),
        stats=None,
        model_steps=[boxed, widened],
        picture_size=(SIDE, SIDE),
        picture_steps=[boxed],
        shapes={"actions": (HORIZON, 16)},
        masks_absent_cameras=True,
        batch_size=6,
        seed=1,
    )
    return replace(usual, **changes)


def feed_of(data, recipe, **ranks):
    return Feed(recipe, Progress(options={"data": str(data)}), **ranks)


def taken(feed, count):
    return [batch for _, batch in islice(feed.numbered_batches(), count)]


def whole(batches, key):
    return np.concatenate([batch[key] for batch in batches])


def true_vectors(width=3, scale=1):
    """The states and the chunks of `write_arm`, after `less_state`."""
    steps = np.minimum(np.arange(STEPS)[:, None] + np.arange(HORIZON), STEPS - 1)
    states = np.concatenate([following(episode, width, scale)[STATE] for episode in range(3)])
    chunks = np.concatenate([following(episode, width, scale)["action"][steps] for episode in range(3)])
    chunks[..., :2] -= states[:, None, :2]
    return states, chunks


def saved_and_read(progress, checkpoint):
    progress.write(checkpoint / "assets")
    return read_progress(checkpoint)


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm") / "arm")


@pytest.fixture(scope="module")
def giant(tmp_path_factory):
    folder = tmp_path_factory.mktemp("giant") / "giant"
    return write_arm(folder, partial(following, width=5, scale=100), names=None, robot="giant", camera=WRIST)


def test_an_epoch_has_each_sample_once_after_all_the_steps(arm):
    feed = feed_of(arm, recipe())
    batches = taken(feed, SAMPLES // 6)
    states, chunks = true_vectors()
    order = np.lexsort(whole(batches, "stored").T)
    true_order = np.lexsort(states[:, :2].T)
    rows = chunks.reshape(-1, 3).astype(np.float64)
    expected = (chunks - rows.mean(0)) / (rows.std(0) + 1e-6)
    assert np.array_equal(whole(batches, "stored")[order], states[true_order, :2])
    np.testing.assert_allclose(whole(batches, "actions")[order, :, :3], expected[true_order], atol=1e-5)
    np.testing.assert_allclose(feed.stats["actions"]["q99"], np.quantile(rows, 0.99, axis=0), atol=1e-6)
    assert set(whole(batches, "prompt")) == {"wave"}
    column = batches[0]["image"]["base"][0, :, 2, 0]
    assert column[[3, 4, 19, 20]].tolist() == pytest.approx([0, 200, 60, 0], abs=8)


def test_batches_stay_whole_and_lose_nothing_across_epochs_and_passes(arm, monkeypatch):
    monkeypatch.setattr(feed_module, "_BATCHES_PER_PASS", 4)
    batches = taken(feed_of(arm, recipe(batch_size=8)), 23)
    assert {len(batch["state"]) for batch in batches} == {8}
    _, counts = np.unique(whole(batches, "stored")[: 2 * SAMPLES], axis=0, return_counts=True)
    assert counts.tolist() == [2] * SAMPLES


def test_steps_get_scaled_bytes_on_another_thread_and_measuring_decodes_nothing(arm):
    seen = []

    def note(sample):
        seen.append((sample[TOP], threading.current_thread()))
        return sample

    feed = feed_of(arm, recipe(before=[note]))
    assert not any(picture.any() for picture, _ in seen[-SAMPLES:])
    seen.clear()
    taken(feed, 1)
    assert {(picture.shape, picture.dtype.name) for picture, _ in seen} == {((3, SIDE, SIDE), "uint8")}
    assert threading.main_thread() not in {thread for _, thread in seen}


def crop(sample):
    return sample | {TOP: sample[TOP][:, :8, :8]}


def crop_sometimes(sample):
    return crop(sample) if np.random.rand() < 0.5 else sample


def invert_floats(sample):
    return sample | {TOP: torch.ones_like(sample[TOP]) - sample[TOP]}


@pytest.mark.parametrize(("step", "centre"), [(crop, 200), (crop_sometimes, 200), (invert_floats, 195)])
def test_steps_that_need_full_size_or_float_tensors_get_them(arm, step, centre, capsys):
    batches = taken(feed_of(arm, recipe(before=[step])), 5)
    assert "full size" in capsys.readouterr().err
    assert max(batch["image"]["base"][:, 12, 12].max() for batch in batches) == pytest.approx(centre, abs=8)


def test_cameras_that_do_not_reach_the_model_are_not_read():
    for keys in (KEYS, KEYS | {"spare": WRIST}):
        feed = feed_of(V3, recipe(keys))
        assert list(feed.loader.dataset[0]["rgb_obs"]) == [TOP]
        assert taken(feed, 1)[0]["image"]["base"].any()


def test_openpis_keys_and_those_of_the_fields_find_any_data(arm, shards):
    short = KEYS | {"base": "top", "state": "state", "actions": "actions"}
    np.testing.assert_equal(taken(feed_of(arm, recipe(short)), 2), taken(feed_of(arm, recipe()), 2))
    unlisted = replace(recipe(short), keys=None)
    np.testing.assert_equal(taken(feed_of(arm, unlisted), 2), taken(feed_of(arm, recipe()), 2))
    calvin = {"base": "rgb_static", "state": "robot_obs", "actions": "actions"}
    assert taken(feed_of(shards, recipe(calvin)), 1)[0]["columns"].tolist() == [15] * 6


def test_each_robot_has_its_own_width_statistics_and_cameras(arm, giant, tmp_path):
    file = mixture(tmp_path, {"root": arm}, {"root": giant})
    feed = feed_of(file, recipe(KEYS | {"wrist": WRIST}))
    batches = taken(feed, 2 * SAMPLES // 6)
    is_giant = whole(batches, "stored")[:, 1] > 1000
    assert np.array_equal(whole(batches, "columns"), np.where(is_giant, 5, 3))
    masks = [batch["image_mask"] for batch in batches]
    assert np.array_equal(whole(masks, "wrist"), is_giant)
    assert np.array_equal(whole(masks, "base"), ~is_giant)
    for own in (is_giant, ~is_giant):
        np.testing.assert_allclose(whole(batches, "state")[own, :3].std(0), 1, atol=1e-4)

    feed.progress(len(batches)).write(tmp_path)
    served = json.loads((tmp_path / "robot-giant/norm_stats.json").read_text())["norm_stats"]
    np.testing.assert_allclose(served["state"]["mean"], true_vectors(5, 100)[0].mean(0), rtol=1e-5)
    np.testing.assert_allclose(feed.stats["state"]["mean"], true_vectors()[0].mean(0), rtol=1e-5)


def test_a_large_dataset_is_measured_on_a_choice_from_all_over_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(norm_stats, "MOST_SAMPLES", 200)
    data = write_arm(
        tmp_path / "arm", lambda n: {STATE: poses(0) * 0 + n, "action": poses(n)}, 30, camera=None
    )
    feed = feed_of(data, recipe({"state": STATE, "actions": "action"}))
    assert "on 256 samples" in capsys.readouterr().err
    assert feed.stats["state"]["mean"][0] == pytest.approx(14.5, abs=1.5)


def test_the_assets_statistics_are_used_but_a_resumed_run_keeps_its_own(arm, tmp_path):
    assets = {"state": {"mean": np.zeros(3), "std": np.full(3, 2.0)}}
    batch = taken(feed_of(arm, recipe(stats=assets)), 1)[0]
    np.testing.assert_allclose(batch["state"][:, :2], batch["stored"] / 2, rtol=1e-5)
    first = feed_of(arm, recipe())
    resumed = Feed(recipe(stats=assets), saved_and_read(first.progress(0), tmp_path))
    np.testing.assert_equal(resumed.stats, first.stats)


@pytest.mark.parametrize("steps", [3, 4, 16])
@pytest.mark.parametrize("fetched_ahead", [0, 1])
def test_a_run_resumes_with_the_same_batches(arm, tmp_path, monkeypatch, steps, fetched_ahead):
    monkeypatch.setattr(feed_module, "_BATCHES_PER_PASS", 4)
    feed = feed_of(arm, recipe())
    expected = taken(feed, steps + 6)
    taken(feed, steps + fetched_ahead)
    resumed = Feed(recipe(), saved_and_read(feed.progress(steps), tmp_path))
    numbers, batches = zip(*islice(resumed.numbered_batches(), 6))
    assert numbers == tuple(range(steps, steps + 6))
    np.testing.assert_equal(list(batches), expected[steps:])


def test_other_processes_take_each_remaining_sample_once(arm, tmp_path):
    feed = feed_of(arm, recipe())
    batches = taken(feed, 5)
    for rank in range(2):
        batches += taken(Feed(recipe(), saved_and_read(feed.progress(5), tmp_path), rank, 2), 10)
    assert len(np.unique(whole(batches, "stored"), axis=0)) == len(whole(batches, "stored")) == SAMPLES


def test_a_run_goes_on_when_its_data_has_grown_but_not_with_other_joints(arm, tmp_path, capsys):
    start = feed_of(arm, recipe()).progress(0)
    grown = write_arm(tmp_path / "grown", episodes=4)
    resumed = Feed(recipe(), replace(start, options={"data": str(grown)}))
    assert "this data has changed" in capsys.readouterr().err
    assert len(np.unique(whole(taken(resumed, 20), "stored"), axis=0)) == 4 * STEPS
    other = write_arm(tmp_path / "other", names=["elbow", "shoulder", "gripper"])
    with pytest.raises(ValueError, match="this run began with shoulder, elbow"):
        Feed(recipe(), replace(start, options={"data": str(other)}))


def state_from_picture(sample):
    return sample | {"state": sample["state"] + sample["image"]["base"].mean()}


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (recipe(KEYS | {"base": "front"}), "mine reads front, but the data has only .*images.top"),
        (recipe(chunk_keys=["torque"]), "'torque' in its action_sequence_keys"),
        (recipe(prompt_from_task=False), "set prompt_from_task=True"),
        (recipe(shapes={"actions": (HORIZON, 2)}), r"needs actions of the shape \(4, 2\)"),
        (recipe(before=[lambda sample: sample["lost"]]), "fail on .*arm with KeyError: 'lost'"),
        (recipe(after=[state_from_picture]), "cannot be measured without decoding"),
        (recipe(stats={"state": {"mean": np.array([np.nan])}}), "state in the assets hold NaN"),
    ],
)
def test_what_cannot_work_is_refused_by_name(arm, refused, words):
    with pytest.raises(ValueError, match=words):
        feed_of(arm, refused)


def test_mixtures_that_cannot_work_are_refused(arm, giant, tmp_path):
    with pytest.raises(ValueError, match=r"reads observation.images.top, but .*giant has only"):
        feed_of(mixture(tmp_path, {"root": arm}, {"root": giant}), recipe())
    with pytest.raises(ValueError, match="several sizes in this mixture"):
        feed_of(mixture(tmp_path, {"root": arm}, {"root": V3}), recipe(before=[crop]))


def test_a_nan_is_never_measured_or_trained_on(tmp_path):
    def spoiled(episode):
        columns = following(episode)
        columns["action"][7, 1] = np.nan
        return columns

    data = write_arm(tmp_path / "arm", spoiled)
    with pytest.raises(ShardError, match="NaN or infinity in its actions"):
        feed_of(data, recipe())
    with pytest.raises(ShardError, match="check --exclude"):
        taken(feed_of(data, recipe(stats={"state": {"mean": np.zeros(3), "std": np.ones(3)}})), 15)


def test_only_finished_checkpoints_are_resumed_and_a_damaged_record_is_named(tmp_path):
    for name in ("0", "tmp_300", "400.orbax-checkpoint-tmp-1"):
        (tmp_path / name).mkdir()
    assert latest_checkpoint(tmp_path) is None
    (tmp_path / "90").mkdir()
    Progress(101).write(tmp_path / "100/assets")
    assert read_progress(latest_checkpoint(tmp_path)).steps == 101
    (tmp_path / "100/assets/playshards.json").write_text("{")
    with pytest.raises(ShardError, match=r"playshards\.json is damaged"):
        read_progress(tmp_path / "100")
    shutil.rmtree(tmp_path / "100")
    assert read_progress(latest_checkpoint(tmp_path)) is None


@pytest.mark.skipif(bool(importlib.util.find_spec("openpi")), reason="openpi is installed")
def test_without_openpi_the_command_says_where_to_run_it(command):
    output = command("openpi-train", "pi0_libero", "--exp-name", "a", "--data.repo-id", "b", fails=True)
    assert "in openpi's own environment" in output


def test_a_mixture_resumes_with_the_same_batches(arm, tmp_path):
    feed = feed_of(mixture(tmp_path, {"root": arm}, {"root": V3}), recipe())
    expected = taken(feed, 12)
    taken(feed, 6)
    resumed = Feed(recipe(), saved_and_read(feed.progress(5), tmp_path))
    np.testing.assert_equal(taken(resumed, 7), expected[5:])
