"""The cache of conversions: it always has the source's data, and does no work twice."""

import os
import subprocess
import sys

import fsspec
import h5py
import numpy as np
import pytest

from playshards import ShardError, Split
from playshards.shard_tools.conversion.cache import is_cached, shards_of
from playshards.shard_tools.conversion.shard_builder import ShardTask
from playshards.shard_tools.storage import kept
from tests.lerobot_files import CAMERA, converted, whole
from tests.servers import Hub

JOB = """
import sys
from playshards.shard_tools.conversion.cache import shards_of
print(shards_of(*sys.argv[1:]))
"""


def save(folder, number, length=20, value=None):
    folder.mkdir(parents=True, exist_ok=True)
    action = np.full((length, 2), number if value is None else value, np.float32)
    action[:, 1] = np.arange(length)
    np.savez(folder / f"episode{number}x.npz", action=action, state=-action)
    return action


def lerobot(folder, lengths, version="v2.1"):
    pytest.importorskip("av")
    from benchmarks.generated_lerobot import write_lerobot

    return write_lerobot(folder, lengths, version)


def opened(source, **options):
    (folder,) = shards_of(source, source.parent / "cache", **options)
    return Split(folder)


def folder_of(split):
    return split.store.folder


def inodes(split):
    return [(folder_of(split) / shard.name).stat().st_ino for shard in split.manifest.shards]


def end_the_job(source):
    for entry in (source.parent / "cache").iterdir():
        kept.release(entry)


@pytest.fixture
def source(tmp_path):
    for number in range(3):
        save(tmp_path / "source", number)
    return tmp_path / "source"


def test_a_source_is_converted_once_and_not_written_to(source, capsys):
    before = {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    first = opened(source)
    assert "playshards: converting" in capsys.readouterr().err
    assert folder_of(opened(source)) == folder_of(first)
    assert "converting" not in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    assert is_cached(folder_of(first))


def test_shards_are_returned_as_they_are(shards, tmp_path):
    assert shards_of(shards, tmp_path / "cache") == [shards / "training", shards / "validation"]
    assert not (tmp_path / "cache").exists() and not is_cached(shards / "training")


def test_a_whole_source_gives_the_shards_that_convert_does(tmp_path):
    source = lerobot(tmp_path / "source", [30, 40, 50])
    assert opened(source).manifest == converted(source).manifest


@pytest.mark.parametrize("pattern", ["*.tar", "source.json", "manifest.json", "index-*", "*.records"])
@pytest.mark.parametrize("kept_bytes", [None, 0, 100])
def test_a_damaged_entry_is_converted_again(source, pattern, kept_bytes):
    expected = whole(opened(source), "action")
    end_the_job(source)
    file = min((source.parent / "cache").rglob(pattern))
    if kept_bytes is None:
        file.unlink()
    else:
        os.truncate(file, kept_bytes)
    assert np.array_equal(whole(opened(source), "action"), expected)
    assert len(list((source.parent / "cache").iterdir())) == 1


@pytest.mark.parametrize("below", ["", "scores"])
def test_a_change_that_keeps_size_and_time_is_noticed(tmp_path, below):
    source = tmp_path / "source"
    for value in (1, 2):
        action = save(source / below, 0, value=value)
        os.utime(source / below / "episode0x.npz", (1e9, 1e9))
        assert np.array_equal(whole(opened(source), "action"), action)


def test_a_running_job_keeps_its_data(source):
    running = opened(source)
    save(source, 0, value=7)
    subprocess.run([sys.executable, "-c", JOB, source, source.parent / "cache"], check=True)
    assert whole(running, "action")[::20, 0].tolist() == [0, 1, 2]
    end_the_job(source)
    assert whole(opened(source), "action")[::20, 0].tolist() == [7, 1, 2]
    assert not folder_of(running).exists()


def test_only_the_tar_of_a_changed_episode_is_written_again(tmp_path):
    source = tmp_path / "source"
    actions = [save(source, number, 256) for number in range(4)]
    before = inodes(opened(source))
    actions[1] = save(source, 1, 100)  # so the later episodes get other frame ids
    split = opened(source)
    assert [inode in before for inode in inodes(split)] == [True, False, True, True]
    assert np.array_equal(whole(split, "action"), np.concatenate(actions))


def test_an_episode_that_joins_a_shared_file_rewrites_no_tar(tmp_path):
    source = tmp_path / "demos.hdf5"
    seen = []
    for number in range(3):
        with h5py.File(source, "a") as file:
            file[f"data/demo_{number}/actions"] = np.full((9, 2), number, np.float32)
        split = opened(source)
        assert inodes(split)[:-1] == seen
        seen = inodes(split)
    assert whole(split, "actions")[::9, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_chosen_episodes_keep_the_sources_numbers_and_order(tmp_path, version):
    source = lerobot(tmp_path / "source", [30, 40, 25, 35, 20], version)
    everything = converted(source)
    held = set()
    seen = set()
    for chosen in ([3, 0], [1], [4, 3]):
        split = opened(source, episodes=chosen)
        held.update(chosen)
        assert split.episode_values["episode_index"].tolist() == sorted(held)
        assert split.manifest.choices["episodes"] == sorted(held)
        assert seen < set(inodes(split))
        seen = set(inodes(split))
        ids = np.concatenate(
            [np.arange(first, last + 1) for first, last in everything.episodes[sorted(held)]]
        )
        for name in (CAMERA, "observation.state", "episode_index"):
            assert np.array_equal(whole(split, name), everything.read(name, ids))
    assert folder_of(opened(source, episodes=[0, 4])) == folder_of(split)


def test_only_the_chosen_episodes_need_their_files(tmp_path):
    source = lerobot(tmp_path / "source", [30, 40, 25])
    video = next(source.rglob("episode_000000.mp4"))
    aside = video.rename(tmp_path / "aside")
    with pytest.raises(ShardError, match=r"none of the episodes 0\nepisode 0: .*episode_000000.mp4"):
        opened(source, episodes=[0])
    partial = opened(source, episodes=[0, 2])
    assert "episode_000000.mp4" in partial.manifest.left_out[0]["cause"]
    before = inodes(partial)
    aside.rename(video)
    split = opened(source, episodes=[0])
    assert inodes(split)[1:] == before
    assert whole(split, "observation.state")[:, 0].tolist() == [0] * 30 + [2] * 25


def test_episodes_that_are_downloaded_later_rewrite_no_tar(tmp_path):
    source = lerobot(tmp_path / "source", [30, 40, 25])
    absent = {path: path.rename(tmp_path / path.name) for path in list(source.rglob("episode_000001.*"))}
    before = inodes(opened(source, episodes=[0, 2]))
    for path, aside in absent.items():
        aside.rename(path)
    split = opened(source)
    assert inodes(split)[::2] == before
    assert whole(split, "observation.state")[:, 0].tolist() == [0] * 30 + [1] * 40 + [2] * 25


def test_a_source_at_a_url_is_followed_too(source, tmp_path):
    memory = fsspec.filesystem("memory")
    url = f"memory://{tmp_path.name}/source"
    seen = []
    for count in (2, 3):
        for path in sorted(source.iterdir())[:count]:
            memory.pipe_file(f"{url}/{path.name}", path.read_bytes())
        (folder,) = shards_of(url, tmp_path / "cache")
        assert whole(Split(folder), "action")[::20, 0].tolist() == list(range(count))
        assert inodes(Split(folder))[:-1] == seen
        seen = inodes(Split(folder))
    assert shards_of(url, tmp_path / "cache") == [folder]


@pytest.mark.slow
def test_a_new_revision_on_the_hub_costs_only_its_new_episodes(tmp_path):
    pytest.importorskip("huggingface_hub")
    script = JOB.replace("*sys.argv[1:]))", "*sys.argv[1:3], episodes=sys.argv[3:])[0])")

    def job(*episodes):
        command = [sys.executable, "-c", script, "hf://datasets/lab/toy", tmp_path / "cache", *episodes]
        done = subprocess.run(
            command, env=hub.environment(tmp_path), capture_output=True, text=True, check=True
        )
        return Split(done.stdout.strip())

    with Hub({"main": lerobot(tmp_path / "before", [30, 40])}) as hub:
        before = inodes(job("1"))
        assert not [name for name in hub.fetched if "episode_000000" in name]
        hub.revisions["main"] = lerobot(tmp_path / "after", [30, 40, 25])
        split = job("1", "2")
    assert inodes(split)[:-1] == before
    assert whole(split, "observation.state")[:, 0].tolist() == [1] * 40 + [2] * 25


def test_a_conversion_that_fails_goes_on_where_it_was(tmp_path, monkeypatch):
    source = tmp_path / "source"
    actions = [save(source, number, 256) for number in range(3)]
    convert = ShardTask.convert
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardTask, "convert", lambda task: convert(task) and stop_at(task.name))
        opened(source)
    finished = {path.stat().st_ino for path in tmp_path.rglob("*.tar")}
    split = opened(source)
    assert len(finished) == 2 and finished < set(inodes(split))
    assert np.array_equal(whole(split, "action"), np.concatenate(actions))


def stop_at(name):
    if name == "shard-000001.tar":
        raise KeyboardInterrupt
    return True


@pytest.mark.parametrize("seed", range(3))
def test_the_cache_follows_any_history_of_changes(tmp_path, seed):
    random = np.random.default_rng(seed)
    source = tmp_path / "source"
    actions = {number: save(source, number, 300) for number in range(4)}
    for step in range(8):
        number = int(random.integers(7))
        if number in actions and len(actions) > 2 and random.random() < 0.3:
            (source / f"episode{number}x.npz").unlink()
            del actions[number]
        else:
            actions[number] = save(source, number, random.choice([40, 300]), value=100 + step)
        in_order = [actions[number] for number in sorted(actions)]
        chosen = random.choice(len(in_order), 2).tolist()
        split = opened(source, episodes=chosen)
        held = split.manifest.choices.get("episodes", range(len(in_order)))
        expected = np.concatenate([in_order[number] for number in held])
        assert set(chosen) <= set(held)
        assert np.array_equal(whole(split, "action"), expected)
        assert split.statistics["action"]["mean"] == pytest.approx(expected.mean(0), rel=1e-5)


@pytest.mark.slow
def test_one_process_converts_while_the_others_wait(source):
    arguments = [sys.executable, "-c", JOB, source, source.parent / "cache"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen(arguments, **pipes) for _ in range(2)]
    (first, first_told), (second, second_told) = [run.communicate() for run in runs]
    assert first == second and "source-" in first
    assert (first_told + second_told).count("playshards: converting") == 1
