"""Exclusions are given by hand, listed and undone."""

import pytest

from playshards import ShardWriter, Split
from tests.shard_tools.helpers import record


@pytest.fixture
def folder(tmp_path):
    with ShardWriter(tmp_path) as writer:
        record(writer, episodes=4, length=5)
    return tmp_path


def test_episodes_and_frames_of_fields_are_excluded_and_listed(folder, command):
    assert command("exclude", folder).endswith("0 frames excluded\n")
    assert "10 frames newly" in command("exclude", folder, "--episodes", "0,3", "--cause", "the cup\nfell")
    command("exclude", folder, "--frames", "8-11", "--fields", "image")
    split = Split(folder)
    assert split.excluded("x").tolist() == [[0, 4], [15, 19]]
    assert split.excluded("image").tolist() == [[0, 4], [8, 11], [15, 19]]
    assert [" ".join(line.split()) for line in command("exclude", folder, "--list").splitlines()[2:]] == [
        "episode 0 0-4 (all) the cup fell",
        "episode 1 8-9 image by hand",
        "episode 2 10-11 image by hand",
        "episode 3 15-19 (all) the cup fell",
    ]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (["--all"], []),
        (["--episodes", "1"], [[0, 4], [10, 11]]),
        (["--frames", "1-2,11"], [[0, 0], [3, 4], [8, 10]]),
        (["--fields", "image"], [[0, 4]]),
    ],
)
def test_any_part_is_undone(folder, command, flags, left):
    command("exclude", folder, "--episodes", "0")
    command("exclude", folder, "--frames", "8-11", "--fields", "image")
    assert "frames restored" in command("exclude", folder, "--undo", *flags)
    assert Split(folder).excluded("image").tolist() == left


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--undo"], "needs either --all"),
        (["--undo", "--all", "--episodes", "1"], "needs either --all"),
        (["--all"], "without --undo"),
        (["--fields", "x"], "without --episodes or --frames"),
        (["--list", "--episodes", "1"], "no effect with --list"),
        (["--episodes", "1", "--frames", "2"], "not both"),
        (["--episodes", "4"], "has no episode 4"),
        (["--frames", "18-20"], "has no frame 20"),
        (["--frames", "9-3"], "nor a range"),
        (["--frames", "3", "--fields", "y"], "has no field 'y'"),
    ],
)
def test_what_is_unclear_is_refused(folder, command, flags, cause):
    assert cause in command("exclude", folder, *flags, fails=True)
    assert Split(folder).exclusions == []


def test_numbers_need_one_split(shards, command):
    assert "training, validation" in command("exclude", shards, "--episodes", "0", fails=True)
    assert command("exclude", shards).count("0 frames excluded") == 2
