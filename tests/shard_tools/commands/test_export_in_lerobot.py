"""The real LeRobot opens exports, reads the same samples, trains, records into them and merges them."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from playshards import ShardWriter, Split, convert
from tests.cameras import moving_scene, write_video
from tests.lerobot_files import CAMERA, VIDEO, converted, spelling
from tests.shard_tools.commands.test_export import B_FRAMES, export

lerobot_dataset = pytest.importorskip("lerobot.datasets.lerobot_dataset", reason="needs LeRobot")
pytestmark = pytest.mark.slow

SAMPLES = {  # the source, its split, a camera and the action, and the camera's name in LeRobot
    "g1": ("real/lerobot", "train", "observation.images.cam_high", "action", "observation.images.cam_high"),
    "bridge": ("real/rlds", "train", "observation/image_1", "action", "observation.images.image_1"),
    "calvin": ("calvin_sim.zip", "validation", "rgb_static", "rel_actions", "observation.images.rgb_static"),
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def pixels(item, key):
    return (item[key] * 255).round().byte().permute(1, 2, 0).numpy()


def train(dataset):
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.factory import make_policy, make_pre_post_processors

    config = ACTConfig(
        chunk_size=4,
        n_action_steps=4,
        dim_model=32,
        dim_feedforward=32,
        n_encoder_layers=1,
        use_vae=False,
        pretrained_backbone_weights=None,
        device="cpu",
    )
    torch.manual_seed(0)
    policy = make_policy(config, ds_meta=dataset.meta)
    prepare, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    batch, optimizer = (
        prepare(torch.utils.data.default_collate([dataset[3]])),
        torch.optim.Adam(policy.parameters(), 3e-4),
    )
    for _ in range(3):
        loss, _ = policy(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize("name", SAMPLES)
def test_it_reads_and_trains_on_a_real_sample(samples, tmp_path, name):
    source, folder, camera, action, key = SAMPLES[name]
    convert(samples / source, tmp_path / "shards", skip_bad_frames=True)
    export(tmp_path / "shards" / folder, tmp_path / "out", "--fps", 30)
    split, dataset = (
        Split(tmp_path / "shards" / folder),
        lerobot_dataset.LeRobotDataset("a/b", tmp_path / "out"),
    )
    sentences, first = split.annotations(), split.episodes[0, 0]
    ids = np.arange(first, split.episodes[-1, 1] + 1)
    if name == "bridge":
        ids = ids[~split.read("is_last", ids)]
    assert (len(dataset), dataset.num_episodes) == (len(ids), len(split.episodes))
    for row in (0, 9, 10, 77, len(dataset) - 1):
        assert np.array_equal(pixels(item := dataset[row], key), split.read(camera, ids[row]))
        assert np.array_equal(item["action"], split.read(action, ids[row]).astype(np.float32))
    assert dataset[int(sentences.ranges[0, 0] - first)]["task"] == sentences.texts[0]
    if name == "g1":
        ours, theirs = (
            sum(f.stat().st_size for f in d.rglob("*.*")) for d in (tmp_path / "out", samples / source)
        )
        assert ours < 1.1 * theirs

    deltas = {"action": [step / dataset.fps for step in range(4)]}
    losses = list(train(lerobot_dataset.LeRobotDataset("a/b", tmp_path / "out", delta_timestamps=deltas)))
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_it_finds_the_frames_of_episodes_that_begin_and_end_between_key_frames(tmp_path, backend):
    source = spelling(tmp_path / "source", [13, 21, 17, 19])
    write_video(source / VIDEO, moving_scene(70), options={"x264-params": f"keyint=16:{B_FRAMES}"})
    split = converted(source)
    export(tmp_path / "shards", tmp_path / "out", "--episodes", "1,3")
    dataset = lerobot_dataset.LeRobotDataset("a/b", tmp_path / "out", video_backend=backend)
    expected = split.read(CAMERA, [*range(13, 34), *range(51, 70)])
    assert np.array_equal([pixels(dataset[row], CAMERA) for row in range(40)], expected)


def record(dataset, number, length=8):
    """One more episode through LeRobot's own writer, with random values for every feature."""
    random = np.random.default_rng(number)
    for picture in moving_scene(length):
        frame = {"task": f"task {2 - number}"}
        for key, feature in dataset.meta.features.items():
            if feature["dtype"] in ("video", "image"):
                frame[key] = np.resize(picture, feature["shape"])
            elif feature["dtype"] == "string":
                frame[key] = f"remark {random.integers(2)}"
            elif key not in ("timestamp", "frame_index", "episode_index", "index", "task_index"):
                frame[key] = (3 * random.random(feature["shape"])).astype(feature["dtype"])
        dataset.add_frame(frame)
    dataset.save_episode(parallel_encoding=False)


def recorded(folder, camera="video", **more_features):
    joints = {"dtype": "float32", "shape": (2,), "names": {"motors": ["pan", "lift"]}}
    features = {
        CAMERA: {"dtype": camera, "shape": (64, 64, 3), "names": ["height", "width", "channel"]},
        "action": joints,
        "observation.state": joints,
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
        **more_features,
    }
    dataset = lerobot_dataset.LeRobotDataset.create("a/b", 10, features, folder, robot_type="arm")
    for number in range(2):
        record(dataset, number)
    dataset.finalize()
    return folder


def opened(folder):
    return lerobot_dataset.LeRobotDataset("a/b", folder)


def assert_same(ours, theirs, but=()):
    assert ours.keys() == theirs.keys()
    for key in theirs.keys() - set(but):
        if isinstance(theirs[key], torch.Tensor):
            assert ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]), key
        else:
            assert ours[key] == theirs[key], key


def test_it_records_into_an_export_and_opens_it_again(tmp_path):
    with ShardWriter(tmp_path / "shards") as writer:
        numbers = {"rel_actions": np.ones((8, 3), "f4"), "pose": np.ones((8, 2, 4)), "count": np.arange(8)}
        writer.add_episode({"image": np.array(list(moving_scene(8))), "done": np.zeros(8, bool), **numbers})
    export(tmp_path / "shards", tmp_path / "out", "--video", fps=10)
    before = opened(tmp_path / "out")[3]
    resumed = lerobot_dataset.LeRobotDataset.resume("a/b", tmp_path / "out")
    record(resumed, 1, length=5)
    resumed.finalize()

    dataset = opened(tmp_path / "out")
    assert (len(dataset), dataset[12]["task"], dataset[12]["frame_index"]) == (13, "task 1", 4)
    assert_same(dataset[3], before)
    ours, theirs = map(pq.read_table, sorted(tmp_path.glob("out/meta/episodes/*/*")))
    assert set(ours.column_names) - {"source_episode_index"} == set(theirs.column_names)
    for name in theirs.column_names:
        assert np.shape(ours[name].to_pylist()) == np.shape(theirs[name].to_pylist()), name
    convert(tmp_path / "out", tmp_path / "back")
    assert Split(tmp_path / "back/train").meaning.relative_actions(["action"])


def test_it_merges_with_a_source_that_an_earlier_lerobot_wrote(tmp_path):
    from lerobot.datasets.dataset_tools import merge_datasets

    source = shutil.copytree(
        Path(__file__).parents[2] / "data/other_formats/lerobot-v3.0", tmp_path / "source"
    )
    export(source, tmp_path / "out")
    theirs = opened(source)
    # LeRobot cannot put matrices of two datasets into one file, even if it wrote both.
    merge_datasets([opened(tmp_path / "out"), theirs], "a/b", tmp_path / "merged", concatenate_data=False)
    merged = opened(tmp_path / "merged")
    assert len(merged) == 2 * len(theirs)
    for row in range(len(theirs)):
        assert_same(merged[row], theirs[row])


@pytest.mark.parametrize("camera", ["video", "image"])
def test_it_merges_an_export_with_its_source(tmp_path, camera):
    from lerobot.datasets.dataset_tools import merge_datasets

    source = opened(recorded(tmp_path / "source", camera))
    export(tmp_path / "source", tmp_path / "out", "--episodes", 1)
    merge_datasets([source, opened(tmp_path / "out")], "a/b", tmp_path / "merged")
    merged = opened(tmp_path / "merged")
    assert (len(merged), merged.num_episodes) == (24, 3)
    for step in (0, 7):
        assert_same(merged[16 + step], source[8 + step], but=["index", "episode_index"])


def test_every_sample_of_an_annotated_dataset_is_the_same_in_its_export(tmp_path, command):
    from lerobot.annotations.steerable_pipeline import executor, reader, staging, writer

    source = recorded(tmp_path / "source", remark={"dtype": "string", "shape": (1,), "names": None})
    records = list(reader.iter_episodes(source))
    times = records[0].frame_timestamps
    subtasks = [
        {"role": "assistant", "style": "subtask", "content": text, "timestamp": times[step]}
        for step, text in ((0, "reach"), (5, 'lift "it" ü'))
    ]
    notes = staging.EpisodeStaging(tmp_path / "staging", 0)
    notes.write("plan", subtasks)
    notes.write("interjections", [writer.speech_atom(times[6], "Here it comes.")])
    writer.LanguageColumnsWriter().write_all(records, tmp_path / "staging", source)
    executor.Executor._ensure_annotation_metadata_in_info(source)

    converted(source)
    export(tmp_path / "shards", tmp_path / "out")
    theirs, ours = opened(source), opened(tmp_path / "out")
    assert theirs[6]["language_events"] and len(theirs[6]["language_persistent"]) == 2
    assert (len(ours), ours.meta.features, ours.meta.tools) == (16, theirs.meta.features, theirs.meta.tools)
    for row in range(16):
        assert_same(ours[row], theirs[row])

    # In a piece of an episode, a subtask begins at the same frame as before.
    command("exclude", tmp_path / "shards", "--frames", "0-1")
    export(tmp_path / "shards", tmp_path / "cut")
    cut = opened(tmp_path / "cut")
    assert cut[3]["language_persistent"][1]["timestamp"] == cut[3]["timestamp"].item()
    assert cut[4]["language_events"] == theirs[6]["language_events"]
