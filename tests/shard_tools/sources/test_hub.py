"""Datasets on the Hub, through the Hub's own client and a stand-in for the Hub on loopback."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from playshards import Split
from tests.servers import Hub

pytest.importorskip("av")
pytest.importorskip("huggingface_hub")
pytestmark = pytest.mark.slow

WRITTEN = Path(__file__).parents[2] / "data/other_formats"


@pytest.fixture
def hub():
    with Hub({"main": WRITTEN / "lerobot-v3.0", "v2.1": WRITTEN}) as server:
        yield server


@pytest.fixture
def python(hub, tmp_path):
    def python(*arguments, fails=False, **variables):
        environment = hub.environment(tmp_path / "home") | variables
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert (result.returncode != 0) == fails, result.stderr
        return result

    return python


@pytest.fixture
def run(python):
    def run(*arguments, **options):
        result = python("-m", "playshards", *arguments, **options)
        assert "Traceback" not in result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def find(python):
    """What `find_source` gives for lab/toy, or its error."""

    def find(root=None, episodes=None, fails=False, **variables):
        call = f"find_source({root and str(root)!r}, 'lab/toy', episodes={episodes})"
        script = f"from playshards.shard_tools.sources.hub import find_source; print({call})"
        result = python("-c", script, fails=fails, **variables)
        return result.stderr if fails else Path(result.stdout.strip())

    return find


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    named = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return {name: content for name, content in named.items() if not name.startswith(".")}


class TestLookUp:
    def test_a_recording_in_lerobots_home_comes_first_but_an_old_download_does_not(self, hub, find, tmp_path):
        own = shutil.copytree(WRITTEN / "lerobot-v2.1", tmp_path / "home/lerobot/lab/toy")
        assert find() == own
        assert not hub.fetched
        (own / ".cache/huggingface/download").mkdir(parents=True)
        assert "an old download" in find(fails=True, HF_HUB_OFFLINE="1")
        found = find()
        assert found.is_relative_to(tmp_path / "home/lerobot/hub")
        assert contents(found) == contents(WRITTEN / "lerobot-v3.0")

    def test_a_new_root_is_downloaded_into(self, find, tmp_path):
        assert find(tmp_path / "new") == tmp_path / "new"
        assert contents(tmp_path / "new") == contents(WRITTEN / "lerobot-v3.0")
        assert not (tmp_path / "home/lerobot").exists()

    def test_a_root_with_meta_alone_is_completed_and_keeps_its_own_files(self, hub, find, tmp_path):
        shutil.copytree(WRITTEN / "lerobot-v3.0/meta", tmp_path / "root/meta")
        (tmp_path / "root/meta/stats.json").write_text("{}")
        find(tmp_path / "root")
        assert contents(tmp_path / "root") == contents(WRITTEN / "lerobot-v3.0") | {"meta/stats.json": b"{}"}
        hub.fetched.clear()
        find(tmp_path / "root")
        assert not hub.fetched

    def test_a_merged_dataset_that_names_the_wrong_data_file_is_whole(self, hub, find, tmp_path):
        own = shutil.copytree(WRITTEN / "lerobot-v3.0", tmp_path / "home/lerobot/lab/toy")
        (own / "data/chunk-000/file-000.parquet").rename(own / "data/chunk-000/file-004.parquet")
        assert find() == own
        assert not hub.fetched

    @pytest.mark.parametrize("root", [None, "root"])
    def test_only_the_files_of_chosen_episodes_are_fetched(self, hub, find, tmp_path, root):
        from benchmarks.generated_lerobot import CAMERA, write_lerobot

        hub.revisions = {"v2.1": write_lerobot(tmp_path / "many", range(1, 41))}
        chosen = list(range(1, 40, 4))
        found = find(root and tmp_path / root, chosen)
        expected = {"meta/info.json", "meta/episodes.jsonl", "meta/tasks.jsonl"}
        expected |= {f"data/chunk-000/episode_{number:06d}.parquet" for number in chosen}
        expected |= {f"videos/chunk-000/{CAMERA}/episode_{number:06d}.mp4" for number in chosen}
        assert set(hub.fetched) == expected == contents(found).keys()


def test_a_dataset_is_converted_without_a_copy_on_this_machine(run, tmp_path):
    run("convert", "hf://datasets/lab/toy", tmp_path / "shards", "--jobs", 1)
    assert not list((tmp_path / "home").rglob("*.mp4"))
    camera = "observation.images.top"
    expected = np.load(WRITTEN / "lerobot-v3.0.npz")[camera]
    assert np.array_equal(Split(tmp_path / "shards/train").read(camera, np.arange(26)), expected)


def test_a_revision_and_a_folder_can_be_named(hub, run, tmp_path):
    run("convert", "hf://lab/toy@v2.1/lerobot-v2.1/", tmp_path / "shards", "--jobs", 1)
    assert {name.split("/")[0] for name in hub.fetched} == {"lerobot-v2.1"}
    assert len(Split(tmp_path / "shards/train").episodes) == 3


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf://datasets/lab/other", "cannot download hf://datasets/lab/other"),
        ("hf://datasets/lab/toy/other", "/other does not exist"),
        ("hf://toy", "expected hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_named(run, tmp_path, source, cause):
    assert cause in run("convert", source, tmp_path / "shards", fails=True)
    assert not (tmp_path / "shards").exists()


def test_the_tag_that_lerobot_takes_is_taken_and_recorded(hub, run, tmp_path):
    hub.revisions |= {"main": WRITTEN / "lerobot-v2.1", "v3.0": WRITTEN / "lerobot-v3.0"}
    hub.refusals = 1
    output = run("convert", "hf://lab/toy", tmp_path / "shards", "--jobs", 1)
    assert f"lab/toy at v3.0, commit {hub.commit('v3.0')}" in output and "Waiting for 1 s" in output
    origin = {"repository": "lab/toy", "revision": "v3.0", "commit": hub.commit("v3.0")}
    assert Split(tmp_path / "shards/train").metadata["hub"] == origin
    assert "data/chunk-000/file-000.parquet" in hub.fetched


def test_a_dataset_that_the_hubs_cache_holds_is_read_from_there(hub, python, run, tmp_path):
    python("-c", "import huggingface_hub as hub; hub.snapshot_download('lab/toy', repo_type='dataset')")
    hub.fetched.clear()
    run("convert", "hf://lab/toy", tmp_path / "shards", "--jobs", 1)
    assert not hub.fetched
    run("verify", tmp_path / "shards", "hf://lab/toy", "--jobs", 1, HF_HUB_OFFLINE="1")


def test_rlds_is_read_on_the_hub_and_other_formats_are_downloaded(hub, run, tmp_path):
    (tmp_path / "npz").mkdir()
    np.savez(tmp_path / "npz/episode.npz", actions=np.ones((20, 3)))
    hub.revisions = {"main": WRITTEN / "rlds", "npz": tmp_path / "npz"}
    run("convert", "hf://lab/toy", tmp_path / "rlds", "--jobs", 1)
    assert len(Split(tmp_path / "rlds/train").episodes) == 4
    assert not list((tmp_path / "home").rglob("*.tfrecord*"))
    run("convert", "hf://lab/toy@npz", tmp_path / "shards", "--jobs", 1)
    assert Split(tmp_path / "shards").episodes.tolist() == [[0, 19]]


def test_only_the_videos_of_the_chosen_fields_are_fetched(hub, run, tmp_path):
    output = run("convert", "hf://lab/toy", tmp_path / "shards", "--fields", "action", "--jobs", 1)
    assert not [name for name in hub.fetched if name.endswith(".mp4")]
    assert "observation.images.top" in output and "none of its videos" not in output
