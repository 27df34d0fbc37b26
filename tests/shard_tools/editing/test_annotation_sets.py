"""`annotate` touches no shard."""

import json
import shutil

import pytest

from playshards import ShardError, Split, annotate, verify
from tests import datasets
from tests.shard_tools.helpers import assert_tidy


@pytest.mark.slow
def test_old_annotation_tables_do_not_pile_up(out):
    for number in range(20):
        annotate(out, [(100, 101 + number)], ["more"], name="lang_more", append=True)
    assert len(Split(out).annotations("lang_more").texts) == 20
    assert len(json.loads((out / "manifest.json").read_text())["retired"]) == 16
    assert_tidy(out)


def test_annotations_are_added_and_replaced_without_touching_a_shard(shards, tmp_path, command):
    out = shutil.copytree(shards / "validation", tmp_path / "out")
    before = {path: stamp for path, stamp in datasets.stamps(out).items() if path.suffix == ".tar"}
    folder = datasets.write_annotations(tmp_path / "lang_clip", [(1000, 1050)], prefix="new")
    command("annotate", out, folder)
    arguments = ["annotate", out, folder / "auto_lang_ann.npy", "--name", "lang_annotations"]
    assert "--replace" in command(*arguments, fails=True)
    command(*arguments, "--replace")
    command(*arguments)
    split = Split(out)
    assert split.annotations("lang_clip").texts == split.annotations().texts == ["new thing 0"]
    assert list(split.goals()) == ["task_0"]
    assert before.items() <= datasets.stamps(out).items()
    assert verify(out) == []
    with pytest.raises(ShardError, match="frames 1140-1160"):
        annotate(out, [(1140, 1160)], ["too far"], name="lang_bad")


def test_annotate_can_append_and_names_its_keywords(converted, tmp_path, command):
    with pytest.raises(ShardError, match=r"append=True.*replace=True") as refusal:
        annotate(converted, [(25, 30)], ["second"])
    assert "--" not in str(refusal.value).replace(str(converted), "")
    more = datasets.write_annotations(tmp_path / "lang_annotations", [(25, 30)], prefix="also")
    assert "--append" in command("annotate", converted, more, fails=True)
    for _ in range(2):
        command("annotate", converted, more, "--append")
        assert Split(converted).annotations().texts == ["do thing 0", "also thing 0"]
