"""A request can change each frame as it leaves the decoder."""

import numpy as np
import pytest

from playshards.shard_tools.codecs import lossless
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.codecs.video_file import encode_video
from tests.cameras import moving_scene, picture, write_split


class Halve:
    shape = (32, 40, 3)

    def apply(self, frames, out):
        out[:] = frames[:, ::2, ::2]


@pytest.mark.parametrize("kind", ["arrays", "JPEG", "PNG", "video"])
def test_steps_give_what_they_would_make_of_the_whole_frames(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(lossless, "_SCRATCH_BYTES", 50_000)
    values = moving_scene(40)
    if kind == "video":
        pytest.importorskip("av")
        video = encode_video(values, 30, lossless=False)
        values = [video[n] for n in range(40)]
    elif kind != "arrays":
        values = [StoredImage(picture(frame, kind), "a") for frame in values]
    split = write_split(tmp_path / "split", [{"camera": value} for value in values], shards=[21])
    rows = np.array([[*range(3, 25), 24, 24], [39, 0, 0, *range(5, 26)]])
    request = split.reader("camera").request(rows, steps=Halve())
    assert np.array_equal(request.result(), np.stack(values)[rows][:, :, ::2, ::2])
    assert len(np.unique(rows[0])) + len(np.unique(rows[1])) <= request.decoded_frames < 80
