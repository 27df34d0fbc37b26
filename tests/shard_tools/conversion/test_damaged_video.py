"""One packet of a LeRobot dataset's video is damaged."""

import numpy as np
import pytest

from playshards import ShardError, Split, convert, exclude
from tests import datasets
from tests.cameras import numbered, plain_decode, write_video
from tests.lerobot_files import CAMERA, VIDEO, converted, spelling

av = pytest.importorskip("av")

PLACE = r"episode 1, frame 10 \(frame id 30\)"


def damaged(folder, encoder="libx264", intact_bytes=0):
    """Frame 30 is a key frame, which frame 31 needs. Returns the frames as they were before."""
    path = spelling(folder, [20, 20, 20]) / VIDEO
    options = {"g": "2", "bf": "0", "sc_threshold": "0"}
    frames = plain_decode(write_video(path, numbered(60), encoder, options))
    with av.open(str(path)) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux(video=0) if packet.size][30]
    content = bytearray(path.read_bytes())
    filling = b"\0" if intact_bytes else b"\xff"
    content[start + intact_bytes : start + size] = filling * (size - intact_bytes)
    path.write_bytes(content)
    return frames


@pytest.mark.parametrize("encoder", ["libx264", "libsvtav1"])
def test_a_wholly_bad_packet_is_a_bad_frame(tmp_path, encoder):
    if encoder not in av.codecs_available:
        pytest.skip(f"this PyAV lacks {encoder}")
    frames = damaged(source := tmp_path / "source", encoder)
    with pytest.raises(ShardError, match=rf"{PLACE}, camera {CAMERA}.*\n.*--skip-bad-frames"):
        convert(source, tmp_path / "refused")
    split = converted(source, skip_bad_frames=True)
    assert split.episodes.tolist() == [[0, 19], [20, 29], [32, 39], [40, 59]]
    assert split.annotations().ranges.tolist() == split.episodes.tolist()
    ids = datasets.ids_of(split.episodes)
    assert np.array_equal(split.read(CAMERA, ids), frames[ids])


def test_a_packet_that_does_not_decode_is_named_wherever_it_is_decoded(tmp_path):
    damaged(source := tmp_path / "source", intact_bytes=5)
    with pytest.raises(ShardError, match=rf"{CAMERA}', {PLACE}.*playshards check .* --exclude"):
        converted(source).read(CAMERA, range(20, 40))
    with pytest.raises(ShardError, match=rf"{PLACE}, camera {CAMERA}.*\n.*--skip-bad-frames"):
        convert(source, tmp_path / "jpeg", codec={CAMERA: "jpeg"})


@pytest.mark.parametrize("options", [{"profile": "small"}, {"fields": [CAMERA, "observation.state"]}])
def test_its_exclusion_outlives_an_overwrite(tmp_path, options):
    damaged(source := tmp_path / "source", intact_bytes=5)
    folder = converted(source).store.location
    exclude(folder, [(CAMERA, 30, 31, "it does not decode")])
    converted(source, overwrite=True, **options)
    assert Split(folder).excluded(CAMERA).tolist() == [[30, 31]]


def test_an_append_decodes_none_of_the_episodes_that_are_there(tmp_path):
    damaged(source := tmp_path / "source", intact_bytes=5)
    converted(source, episodes=[0, 1])
    assert converted(source, append=True).episodes.tolist() == [[0, 19], [20, 39], [40, 59]]
