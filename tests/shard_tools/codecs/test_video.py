"""Copied video equals a plain decode of its source from the start, wherever clips and reads begin."""

import io
import multiprocessing
import pickle
import struct
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from playshards import ShardError, decode_member
from playshards.shard_tools.codecs.table import as_stored
from playshards.shard_tools.codecs.video_file import VideoFile, encode_video
from tests import datasets
from tests.cameras import join_videos, moving_scene, plain_decode, write_split, write_video

av = pytest.importorskip("av", reason="needs the video extra")

FRAMES = 70
B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"
VIDEOS = {
    "b_frames.mp4": {"options": {"x264-params": f"keyint=12:{B_FRAMES}"}},
    "open_gop.mp4": {"options": {"x264-params": f"keyint=10:open-gop=1:{B_FRAMES}"}},
    "one_gop.mp4": {"options": {"x264-params": f"keyint=250:{B_FRAMES}"}},
    "intra_refresh.mp4": {"options": {"x264-params": "keyint=10:intra-refresh=1:bframes=0"}},
    "trimmed_by_edit_list.mp4": {"options": {"x264-params": f"keyint=12:{B_FRAMES}"}, "shift": -5},
    "full_range_bt709.mp4": {"options": {"g": "8"}, "color_range": 2, "colorspace": 1},
    "ten_bit_444.mp4": {"options": {"g": "8"}, "pix_fmt": "yuv444p10le", "colorspace": 9},
    "open_gop.mkv": {"options": {"x264-params": f"keyint=10:open-gop=1:{B_FRAMES}"}},
    "hevc_open_gop.mp4": {
        "encoder": "libx265",
        "options": {"preset": "ultrafast", "x265-params": f"keyint=10:{B_FRAMES}:log-level=none"},
    },
    "av1_as_lerobot.mp4": {"encoder": "libsvtav1", "options": {"g": "2", "preset": "12"}},
    "av1_long_gop.mp4": {"encoder": "libsvtav1", "options": {"g": "32", "preset": "12"}, "colorspace": 1},
    "vp9.webm": {"encoder": "libvpx-vp9", "options": {"g": "16", "deadline": "realtime"}, "color_range": 2},
    "colours_only_in_the_container.mp4": {
        "encoder": "mpeg4",
        "options": {"bf": "2"},
        "color_range": 2,
        "colorspace": 1,
        "color_primaries": 1,
        "color_trc": 1,
    },
    "some_colours_only_in_the_container.mkv": {"encoder": "mpeg4", "color_range": 2, "colorspace": 1},
}


@pytest.fixture(scope="module", params=VIDEOS)
def source(request, tmp_path_factory):
    path = write_video(
        tmp_path_factory.mktemp("video") / request.param, moving_scene(FRAMES), **VIDEOS[request.param]
    )
    return path, plain_decode(path)


@pytest.fixture(scope="module")
def open_gop(tmp_path_factory):
    return write_video(
        tmp_path_factory.mktemp("video") / "a.mp4", moving_scene(FRAMES), **VIDEOS["open_gop.mp4"]
    )


def copied(folder, path, numbers=None, **options):
    video = VideoFile(path, path.name)
    return write_split(folder, [{"camera": video[n]} for n in numbers or range(len(video))], **options)


def remux(source, path, movflags):
    with av.open(str(source)) as whole, av.open(str(path), "w", options={"movflags": movflags}) as out:
        stream = out.add_stream_from_template(whole.streams.video[0], opaque=True)
        for packet in filter(lambda packet: packet.size, whole.demux()):
            packet.stream = stream
            out.mux(packet)


def members(folder):
    for shard in sorted(folder.glob("*.tar")):
        with tarfile.open(shard) as tar:
            yield from ((member.name, tar.extractfile(member).read()) for member in tar)


@pytest.mark.slow
def test_any_rows_of_any_clips_equal_a_plain_decode(source, tmp_path):
    (path, expected), random = source, np.random.default_rng(0)
    split = copied(tmp_path / "split", path, forced=[1, 9, 19, 20, 38], shards=[29, 53])
    assert np.array_equal(split.read("camera", range(len(expected))), expected)
    for frame in range(len(expected)):
        assert np.array_equal(split.read("camera", frame), expected[frame]), frame
    steps = random.choice([1, 1, 1, 0, 4, -3], size=(6, 9))
    rows = np.clip(steps.cumsum(axis=1) + random.integers(FRAMES, size=(6, 1)), 0, len(expected) - 1)
    request = pickle.loads(pickle.dumps(split.reader("camera").request(rows)))
    assert np.array_equal(request.result(slice(2, 6)), expected[rows[2:]])
    decoded = [decode_member(*member) for member in members(tmp_path / "split")]
    assert np.array_equal(np.concatenate(decoded), expected)
    stored = list(split.stored("camera", range(5, len(expected))))
    assert np.array_equal(stored, expected[5:])
    again = write_split(tmp_path / "again", [{"camera": frame} for frame in stored])
    assert np.array_equal(again.read("camera", range(len(stored))), expected[5:])


@pytest.mark.slow
def test_a_source_decodes_in_any_order(source):
    path, expected = source
    with path.open("rb") as file:
        video = VideoFile(file, path.name)
        assert len(video) == len(expected)
        assert np.diff(video.times) == pytest.approx(1 / 30, abs=1e-3)
        for number in [
            *range(len(video)),
            40,
            40,
            39,
            *np.random.default_rng(0).integers(len(video), size=12),
        ]:
            assert np.array_equal(video[number], expected[number]), number


@pytest.mark.parametrize(
    "numbers", [[3, 3, 3, 4, 6, 6, 11], range(1, FRAMES, 3), [50, 51, 8, 9, 66, 9, 9]], ids=str
)
def test_frames_may_be_repeated_skipped_or_out_of_order(open_gop, tmp_path, numbers):
    split, expected = copied(tmp_path / "split", open_gop, numbers), plain_decode(open_gop)[numbers]
    assert np.array_equal(split.read("camera", range(len(numbers))), expected)
    decoded = [decode_member(*member) for member in members(tmp_path / "split")]
    assert np.array_equal(np.concatenate(decoded), expected)


def test_a_player_starts_a_member_at_its_clips_first_frame(open_gop, tmp_path):
    copied(tmp_path / "split", open_gop, range(17, 45))
    [(name, content)] = members(tmp_path / "split")
    assert name == "000000000.camera.mp4"
    assert np.array_equal(plain_decode(io.BytesIO(content))[:28], plain_decode(open_gop)[17:45])


@pytest.mark.slow
def test_short_episodes_between_distant_key_frames_are_stored_once(tmp_path):
    options = {"x264-params": f"keyint=100:{B_FRAMES}", "crf": "8", "preset": "veryfast"}
    path = write_video(tmp_path / "shared.mp4", moving_scene(400, 96, 128), options=options)
    split = copied(tmp_path / "split", path, clips=range(0, 400, 30))
    assert split.clips.ranges[:, 0].tolist() == [0, 100, 200, 300]
    assert split.reader("camera").starts_within(np.array([[0, 399]])).tolist() == [0, 100, 200, 300]
    assert split.reader("camera").index.total_bytes < path.stat().st_size


def test_the_same_video_gives_the_same_bytes(open_gop, tmp_path):
    one, other = (copied(tmp_path / name, open_gop, forced=[33]) for name in "ab")
    assert one.manifest == other.manifest
    assert not one.fields["camera"].lossy


def test_threads_fill_their_own_buffers(open_gop, tmp_path):
    reader = copied(tmp_path / "split", open_gop).reader("camera")
    out, cuts = (
        np.zeros((FRAMES, *reader.field.shape), np.uint8),
        reader.starts_within(np.array([[1, FRAMES - 1]])),
    )
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(reader.read_into, np.split(np.arange(FRAMES), cuts), np.split(out, cuts)))
    assert np.array_equal(out, plain_decode(open_gop))


@pytest.mark.parametrize(
    "options",
    [{"codec": {"camera": "lossless"}}, {"codec": {"camera": "jpeg"}, "resize": {"camera": "20x30"}}],
)
def test_video_can_be_stored_in_another_codec(open_gop, tmp_path, options):
    split = copied(tmp_path / "split", open_gop, range(15, 30), **options)
    expected = [as_stored(split.fields["camera"], frame) for frame in plain_decode(open_gop)[15:30]]
    assert np.array_equal(split.read("camera", range(15)), expected)


def test_a_damaged_packet_is_named(open_gop, tmp_path):
    split = copied(tmp_path / "split", open_gop)
    datasets.flip_byte(
        tmp_path / "split/shard-000000.tar",
        int(split.reader("camera").index.chunks_of(np.array([[22, 22]]))[0, 1]) + 30,
    )
    with pytest.raises(ShardError, match=r"shard-000000\.tar is damaged"):
        split.read("camera", 22)


@pytest.mark.parametrize("movflags", ["+faststart", "-faststart"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.9])
def test_a_truncated_source_is_named(open_gop, tmp_path, movflags, kept):
    path = tmp_path / "cut.mp4"
    remux(open_gop, path, movflags)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ShardError, match=r"cut\.mp4 is truncated"):
        len(VideoFile(path, "cut.mp4"))


def test_video_that_mp4_cannot_hold_names_the_other_codecs(tmp_path):
    path = write_video(tmp_path / "a.webm", moving_scene(3), "libvpx")
    with pytest.raises(ShardError, match="Choose the codec jpeg or lossless"):
        copied(tmp_path / "split", path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["b_frames.mp4", "av1_as_lerobot.mp4"])
def test_episodes_joined_as_lerobot_joins_them(tmp_path, name):
    for number, frames in enumerate(np.split(moving_scene(40), [13, 30])):
        write_video(tmp_path / f"{number}.mp4", frames, **VIDEOS[name])
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile 0.mp4\nfile 1.mp4\nfile 2.mp4\n")
    path = tmp_path / "joined.mp4"
    remux(tmp_path / "list", path, "+faststart")
    split = copied(tmp_path / "split", path, forced=[13, 20], shards=[30])
    expected = np.concatenate([plain_decode(tmp_path / f"{number}.mp4") for number in range(3)])
    assert np.array_equal(split.read("camera", range(40)), expected)


def assert_reads_in_any_order(split, expected):
    for frame in [0, *np.random.default_rng(0).permutation(len(expected))[:60], 0]:
        assert np.array_equal(split.read("camera", frame), expected[frame]), frame
    assert np.array_equal(split.read("camera", range(len(expected))), expected)


@pytest.mark.slow
@pytest.mark.parametrize("b_frames", [0, 3])
def test_intra_refresh_is_exact_at_about_the_sources_size(tmp_path, b_frames):
    """The scene jumps every 64 frames, and a refresh across a jump is less exact than it claims."""
    noise = np.random.default_rng(0).integers(256, size=(12, 60, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    frames = np.stack([noise[:, n % 64 : n % 64 + 160] for n in range(900)])
    options = {
        "x264-params": f"keyint=30:intra-refresh=1:bframes={b_frames}:scenecut=0",
        "preset": "veryfast",
    }
    parts = [
        write_video(tmp_path / f"{n}.mp4", own, options=options)
        for n, own in enumerate(np.split(frames, [10]))
    ]
    path = join_videos(tmp_path / "a.mp4", parts)
    split, expected = copied(tmp_path / "split", path, shards=[300, 600]), plain_decode(path)
    assert_reads_in_any_order(split, expected)
    assert split.reader("camera").index.total_bytes < 1.25 * path.stat().st_size
    assert split.reader("camera").request(np.arange(900)[:, None]).decoded_frames < 900 * 100
    decoded = [decode_member(*member) for member in members(tmp_path / "split")]
    assert np.array_equal(np.concatenate(decoded), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoding",
    [
        {"encoder": "libsvtav1", "options": {"g": "5", "preset": "12"}},
        {"options": {"x264-params": "keyint=5:repeat-headers=1:bframes=0"}},
        {
            "encoder": "libx265",
            "options": {"x265-params": "keyint=5:repeat-headers=1:bframes=0:log-level=none"},
        },
    ],
    ids=["av1", "h264", "hevc"],
)
def test_a_frame_never_depends_on_the_colours_of_what_was_read_before(tmp_path, encoding):
    kinds = [{}, {"color_range": 2, "colorspace": 1}, {}]
    parts = [write_video(tmp_path / f"{n}.mp4", moving_scene(10), **encoding, **kinds[n]) for n in range(3)]
    split = copied(tmp_path / "split", join_videos(tmp_path / "joined.mp4", parts))
    assert_reads_in_any_order(split, np.concatenate([plain_decode(part) for part in parts]))


@pytest.mark.parametrize("name", ["bt601", "bt709", "bt709_full_range", "full_range", "bt2020_444"])
def test_every_pyav_gives_the_pixels_of_the_newest(tmp_path, name):
    folder = Path(__file__).parents[2] / "data/colours"
    split = copied(tmp_path / "split", folder / f"{name}.mp4")
    assert np.array_equal(split.read("camera", [0, 1]), np.load(folder / "expected.npz")[name])


def test_a_frame_that_ffmpeg_had_to_guess_is_named_as_damaged(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_scene(20), options={"x264-params": "keyint=10:bframes=0"})
    expected, content = plain_decode(path), bytearray(path.read_bytes())
    _, position, size, *_ = VideoFile(path, "a.mp4").packets.table[10].tolist()
    content[position + size // 2 : position + size] = bytes(size - size // 2)
    path.write_bytes(content)
    with av.open(str(path)) as video:
        assert [n for n, frame in enumerate(video.decode(video=0)) if frame.is_corrupt] == [10]
    split, video = copied(tmp_path / "split", path), VideoFile(path, "a.mp4")
    for frame in (10, 13):  # the later one is built on it
        with pytest.raises(ShardError, match=r"shard-000000\.tar.*'camera'.*damaged"):
            split.read("camera", frame)
        with pytest.raises(ShardError, match=r"a\.mp4.*damaged"):
            video[frame].pixels()
    assert np.array_equal(split.read("camera", range(10)), expected[:10])
    assert np.array_equal(video[9], expected[9])


@pytest.mark.parametrize(("matrix", "turns"), [((0, -1, 1, 0), 1), ((-1, 0, 0, -1), 2), ((0, 1, -1, 0), 3)])
def test_a_turned_video_comes_out_upright(open_gop, tmp_path, matrix, turns):
    content, (a, b, c, d) = bytearray(open_gop.read_bytes()), (value << 16 for value in matrix)
    struct.pack_into(">5l", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    (tmp_path / "a.mp4").write_bytes(content)
    split, expected = copied(tmp_path / "split", tmp_path / "a.mp4"), plain_decode(open_gop)
    assert_reads_in_any_order(split, expected := np.rot90(expected, turns, axes=(1, 2)))
    assert np.array_equal(decode_member(*next(members(tmp_path / "split"))), expected)


def test_a_source_with_several_headers_is_refused(open_gop, tmp_path):
    content = bytearray(open_gop.read_bytes())
    struct.pack_into(">L", content, content.rindex(b"stsd") + 8, 2)
    with pytest.raises(ShardError, match="changes its encoder's settings"):
        VideoFile(io.BytesIO(content), "a.mp4")


def test_a_source_that_is_cut_between_two_packets_is_named(open_gop, tmp_path):
    remux(open_gop, path := tmp_path / "cut.mp4", "+faststart")
    path.write_bytes(path.read_bytes()[: VideoFile(path, "").packets.table["position"][30]])
    with pytest.raises(ShardError, match=r"cut\.mp4 is truncated"):
        len(VideoFile(path, "cut.mp4"))


@pytest.mark.slow
def test_a_process_may_fork_after_it_has_decoded_a_member(open_gop, tmp_path):
    split = copied(tmp_path / "split", open_gop)
    [member] = members(tmp_path / "split")
    frames = decode_member(*member)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(decode_member, member).get(30), frames)
        assert np.array_equal(pool.apply_async(split.read, ("camera", 9)).get(30), frames[9])


@pytest.mark.parametrize("frames", [moving_scene(5, 33, 41), moving_scene(5)[..., 0].astype("u2") * 16])
def test_arrays_can_be_encoded_without_loss(tmp_path, frames):
    video = encode_video(frames, 30, lossless=True)
    split = write_split(tmp_path / "split", [{"camera": video[n]} for n in range(5)])
    np.testing.assert_array_equal(split.read("camera", range(5)), frames, strict=True)
