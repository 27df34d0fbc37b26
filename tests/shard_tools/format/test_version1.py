"""Shards of format version 1 must open in every later release. Never regenerate these files."""

import json
from pathlib import Path

from playshards import Split, verify

FOLDER = Path(__file__).parents[2] / "data/version1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def test_the_shards_are_whole():
    split = Split(FOLDER / "training")
    assert verify(FOLDER / "training") == []
    assert split.episodes.tolist() == [[300, 360], [100, 139], [140, 147], [400, 430], [500, 540]]
    assert split.scenes == {"A": [0, 350], "B": [351, 999]}
    assert split.annotations().texts == ["do thing 0", "do thing 1", "do thing 2"]
    assert split.goals()["task_0"]["ann"] == ["do it"]
    assert split.side_file(".hydra/merged_config.yaml") == b"env: {}\n"
    assert split.statistics["actions"] == EXPECTED["statistics"]
