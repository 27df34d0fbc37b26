import subprocess
import sys

import pytest

from playshards import envs


def run_without_simulator_packages(code):
    block = "import sys; sys.modules.update(dict.fromkeys(['gym', 'gymnasium', 'pybullet', 'cv2']))\n"
    return subprocess.run([sys.executable, "-c", block + code], capture_output=True, text=True)


@pytest.mark.slow
def test_the_data_packages_and_the_agent_need_no_simulator_packages():
    result = run_without_simulator_packages(
        "from playshards.pipeline import *\nfrom playshards.shard_tools import *\n"
        "assert 'playshards.envs' not in sys.modules\nfrom playshards.envs import PreprocessAgent"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_command_names_the_missing_extra(tmp_path):
    result = run_without_simulator_packages(
        f"from playshards.__main__ import main; main(['record', {str(tmp_path)!r}])"
    )
    assert "'envs' extra" in result.stderr and "Traceback" not in result.stderr


def test_every_public_name_loads():
    assert [getattr(envs, name).__name__ for name in envs.__all__] == envs.__all__
