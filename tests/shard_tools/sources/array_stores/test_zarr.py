"""Replay buffers written by zarr, compared with what zarr reads."""

import json
import shutil
import sys
import zipfile

import numpy as np
import pytest

from playshards import ShardError, Split, WindowDataset, convert, verify
from playshards.shard_tools.sources.table import find_splits
from tests import datasets
from tests.shard_tools.sources.array_stores.test_hdf5 import assert_holds, camera, notes, sentences

zarr = pytest.importorskip("zarr", minversion="3")
random = np.random.default_rng(0)
pytestmark = pytest.mark.slow
ENDS = [20, 45, 64]


def write_store(path, changes=(), options=(), zarr_format=2):
    arrays = {
        "data/img": camera(64).astype("f4"),
        "data/action": random.random((64, 2), "f4"),
        "data/robot/state": random.random((64, 5)),
        "meta/episode_ends": np.array(ENDS),
    }
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for name, array in {**arrays, **dict(changes)}.items():
        settings = {"chunks": (8, *array.shape[1:]), **dict(options).get(name, {})}
        root.create_array(name, shape=array.shape, dtype=array.dtype, **settings)[...] = array
    return path


def episodes_of(path, ends=ENDS):
    members = zarr.open_group(path, mode="r")["data"].members(max_depth=None)
    arrays = {name: a[...] for name, a in members if isinstance(a, zarr.Array) and a.dtype.kind in "biuf"}
    return [{name: a[first:end] for name, a in arrays.items()} for first, end in zip([0, *ends], ends)]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("place", ["folder", "zip", "folder in a zip", "zip in a folder", "beside videos"])
def test_a_store_is_found_wherever_it_lies(tmp_path, place, zarr_format):
    source = store = write_store(tmp_path / "run/replay_buffer.zarr", zarr_format=zarr_format)
    if place == "beside videos":
        ((source := store.parent) / "videos/0").mkdir(parents=True)
        assert "another rate" in notes(source)
        assert "not carried over: videos/" in notes(source)
    elif place != "folder":
        (tmp_path / "zips").mkdir()
        top = "run/buffer/" if place == "folder in a zip" else ""
        archive = datasets.zipped(store, tmp_path / "zips/cups.zarr.zip", lambda name: top + name)
        source = archive.parent if place == "zip in a folder" else archive
    convert(source, tmp_path / "dest")
    assert_holds(tmp_path / "dest", episodes_of(store))


def test_pusht_loads_with_no_settings_and_keeps_its_values(tmp_path):
    changes = {"meta/success": np.array([True, False, True]), "data/state": random.random((64, 5))}
    changes["data/instruction"] = np.array(["push"] * 30 + ["turn"] * 34)
    store = write_store(tmp_path / "pusht.zarr", changes)
    zarr.open_group(store).attrs["fps"] = 10
    convert(store, dest := tmp_path / "dest")
    split = assert_holds(dest, episodes := episodes_of(store))
    assert split.episode_values["success"].tolist() == [True, False, True]
    assert split.metadata["fps"] == 10
    assert sentences(dest) == ["push", "push", "turn", "turn"]
    window = WindowDataset(dest)[0, 16]
    assert list(window["rgb_obs"]) == ["img"]
    assert np.array_equal(window["actions"][:16], episodes[0]["action"][:16])
    assert verify(dest, store) == []
    zarr.open_group(store)["data/action"][50] = 7
    assert verify(dest, store) != []


@pytest.mark.parametrize(("compressor", "codec"), [("Jpegxl", "lossless"), ("Jpeg", "jpeg"), ("Png", "png")])
def test_cameras_compressed_by_imagecodecs(tmp_path, compressor, codec):
    library = pytest.importorskip("imagecodecs.numcodecs")
    library.register_codecs(verbose=False)
    options = {"data/img": {"chunks": (1, 16, 24, 3), "compressors": getattr(library, compressor)()}}
    store = write_store(
        tmp_path / "umi", {"data/img": camera(64), "meta/episode_ends": np.array([64])}, options
    )
    archive = datasets.zipped(store, tmp_path / "umi.zarr.zip", lambda name: name, zipfile.ZIP_STORED)
    convert(archive, tmp_path / "dest")
    assert assert_holds(tmp_path / "dest", episodes_of(store, [64])).fields["img"].codec == codec
    assert ("--codec img=jpeg" in notes(archive)) == (codec == "lossless")


@pytest.mark.parametrize("chunk", ["img/3.0.0.0", "action/3.0"])
def test_an_absent_chunk_costs_its_episode(tmp_path, chunk):
    episodes = episodes_of(store := write_store(tmp_path / "pusht.zarr"))
    (store / "data" / chunk).unlink()
    with pytest.raises(
        ShardError, match=rf"pusht\.zarr, episode 1 .* data/{chunk[:3]}\w* lacks 1 chunk.* row 24"
    ):
        convert(store, tmp_path / "dest")
    convert(store, tmp_path / "dest", skip_bad_frames=True)
    assert_holds(tmp_path / "dest", episodes[::2])


def test_chunks_that_zarr_left_out_as_empty_are_counted(tmp_path):
    store = write_store(tmp_path / "pusht.zarr", {"data/reward": 1.0 * (np.arange(64) == 19)})
    assert "data/reward lacks 7 chunks: its 56 rows there hold the fill value" in notes(store)
    convert(store, tmp_path / "dest")
    assert_holds(tmp_path / "dest", episodes_of(store))


def test_stores_in_one_folder_are_joined_and_keep_their_own_sentences(tmp_path):
    stores = [write_store(tmp_path / f"all/day{day}.zarr") for day in (2, 10)]
    zarr.open_group(stores[0]).attrs["task"] = "push"
    convert(tmp_path / "all", tmp_path / "dest")
    assert_holds(tmp_path / "dest", episodes_of(stores[0]) + episodes_of(stores[1]))
    assert sentences(tmp_path / "dest") == ["push"] * 3


def rewrite_header(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


SPOILED = {
    "action, from row 0, cannot be read": lambda store: (store / "data/action/2.0").write_bytes(b"cut"),
    r"action/\.zarray cannot be read": lambda store: (store / "data/action/.zarray").write_text("{"),
    r"action has chunks but no \.zarray": lambda store: (store / "data/action/.zarray").unlink(),
    "action has only 60 rows": lambda store: rewrite_header(store / "data/action/.zarray", shape=[60, 2]),
    "accounts for 64": lambda store: rewrite_header(store / "data/action/.zarray", shape=[10**12, 2]),
    "above the limit": lambda store: rewrite_header(store / "data/action/.zarray", chunks=[10**10, 2]),
    "no meta/episode_ends": lambda store: shutil.rmtree(store / "meta"),
    "episode_ends is incomplete": lambda store: (store / "meta/episode_ends/0").unlink(),
    "must not fall": lambda store: write_store(store, {"meta/episode_ends": np.array([45, 20, 64])}),
}


@pytest.mark.parametrize("cause", SPOILED)
def test_a_spoiled_store_is_refused_with_the_cause(tmp_path, cause):
    SPOILED[cause](store := write_store(tmp_path / "pusht.zarr"))
    with pytest.raises(ShardError, match=rf"pusht\.zarr.*{cause}"):
        convert(store, tmp_path / "dest")


def test_pickles_are_not_opened(tmp_path):
    store = write_store(tmp_path / "pusht.zarr")
    rewrite_header(store / "data/robot/state/.zarray", filters=[{"id": "pickle", "protocol": 5}])
    assert "nor small values: data/robot/state" in notes(store)


def test_a_changed_chunk_changes_the_stamp_of_its_episodes_alone(tmp_path):
    def stamps():
        (split,) = find_splits(store)
        return np.array([split.frames.part(episode[None]).stamp() for episode in split.episodes])

    store = write_store(tmp_path / "pusht.zarr")
    before = stamps()
    zarr.open_group(store)["data/img"][30] = 0
    assert (stamps() != before).tolist() == [False, True, False]


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    store = write_store(tmp_path / "pusht.zarr")
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ShardError, match=r"pip install .*\[zarr\]"):
        convert(store, tmp_path / "dest")


@pytest.mark.parametrize("wrong", [0, 999])
def test_one_bad_end_spoils_only_the_episodes_around_it(tmp_path, wrong):
    root = zarr.open_group(str(tmp_path / "a.zarr"), mode="w")
    root["data/action"] = np.arange(1.0, 71)[:, None]
    root["meta/episode_ends"] = np.array([10, 20, 30, wrong, 50, 60, 70])
    convert(tmp_path / "a.zarr", tmp_path / "out", skip_bad_frames=True)
    split = Split(tmp_path / "out")
    assert (split.read("action", split.episodes)[..., 0] % 10).tolist() == [[1, 0]] * 4
    assert [entry["cause"].count("must not fall") for entry in split.manifest.left_out] == [1] * 3


@pytest.mark.parametrize("cause", ["data/ is absent", "data/ holds no arrays"])
def test_a_store_without_steps_says_so(tmp_path, cause):
    root = zarr.open_group(str(tmp_path / "buffer.zarr"), mode="w")
    root["meta/episode_ends"] = np.array([5, 9])
    if "no arrays" in cause:
        root.create_group("data")
    with pytest.raises(ShardError, match=cause):
        find_splits(tmp_path / "buffer.zarr")
