"""`convert SHARDS NEW`, compared with what the first dataset reads."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from playshards import ShardError, Split, WindowDataset, add_field, annotate, convert, verify
from tests import datasets, servers

DATA = Path(__file__).parents[2] / "data"


def assert_copy(new, old, episodes=slice(None), changed=()):
    copy, split = Split(new), Split(old)
    assert copy.episodes.tolist() == split.episodes[episodes].tolist()
    ids = datasets.ids_of(copy.episodes)
    for name in copy.fields.keys() - set(changed):
        assert copy.fields[name].codec == split.fields[name].codec
        assert np.array_equal(copy.read(name, ids), split.read(name, ids)), name
    assert {k: v.tolist() for k, v in copy.episode_values.items()} == {
        k: v[episodes].tolist() for k, v in split.episode_values.items()
    }
    assert (copy.metadata, copy.scenes) == (split.metadata, split.scenes)
    assert verify(new, old) == []
    return copy


@pytest.mark.slow
def test_a_plain_copy_is_the_same_bytes(tmp_path):
    source = tmp_path / "npz"
    for name in ("training", "validation"):
        folder = datasets.write_split(source / name, [(30, 49), (0, 9)], [(2, 8), (31, 40)], side=2)
        np.save(folder / "scene_info.npy", {"A": [0, 49]})
        np.save(folder / "lang_annotations/embeddings.npy", {"t": {"ann": ["do"], "emb": np.ones((1, 1, 6))}})
        (folder / "statistics.yaml").write_text("act_min_bound: [-1]\n")
    convert(source, source / "shards")
    convert(source, source / "shards")  # shards beside the data are not the source
    convert(source / "shards", tmp_path / "new", jobs=2)
    assert datasets.contents(tmp_path / "new") == datasets.contents(source / "shards")
    with pytest.raises(ShardError, match="--episodes counts within one split"):
        convert(source / "shards", tmp_path / "some", episodes=[0])


@pytest.mark.slow
@pytest.mark.parametrize("version", ["version1", "version2"])
def test_released_shards_are_copied_with_every_codec_and_no_second_loss(tmp_path, version):
    pytest.importorskip("av")
    convert(old := DATA / version / "training", tmp_path)
    assert list(assert_copy(tmp_path, old).fields) == list(Split(old).fields)
    assert WindowDataset(tmp_path).observation_space == WindowDataset(old).observation_space


@pytest.fixture
def edited(tmp_path):
    """Three episodes, with a short field, chosen roles, an added field and a second set of sentences."""
    (tmp_path / "npz").mkdir()
    for n in range(3):
        cameras = np.random.default_rng(n).integers(256, size=(2, 20, 8, 12, 3), dtype="u1")
        arrays = {"top": cameras[0], "side": cameras[1], "arm": np.ones((20, 2)) * n, "act": np.ones((19, 2))}
        np.savez(tmp_path / f"npz/ep_{n}.npz", **arrays, task=f"task {n}", goal=[n, 0.5, 1])
    convert(
        tmp_path / "npz", old := tmp_path / "old", cameras=["top"], state=["arm"], codec={"top": "jpeg:50"}
    )
    add_field(old, "keep", lambda split, ids: ids.astype("f4"))
    annotate(old, [(2, 9), (41, 50)], ["first", "last"], name="lang_mine")
    return old


def test_a_cleaned_and_resized_copy_keeps_all_else(edited, tmp_path):
    convert(edited, new := tmp_path / "new", episodes=[2, 1], resize={"side": (4, 6)})
    copy = assert_copy(new, edited, [1, 2], changed=["side"])
    assert (copy.fields["side"].shape, copy.read("keep", 59)) == ((4, 6, 3), 59)
    assert (copy.annotations().texts, copy.annotations("lang_mine").texts) == (["task 1", "task 2"], ["last"])
    assert copy.statistics["act"]["mean"] == [1, 1]
    space = WindowDataset(new).observation_space
    assert (space["rgb_obs"], space["state_obs"]) == (["top"], ["arm"])
    assert "1 episode not chosen" in " ".join(verify(new, edited).gaps)


def test_a_role_goes_with_its_field(edited, tmp_path):
    convert(edited, tmp_path / "new", fields=["side", "act"])
    assert_copy(tmp_path / "new", edited)
    assert WindowDataset(tmp_path / "new").observation_space["state_obs"] == []


def test_damage_is_named_and_the_rest_can_be_saved(edited, tmp_path):
    shard = edited / "shard-000000.tar"
    datasets.flip_byte(shard, shard.read_bytes().index(b"JFIF") + 300)
    with pytest.raises(ShardError, match=r"(?s)shard-000000\.tar.*--skip-bad-frames"):
        convert(edited, tmp_path / "new")
    convert(edited, tmp_path / "new", skip_bad_frames=True)
    assert Split(tmp_path / "new").episodes.tolist() == [[20, 39], [40, 59]]


def test_language_only_shards_stay_so(source, tmp_path):
    convert(source, tmp_path / "old", language_only=True)
    convert(tmp_path / "old", tmp_path / "new")
    assert datasets.contents(tmp_path / "new") == datasets.contents(tmp_path / "old")


def test_shards_may_be_remote(edited, tmp_path):
    filesystem = pytest.importorskip("fsspec").filesystem("memory")
    filesystem.put(str(edited), f"/{tmp_path.name}", recursive=True)
    convert(f"memory://{tmp_path.name}", tmp_path / "new")
    assert_copy(tmp_path / "new", edited)
    with pytest.raises(ShardError, match="holds shards"):
        convert(shutil.make_archive(tmp_path / "packed", "zip", edited), tmp_path / "other")


@pytest.mark.slow
def test_a_failing_server_is_not_taken_for_bad_frames(nginx, tmp_path):
    with servers.FaultyProxy(nginx) as proxy:
        proxy.fault = lambda number: "5xx" if number else None
        with pytest.raises(ShardError, match=r"\Acannot access .*\.tar"):
            convert(f"{proxy.url}/training", tmp_path / "out", skip_bad_frames=True, fields=["rel_actions"])
    assert not (tmp_path / "out/manifest.json").exists()
