"""What `playshards lerobot-train` saves: checkpoints that are right in plain LeRobot, and that resume."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

pytest.importorskip("lerobot", reason="needs LeRobot, on Python 3.12: see .ci/run")

from lerobot.datasets import LeRobotDataset
from lerobot.policies.common.vla_utils import resize_with_pad_torch
from lerobot.processor import IdentityProcessorStep, PolicyProcessorPipeline
from lerobot.utils.feature_utils import dataset_to_policy_features

from playshards import convert
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.format.exclusion_table import Exclusion
from tests.pipeline.lerobot.runs import RANKS, ROOT, SAMPLES, needs_samples, opened, parsed, tiny
from tests.pipeline.training.arms import (
    JOINTS,
    STATE,
    TOP,
    V2,
    V3,
    following,
    mixture,
    write_arm,
)
from tests.servers import HOST, free_ports

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
LEVEL = 1 / 255 / 0.224  # one level of a picture, after ImageNet's statistics


def saved(run):
    return run / "checkpoints/last/pretrained_model"


def resuming(run, steps):
    return [f"--config_path={saved(run) / 'train_config.json'}", "--resume=true", f"--steps={steps}"]


def indices(steps):
    return [index for step in steps for index in step["index"].tolist()]


def test_plain_lerobot_gives_a_checkpoint_what_it_was_trained_on(train, plain, tmp_path):
    """From the first robot's full frame and own state, whatever was resized or mixed in."""
    write_arm(tmp_path / "wide", partial(following, width=7), robot="wide", camera="observation.images.side")
    file = mixture(tmp_path, {"root": plain}, {"root": "wide"})
    convert(plain, tmp_path / "small", resize={TOP: "32x48"})
    runs = {
        "resized": [f"--dataset.root={plain}", *tiny("act"), "--resize=40x48"],
        "tuned": [
            f"--dataset.root={plain}",
            f"--policy.path={saved(tmp_path / 'resized')}",
            "--resize=32x32",
        ],
        "stored small": [f"--dataset.root={tmp_path / 'small'}", *tiny("act")],
        "mixed": [f"--dataset.root={file}", *tiny("diffusion"), "--policy.drop_n_last_frames=0"],
    }
    trained_on = []
    for name, flags in runs.items():
        (step,) = train(*flags, "--steps=1", "--batch_size=138", out=name)
        place = step["index"].tolist().index(0)
        trained_on.append(
            {key: values[place] for key, values in step.items() if torch.is_tensor(values) and values.ndim}
        )

    dataset = LeRobotDataset("me/toy", plain)
    torch.save({key: dataset[0][key] for key in (TOP, STATE)}, tmp_path / "frame.pt")
    folders = [saved(tmp_path / name) for name in runs]
    subprocess.run(
        [sys.executable, HERE / "plain_lerobot.py", "frame.pt", "out.pt", *folders], cwd=tmp_path, check=True
    )

    for folder, sample, result in zip(folders, trained_on, torch.load(tmp_path / "out.pt"), strict=True):
        for key, feature in json.loads((folder / "config.json").read_text())["input_features"].items():
            given = result["inputs"][key][0]
            assert list(given.shape) == feature["shape"]
            assert (given - sample[key]).abs().max() <= (1.5 * LEVEL if "images" in key else 1e-5)
        assert result["action"].shape == (1, 4)
    assert [sample[TOP].shape[-2:] for sample in trained_on] == [(40, 48), (32, 32), (32, 48), (64, 64)]

    robots = json.loads((folders[-1] / "robot_statistics.json").read_text())["robots"]
    bounds = [dataset.meta.stats["action"][kind] for kind in ("min", "max")]
    assert np.allclose(result["at_zero"], np.mean(bounds, 0), atol=1e-5)  # Diffusion normalises by its bounds
    assert list(robots) == ["toy", "wide"]
    assert np.allclose(robots["wide"]["stats"]["action"]["mean"], 40 * np.arange(7), atol=4)


def test_pi05_sees_the_same_picture_in_training_and_on_the_robot(plain, tmp_path, monkeypatch):
    """Without the model and its tokenizer, which are large downloads."""
    monkeypatch.setattr(
        "lerobot.policies.pi05.processor_pi05.TokenizerProcessorStep", lambda **_: IdentityProcessorStep()
    )
    cfg = parsed(plain, "--policy.type=pi05")
    hooks = opened(cfg, resize="24x48")
    meta = hooks.make_train_eval_datasets(cfg)[0].meta
    cfg.policy.input_features = dataset_to_policy_features({key: meta.features[key] for key in (TOP, STATE)})
    before, _ = hooks.make_pre_post_processors(cfg.policy, dataset_stats=meta.stats)
    batch = next(iter(hooks.make_dataloaders(cfg, None, None, 0, RANKS)[0]))
    trained_on = before({**batch, TOP: batch[TOP] / 255})[TOP][:1]

    before.save_pretrained(tmp_path, config_filename="steps.json")
    frame = LeRobotDataset("me/toy", plain)[batch["index"][0].item()]
    on_robot = PolicyProcessorPipeline.from_pretrained(tmp_path, "steps.json")(frame)[TOP]
    pictures = [resize_with_pad_torch(each, 224, 224) for each in (trained_on, on_robot)]
    assert (pictures[0] - pictures[1]).abs().max() <= 1.5 / 255


@pytest.mark.parametrize("change", ["recorded", "excluded"])
def test_a_run_resumes_with_a_new_epoch_when_its_data_has_changed(
    train, plain, tmp_path, change, monkeypatch
):
    source = shutil.copytree(plain, tmp_path / "data")
    if change == "excluded":
        convert(plain, source := tmp_path / "shards")
    train(f"--dataset.root={source}", *tiny("linear"), "--steps=2")

    if change == "excluded":
        exclude(source / "train", [Exclusion(None, 28, 47)])
    else:
        dataset = LeRobotDataset.resume("me/toy", source)
        frame = {TOP: np.zeros((64, 64, 3), "u1"), STATE: np.ones(5, "f4"), "action": np.ones(4, "f4")}
        for _ in range(4):
            dataset.add_frame({**frame, "task": "rest"})
        dataset.save_episode(parallel_encoding=False)
        dataset.finalize()
    count = {"recorded": 52, "excluded": 28}[change]
    told = []
    monkeypatch.setattr("playshards.pipeline.lerobot.trainer.say", lambda *lines: told.extend(lines))
    assert sorted(indices(train(*resuming(tmp_path / "run", 2 + count // 4)))) == list(range(count))
    assert "begins a new epoch" in told[0]


def test_a_checkpoint_with_a_state_of_version_1_resumes(train, tmp_path):
    frozen = json.loads((HERE.parent / "training/states_of_version_1.json").read_text())["mixture"]
    file = mixture(tmp_path, {"root": V3}, {"root": V2, "episodes": [0, 2]})
    train(f"--dataset.root={file}", *tiny("linear"), "--seed=5", "--steps=2")
    (saved(tmp_path / "run") / "robot_statistics.json").unlink()
    record = {"options": {}, "loader": frozen["state"]}
    (saved(tmp_path / "run").parent / "training_state/playshards.json").write_text(json.dumps(record))
    steps = train(*resuming(tmp_path / "run", 4)) + train(*resuming(tmp_path / "run", 11))
    assert sorted(indices(steps)) == frozen["remaining"]


def test_datasets_may_come_and_go_and_the_policy_keeps_its_inputs(train, tmp_path):
    def reversed_joints(episode):
        return {key: values[:, ::-1] for key, values in following(episode).items()}

    write_arm(tmp_path / "a")
    write_arm(tmp_path / "mirror", reversed_joints, names=JOINTS[::-1], camera=None)
    write_arm(
        tmp_path / "small",
        partial(following, width=2, scale=0.01),
        robot="small",
        camera="observation.images.side",
    )
    write_arm(tmp_path / "wide", partial(following, width=4), robot="wide")
    file = mixture(tmp_path, {"root": "a"})
    (alone,) = train(f"--dataset.root={file}", *tiny("linear"), "--batch_size=90", "--steps=1")
    states = alone[STATE][alone["index"].argsort()]

    mixture(tmp_path, {"root": "mirror"}, {"root": "small"})
    (step,) = train(*resuming(tmp_path / "run", 2), "--batch_size=180")
    mirrored, small = step[STATE][step["index"].argsort()].split(90)
    assert torch.allclose(mirrored, states, atol=1e-4)
    assert torch.allclose(small.std(0), torch.tensor([1.0, 1, 0]), atol=0.02)
    assert step[TOP].shape == (180, 3, 32, 48) and "observation.images.side" not in step

    mixture(tmp_path, {"root": "a"}, {"root": "wide"})
    assert "the policy was made for 3" in train(*resuming(tmp_path / "run", 3), fails=True)


class Job:
    """The command in processes of its own, which record their steps in a folder."""

    def __init__(self, folder, launcher, *flags, **variables):
        folder.mkdir()
        self.folder = folder
        arguments = [sys.executable, *launcher, HERE / "recorded_run.py", "lerobot-train", *flags]
        variables |= {"RECORD": str(folder), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        self.process = psutil.Popen(
            list(map(str, arguments)), env=os.environ | variables, stdin=subprocess.DEVNULL
        )

    def kill_after(self, steps_on_all_ranks):
        try:
            while sum(file.read_text().count("\n") for file in self.folder.iterdir()) < steps_on_all_ranks:
                assert self.process.poll() is None
                time.sleep(0.1)
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in (*self.process.children(recursive=True), self.process):
                    process.kill()

    def steps(self):
        """A list for each rank."""
        return [
            list(map(json.loads, file.read_text().splitlines())) for file in sorted(self.folder.iterdir())
        ]


def torchrun():
    address = [f"--master-addr={HOST}", f"--master-port={free_ports(1)[0]}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]


def test_a_killed_run_resumes_on_two_ranks_and_on_one(train, plain, tmp_path):
    flags = ["--resize=32x32", *tiny("act"), "--dataset.image_transforms.enable=true", "--save_freq=4"]
    flags += [f"--dataset.root={plain}", f"--output_dir={tmp_path / 'run'}"]
    # An epoch has six steps on two ranks. The run is killed in the next, three steps after its checkpoint.
    killed = Job(tmp_path / "killed", torchrun(), *flags, STALL_AFTER="7")
    killed.kill_after(14)

    address = [f"--main_process_ip={HOST}", f"--main_process_port={free_ports(1)[0]}"]
    accelerate = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", *address]
    two = Job(tmp_path / "two", accelerate, *resuming(tmp_path / "run", 7), "--save_checkpoint=false")
    assert two.process.wait() == 0
    assert two.steps() == [rank[4:] for rank in killed.steps()]

    before = [index for rank in killed.steps() for step in rank[:4] for index in step["index"]]
    after = indices(train(*resuming(tmp_path / "run", 8), "--save_checkpoint=false"))
    assert sorted(before + after) == list(range(48))


THREE_ROBOTS = """
fps: own
datasets:
  - root: {real}/lerobot
    weight: {weights[0]}
    episodes: [10]
    rename: {{observation.images.cam_high: observation.images.top}}
  - root: {real}/rlds
    weight: {weights[1]}
    rename: {{observation/image_0: observation.images.top, observation/image_3: null}}
  - root: {real}/../calvin_sim.zip
    weight: {weights[2]}
    rename: {{rgb_static: observation.images.top, rgb_gripper: null}}
"""


@needs_samples
def test_three_real_robots_are_killed_on_two_ranks_and_resume_on_one_with_new_weights(train, tmp_path):
    file = tmp_path / "mix.yaml"
    file.write_text(THREE_ROBOTS.format(real=SAMPLES, weights=(3, 1, 1)))
    flags = [f"--dataset.root={file}", *tiny("linear"), "--resize=32x32", "--batch_size=32", "--save_freq=4"]
    killed = Job(tmp_path / "killed", torchrun(), *flags, f"--output_dir={tmp_path / 'run'}", STALL_AFTER="6")
    killed.kill_after(12)
    file.write_text(THREE_ROBOTS.format(real=SAMPLES, weights=(1, 2, 2)))
    steps = train(*resuming(tmp_path / "run", 44), "--save_checkpoint=false")

    # Frames are numbered on from dataset to dataset, and the last two have a sample for each.
    before = np.array([index for rank in killed.steps() for step in rank[:4] for index in step["index"]])
    after = np.array(indices(steps))
    g1_frames = json.loads((SAMPLES / "lerobot/meta/info.json").read_text())["total_frames"]
    robots = json.loads((saved(tmp_path / "run") / "robot_statistics.json").read_text())["robots"]
    counts = [robot["stats"]["action"]["count"][0] for robot in robots.values()]
    bounds = [g1_frames, g1_frames + counts[1]]
    first_actions = torch.cat([step["action"][:, 0] for step in steps])
    for number, (count, width, share) in enumerate(zip(counts, (26, 7, 7), (0.2, 0.4, 0.4), strict=True)):
        own = np.digitize(after, bounds) == number
        drawn = [*before[np.digitize(before, bounds) == number], *after[own]]
        assert abs(own.mean() - share) < 0.01
        assert Counter(Counter(drawn[:count]).values()) == {1: count}
        assert 0.8 < first_actions[own, :width].std(0).median() < 1.2


@needs_samples
def test_the_manuals_mixture_trains_with_diffusion(train, tmp_path):
    manual = (ROOT / "docs/lerobot-train.md").read_text().partition("```yaml")[2].partition("```")[0]
    manual = manual.replace("data/g1", str(SAMPLES / "lerobot")).replace("[0, 1, 2, 5]", "[10]")
    (tmp_path / "mix.yaml").write_text(manual.replace("data/bridge_dataset", str(SAMPLES / "rlds")))
    flags = ["--batch_size=1", "--policy.resize_shape=[48,64]", "--steps=1", "--save_checkpoint=false"]
    (step,) = train(f"--dataset.root={tmp_path / 'mix.yaml'}", *tiny("diffusion"), *flags)
    assert [value.shape for value in step.values() if getattr(value, "ndim", 0) == 5] == [
        (1, 2, 3, 480, 640)
    ] * 3
