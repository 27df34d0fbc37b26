"""Each codec through conversion, the loaders, remote storage and the commands."""

import numpy as np
import pytest

from playshards import Split, WindowDataset, WindowLoader, WindowStream, convert, verify
from playshards.shard_tools.codecs.table import as_stored
from tests.cameras import plain_decode
from tests.servers import WebServer

pytest.importorskip("av", reason="needs the video extra")
from benchmarks.generated_lerobot import CAMERA, write_lerobot

pytestmark = pytest.mark.slow

LENGTHS = [23, 31, 26]
CHOICES = {"video": {}, "jpeg": {"codec": {CAMERA: "jpeg:80"}, "resize": {CAMERA: "24x20"}}}


@pytest.fixture(scope="module")
def lerobot(tmp_path_factory):
    """All episodes share a file, and two start between its key frames."""
    return write_lerobot(tmp_path_factory.mktemp("lerobot") / "source", LENGTHS, "v3.0", key_interval=16)


@pytest.fixture(scope="module", params=CHOICES)
def converted(request, lerobot, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    convert(lerobot, folder, **CHOICES[request.param])
    field = Split(folder / "train").fields[CAMERA]
    assert field.codec == request.param
    return folder, np.stack([as_stored(field, frame) for frame in plain_decode(next(lerobot.rglob("*.mp4")))])


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("decoded_bytes", [None, 64 << 20])
@pytest.mark.parametrize("shuffle", ["global", "streaming"])
def test_padded_windows_hold_the_stored_frames(converted, shuffle, decoded_bytes, remote):
    folder, frames = converted
    space = {"rgb_obs": [CAMERA], "state_obs": ["observation.state"], "actions": ["action"]}
    with WebServer(folder) as server:
        location = f"{server.url}/train" if remote else folder / "train"
        windows, seen = WindowDataset(location, space, min_window_size=3, max_window_size=8), []
        for batch in WindowLoader(WindowStream(windows, shuffle, decoded_bytes=decoded_bytes), batch_size=8):
            episodes, steps = np.moveaxis(batch["robot_obs"].numpy().astype(int), 2, 0)
            expected = frames[np.cumsum([0, *LENGTHS])[episodes] + steps]
            assert np.array_equal(np.moveaxis(batch["rgb_obs"][CAMERA].numpy(), 2, 4), expected)
            seen += batch["idx"].tolist()
    assert sorted(seen) == list(range(len(windows)))


def test_the_commands_read_every_codec(converted, lerobot, tmp_path, command):
    folder, _ = converted
    assert verify(folder, lerobot) == []
    assert Split(folder / "train").fields[CAMERA].describe_codec() in command("info", folder)
    command("preview", folder / "train", "--out", tmp_path / "preview.png")
    command("export", folder / "train", tmp_path / "npz")
    assert np.load(tmp_path / "npz/ep_start_end_ids.npy").tolist() == [[0, 22], [23, 53], [54, 79]]


@pytest.mark.parametrize("choice", CHOICES)
def test_other_processes_write_the_same_bytes(lerobot, tmp_path, choice):
    for jobs in (1, 2):
        convert(lerobot, tmp_path / str(jobs), jobs=jobs, **CHOICES[choice])
    assert Split(tmp_path / "1/train").manifest == Split(tmp_path / "2/train").manifest
