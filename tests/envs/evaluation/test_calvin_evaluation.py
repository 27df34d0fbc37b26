"""Chains on CALVIN's own simulator. Needs calvin_env, the samples, and CALVIN_CHECKOUT."""

import importlib.util
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from benchmarks.calvin_script import CalvinScript
from benchmarks.evaluation import SENTENCES, Comparison
from playshards.envs import calvin_chains, evaluate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("calvin_env") is None, reason="calvin_env is not installed"),
    pytest.mark.skipif("PLAYSHARDS_SAMPLES" not in os.environ, reason="PLAYSHARDS_SAMPLES is not set"),
    pytest.mark.skipif("CALVIN_CHECKOUT" not in os.environ, reason="CALVIN_CHECKOUT names no mees/calvin"),
]


@pytest.fixture(scope="module")
def calvin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calvin")
    with zipfile.ZipFile(Path(os.environ["PLAYSHARDS_SAMPLES"]) / "calvin_sim.zip") as archive:
        archive.extract("calvin_sim/validation/.hydra/merged_config.yaml", folder)
    return Comparison(
        folder / "calvin_sim/validation", Path(os.environ["CALVIN_CHECKOUT"]), ["gripper"], False
    )


def test_sequential_mode_equals_calvins_loop(calvin):
    chains = calvin_chains()[6:8]
    expected, _ = calvin.calvins(chains)
    episodes = calvin.ours(CalvinScript(), chains, sequential=True)
    assert [{key: episode[key] for key in expected[0]} for episode in episodes] == expected
    assert any(episode["solved"] for episode in episodes)


def test_isolated_chains_depend_on_neither_processes_nor_a_kill(calvin, tmp_path):
    sentences = calvin.checkout / SENTENCES
    options = {"chains": 8, "max_steps": 80, "sentences": sentences, "cameras": ["gripper"], "use_egl": False}
    one = evaluate(calvin.split, CalvinScript, **options)
    assert one["average_length"] > 0 and one["simulator"].startswith("calvin_env ")
    assert evaluate(calvin.split, CalvinScript, processes=2, **options) == one

    command = [sys.executable, "-m", "playshards", "evaluate", calvin.split, "--out", tmp_path, "--no-egl"]
    command += ["--policy", "benchmarks.calvin_script:CalvinScript", "--sentences", sentences]
    command += ["--chains", "8", "--max-steps", "80", "--cameras", "gripper"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3]) as run:
        while not (tmp_path / "chains/00002.json").exists():
            assert run.poll() is None
            time.sleep(0.05)
        run.kill()
    assert not (tmp_path / "report.json").exists()
    subprocess.run([*command, "--resume"], cwd=Path(__file__).parents[3], check=True)
    assert json.loads((tmp_path / "report.json").read_text()) == one


def test_without_sentences_the_error_says_where_they_are(calvin):
    with pytest.raises(ValueError, match=r"new_playtable_validation\.yaml"):
        evaluate(calvin.split, CalvinScript, chains=2)
