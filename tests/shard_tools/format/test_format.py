import io
import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import webdataset
import zstandard

from playshards import ShardError, ShardWriter, Split, convert, decode_member
from playshards.shard_tools.format.manifest import checksum_of
from tests import datasets


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["fast", "small"])
def test_every_frame_comes_back_exactly_and_stock_webdataset_reads_it_once(npz, tmp_path, profile):
    convert(npz / "training", tmp_path, profile=profile)
    ids, split = sorted(datasets.ids_of(datasets.EPISODES)), Split(tmp_path)
    urls = sorted(map(str, tmp_path.glob("*.tar")))
    clips = list(webdataset.WebDataset(urls, shardshuffle=False).decode(decode_member))
    assert len(urls) > 1
    assert [int(clip["__key__"]) for clip in clips] == [1000, 1070, 1082, 5200, 5456, 5712]
    for field in datasets.frame(0):
        expected = datasets.read_npz(npz / "training", field, ids)
        for found in (split.read(field, ids), np.concatenate([clip[f"{field}.npy.zst"] for clip in clips])):
            assert (found.dtype, found.shape, found.tobytes()) == (
                expected.dtype,
                expected.shape,
                expected.tobytes(),
            )


def test_a_member_is_an_npy_file_under_plain_zstd(npz, shards):
    with tarfile.open(shards / "training/shard-000000.tar") as tar:
        packed = tar.extractfile("000001000.rgb_static.npy.zst").read()
    plain = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True).read()
    assert np.array_equal(
        np.load(io.BytesIO(plain)), datasets.read_npz(npz / "training", "rgb_static", range(1000, 1070))
    )


def test_everything_else_is_carried_over(npz, shards):
    split = Split(shards / "validation")
    original = datasets.annotation_dict(datasets.ANNOTATIONS)["language"]
    found = split.annotations()
    assert split.episodes.tolist() == [list(row) for row in datasets.EPISODES]
    assert split.scenes == datasets.SCENES
    assert split.annotation_sets == ["lang_annotations", "lang_other"]
    assert (found.texts, found.tasks) == (original["ann"], original["task"])
    assert found.embeddings.tobytes() == original["emb"].tobytes()
    assert split.goals()["task_0"]["ann"] == ["do it"]
    for name in ("statistics.yaml", ".hydra/merged_config.yaml"):
        assert (shards / "validation" / name).read_bytes() == (npz / "validation" / name).read_bytes()
    assert not list(shards.rglob("*.npy"))


@pytest.mark.slow
def test_statistics_are_those_of_the_frames(npz, shards):
    values = datasets.read_npz(npz / "training", "robot_obs", datasets.ids_of(datasets.EPISODES))
    statistics = Split(shards / "training").statistics
    assert set(statistics) == {"actions", "rel_actions", "robot_obs", "scene_obs"}
    for name, found in statistics["robot_obs"].items():
        assert found == pytest.approx(getattr(values, name)(axis=0), rel=1e-12)


@pytest.mark.slow
def test_jobs_and_zipping_do_not_change_a_byte(npz, shards, tmp_path):
    convert(datasets.zipped(npz, tmp_path / "all.zip"), tmp_path / "out", jobs=2)
    assert datasets.contents(tmp_path / "out") == datasets.contents(shards)


def test_odd_fields_survive(tmp_path):
    def frame(number):
        return {
            "obs/Left cam.raw": np.full((2, 3), number, np.uint16),
            "flag": np.bool_(number % 2),
            "nothing": np.empty((0, 3)),
            "nan": np.array([np.nan, -0.0, np.inf], np.float16),
        }

    ShardWriter(tmp_path).add_episode(map(frame, range(40)))
    for name in frame(0):
        assert (
            Split(tmp_path).read(name, range(40)).tobytes()
            == np.stack([frame(n)[name] for n in range(40)]).tobytes()
        )


def test_noisy_frames_get_short_chunks_and_still_frames_long_ones(tmp_path):
    random = np.random.default_rng(0)
    still = random.integers(256, size=(200, 200, 3), dtype=np.uint8)
    frames = [
        {"still": still, "noisy": random.integers(256, size=still.shape, dtype=np.uint8)} for _ in range(20)
    ]
    ShardWriter(tmp_path).add_episode(frames)
    split = Split(tmp_path)
    assert np.diff(split.reader("still").index.first_rows).tolist() == [8, 8, 4]
    assert np.diff(split.reader("noisy").index.first_rows).tolist() == [1] * 20
    for name in ("still", "noisy"):
        assert np.array_equal(
            split.read(name, range(3, 19)), np.stack([frame[name] for frame in frames[3:19]])
        )


def rewrite_manifest(folder, change):
    body = json.loads((folder / "manifest.json").read_text())
    del body["crc32"]
    change(body)
    (folder / "manifest.json").write_text(json.dumps({**body, "crc32": checksum_of(body)}))


def test_a_newer_format_is_refused_and_never_overwritten(source, tmp_path, command):
    convert(source, tmp_path / "out")
    rewrite_manifest(tmp_path / "out", lambda body: body.update(version=5))
    for arguments in (["info"], ["verify"], ["convert", "--overwrite", source]):
        assert "format version 5" in command(*arguments, tmp_path / "out", fails=True)


@pytest.mark.parametrize("name", ["../outside", "/etc/passwd", "a/../../b", "a\\..\\b", "C:/x"])
@pytest.mark.parametrize("kind", ["shards", "side_files"])
def test_manifest_names_stay_inside(short_shards, tmp_path, kind, name):
    folder = shutil.copytree(short_shards, tmp_path / "copy")
    rewrite_manifest(folder, lambda body: body[kind][0].update(name=name))
    with pytest.raises(ShardError, match="could lead outside"):
        Split(folder)


def test_frames_that_are_not_stored_are_refused(short_shards):
    with pytest.raises(ShardError, match="does not hold frames 99, 148"):
        Split(short_shards).read("actions", [99, 100, 148])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "playshards.shard_tools.commands.cli, playshards.shard_tools.commands.preview",
            {"torch", "playshards.pipeline.loading", "playshards.envs", "gym", "pybullet", "cv2"},
        ),
        (
            "playshards.pipeline.loading.loader, playshards.calvin, playshards.transforms",
            {"playshards.envs", "gym", "gymnasium", "pybullet", "cv2"},
        ),
    ],
)
def test_imports_run_one_way(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    assert not absent & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
