import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "closed_loop.py"


@pytest.mark.slow
def test_the_loop_closes_in_small(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLE, tmp_path, "--small"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    trained, random = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("trained", "random"))
    assert trained["complete"] and trained["settings"] | {"policy": None} == random["settings"] | {
        "policy": None
    }
    assert trained["success_rate"] >= random["success_rate"] + 0.5
