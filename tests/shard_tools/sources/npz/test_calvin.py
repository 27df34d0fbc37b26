"""What copying, re-zipping and re-saving do to a dataset must not change its shards."""

import io
import json
import pickle
import shutil
import zipfile

import inflate64
import numpy as np
import pytest
from omegaconf import OmegaConf

from playshards import Split, convert, verify
from playshards.shard_tools.sources.npz.npy_format import load_npy
from tests import datasets


def frames_of(folder):
    return sorted(folder.glob("episode_*.npz"))


def resave(change=lambda array: array, save=np.savez, order=list):
    def apply(folder):
        for path in frames_of(folder):
            arrays = dict(np.load(path))
            save(path, **{name: change(arrays[name]) for name in order(arrays)})

    return apply


def rename(pattern):
    def apply(folder):
        for path in frames_of(folder):
            path.rename(folder / pattern.format(int(path.stem[8:])))

    return apply


def save_ranges(convert_rows):
    return lambda folder: np.save(folder / "ep_start_end_ids.npy", convert_rows(datasets.SHORT_EPISODES))


def litter(folder):
    np.savez(folder / "camera_info_0.npz", matrix=np.eye(3))
    np.save(folder / "ep_lens.npy", np.int64(3))
    (folder / "metadata.npz").write_text("{}")
    (folder / ".DS_Store").write_bytes(b"\0")
    for path in frames_of(folder):
        (folder / f"._{path.name}").write_bytes(b"\0\5\26\7")
    for name in (
        "episode_0000100 (1).npz",
        "episode_0000100 2.npz",
        "episode_000100.npz",
        "episode_0009999.npz",
    ):
        shutil.copy(datasets.frame_path(folder, 100), folder / name)


def link_frames(folder):
    for path in frames_of(folder):
        path.symlink_to(path.rename(folder.parent.parent / path.name))


def resave_annotations(folder):
    path = folder / "lang_annotations/auto_lang_ann.npy"
    content = np.load(path, allow_pickle=True).item()
    language = content["language"]
    language.update(
        ann=np.array(language["ann"]), task=list(np.array(language["task"])), emb=list(language["emb"])
    )
    content["info"]["indx"] = np.array(content["info"]["indx"], np.int32)
    np.save(path, content)


CHANGES = {
    "stored": resave(),
    "fields reordered": resave(order=lambda arrays: reversed(list(arrays))),
    "Fortran order": resave(np.asfortranarray, np.savez_compressed),
    "big-endian": resave(lambda array: array.astype(array.dtype.newbyteorder(">"))),
    "six digits": rename("episode_{:06d}.npz"),
    "another prefix": rename("cam2_step{}.npz"),
    "no prefix, capitals": rename("{:04d}.NPZ"),
    "int32 ranges": save_ranges(lambda rows: np.array(rows, np.int32)),
    "float ranges": save_ranges(lambda rows: np.array(rows, float)),
    "object ranges": save_ranges(lambda rows: np.array(rows, object)),
    "litter": litter,
    "symbolic links": link_frames,
    "annotations as arrays": resave_annotations,
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_an_ordinary_change_gives_the_same_shards(source, short_shards, tmp_path, change):
    CHANGES[change](source)
    convert(source, tmp_path / "out")
    assert_same_shards(tmp_path / "out", short_shards)


def assert_same_shards(found, clean):
    found, clean = datasets.contents(found), datasets.contents(clean)
    manifests = [json.loads(files.pop("manifest.json")) for files in (found, clean)]
    assert found == clean
    assert manifests[0]["annotations"] == manifests[1]["annotations"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rename", "method"),
    [
        (lambda name: name, zipfile.ZIP_STORED),
        (lambda name: f"a/b c/ü[1]/{name}", zipfile.ZIP_BZIP2),
        (lambda name: f"./{name}", zipfile.ZIP_LZMA),
        (lambda name: f"top/{name}".replace("/", "\\"), zipfile.ZIP_DEFLATED),
        (lambda name: name.replace("training", "Training/training"), zipfile.ZIP_DEFLATED),
    ],
)
def test_any_way_of_zipping_gives_the_same_shards(source, short_shards, tmp_path, rename, method):
    archive = datasets.zipped(source.parent, tmp_path / "data.zip", rename, method)
    with zipfile.ZipFile(archive, "a") as appended:
        appended.writestr("__MACOSX/top/training/._episode_0000100.npz", b"junk")
        appended.comment = b"zipped again"
    convert(archive, tmp_path / "out")
    assert_same_shards(tmp_path / "out/training", short_shards)


@pytest.mark.slow
def test_zip64_with_data_before_it(source, short_shards, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    archive = datasets.zipped(source.parent, tmp_path / "data.zip")
    assert b"PK\6\6" in archive.read_bytes()
    archive.write_bytes(b"self-extractor" + archive.read_bytes())
    convert(archive, tmp_path / "out")
    assert_same_shards(tmp_path / "out/training", short_shards)


@pytest.mark.slow
def test_deflate64_as_windows_writes_it(source, short_shards, tmp_path, monkeypatch):
    class Deflater:
        def __init__(self):
            deflater = inflate64.Deflater()
            self.compress, self.flush = deflater.deflate, deflater.flush

    monkeypatch.setattr(zipfile, "_check_compression", lambda method: None)
    monkeypatch.setattr(zipfile, "_get_compressor", lambda *arguments: Deflater())
    archive = datasets.zipped(source.parent, tmp_path / "data.zip", method=9)
    monkeypatch.undo()
    convert(archive, tmp_path / "out")
    assert_same_shards(tmp_path / "out/training", short_shards)


def test_what_is_not_converted_is_reported(source, tmp_path, command):
    litter(source)
    output = command("convert", source, tmp_path / "out", "--jobs", 1)
    assert "1 frame outside every episode, not converted: 9999" in output
    assert "camera_info_0.npz" in output
    assert "._episode" not in output


def test_paths_are_taken_literally(source, tmp_path):
    odd = source.parent.rename(tmp_path / "a [b] *$x; ü::y")
    convert(odd, tmp_path / "out [1] %20 {a,b}")
    assert len(Split(tmp_path / "out [1] %20 {a,b}/training").episodes) == 3


def test_overlapping_episodes_are_stored_once(source, tmp_path):
    np.save(source / "ep_start_end_ids.npy", np.array([[300, 345], [100, 147], [320, 360], [100, 147]]))
    assert convert(source, tmp_path / "out")[0].frames == 109
    assert len(Split(tmp_path / "out").episodes) == 4


def test_annotations_in_the_split_folder_answer_to_any_name(source, tmp_path):
    (source / "lang_annotations/auto_lang_ann.npy").rename(source / "auto_lang_ann.npy")
    convert(source, tmp_path / "out")
    assert Split(tmp_path / "out").annotations("lang_whatever").texts == ["do thing 0", "do thing 1"]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_split_json_divides_frames_and_annotations(source, tmp_path, encoding):
    folder = source.rename(tmp_path / "taco")
    splits = {"training": [[300, 360], [140, 147]], "validation": [[100, 139]]}
    (folder / "split.json").write_text(json.dumps(splits, indent=1), encoding, newline="\r\n")
    reports = convert(folder, tmp_path / "out")
    assert [report.notes for report in reports] == [[], []]
    for name, text in (("training", "do thing 0"), ("validation", "do thing 1")):
        split = Split(tmp_path / "out" / name)
        assert (split.episodes.tolist(), split.annotations().texts) == (splits[name], [text])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_every_protocol_load_as_plain_data(protocol):
    embedding = np.asfortranarray(np.arange(6, dtype=">f4").reshape(1, 2, 3))
    content = {
        "ann": OmegaConf.create({"t": ["open it"]})["t"],
        "emb": embedding,
        "id": np.int64(3),
        "s": np.str_("é"),
    }
    packed = io.BytesIO()
    np.lib.format.write_array_header_1_0(packed, {"descr": "|O", "fortran_order": False, "shape": ()})
    pickle.dump(np.array(content), packed, protocol)
    found = load_npy(packed.getvalue(), "file")
    assert np.array_equal(found.pop("emb"), embedding)
    assert found == {"ann": ["open it"], "id": 3, "s": "é"}


def write_episodes(folder, lengths, short=0, save=np.savez_compressed, order="C"):
    folder.mkdir()
    random, episodes = np.random.default_rng(0), []
    for number, length in lengths.items():
        episodes.append(
            {
                "image": np.asarray(
                    random.integers(256, size=(length, 3, 10, 12), dtype=np.uint8), order=order
                ),
                "action": random.normal(size=(length - short, 4)).astype(np.float32),
                "reward": random.normal(size=length),
                "success": np.bool_(number % 2),
            }
        )
        save(folder / f"episode_{number}.npz", **episodes[-1])
    return episodes


@pytest.mark.parametrize(
    ("as_zip", "save", "order"), [(False, np.savez, "C"), (True, np.savez_compressed, "F")]
)
def test_an_episode_per_file(tmp_path, as_zip, save, order):
    episodes = write_episodes(tmp_path / "eps", {1: 700, 2: 30, 10: 41}, short=1, save=save, order=order)
    np.savez(tmp_path / "eps/calibration.npz", matrix=np.eye(3))
    origin = datasets.zipped(tmp_path / "eps", tmp_path / "eps.zip") if as_zip else tmp_path / "eps"
    (report,) = convert(origin, tmp_path / "out")
    split = Split(tmp_path / "out")
    assert split.episodes.tolist() == [[0, 699], [700, 729], [730, 770]]
    assert "action is a step shorter" in report.notes[0]
    assert "calibration.npz" in report.notes[1]
    for (first, _), arrays in zip(split.episodes, episodes):
        for name in ("image", "action", "reward"):
            assert np.array_equal(split.read(name, first + np.arange(len(arrays[name]))), arrays[name])
        assert split.read("success", first + 5) == arrays["success"]
    actions = np.concatenate([arrays["action"] for arrays in episodes]).astype(float)
    assert split.statistics["action"]["mean"] == pytest.approx(actions.mean(axis=0))


def test_a_bad_episode_file_is_named_and_can_be_left_out(tmp_path, command):
    write_episodes(tmp_path / "eps", {1: 20, 2: 30, 3: 25})
    (tmp_path / "eps/episode_2.npz").write_bytes((tmp_path / "eps/episode_2.npz").read_bytes()[:900])
    assert "episode_2.npz cannot be read: it is truncated" in command(
        "convert", tmp_path / "eps", tmp_path / "out", fails=True
    )
    assert "left out: file: episode_2.npz" in command(
        "convert", tmp_path / "eps", tmp_path / "out", "--skip-bad-frames"
    )
    assert Split(tmp_path / "out").episodes.tolist() == [[0, 19], [20, 44]]


def small_split(folder):
    return datasets.write_split(folder, [(0, 3)], [(0, 2)], side=2)


@pytest.mark.parametrize("name", ["val", "test", "held_out"])
def test_every_split_is_converted(tmp_path, name):
    for split in ("training", name):
        small_split(tmp_path / "npz" / split)
    convert(tmp_path / "npz", tmp_path / "out")
    assert Split(tmp_path / "out" / name).episodes.tolist() == [[0, 3]]
    (tmp_path / "out" / name).rename(tmp_path / "elsewhere")
    assert name in " ".join(verify(tmp_path / "out", tmp_path / "npz"))


def test_a_split_that_cannot_be_converted_is_named(tmp_path, command):
    small_split(tmp_path / "npz/training")
    (small_split(tmp_path / "npz/test") / "ep_start_end_ids.npy").unlink()
    (tmp_path / "npz/validation").symlink_to("unmounted")
    (tmp_path / "npz/videos").mkdir()
    converted = command("convert", tmp_path / "npz", tmp_path / "out", "--jobs", 1)
    for output in (converted, command("verify", tmp_path / "out", tmp_path / "npz", "--jobs", 1)):
        assert "validation was not converted: it is a link to unmounted" in output
        assert "test/ was not converted" in output
        assert "videos/" in output


def test_language_only_needs_only_the_annotated_frames(source, tmp_path):
    convert(source, tmp_path / "full", language_only=True)
    for frame_id in set(datasets.ids_of(datasets.SHORT_EPISODES)) - {*range(305, 341), *range(100, 131)}:
        datasets.frame_path(source, frame_id).unlink()
    convert(source, tmp_path / "out", language_only=True)
    assert datasets.contents(tmp_path / "out") == datasets.contents(tmp_path / "full")
    assert verify(tmp_path / "out", source) == []


def test_zip_names_without_the_utf8_flag(tmp_path):
    source = small_split(tmp_path / "training")
    for letter in "AO":
        datasets.write_annotations(source / f"lang_{letter}", [(0, 2)], prefix=letter)
    archive = datasets.zipped(source, tmp_path / "data.zip")
    content = archive.read_bytes().replace(b"lang_A", "lang_ä".encode("cp437"))
    archive.write_bytes(content.replace(b"lang_O", "lang_ö".encode("cp437")))
    with zipfile.ZipFile(archive) as opened:
        assert "top/lang_ä/auto_lang_ann.npy" in opened.namelist()
    convert(archive, tmp_path / "out")
    texts = [Split(tmp_path / "out").annotations(name).texts for name in ("lang_ä", "lang_ö")]
    assert texts == [["A thing 0"], ["O thing 0"]]


def test_frames_that_split_json_lists_twice_are_only_validated_on(tmp_path):
    for frame_id in range(30):
        np.savez(tmp_path / f"episode_{frame_id:07d}.npz", actions=np.full(7, frame_id))
    (tmp_path / "split.json").write_text(
        json.dumps({"training": [[0, 9], [10, 29]], "validation": [[20, 29]]})
    )
    training, validation = convert(tmp_path, tmp_path / "shards")
    assert Split(training.destination).episodes.tolist() == [[0, 9], [10, 19]]
    assert Split(validation.destination).episodes.tolist() == [[20, 29]]
    assert "frames 20-29 under both training and validation" in " ".join(training.notes)
