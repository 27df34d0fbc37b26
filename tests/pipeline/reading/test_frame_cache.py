"""The frame cache: every way of loading shares it, and it changes only how often frames are decoded."""

import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from playshards import Mixture, ShardError, WindowDataset, WindowLoader, WindowStream, convert
from playshards.calvin import ShardDataset
from playshards.shard_tools.codecs.video_decoding import PacketDecoder
from playshards.shard_tools.codecs.video_file import VideoFile
from playshards.shard_tools.storage import cache_folder, kept
from playshards.shard_tools.storage.machine import MemoryLimit
from playshards.transforms import Letterbox, Resize
from tests import datasets
from tests.cameras import moving_scene, plain_decode, write_split, write_video
from tests.datasets import OBS_SPACE, assert_same
from tests.shard_tools.storage.helpers import limited

pytest.importorskip("av", reason="needs the video extra")

FRAMES = 120
RGB_BYTES = 64 * 80 * 3
SINGLE_FRAMES = {"min_window_size": 1, "max_window_size": 1, "include_last_frame": True}
NO_OWN_MEMORY = {"decoded_bytes": "20kB"}  # one frame
FORK = multiprocessing.get_context("fork")


def stored_frames(file):
    video = VideoFile(file, file.name)
    return [{"top": video[number], "action": np.zeros(2)} for number in range(len(video))]


def shards_of_video(file, folder):
    frames = stored_frames(file)
    write_split(folder, frames, clips=[len(frames) // 3], shards=[len(frames) // 2 + 1])
    return folder


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Shards with a key frame every two frames, as LeRobot's have, and the pixels that PyAV gives."""
    folder = tmp_path_factory.mktemp("video")
    file = write_video(folder / "top.mp4", moving_scene(FRAMES), options={"g": "2", "bf": "0"})
    return shards_of_video(file, folder / "shards"), plain_decode(file)


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.fixture(autouse=True)
def pieces_as_of_real_cameras(monkeypatch):
    monkeypatch.setattr("playshards.pipeline.reading.frame_cache._PIECE_BYTES", 2 * RGB_BYTES)


@pytest.fixture
def decodes(monkeypatch):
    """The packets that FFmpeg is given, by this process and those that it forks."""
    count = FORK.Value("i", 0)
    decode = PacketDecoder.decode

    def counting(decoder, data, label=0):
        with count.get_lock():
            count.value += data is not None
        return decode(decoder, data, label)

    monkeypatch.setattr(PacketDecoder, "decode", counting)
    return count


def frames_of(folder, **keywords):
    return WindowDataset(folder, **{**SINGLE_FRAMES, **keywords})


def check_epoch(batches, pixels):
    count = 0
    for batch in batches:
        assert np.array_equal(batch["rgb_obs"]["top"][:, 0].permute(0, 2, 3, 1), pixels[batch["idx"].numpy()])
        count += len(batch["idx"])
    assert count


def bytes_in(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def in_processes(count, work):
    processes = [FORK.Process(target=work, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


KINDS_OF_VIDEO = {
    "h264": ({}, 0.5),
    "av1": ({"encoder": "libsvtav1", "options": {"g": "2", "preset": "12"}}, 0.5),
    "full range": ({"color_range": 2, "colorspace": 1}, 0.5),
    "full range av1": ({"encoder": "libsvtav1", "options": {"preset": "12"}, "color_range": 2}, 0.5),
    "open gop": ({"options": {"x264-params": "keyint=10:open-gop=1:bframes=3:b-adapt=0"}}, 0.5),
    "4:4:4": ({"pix_fmt": "yuv444p"}, 1),
    "ten bits": ({"pix_fmt": "yuv420p10le"}, 1),
    "4:2:2": ({"pix_fmt": "yuv422p"}, 1),
}


@pytest.mark.parametrize("kind", KINDS_OF_VIDEO)
def test_video_is_held_as_planes_where_they_give_the_same_pixels(tmp_path, decodes, kind):
    settings, share_of_rgb = KINDS_OF_VIDEO[kind]
    file = write_video(tmp_path / "top.mp4", moving_scene(30, 64, 96), **settings)
    pixels = plain_decode(file)
    loader = WindowLoader(frames_of(shards_of_video(file, tmp_path / "shards")), 8, **NO_OWN_MEMORY)
    with_first_epoch = []
    for _ in range(2):
        check_epoch(loader, pixels)
        with_first_epoch.append(decodes.value)
    assert with_first_epoch[1] == with_first_epoch[0]
    assert loader.explain().cached_bytes == pytest.approx(share_of_rgb * pixels.nbytes, rel=0.01)


@pytest.mark.parametrize("size", [(50, 70), (34, 130)])
def test_planes_whose_lines_are_padded(tmp_path, size):
    file = write_video(tmp_path / "top.mp4", moving_scene(12, *size))
    loader = WindowLoader(frames_of(shards_of_video(file, tmp_path / "shards")), 8)
    check_epoch(loader, plain_decode(file))
    assert 0 < loader.explain().cached_bytes < 0.7 * plain_decode(file).nbytes


def test_clips_whose_colours_or_layouts_differ_keep_their_own_pixels(tmp_path):
    kinds = [{}, {"color_range": 2, "colorspace": 1}, {"pix_fmt": "yuv444p"}, {"colorspace": 9}]
    files = [write_video(tmp_path / f"{n}.mp4", moving_scene(6), **kind) for n, kind in enumerate(kinds)]
    frames = [frame for file in files for frame in stored_frames(file)]
    write_split(tmp_path / "shards", frames)
    loader = WindowLoader(frames_of(tmp_path / "shards"), 5)
    for _ in range(2):
        check_epoch(loader, np.concatenate([plain_decode(file) for file in files]))


@pytest.mark.parametrize(
    ("step", "held_bytes"), [(Resize((20, 30)), 20 * 30 * 3), (Letterbox(100), 64 * 80 * 1.5)]
)
def test_frames_are_held_at_their_training_size_or_as_planes_if_those_are_smaller(video, step, held_bytes):
    dataset = frames_of(video[0], transforms={"top": step})
    loader = WindowLoader(dataset)
    uncached = WindowLoader(dataset, frame_cache_bytes=0)
    for _ in range(2):
        assert_same(list(loader), list(uncached))
    assert loader.explain().cached_bytes == pytest.approx(FRAMES * held_bytes, rel=0.1)


def test_long_windows_are_held_as_rgb_if_that_fits(video):
    dataset = WindowDataset(video[0], include_last_frame=True)
    expected = list(WindowLoader(dataset, frame_cache_bytes=0))
    held = []
    for room in (FRAMES * RGB_BYTES * 3 // 4, 2 * FRAMES * RGB_BYTES):
        cache = {"frame_cache_bytes": room, "frame_cache_dir": video[0].parent / str(room)}
        loader = WindowLoader(dataset, **cache)
        assert_same(list(loader), expected)
        held.append(loader.explain().cached_bytes / (FRAMES * RGB_BYTES))
    assert held == pytest.approx([0.5, 1], rel=0.1)


def test_other_steps_or_other_content_never_meet_stale_frames(tmp_path):
    cache = {"frame_cache_dir": tmp_path / "cache"}
    for seed in (0, 1):
        source = datasets.write_split(tmp_path / "npz/training", [(0, 39)], seed=seed)
        convert(source, tmp_path / "training", overwrite=True)
        for step in (Resize(4), Resize(4, "nearest"), Resize(4, antialias=False), Letterbox((4, 5))):
            dataset = WindowDataset(tmp_path / "training", transforms={"rgb_static": step})
            assert_same(
                list(WindowLoader(dataset, **cache)), list(WindowLoader(dataset, frame_cache_bytes=0))
            )


@pytest.mark.slow
def test_four_ranks_decode_each_frame_once_and_hold_one_copy(video, decodes, temporary):
    folder, pixels = video
    dataset = frames_of(folder)

    def train(rank):
        loader = WindowLoader(dataset, 4, threads=2, rank=rank, world_size=4, **NO_OWN_MEMORY)
        for _ in range(3):
            check_epoch(loader, pixels)

    in_processes(4, train)
    assert FRAMES <= decodes.value <= 1.1 * FRAMES
    assert bytes_in(temporary) < 0.6 * pixels.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("way", ["stream", "dataset", "drop-in"])
def test_workers_that_end_with_each_epoch_leave_their_frames_to_the_next(video, decodes, way):
    folder, pixels = video
    if way == "stream":
        loader = DataLoader(WindowStream(frames_of(folder), batch_size=8, **NO_OWN_MEMORY), 8, num_workers=2)
    elif way == "dataset":
        loader = DataLoader(frames_of(folder), 8, shuffle=True, num_workers=2)
    else:
        loader = DataLoader(ShardDataset(folder, **SINGLE_FRAMES), 8, num_workers=2)
    for _ in range(3):
        check_epoch(loader, pixels)
    assert FRAMES <= decodes.value <= 1.1 * FRAMES


@pytest.mark.slow
def test_spawned_workers_fill_the_same_cache(video, decodes):
    folder, pixels = video
    dataset = frames_of(folder)
    check_epoch(DataLoader(dataset, 8, num_workers=1, multiprocessing_context="spawn"), pixels)
    check_epoch(WindowLoader(pickle.loads(pickle.dumps(dataset))), pixels)
    assert decodes.value == 0


def test_subsets_share_their_rows(video, decodes, temporary):
    folder, pixels = video
    list(WindowLoader(frames_of(folder, frames=[[0, 79]])))
    list(WindowLoader(frames_of(folder, frames=[[40, FRAMES - 1]])))
    check_epoch(WindowLoader(frames_of(folder)), pixels)
    assert decodes.value <= FRAMES + 4
    assert bytes_in(temporary) < 0.6 * pixels.nbytes


def test_a_second_run_with_a_folder_decodes_nothing_even_from_another_copy(video, decodes, tmp_path):
    folder, pixels = video
    check_epoch(WindowLoader(frames_of(folder), frame_cache_dir=tmp_path / "cache"), pixels)
    decodes.value = 0
    copy = shutil.copytree(folder, tmp_path / "staged")
    check_epoch(WindowLoader(frames_of(copy, frame_cache_dir=tmp_path / "cache")), pixels)
    assert decodes.value == 0
    assert [entry.stat().st_mode & 0o777 for entry in (tmp_path / "cache").iterdir()] == [0o700]


def test_room_for_half_spares_half_of_the_decodes(tmp_path, decodes):
    file = write_video(tmp_path / "top.mp4", moving_scene(1200), options={"g": "2", "bf": "0"})
    write_split(tmp_path / "shards", stored_frames(file))
    dataset = frames_of(tmp_path / "shards")
    whole = WindowLoader(dataset, frame_cache_dir=tmp_path / "all")
    list(whole)
    room = whole.explain().cached_bytes // 2
    loader = WindowLoader(dataset, decoded_bytes=250 * RGB_BYTES, frame_cache_bytes=room)
    list(loader)
    decodes.value = 0
    check_epoch(loader, plain_decode(file))
    assert 0.3 * 1200 < decodes.value <= 0.55 * 1200
    assert bytes_in(tmp_path / "tmp") <= room + 100


def test_no_memory_of_the_rank_is_spent_on_what_the_cache_holds(shards):
    loader = WindowLoader(
        WindowDataset(shards / "training", OBS_SPACE), shuffle="streaming", decoded_bytes="200kB"
    )
    list(loader)
    assert loader.planner.order().wave_bytes(0) > 0
    assert loader.explain().memory_bytes == 0


def test_the_part_that_is_drawn_most_often_gets_its_room_first(video, tmp_path, decodes):
    rare = frames_of(shutil.copytree(video[0], tmp_path / "rare"))
    mixture = Mixture({"rare": rare, "often": frames_of(video[0])}, {"rare": 1, "often": 9}, fps="own")
    loader = WindowLoader(mixture, frame_cache_bytes=int(0.55 * FRAMES * RGB_BYTES), **NO_OWN_MEMORY)
    list(loader)
    decodes.value = 0
    drawn = sum(len(batch["idx"]) for batch in loader)
    assert decodes.value <= 0.2 * drawn


def test_vectors_that_are_not_resident_are_cached_too(shards):
    dataset = WindowDataset(shards / "training", datasets.STATE_ONLY, resident_bytes=0)
    loader = WindowLoader(dataset)
    assert_same(list(loader), list(WindowLoader(WindowDataset(shards / "training", datasets.STATE_ONLY))))
    assert loader.explain().cached_fraction == 1


@pytest.mark.parametrize("damage", ["flipped", "zeroed", "cut short", "deleted"])
@pytest.mark.parametrize("suffix", [".data", ".marks", ".rows"])
def test_damage_during_a_run_and_between_runs_is_mended(video, decodes, tmp_path, damage, suffix):
    folder, pixels = video

    def open_loader():
        return WindowLoader(frames_of(folder), frame_cache_dir=tmp_path / "cache", **NO_OWN_MEMORY)

    loader = open_loader()
    check_epoch(loader, pixels)
    (file,) = (tmp_path / "cache").rglob(f"*{suffix}")
    if damage == "flipped":
        datasets.flip_byte(file)
    elif damage == "zeroed":
        file.write_bytes(bytes(file.stat().st_size))
    elif damage == "cut short":
        os.truncate(file, file.stat().st_size // 3)
    else:
        file.unlink()
    check_epoch(loader, pixels)
    later = open_loader()
    for _ in range(3):
        decodes.value = 0
        check_epoch(later, pixels)
    assert decodes.value == 0


def test_frames_that_have_left_the_memory_are_asked_for_together(video, decodes, temporary, monkeypatch):
    folder, pixels = video
    loader = WindowLoader(frames_of(folder), 8, threads=0, **NO_OWN_MEMORY)
    check_epoch(loader, pixels)
    (file,) = temporary.rglob("*.data")
    asked = []
    advise = os.posix_fadvise
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: asked.append(call[2]) or advise(*call))
    check_epoch(loader, pixels)
    assert asked == []

    with file.open("rb") as opened:
        os.fsync(opened)
        advise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            os.preadv(opened.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError as error:
            has_left = isinstance(error, BlockingIOError)
        else:
            has_left = False
    if not has_left:
        pytest.skip("this file system keeps the file in memory, or does not tell")
    decodes.value = 0
    check_epoch(loader, pixels)
    assert (sum(asked), decodes.value) == (file.stat().st_size, 0)


def test_a_disk_that_fills_midway_leaves_the_rest_to_the_ranks_own_memory(video, decodes):
    folder, pixels = video
    loader = WindowLoader(frames_of(folder), 8, threads=0, shuffle=None, decoded_bytes=pixels.nbytes + 5000)
    batches = iter(loader)
    check_epoch([next(batches)], pixels)
    with limited(resource.RLIMIT_FSIZE, pixels.nbytes // 4):
        check_epoch(batches, pixels)
    check_epoch(loader, pixels)
    decodes.value = 0
    check_epoch(loader, pixels)
    assert decodes.value == 0
    assert "its disk is full" in loader.explain().cache


def test_a_folder_that_cannot_be_used_is_named_and_loading_goes_on(video, tmp_path):
    (tmp_path / "file").write_text("mine")
    loader = WindowLoader(frames_of(video[0]), frame_cache_dir=tmp_path / "file")
    with pytest.warns(UserWarning, match="frame_cache_dir=.*file' keeps no frames"):
        check_epoch(loader, video[1])
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    "setting",
    [{"frame_cache_bytes": -1}, {"frame_cache_bytes": "8G"}, {"frame_cache_dir": "s3://bucket/frames"}],
)
def test_bad_settings_are_refused(video, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        WindowLoader(frames_of(video[0]), **setting)


def test_by_default_it_takes_half_of_the_jobs_memory_or_what_the_drop_in_was_given(video, monkeypatch):
    monkeypatch.setattr(cache_folder, "memory_limit", lambda: MemoryLimit(400_000, None))
    loader = WindowLoader(frames_of(video[0]))
    check_epoch(loader, video[1])
    assert 190_000 < loader.explain().cached_bytes <= 200_000
    drop_in = ShardDataset(video[0], **SINGLE_FRAMES, decoded_bytes=500_000)
    loader = WindowLoader(drop_in)
    check_epoch(loader, video[1])
    assert 490_000 < loader.explain().cached_bytes <= 500_000


JOB = """
import os, resource, signal, sys
from playshards import WindowDataset, WindowLoader
if "limited" in sys.argv:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sizes = {"min_window_size": 1, "max_window_size": 1, "include_last_frame": True}
windows = WindowDataset(sys.argv[1], **sizes)
loader = WindowLoader(windows)
for epoch in range(2):
    print(sum(int(batch["rgb_obs"]["top"].sum()) for batch in loader), flush=True)
if "killed" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run_job(folder, *words):
    return subprocess.run([sys.executable, "-c", JOB, folder, *words], capture_output=True, text=True)


@pytest.mark.slow
def test_a_job_leaves_nothing_and_clears_what_a_killed_one_left(video, temporary):
    folder, pixels = video
    assert run_job(folder, "killed").returncode == -signal.SIGKILL
    assert bytes_in(temporary) > pixels.nbytes / 2
    job = run_job(folder, "limited")
    assert job.stdout.split() == [str(pixels.sum())] * 2
    assert "holds nothing: it cannot be used (File too large)" in job.stderr
    assert list(temporary.iterdir()) == []


def test_a_frame_that_does_not_decode_stops_only_the_windows_that_hold_it(tmp_path, monkeypatch):
    file = write_video(tmp_path / "top.mp4", moving_scene(20), options={"g": "10", "bf": "0"})
    folder = shards_of_video(file, tmp_path / "shards")
    pixels = plain_decode(file)
    bad_packet = VideoFile(file, file.name).read_packet(5)
    decode = PacketDecoder.decode

    def decode_but_one(decoder, data, label=0):
        if data is not None and bytes(data) == bad_packet:
            data = bytes(len(bad_packet))
        return decode(decoder, data, label)

    monkeypatch.setattr(PacketDecoder, "decode", decode_but_one)
    dataset = frames_of(folder)
    for idx in (0, 4, 15):
        assert np.array_equal(dataset[idx]["rgb_obs"]["top"][0].permute(1, 2, 0), pixels[idx])
    with pytest.raises(ShardError, match=r"'top'.*episode 0.*check .* --exclude"):
        list(WindowLoader(dataset))

    kept.keep(tmp_path, "converted shards", "a source", [])  # these take no exclusions
    with pytest.raises(ShardError, match="leave that episode out, or run `playshards convert"):
        dataset[5]
