"""Recording goes on in any dataset: arrays for any camera, sentences, values, and numbers of their own."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from playshards import ShardError, ShardWriter, Split, add_field, annotate, convert, verify
from playshards.shard_tools.codecs.images import StoredImage
from tests import datasets

LEROBOT = Path(__file__).parents[2] / "data/other_formats/lerobot-v3.0"
BOOKKEEPING = ("episode_index", "index", "frame_index", "task_index", "timestamp")
STEP = {"x": np.zeros(2)}


def shades(count, shape):
    """Frames that differ from each other and between their colours, and that compress well."""
    return np.broadcast_to(
        (np.arange(count)[:, None, None, None] * 8 + [0, 40, 90]) % 256, (count, *shape)
    ).astype(np.uint8)


@pytest.mark.slow
def test_recording_goes_on_in_a_lerobot_dataset(tmp_path):
    out = convert(LEROBOT, tmp_path)[0].destination
    before = Split(out)
    (camera,) = (field for field in before.fields.values() if field.codec == "video")
    known, pictures = before.annotations().texts[-1], shades(300, camera.shape)
    step = {name: before.read(name, 0) for name in before.fields if name not in BOOKKEEPING}

    def steps(count):
        for picture in pictures[:count]:
            step[camera.name][:] = picture  # recorders fill the same array again and again
            yield step

    with ShardWriter(out) as writer:
        spans = [writer.add_episode(steps(300), sentence=known, values={"success": True})]
        spans.append(writer.add_episode(steps(3), sentence="a new task"))
        with pytest.warns(UserWarning, match="episode_index is in use"):
            spans.append(writer.add_episode([{**step, "episode_index": 0}], sentence="a new task"))
    split, (first, last) = Split(out), spans[0]
    assert (
        np.abs(split.read(camera.name, range(first, last + 1)) - pictures.astype(int)).mean((1, 2, 3)).max()
        < 3
    )
    assert split.read("episode_index", spans).tolist() == [[3, 3], [4, 4], [5, 5]]
    assert split.read("index", range(last + 5)).tolist() == list(range(last + 5))
    assert split.read("frame_index", spans).tolist() == [[0, 299], [0, 2], [0, 0]]
    assert split.read("timestamp", last) == pytest.approx(299 / split.metadata["fps"])
    old, new = before.read("task_index", first - 1), before.statistics["task_index"]["max"][0] + 1
    assert split.read("task_index", spans)[:, 0].tolist() == [old, new, new]
    assert split.episode_values["episode_index"].tolist() == [0, 1, 2, 3, 4, 5]
    assert split.episode_values["success"].tolist() == [None, None, None, True, None, None]
    assert split.annotations().ranges[-3:].tolist() == list(map(list, spans))
    assert verify(tmp_path, LEROBOT) == []


@pytest.mark.parametrize(("kind", "most"), [("JPEG", 2), ("PNG", 0)])
@pytest.mark.parametrize("bgr", [False, True])
def test_arrays_go_into_a_camera_that_keeps_picture_files(tmp_path, kind, most, bgr):
    pictures = shades(3, (16, 16, 3))
    Image.fromarray(pictures[0]).save(file := io.BytesIO(), kind)
    ShardWriter(out := tmp_path / "out").add_episode([{"top": StoredImage(file.getvalue(), "top", bgr=bgr)}])
    ShardWriter(out).add_episode([{"top": pictures[1]}, {"top": file.getvalue()}])
    assert np.abs(Split(out).read("top", [1, 2]) - pictures[[1, 0]].astype(int)).max() <= most


def test_a_field_that_is_a_step_short_may_lack_the_last_step_only(tmp_path):
    np.savez(tmp_path / "0.npz", observation=np.zeros((5, 2)), state=np.zeros((5, 2)), action=np.ones((4, 2)))
    convert(tmp_path / "0.npz", out := tmp_path / "out")
    episode = {"observation": np.zeros((3, 2)), "state": np.zeros((3, 2)), "action": np.full((2, 2), 7.0)}
    assert ShardWriter(out).add_episode(episode) == (5, 7)
    assert Split(out).read("action", [5, 6, 7])[:, 0].tolist() == [7, 7, 0]
    with pytest.raises(ShardError, match="frame 0 of the episode lacks 'action'"):
        ShardWriter(out).add_episode([{"observation": np.zeros(2), "state": np.zeros(2)}] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["none", "close", "annotate", "add_field"])
def test_sentences_and_values_pass_through_the_journal_and_every_edit(tmp_path, edit):
    writer = ShardWriter(tmp_path)
    for n in range(40):
        values = {"success": np.bool_(n % 2)} | ({"goal": np.array([n, 0.5])} if n >= 30 else {})
        writer.add_episode([STEP] * 2, sentence=f"task {n}" if n % 3 else None, values=values)
    assert len(list(tmp_path.glob("tables/values-*"))) < 20  # they are not written for each episode
    reader = Split(tmp_path)
    {
        "none": lambda: None,
        "close": writer.close,
        "annotate": lambda: annotate(tmp_path, [(2, 3)], ["task 1"], append=True),
        "add_field": lambda: add_field(tmp_path, "y", lambda split, ids: ids),
    }[edit]()
    for split in (reader, Split(tmp_path)):
        assert split.annotations().texts == [f"task {n}" for n in range(40) if n % 3]
        assert split.annotations().ranges[:, 0].tolist() == [2 * n for n in range(40) if n % 3]
        assert split.episode_values["success"].tolist() == [False, True] * 20
        assert split.episode_values["goal"][[29, 39]].tolist() == [None, [39, 0.5]]
    assert verify(tmp_path) == []


def test_values_are_read_after_the_last_step_and_bad_ones_lose_nothing_else(tmp_path):
    def steps():
        yield STEP
        values["success"] = True

    writer = ShardWriter(tmp_path)
    writer.add_episode(steps(), values=(values := {}))
    with pytest.raises(ShardError, match="'when' must be numbers"):
        writer.add_episode([STEP], values={"when": object()})
    with pytest.raises(ValueError, match="must be text"):
        writer.add_episode([STEP], sentence=["two", "sentences"])
    assert Split(tmp_path).episode_values["success"].tolist() == [True]


@pytest.mark.slow
def test_a_sentence_needs_an_embedding_where_the_others_have_one(short_shards, tmp_path):
    writer = ShardWriter(out := shutil.copytree(short_shards, tmp_path / "out"))
    known = Split(out).annotations()
    with pytest.raises(ShardError, match=r"embeddings of 6 values.*embedding="):
        writer.add_episode([datasets.frame(0)], sentence="new")
    for _ in range(9):
        writer.add_episode([datasets.frame(0)], sentence=known.texts[1])
        writer.add_episode([datasets.frame(0)], sentence="new", embedding=range(6))
    found = Split(out).annotations()
    assert (found.tasks[-2:], found.embeddings.dtype) == ([known.tasks[1], ""], known.embeddings.dtype)
    assert np.array_equal(found.embeddings[-2:], [known.embeddings[1], [range(6)]])
