"""LeRobot is imported within the fixtures, so that without it the tests are skipped."""

import math
import sys

import pytest


@pytest.fixture(autouse=True)
def flags_without_help(monkeypatch):
    """Each parse would spend seconds on finding the help texts of 2,500 flags in LeRobot's source."""
    monkeypatch.setattr("draccus.wrappers.field_wrapper.FieldWrapper.help", "")


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    from tests.pipeline.lerobot.runs import plain_features, write_dataset

    return write_dataset(tmp_path_factory.mktemp("plain") / "data", plain_features(), [16, 12, 20])


@pytest.fixture
def train(command, monkeypatch, tmp_path):
    """Runs the command in this process, and gives each step's batch as the policy got it."""
    from lerobot.scripts import lerobot_train as script

    from playshards.pipeline.lerobot.trainer import REPLACED

    stock = {name: getattr(script, name) for name in REPLACED}
    update_policy = script.update_policy
    steps = []

    def recorded(metrics, policy, batch, *arguments, **keywords):
        metrics, outputs = update_policy(metrics, policy, batch, *arguments, **keywords)
        assert math.isfinite(metrics.loss.val)
        steps.append({**batch, **(outputs or {})})
        return metrics, outputs

    def run(*flags, out="run", fails=False):
        for name, function in stock.items():
            monkeypatch.setattr(script, name, function)
        steps.clear()
        told = command("lerobot-train", *flags, f"--output_dir={tmp_path / out}", fails=fails)
        return told if fails else list(steps)

    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(script, "update_policy", recorded)
    return run
