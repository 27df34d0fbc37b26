"""Whatever is run in whatever order and killed wherever, foreign files stay and the dataset is whole."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tarfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from playshards import ShardError, ShardWriter, Split, add_field, annotate, convert, verify
from playshards.shard_tools.editing import recording
from tests import datasets

CHANGES_TO_DISK = {"write", "truncate", "fsync", "replace", "unlink", "rmdir", "link", "mkdir"}
FOREIGN = [
    "notes.txt",
    "unfinished/notes.txt",
    "tables/mine.csv",
    "tables/index-00000000.parquet",
    "x.draft",
    ".hydra/mine.yaml",
    "shard-000002.tar",
    "shard-000009.tar",
    "field-002-000000.tar",
    "videos/a/b.mp4",
    ".playshards-00000000.claim",
    "../beside.txt",
    "../unfinished/plan.json",
    "../out.draft",
]


def run(command, fatal_step=-1):
    """Run a command in a child that is killed before one of its changes to the disk. Returns if it was."""

    def child():
        def watch(frame, event, function):
            nonlocal fatal_step
            if event == "c_call" and function.__name__ in CHANGES_TO_DISK and "BytesIO" not in repr(function):
                fatal_step -= 1
                if fatal_step == -1:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(watch)
        with suppress(ShardError):
            command()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def state(folder):
    """All that a reader can get from a split, or None if there is none."""
    return seen_by(Split(folder)) if (folder / "manifest.json").exists() else None


def seen_by(split):
    ids = datasets.ids_of(split.episodes)
    return {
        "profile": split.manifest.profile,
        "episodes": split.episodes.tolist(),
        "frames": {name: split.read(name, ids).tobytes() for name in split.fields},
        "means": {name: np.round(found["mean"], 9).tolist() for name, found in split.statistics.items()},
        "sets": {name: split.annotations(name).texts for name in split.annotation_sets},
        "side file": split.side_file("statistics.yaml"),
    }


def write_source(folder, seed, episodes):
    folder.mkdir(parents=True)
    for frame_id in datasets.ids_of(episodes):
        np.savez(datasets.frame_path(folder, frame_id), x=[seed, frame_id], y=np.full((2, 2), seed))
    np.save(folder / "ep_start_end_ids.npy", episodes)
    (folder / "statistics.yaml").write_text(f"seed: {seed}")
    datasets.write_annotations(folder / "lang_annotations", episodes[:1])
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return [write_source(root / f"{seed}/training", seed, [(0, 5), (9, 12 + seed)]) for seed in range(2)]


def recorded(seen):
    """How many frames `record` has written."""
    return int((np.frombuffer(seen["frames"]["x"], np.int64)[::2] == 7).sum())


def is_extended(out):
    return state(out) and Split(out).manifest.extras.get("appended")


def record(number, out):
    fields = Split(out).fields if (out / "manifest.json").exists() else ()
    step = {"x": [7, number], "y": np.full((2, 2), 7), **({"value": number} if "value" in fields else {})}
    ShardWriter(out).add_episode([step] * 3)


def commands(sources, number):
    """By name, each a function of the destination."""
    source = sources[number % 2]
    return {
        "convert": partial(convert, source),
        "overwrite": partial(convert, source, overwrite=True, profile=("fast", "small")[number // 2 % 2]),
        "append": partial(convert, source, append=True),
        "annotate": lambda out: annotate(out, [(0, 3)], [f"text {number}"], name="lang_mine", append=True),
        "add_field": lambda out: add_field(out, "value", lambda split, ids: ids + number, replace=True),
        "record": partial(record, number),
        "record again": partial(record, number),
        "close": lambda out: ShardWriter(out).close(),
    }


@pytest.fixture(autouse=True)
def early_journal(monkeypatch):
    monkeypatch.setattr(recording, "EPISODES_WITHOUT_JOURNAL", 2)


def outcome(command, out, trial):
    """The state after a command that is not killed, tried on a copy."""
    shutil.rmtree(trial, ignore_errors=True)
    if out.exists():
        shutil.copytree(out, trial)
    with suppress(ShardError):
        command(trial)
    return state(trial)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("OWNERSHIP_SEEDS", "4"))))
def test_random_commands_with_kills_among_foreign_files(sources, tmp_path, seed):
    draw, out, foreign = random.Random(seed), tmp_path / "around/out", {}
    originals = [datasets.stamps(source) for source in sources]
    for step in range(24):
        path = Path(os.path.normpath(out / draw.choice(FOREIGN)))
        claims = [json.loads(claim.read_text()) for claim in out.glob(".*.claim") if claim not in foreign]
        claimed = {name for names in claims for name in names}
        if state(out) and draw.random() < 0.4 and not path.exists() and path.name not in claimed:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(foreign.setdefault(path, f"mine since step {step}"))
        name, command = draw.choice(list(commands(sources, draw.randrange(100)).items()))
        old, new = state(out), outcome(command, out, tmp_path / "trial")
        reader = old and name != "overwrite" and not list(out.glob("unfinished/*.tar")) and Split(out)
        killed = run(partial(command, out), draw.choice([-1, draw.randrange(30), draw.randrange(90)]))

        assert state(out) in ((old, new) if killed else (new,)), (step, name)
        assert not old or recorded(new) >= recorded(old), (step, name)
        assert not state(out) or verify(out) == [], (step, name)
        assert not reader or seen_by(reader) == old, (step, name)
        assert {path: path.read_text() for path in foreign} == foreign, (step, name)
    assert [datasets.stamps(source) for source in sources] == originals

    for path in foreign:
        path.unlink()
    with suppress(OSError):
        (out / "unfinished").rmdir()
    (report,) = (
        convert(sources[0], out, append=True)
        if is_extended(out)
        else convert(sources[0], out, overwrite=True, fields=["x"])
    )
    manifest = Split(out).manifest
    listed = {file.name for file in (*manifest.shards, *manifest.small_files())}
    assert report.finished
    assert {name for name in datasets.contents(out) if ".before" not in name} == listed | {"manifest.json"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["overwrite", "append", "add_field", "annotate", "record"])
def test_a_kill_anywhere_leaves_the_old_or_the_new_and_is_carried_on_from(sources, tmp_path, name):
    start, out, command = tmp_path / "start", tmp_path / "out", commands(sources, 1)[name]
    convert(sources[0], start)
    for number in range(3 * (name != "overwrite")):  # which would be refused
        record(number, start)
    old, new = state(start), outcome(command, start, tmp_path / "trial")
    assert old != new
    for step in range(0, 1000, 1 if name == "record" else 7):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(start, out)
        if not run(partial(command, out), step):
            break
        assert state(out) in (old, new), step
        assert verify(out) == [], step
        for tar in out.glob("shard-*.tar"):
            with tarfile.open(tar) as members:
                assert members.getnames()
        if name != "record" or state(out) == old:
            command(out)
        assert state(out) == new, step
    assert step > 5


VERSION_1 = Path(__file__).parents[2] / "data/version1/training"


@pytest.mark.slow
def test_a_dataset_of_the_first_release_is_annotated_extended_and_overwritten(sources, tmp_path):
    out = shutil.copytree(VERSION_1, tmp_path / "out")
    split = Split(out)
    annotate(out, [(100, 120)], ["new"], name="lang_new")
    ShardWriter(out).add_episode([{name: split.read(name, 100) for name in split.fields}])
    add_field(out, "value", lambda split, ids: ids)
    assert (Split(out).episodes[-1].tolist(), verify(out)) == ([541, 541], [])
    with pytest.raises(ShardError, match="--overwrite deletes no episode"):
        convert(sources[0], out, overwrite=True)
    convert(sources[0], out := shutil.copytree(VERSION_1, tmp_path / "plain"), overwrite=True)
    convert(sources[0], tmp_path / "fresh")
    assert datasets.contents(out) == datasets.contents(tmp_path / "fresh")


@pytest.mark.parametrize("overwrite", [False, True])
def test_work_files_that_no_claim_names_are_left_alone(npz, tmp_path, overwrite):
    convert(npz / "training", out := tmp_path / "out", part=(0, 2))
    for claim in out.glob(".*.claim"):
        claim.unlink()
    before = datasets.stamps(out)
    with pytest.raises(ShardError, match="holds other files"):
        convert(npz / "training", out, overwrite=overwrite)
    assert datasets.stamps(out) == before


def test_a_side_file_that_no_record_names_is_kept_under_another_name(sources, tmp_path):
    convert(sources[0], tmp_path)
    (tmp_path / "manifest.json").unlink()
    (report,) = convert(sources[1], tmp_path, overwrite=True)
    assert (tmp_path / "statistics.yaml.before").read_text() == "seed: 0"
    assert any("kept as statistics.yaml.before" in note for note in report.notes)
    assert verify(tmp_path, sources[1]) == []
