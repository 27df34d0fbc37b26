import json
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from playshards.__main__ import main
from playshards.envs import evaluate

pytestmark = pytest.mark.slow

USERS_POLICY = """
import pathlib, time, torch
from playshards.envs import ScriptedPolicy

class Noisy:
    def __init__(self, noise):
        self.noise = float(noise)

    def reset(self):
        if pathlib.Path("stall").exists() and pathlib.Path("out/chains/00000.json").exists():
            time.sleep(600)

    def step(self, obs, goal):
        return ScriptedPolicy().step(obs, goal) + self.noise * torch.randn(7).numpy()
"""
ARGUMENTS = ["--policy", "users_policy:Noisy", "--policy-option", "noise=0.1", "--chains", "3"]
ARGUMENTS += ["--max-steps", "35", "--out", "out"]


@pytest.fixture
def expected(table, tmp_path, monkeypatch):
    (tmp_path / "users_policy.py").write_text(USERS_POLICY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    options = {"policy_options": {"noise": "0.1"}, "chains": 3, "max_steps": 35, "processes": 0}
    return evaluate(table / "shards", "users_policy:Noisy", **options)


def test_a_killed_run_resumes_to_the_same_report(table, tmp_path, expected):
    command = ["evaluate", str(table / "shards"), *ARGUMENTS]
    (tmp_path / "stall").touch()
    with subprocess.Popen([sys.executable, "-m", "playshards", *command]) as run:
        while not (tmp_path / "out/chains/00000.json").exists():
            assert run.poll() is None
            time.sleep(0.05)
        run.kill()
    (tmp_path / "stall").unlink()
    assert "add --resume" in CliRunner().invoke(main, command).stderr
    result = CliRunner().invoke(main, [*command, "--processes", "2", "--resume"])
    assert "1 of 3 chains are kept" in result.stderr
    assert f"Average length: {expected['average_length']:.3f} (95% confidence interval" in result.stdout
    assert json.loads((tmp_path / "out/report.json").read_text()) == expected


def test_torchrun_shares_the_chains(table, tmp_path, expected):
    launch = ["torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = ["-m", "playshards", "evaluate", table / "shards", *ARGUMENTS, "--processes", "0"]
    result = subprocess.run([sys.executable, "-m", *launch, *command], capture_output=True, text=True)
    assert result.returncode == 0 and "2/2" in result.stderr and "1/1" in result.stderr, result.stderr
    assert json.loads((tmp_path / "out/report.json").read_text()) == expected


def test_without_out_a_new_folder_is_named_and_errors_are_messages(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = ["evaluate", str(table / "npz"), "--policy", "playshards.envs:ScriptedPolicy", "--chains", "1"]
    result = CliRunner().invoke(main, [*command, "--processes", "0", "--cameras", "none"])
    (folder,) = tmp_path.iterdir()
    assert f"add --out {folder.name}" in result.stderr and "Average length: 5.000" in result.stdout
    for flags, message in ((["--part", "0/2"], "need a folder"), (["--policy-option", "x"], "KEY=VALUE")):
        result = CliRunner().invoke(main, [*command, *flags], catch_exceptions=False)
        assert result.exit_code and message in result.stderr


def test_the_other_commands_and_help_import_neither_torch_nor_a_simulator():
    code = "import sys; sys.modules.update(dict.fromkeys(['torch', 'gym', 'pybullet']))\n"
    code += "from playshards.__main__ import main; main(['--help'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "evaluate" in result.stdout and "convert" in result.stdout, result.stderr
