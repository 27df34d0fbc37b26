"""`playshards lerobot-train` against the real LeRobot, which `.ci/run` installs for Python 3.12."""

import copy
import importlib.metadata
import json
import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import yaml

from tests.servers import HOST, free_ports

pytest.importorskip("lerobot", reason="needs LeRobot, on Python 3.12: see .ci/run")

import draccus
from draccus.wrappers.field_wrapper import FieldWrapper
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.scores import add_scores
from lerobot.policies import make_pre_post_processors
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.scripts import lerobot_train as script
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset
from lerobot.utils.feature_utils import dataset_to_policy_features

import benchmarks.linear_policy  # noqa: F401 (unlike ACT, it gives a loss per sample)
from playshards.pipeline.lerobot.trainer import REPLACED, TrainerHooks

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests/data/other_formats"
SAMPLES = Path(os.environ.get("PLAYSHARDS_SAMPLES", "/nonexistent")) / "real"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="PLAYSHARDS_SAMPLES names no real samples")
QUIET = ["--policy.device=cpu", "--policy.push_to_hub=false", "--trackio.enable=false"]
TINY = {
    "act": "chunk_size=4 n_action_steps=4 dim_model=16 n_heads=2 dim_feedforward=16 n_encoder_layers=1 "
    "n_vae_encoder_layers=1",
    "diffusion": "horizon=4 n_action_steps=2 drop_n_last_frames=1 down_dims=[16,32] "
    "diffusion_step_embed_dim=8 spatial_softmax_num_keypoints=4 use_separate_rgb_encoder_per_camera=false",
}


@pytest.fixture(autouse=True)
def flags_without_help(monkeypatch):
    """Each parse would spend seconds on finding the help texts of 2,500 flags in LeRobot's source."""
    monkeypatch.setattr(FieldWrapper, "help", "")


def tiny(policy):
    settings = [f"type={policy}", "pretrained_backbone_weights=null", *TINY[policy].split()]
    return [*(f"--policy.{setting}" for setting in settings), *QUIET, "--batch_size=4", "--log_freq=1"]


def write_dataset(root, features, lengths):
    """Random frames, recorded by LeRobot. Episodes alternate between two tasks, and end with a third."""
    random = np.random.default_rng(0)
    dataset = LeRobotDataset.create("me/toy", 10, features, root, robot_type="toy")
    for episode, length in enumerate(lengths):
        for step in range(length):
            frame = {"task": "rest" if step > 7 else f"task {episode % 2}"}
            for key, feature in features.items():
                shape, unit = feature["shape"], key.rpartition("_")[2]
                if feature["dtype"] == "string":
                    frame[key] = f"seat {episode}"
                elif unit in ("mm", "m"):
                    depth = random.integers(100, 5000, shape, np.uint16)
                    frame[key] = depth if unit == "mm" else depth.astype(np.float32) / 1000
                elif len(shape) == 3:
                    frame[key] = (
                        random.integers(0, 256, (shape[0] // 8, shape[1] // 8, 3), np.uint8)
                        .repeat(8, 0)
                        .repeat(8, 1)
                    )
                else:
                    frame[key] = (random.random(shape) * 3 - 1).astype(feature["dtype"])
            dataset.add_frame(frame)
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def camera(dtype, shape):
    depth = {"info": {"is_depth_map": True}} if shape[2] == 1 else {}
    return {"dtype": dtype, "shape": shape, "names": ["height", "width", "channels"], **depth}


def vector(dtype, *shape):
    return {"dtype": dtype, "shape": shape, "names": None}


def plain_features():
    return {
        "observation.images.top": camera("video", (64, 64, 3)),
        "observation.state": vector("float32", 5),
        "action": vector("float32", 4),
    }


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("plain") / "data", plain_features(), [16, 12, 20])


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    features = plain_features() | {
        "observation.images.wrist": camera("image", (16, 24, 3)),
        "observation.images.video_mm": camera("video", (64, 64, 1)),
        "observation.images.picture_mm": camera("image", (8, 12, 1)),
        "observation.images.picture_m": camera("image", (8, 12, 1)),
        "observation.effort": vector("float64", 3),
        "next.reward": vector("float32", 1),
        "contacts": vector("int32", 2),
        "grid": vector("float32", 2, 3),
        "next.done": vector("bool", 1),
        "seat": vector("string", 1),
    }
    return write_dataset(tmp_path_factory.mktemp("varied") / "data", features, [12, 9, 14, 5, 11])


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The sample's one episode of 480x640 AV1 as a whole dataset, and LeRobot's migration of that."""
    import pandas

    old, source = tmp_path_factory.mktemp("real") / "v2", SAMPLES / "lerobot"
    for file in (path for path in source.rglob("*") if path.is_file()):
        target = old / str(file.relative_to(source)).replace("000010", "000000")
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".parquet":
            rows = pandas.read_parquet(file)
            rows.assign(episode_index=0, index=range(len(rows))).to_parquet(target)
        elif file.name.startswith("episodes"):
            target.write_text(
                json.dumps(json.loads(file.read_text().splitlines()[10]) | {"episode_index": 0})
            )
        else:
            target.write_bytes(file.read_bytes())
    info = json.loads((old / "meta/info.json").read_text())
    info.update(total_episodes=1, total_frames=len(rows), total_videos=1, splits={"train": "0:1"})
    (old / "meta/info.json").write_text(json.dumps(info))
    convert_dataset("me/toy", root=shutil.copytree(old, old.with_name("v3")), push_to_hub=False)
    return old, old.with_name("v3")


def samples(loader):
    for batch in loader or ():
        yield from ({key: values[n] for key, values in batch.items()} for n in range(len(batch["index"])))


def opened(cfg, **options):
    """Our hooks, once they have opened the data."""
    accelerator = SimpleNamespace(device=torch.device("cpu"))
    hooks = TrainerHooks(SimpleNamespace(make_accelerator=lambda cfg: accelerator), options)
    hooks.make_accelerator(cfg)
    return hooks


def assert_same_data(ours, theirs, *flags, statistics=True):
    """Everything that the trainer takes from our hooks equals what it takes from its own functions."""
    ranks = SimpleNamespace(dp_rank=0, dp_world_size=1, device_type="cpu")
    given = [*flags, *QUIET, "--dataset.repo_id=me/toy", "--num_workers=0"]
    cfg = draccus.parse(TrainPipelineConfig, args=[*given, f"--dataset.root={ours}"])
    (stock := copy.deepcopy(cfg)).dataset.root = str(theirs)
    hooks = opened(cfg)
    dataset, _ = hooks.make_train_eval_datasets(cfg)
    expected, held_out = script.make_train_eval_datasets(stock)

    assert (dataset.num_frames, dataset.num_episodes) == (expected.num_frames, expected.num_episodes)
    assert dataset.episodes == (expected.episodes or list(range(expected.num_episodes)))
    for name in ("fps", "robot_type", "camera_keys", "depth_keys", "total_frames", "total_episodes"):
        assert getattr(dataset.meta, name) == getattr(expected.meta, name)
    assert dataset.meta.tasks.equals(expected.meta.tasks)
    for column in ("tasks", "length", "dataset_from_index", "dataset_to_index"):
        assert list(dataset.meta.episodes[column]) == list(expected.meta.episodes[column])
    features = (list(dataset_to_policy_features(each.meta.features).items()) for each in (dataset, expected))
    assert next(features) == next(features)
    for key, stats in expected.meta.stats.items() if statistics else ():
        for kind, values in stats.items():
            np.testing.assert_allclose(dataset.meta.stats[key][kind], values, 1e-9, strict=True)

    loaders = hooks.make_dataloaders(cfg, dataset, None, 0, ranks)
    for loader, own in zip(loaders, script.make_dataloaders(stock, expected, held_out, 0, ranks)):
        left = {int(sample["index"]): sample for sample in samples(own)}
        for sample in samples(loader):
            wanted = left.pop(int(sample["index"]))
            assert sample.keys() == wanted.keys()
            for key, value in wanted.items():
                if isinstance(value, str | list):
                    assert sample[key] == value
                else:
                    assert sample[key].dtype == value.dtype and torch.equal(sample[key], value), key
        assert not left and (loader is None) == (own is None)


@pytest.mark.parametrize("policy", ["act", "diffusion", "smolvla"])
class TestSamples:
    def test_every_kind_of_feature(self, varied, policy):
        unit = "m" if policy == "diffusion" else "mm"
        assert_same_data(varied, varied, f"--policy.type={policy}", f"--dataset.depth_output_unit={unit}")

    @needs_samples
    def test_real_data(self, real, policy):
        old, new = real
        assert_same_data(old if policy == "act" else new, new, f"--policy.type={policy}")


@pytest.mark.parametrize(
    "flags",
    [
        ["--policy.type=act", "--dataset.episodes=[4,0,3,2]", "--dataset.exclude_episodes=[0]"],
        ["--policy.type=act", "--dataset.episodes=[4,1,0,3]", "--dataset.eval_split=0.3"],
        ["--policy.type=diffusion", "--dataset.eval_split=0.5", "--max_eval_samples=7"],
        ["--policy.type=act", "--dataset.use_imagenet_stats=false"],
    ],
    ids=["episodes", "eval_split", "max_eval_samples", "image_statistics"],
)
def test_flags_choose_what_they_choose_in_lerobot(varied, flags):
    assert_same_data(varied, varied, *flags, statistics="imagenet" in flags[1])


@pytest.fixture
def train(command, monkeypatch, tmp_path):
    """Runs the command in this process, and gives each step's batch as the policy got it."""
    for name in REPLACED:
        monkeypatch.setattr(script, name, getattr(script, name))
    monkeypatch.setattr(sys, "argv", sys.argv)
    steps, update_policy = [], script.update_policy

    def recorded(metrics, policy, batch, *arguments, **keywords):
        metrics, outputs = update_policy(metrics, policy, batch, *arguments, **keywords)
        assert math.isfinite(metrics.loss.val)
        steps.append({**batch, **(outputs or {})})
        return metrics, outputs

    def run(*flags, fails=False):
        told = command("lerobot-train", *flags, f"--output_dir={tmp_path / 'run'}", fails=fails)
        return told if fails else steps

    monkeypatch.setattr(script, "update_policy", recorded)
    return run


@pytest.mark.parametrize("policy", ["act", "diffusion"])
@pytest.mark.parametrize("source", ["v2.1", "v3.0", pytest.param("rlds", marks=needs_samples), "mixture"])
def test_the_trainer_runs(train, plain, tmp_path, source, policy):
    entries = [{"root": str(plain), "weight": 1}, {"root": str(DATA / "rlds"), "weight": 1}]
    entries[1]["rename"] = {"observation/image": "observation.images.top"}
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump({"fps": "own", "datasets": entries}))
    root, width = {
        "v2.1": (DATA / "lerobot-v2.1", 2),
        "v3.0": (plain, 4),
        "rlds": (SAMPLES / "rlds", 7),
        "mixture": (tmp_path / "mix.yaml", 4),
    }[source]
    flags = ["--steps=2", "--save_checkpoint=false"]
    if source != "v2.1":  # whose episodes each have a task of their own
        flags += ["--dataset.eval_split=0.1", "--eval_steps=2", "--max_eval_samples=4"]
    steps = train(f"--dataset.root={root}", "--resize", "40x48", *tiny(policy), *flags)
    assert [step["action"].shape for step in steps] == [(4, 4, width)] * 2
    assert {value.shape[-3:] for key, value in steps[0].items() if "images" in key and value.ndim > 3} == {
        (3, 40, 48)
    }


def test_a_checkpoint_loads_in_plain_lerobot(train, tmp_path):
    train(f"--dataset.root={DATA / 'lerobot-v2.1'}", "--resize=32x32", *tiny("act"), "--steps=1")
    folder = tmp_path / "run/checkpoints/last/pretrained_model"
    assert TrainPipelineConfig.from_pretrained(folder).steps == 1
    policy = ACTPolicy.from_pretrained(folder)
    before, after = make_pre_post_processors(policy.config, pretrained_path=folder)
    observation = {key: torch.rand(feature.shape) for key, feature in policy.config.input_features.items()}
    assert after(policy.select_action(before(observation))).shape == (1, 2)
    mean = np.load(DATA / "lerobot-v2.1.npz")["action"].mean(0)
    assert np.allclose(after(torch.zeros(1, 2)), mean, atol=1e-6)


@pytest.mark.parametrize("kind", ["ColorJitter", "RandomInvert"])
def test_image_transforms_change_the_pictures(train, plain, kind):
    """LeRobot runs the first with a generator, and the second with torch's global one."""
    settings = {"brightness": [0.5, 0.5]} if kind == "ColorJitter" else {"p": 1.0}
    transforms = json.dumps({"only": {"type": kind, "kwargs": settings}})
    (step,) = train(
        f"--dataset.root={plain}",
        *tiny("act"),
        "--steps=1",
        "--save_checkpoint=false",
        "--dataset.image_transforms.enable=true",
        f"--dataset.image_transforms.tfs={transforms}",
        '--policy.normalization_mapping={"VISUAL": "IDENTITY"}',
    )
    dataset, key = LeRobotDataset("me/toy", plain), "observation.images.top"
    stored = torch.stack([dataset[n][key] for n in step["index"].tolist()])
    assert (step[key] - (stored / 2 if kind == "ColorJitter" else 1 - stored)).abs().max() < 1 / 255


def test_sample_weighting_gets_each_frames_score(train, plain, tmp_path):
    dataset = LeRobotDataset("me/toy", shutil.copytree(plain, tmp_path / "scored"))

    def progress(episode):
        frames = np.arange(dataset.meta.episodes[episode]["length"])
        return frames, {"progress": frames * (-0.05 if episode == 1 else 0.05)}

    info = {"signals": {"progress": {"description": "progress", "greater_is_better": True}}}
    add_scores(dataset, "sarm", progress, info=info)
    weighting = ["--sample_weighting.score_name=sarm", "--sample_weighting.signal_name=progress"]
    steps = train(
        "--dataset.repo_id=me/toy",
        f"--dataset.root={dataset.root}",
        "--policy.type=linear",
        *QUIET,
        *weighting,
        "--steps=3",
        "--save_checkpoint=false",
    )
    going_back = [sum(16 <= index < 27 for index in step["index"]) for step in steps]
    assert [step["sample_weight_num_zero_weight"] for step in steps] == going_back != [0] * 3


@pytest.mark.parametrize(
    "flag",
    [
        "--dataset.streaming=true",
        "--dataset.streaming_byte_budget_gb=2",
        "--dataset.repo_type=bucket",
        "--job.target=a10g-small",
        "--sample_weighting.type=rabc",
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(train, flag):
    assert flag.partition("=")[0] in train(
        f"--dataset.root={DATA / 'lerobot-v2.1'}", *tiny("act"), flag, fails=True
    )


def test_settings_of_lerobots_own_loader_are_named(plain, capsys):
    flags = [f"--dataset.root={plain}", "--dataset.repo_id=me/toy", *tiny("act")]
    cfg = draccus.parse(TrainPipelineConfig, args=[*flags, "--dataset.video_backend=pyav", "--tolerance_s=1"])
    opened(cfg)
    assert "have no effect: --dataset.video_backend, --tolerance_s\n" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["0.7.0", "0.8.0"])
def test_another_version_is_refused_with_the_range(train, monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert f"needs lerobot>=0.7.1,<0.8, not {version}" in train(fails=True)


def test_an_error_of_lerobots_own_keeps_its_traceback(train, plain):
    told = train(f"--dataset.root={plain}", *tiny("act"), "--eval_steps=2", fails=True)
    assert "in validate" in told and "ValueError: eval_steps > 0" in told


def test_the_benchmark_runs(plain, tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "benchmarks.trainer",
        plain,
        "--workers=0",
        "--repeats=1",
        "--work",
        tmp_path,
    ]
    printed = subprocess.run(arguments, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.count("data_s") == 3


def test_a_killed_run_resumes_on_two_ranks_and_on_one(plain, tmp_path):
    def start(name, launcher, *flags, **variables):
        (tmp_path / name).mkdir()
        arguments = [
            sys.executable,
            *launcher,
            Path(__file__).with_name("recorded_run.py"),
            "lerobot-train",
            *flags,
        ]
        variables |= {"RECORD": str(tmp_path / name), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        return psutil.Popen(list(map(str, arguments)), env=os.environ | variables, stdin=subprocess.DEVNULL)

    def steps(name):
        return [
            list(map(json.loads, file.read_text().splitlines()))
            for file in sorted((tmp_path / name).iterdir())
        ]

    ports = free_ports(2)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-addr={HOST}",
        f"--master-port={ports[0]}",
    ]
    accelerate = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_ip={HOST}",
    ]
    flags = [
        "--resize=32x32",
        *tiny("act"),
        "--dataset.image_transforms.enable=true",
        f"--output_dir={tmp_path / 'run'}",
    ]
    # An epoch has six steps on two ranks. The run is killed in the next, three steps after its checkpoint.
    job = start("killed", torchrun, f"--dataset.root={plain}", *flags, "--save_freq=4", STALL_AFTER="7")
    try:
        while sum(file.read_text().count("\n") for file in (tmp_path / "killed").iterdir()) < 14:
            assert job.poll() is None
            time.sleep(0.1)
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in (*job.children(recursive=True), job):
                process.kill()
    saved = tmp_path / "run/checkpoints/last/pretrained_model/train_config.json"
    resume = [f"--config_path={saved}", "--resume=true", "--save_checkpoint=false"]

    assert start("two", [*accelerate, f"--main_process_port={ports[1]}"], *resume, "--steps=7").wait() == 0
    assert steps("two") == [rank[4:] for rank in steps("killed")]

    assert start("one", [], *resume, "--steps=8").wait() == 0
    epoch = [*(step for rank in steps("killed") for step in rank[:4]), *steps("one")[0]]
    assert sorted(index for step in epoch for index in step["index"]) == list(range(48))
