"""--codec and --resize, through every command."""

import json

import numpy as np
import pytest
from PIL import Image

from playshards import Split, convert, verify
from tests import datasets

LOSSY = ["--codec", "rgb_static=jpeg:75", "--resize", "rgb_static=4x6", "--resize", "depth_static=2x3"]


@pytest.mark.slow
def test_lossy_fields_work_with_every_command_and_are_named(source, tmp_path, command):
    command("convert", source, out := tmp_path / "out", *LOSSY)
    fields = json.loads(command("info", out, "--json"))["fields"]
    assert [name for name, field in fields.items() if field["lossy"]] == ["depth_static", "rgb_static"]
    assert fields["rgb_static"]["shape"] == [4, 6, 3]
    assert "jpeg:75 (lossy), resized from 8x10x3" in command("info", out)
    output = command("verify", out, source, "--jobs", 1)
    assert "every frame equals the source" not in output
    assert "only the source holds the original rgb_static" in output
    command("preview", out, "--out", tmp_path / "p.png")
    assert Image.open(tmp_path / "p.png").height > 300
    command("export", out, tmp_path / "small files")
    assert np.load(tmp_path / "small files/ep_lens.npy").tolist() == [61, 40, 8]
    assert "as jpeg:75 (lossy)" in command("convert", source, out, fails=True)

    np.savez(
        datasets.frame_path(source, 333), **datasets.frame(333) | {"rgb_static": np.zeros((8, 10, 3), "u1")}
    )
    assert "frame 333 differs from the source in rgb_static" in verify(out, source)[0]


@pytest.mark.slow
def test_parts_processes_and_repairs_give_the_same_lossy_shards(npz, tmp_path):
    options = {"codec": {"rgb_static": "jpeg"}, "resize": {"rgb_gripper": (3, 3)}}
    convert(npz / "training", tmp_path / "one", **options)
    convert(npz / "training", tmp_path / "many", part=(1, 2), **options)
    convert(npz / "training", tmp_path / "many", part=(0, 2), jobs=2, **options)
    datasets.flip_byte(tmp_path / "many/shard-000001.tar")
    assert convert(npz / "training", tmp_path / "many", **options)[0].shards_written == 1
    assert datasets.contents(tmp_path / "many") == datasets.contents(tmp_path / "one")


@pytest.mark.slow
def test_appended_episodes_are_stored_as_the_others_are(source, tmp_path, command):
    command("convert", source, out := tmp_path / "out", *LOSSY)
    datasets.write_split(source, [*datasets.SHORT_EPISODES, (400, 409)])
    convert(source, out, append=True)
    assert Split(out).episodes.tolist()[3:] == [[400, 409]]
    assert verify(out, source) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--codec", "jpeg"], "is not of the form FIELD="),
        (["--codec", "rgb_statc=jpeg"], "names no field"),
        (["--codec", "rgb_static=jpeg:0"], "from 1 to 100"),
        (["--codec", "rgb_static=jpeg", "--codec", "rgb_static=lossless"], "given twice"),
        (["--codec", "actions=jpeg"], "cannot store actions"),
        (["--resize", "rgb_static=224"], "a height and a width"),
    ],
)
def test_a_bad_choice_is_refused_before_anything_is_written(npz, tmp_path, command, flags, message):
    assert message in command("convert", npz, tmp_path / "out", *flags, fails=True)
    assert not (tmp_path / "out").exists()
