"""What `convert` needs of a source, and says of it."""

import numpy as np

from playshards import Split, convert, verify
from tests import datasets

ALL_CLEAR = "every frame equals the source"


def test_a_split_that_cannot_be_converted_is_named(small, tmp_path, command):
    small.with_name("validation").symlink_to(tmp_path / "unmounted")
    assert "validation" in command("convert", small.parent, tmp_path / "out", "--jobs", 1)
    output = command("verify", tmp_path / "out", small.parent, "--jobs", 1)
    assert ALL_CLEAR not in output
    assert "validation" in output


def test_the_summary_says_whether_the_last_step_is_used(small, tmp_path, command):
    (tmp_path / "episodes").mkdir()
    for number in range(2):
        np.savez(tmp_path / f"episodes/{number}.npz", action=np.zeros((9, 2)), reward=np.arange(9) == 8)
    assert "last step: valid" in command("convert", tmp_path / "episodes", tmp_path / "out", "--jobs", 1)
    assert "last step: in no window" in command("convert", small, tmp_path / "calvin", "--jobs", 1)


def test_language_only_needs_only_the_annotated_frames(small, tmp_path):
    convert(small, tmp_path / "from all", language_only=True)
    for frame_id in {*range(40)} - {*range(5, 21)}:
        datasets.frame_path(small, frame_id).unlink()
    convert(small, tmp_path / "out", language_only=True)
    assert datasets.contents(tmp_path / "out") == datasets.contents(tmp_path / "from all")
    assert verify(tmp_path / "out", small) == []


def test_episodes_are_chosen_by_numbers_and_ranges(npz, tmp_path, command):
    arguments = ["convert", npz / "training", tmp_path, "--jobs", 1, "--fields", "actions", "--episodes"]
    for text, message in (("3-1", "such as 0,3,5-9"), ("", "such as 0,3,5-9"), ("2-4", "has no episode 4")):
        assert message in command(*arguments, text, fails=True)
    command(*arguments, "3, 1-2,2")
    assert Split(tmp_path).episodes.tolist() == list(map(list, datasets.EPISODES[1:]))
