"""Commands destroy nothing that is not theirs."""

import pytest

from playshards import ShardError, ShardWriter, convert, verify
from tests import datasets
from tests.shard_tools.helpers import small_split


def test_a_source_named_unfinished_inside_the_destination_survives(tmp_path, command):
    small_split(tmp_path / "data/unfinished")
    before = datasets.contents(tmp_path)
    assert "(unfinished)" in command("convert", tmp_path / "data/unfinished", tmp_path / "data", fails=True)
    assert datasets.contents(tmp_path) == before


LOOKALIKES = [
    "unfinished/notes.txt",
    "unfinished/plan.json",
    "unfinished/shard-000000.tar.receipt",
    "tables/mine.csv",
    "tables/index-00000000.parquet",
    ".hydra/config.yaml",
    "statistics.yaml",
    "shard-000007.tar",
    "thesis.draft",
    ".thesis.tex.0123abcd.draft",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_file_is_not_ours_by_its_name(small, converted, name):
    (converted / name).parent.mkdir(exist_ok=True)
    (converted / name).write_text("mine")
    commands = [
        lambda: convert(small, converted),
        lambda: convert(small, converted, profile="small", overwrite=True),
        lambda: ShardWriter(converted).add_episode([datasets.frame(0)]),
    ]
    for number, run in enumerate(commands):
        if number == 1 and name.startswith("unfinished/"):
            with pytest.raises(ShardError, match="holds other files"):
                run()
        else:
            run()
        assert (converted / name).read_text() == "mine"
        assert verify(converted) == []


@pytest.mark.parametrize("name", ["playshards.npz", "unfinished/plan.json", ".hydra/merged_config.yaml"])
def test_a_lookalike_does_not_open_a_folder_to_overwriting(small, tmp_path, name):
    for folder, text in ((small, "the source's"), (tmp_path / "out", "mine")):
        path = folder / (name if text == "mine" else ".hydra/merged_config.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    with pytest.raises(ShardError, match="holds other files"):
        convert(small, tmp_path / "out", overwrite=True)
    assert datasets.contents(tmp_path / "out") == {name: b"mine"}
