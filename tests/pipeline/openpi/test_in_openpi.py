"""The launcher in the real openpi, which is not on PyPI. Run this file in openpi's own environment."""

import dataclasses
import importlib.util
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from tests.pipeline.openpi import small_openpi
from tests.pipeline.training.arms import V3, mixture
from tests.servers import free_ports

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("openpi"), reason="openpi is not installed"),
]
ROOT = Path(__file__).parents[3]
LENGTHS = (17, 23)
FRAMES = sum(LENGTHS)
STEPS = 12  # of eight samples, so they span two ends of an epoch of lab/aloha
LAYOUTS = {
    "lab/aloha": ({small_openpi.TOP: ("video", 240, 320)}, {"observation.state": 14, "action": 14}),
    "lab/libero": (
        {"image": ("image", 256, 256), "wrist_image": ("image", 96, 128)},
        {"state": 8, "actions": 7},
    ),
    "lab/droid": (
        dict.fromkeys(
            ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"), ("image", 90, 160)
        ),
        {"joint_position": 7, "gripper_position": 1, "actions": 8},
    ),
}


def record(repo_id):
    """With the writer of the LeRobot that openpi pins, which gives version 2.1."""
    from lerobot.common.datasets.lerobot_dataset import LeRobotDataset

    cameras, vectors = LAYOUTS[repo_id]
    features = {key: {"dtype": "float32", "shape": (width,), "names": None} for key, width in vectors.items()}
    for key, (dtype, *size) in cameras.items():
        features[key] = {"dtype": dtype, "shape": (*size, 3), "names": ["height", "width", "channel"]}
    dataset = LeRobotDataset.create(repo_id, 10, robot_type=repo_id[4:], features=features)
    generator = np.random.default_rng(0)
    for length, task in zip(LENGTHS, ("fold the towel", "open_the lid")):
        for _ in range(length):
            frame = {key: generator.random(width, np.float32) for key, width in vectors.items()}
            for key, (_, height, width) in cameras.items():
                blocks = generator.integers(0, 256, (height // 2, width // 2, 3), np.uint8)
                frame[key] = blocks.repeat(2, 0).repeat(2, 1)
            dataset.add_frame(frame | {"task": task})
        dataset.save_episode()


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """Every cache lies here, and nothing is fetched or reported."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HOME", "OPENPI_DATA_HOME", "HF_HOME", "HF_LEROBOT_HOME"):
            patch.setenv(name, str(home))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("JAX_PLATFORMS", "cpu")
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.chdir(home)
        small_openpi.write_tokenizer(home)
        small_openpi.install()
        for repo_id in LAYOUTS:
            record(repo_id)
        yield home


def configured(name, repo_id, **model):
    """One of openpi's configurations, on our data and without assets to download."""
    from openpi.training import config as configs

    config = configs.get_config(name)
    data = dataclasses.replace(config.data, repo_id=repo_id, assets=configs.AssetsConfig())
    model = dataclasses.replace(config.model, **model)
    return dataclasses.replace(config, data=data, model=model, batch_size=8, num_workers=0, exp_name="a")


def our_loader(config):
    from playshards.pipeline.openpi.checkpoints import Progress
    from playshards.pipeline.openpi.internals import Loader

    return Loader(config, config.data.create(config.assets_dirs, config.model), Progress())


def an_epoch(batches):
    """Each leaf of all samples, sorted by their state."""
    import jax

    trees = [{**seen.to_dict(), "actions": actions} for seen, actions in islice(batches, FRAMES // 8)]
    whole = jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
    order = whole["state"][:, 0].argsort()
    return {str(path): values[order] for path, values in jax.tree.leaves_with_path(whole)}


@pytest.mark.parametrize(
    ("name", "repo_id", "model", "framework"),
    [
        ("pi0_aloha_sim", "lab/aloha", {}, "jax"),
        ("pi0_aloha_sim", "lab/aloha", {"pi05": True, "discrete_state_input": True}, "pytorch"),
        ("pi0_libero", "lab/libero", {}, "pytorch"),
        ("pi05_libero", "lab/libero", {}, "jax"),
        ("pi05_droid_finetune", "lab/droid", {}, "jax"),
        ("pi0_fast_libero", "lab/libero", {}, "jax"),
    ],
)
def test_samples_equal_those_of_openpis_own_loader(name, repo_id, model, framework, tmp_path, capsys):
    import jax
    from openpi.shared import normalize
    from openpi.training import data_loader

    config = configured(name, repo_id, **model, max_token_len=200)
    config = dataclasses.replace(config, assets_base_dir=str(tmp_path))
    loader = our_loader(config)
    assert "full size" not in capsys.readouterr().err
    normalize.save(config.assets_dirs / repo_id, loader.data_config().norm_stats)
    sharding = None
    if framework == "jax":
        sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])

    ours = an_epoch(loader.create(config, sharding=sharding, shuffle=True, framework=framework))
    theirs = an_epoch(data_loader.create_data_loader(config, framework=framework))
    assert ours.keys() == theirs.keys()
    for path, expected in theirs.items():
        assert (ours[path].shape, ours[path].dtype) == (expected.shape, expected.dtype), path
        tolerance = 2 / 255 + 1e-6 if expected.ndim == 4 else 1e-5
        assert np.abs(ours[path].astype(np.float64) - expected).max() <= tolerance, path


@pytest.mark.parametrize(("name", "repo_id"), [("pi0_aloha_sim", "lab/aloha"), ("pi0_libero", "lab/libero")])
def test_statistics_are_those_of_compute_norm_stats(name, repo_id, tmp_path, monkeypatch):
    from openpi import transforms
    from openpi.shared import normalize
    from openpi.training import config as configs

    config = dataclasses.replace(configured(name, repo_id), assets_base_dir=str(tmp_path))
    ours = our_loader(config).data_config().norm_stats
    monkeypatch.setitem(configs._CONFIGS_DICT, name, config)
    script = runpy.run_path(str(Path(transforms.__file__).parents[2] / "scripts/compute_norm_stats.py"))
    script["main"](name)
    for key, theirs in normalize.load(config.assets_dirs / repo_id).items():
        np.testing.assert_allclose(ours[key].mean, theirs.mean, atol=1e-5)
        np.testing.assert_allclose(ours[key].std, theirs.std, atol=1e-5)

    # Its quantiles come from a histogram, which is coarse for so few values. These are of the same values.
    data_config = config.data.create(config.assets_dirs, config.model)
    batches, _ = script["create_torch_dataloader"](
        data_config, config.model.action_horizon, 8, config.model, 0
    )
    batches = list(batches)
    for key, own in ours.items():
        values = np.concatenate([batch[key] for batch in batches]).reshape(-1, len(own.mean))
        np.testing.assert_allclose([own.q01, own.q99], np.quantile(values, [0.01, 0.99], axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("debug", "debug makes up its samples"),
        ("pi0_fast_full_droid_finetune", "pi0_fast_full_droid_finetune sets rlds_data_dir"),
        ("pi0_fast_libero --pytorch", "pi0_fast_libero is a pi0-FAST model"),
        ("pi0_aloha", "pi0_aloha names no dataset"),
        ("pi0_libero --data lab/aloha", "pi0_libero reads image, wrist_image, but"),
        ("pi0_aloha --data lab/aloha", "the transforms of pi0_aloha fail .* Prompt is required"),
        ("small --model.action-dim 7", r"small needs actions of the shape \(5, 7\)"),
        ("pi0_librero", "Did you mean 'pi0_libero'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_anything_is_overwritten(command, home, flags, words):
    kept = home / "checkpoints" / flags.split()[0] / "old/7"
    kept.mkdir(parents=True, exist_ok=True)
    output = command("openpi-train", *flags.split(), "--exp-name", "old", "--overwrite", fails=True)
    assert re.search(words, output), output
    assert kept.exists()


def test_a_seam_that_has_moved_is_named(command, monkeypatch):
    from openpi.training import checkpoints

    monkeypatch.setattr(checkpoints, "save_state", lambda manager, state, step: None)
    output = command("openpi-train", "small", "--exp-name", "a", fails=True)
    assert re.search("save_state in .*checkpoints.py is not as in openpi's commit", output)


def launched(name, *flags, devices=8, ranks=1):
    arguments = [sys.executable]
    if ranks > 1:
        arguments += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        arguments.append(f"--master-port={free_ports(1)[0]}")
    arguments += [small_openpi.__file__, "openpi-train", "small", "--exp-name", name, *map(str, flags)]
    environment = os.environ | {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    with Path(f"{name}.log").open("w") as log:
        return subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)


def losses(name, *flags, steps=STEPS, **machine):
    """Trains to the end, and gives the loss that each step has printed."""
    code = launched(name, "--num-train-steps", steps, *flags, **machine).wait()
    log = Path(f"{name}.log").read_text()
    assert code == 0, log[-3000:]
    found = {int(step): float(loss) for step, loss in re.findall(r"(?i)step[ =](\d+).*? loss=(\S+\d)", log)}
    assert found and np.isfinite(list(found.values())).all()
    return found


def kill_after_a_checkpoint(name, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILL_AFTER", f"checkpoints/small/{name}/4")
        process = launched(name, "--num-train-steps", STEPS, *flags)
    assert process.wait() == -signal.SIGKILL, Path(f"{name}.log").read_text()[-3000:]


@pytest.fixture(scope="module")
def two_robots(home):
    return mixture(home, {"repo_id": "lab/aloha"}, {"root": V3}, fps="own")


def test_it_trains_from_the_configurations_own_dataset_and_the_checkpoint_is_served(home):
    from openpi.policies.policy_config import create_trained_policy
    from openpi.training import config as configs

    assert list(losses("own")) == list(range(STEPS))
    assert not (home / "assets").exists()
    policy = create_trained_policy(configs.get_config("small"), home / f"checkpoints/small/own/{STEPS - 1}")
    picture = np.zeros((3, 240, 320), np.uint8)
    answer = policy.infer({"images": {"cam_high": picture}, "state": np.ones(14) / 2, "prompt": "fold"})
    assert answer["actions"].shape == (small_openpi.HORIZON, 14)
    assert np.isfinite(answer["actions"]).all()


def test_it_trains_from_version_3():
    assert list(losses("v3", "--data", V3, steps=3)) == [0, 1, 2]


def test_a_killed_run_on_a_mixture_resumes_with_the_same_losses_on_any_number_of_devices(home, two_robots):
    from openpi.training.checkpoints import load_norm_stats

    whole = losses("whole", "--data", two_robots)
    assets = home / f"checkpoints/small/whole/{STEPS - 1}/assets"
    first, second = re.findall(r": (robot-\S+)", Path("whole.log").read_text())
    served = load_norm_stats(assets, "lab/aloha")["state"].mean
    assert served.tolist() == load_norm_stats(assets, first)["state"].mean.tolist()
    assert len(load_norm_stats(assets, second)["state"].mean) < len(served) == 14

    kill_after_a_checkpoint("killed", "--data", two_robots)
    shutil.copytree("checkpoints/small/killed", "checkpoints/small/moved")
    resumed = losses("killed", "--resume")
    assert resumed == {step: whole[step] for step in range(5, STEPS)}
    assert losses("moved", "--resume", "--fsdp-devices", 2, devices=2) == pytest.approx(resumed, abs=3e-4)


def test_the_pytorch_trainer_resumes_with_the_same_losses_and_goes_on_with_two_processes(home):
    from openpi.training.checkpoints import load_norm_stats

    whole = losses("torch", "--pytorch")
    assert len(load_norm_stats(home / "checkpoints/small/torch/12/assets", "lab/aloha")["actions"].q99) == 14
    kill_after_a_checkpoint("torch-killed", "--pytorch")
    resumed = losses("torch-killed", "--resume")
    assert resumed == {step: whole[step] for step in range(4, STEPS)}
    assert list(losses("torch", "--resume", steps=16, ranks=2)) == [12, 13, 14, 15]

    # Without our file, it is a checkpoint of plain openpi.
    (home / "checkpoints/small/torch/16/assets/playshards.json").unlink()
    assert list(losses("torch", "--resume", "--pytorch", steps=18)) == [16, 17]
    assert "measured" not in Path("torch.log").read_text()
