"""Converting again mends what is damaged, and nothing else."""

import os
import shutil

import pytest

from playshards import ShardError, Split, annotate, convert, verify
from tests import datasets


@pytest.mark.slow
def test_a_rebuilt_manifest_keeps_annotations_added_later(npz, shards, tmp_path):
    out = shutil.copytree(shards / "training", tmp_path / "out")
    annotate(out, [(1000, 1040)], ["new"], ["task"], [[1.0, 2.0]], name="lang_new")
    (out / "manifest.json").unlink()
    (report,) = convert(npz / "training", out)
    (name,) = set(Split(out).annotation_sets) - set(Split(shards / "training").annotation_sets)
    assert any(note.endswith(f"kept as the set {name}") for note in report.notes)
    kept = Split(out).annotations(name)
    assert (kept.ranges.tolist(), kept.texts, kept.embeddings.tolist()) == (
        [[1000, 1040]],
        ["new"],
        [[[1, 2]]],
    )
    assert verify(out, npz / "training") == []


def everything_in(folder):
    split = Split(folder)
    ids = datasets.ids_of(split.episodes)
    side_files = [split.side_file(file.name) for file in split.manifest.side_files]
    texts = [split.annotations(name).texts for name in split.annotation_sets]
    return (
        [split.read(name, ids).tobytes() for name in split.fields],
        side_files,
        texts,
        split.statistics,
        list(split.goals()),
    )


DAMAGE = {
    "flipped": datasets.flip_byte,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "deleted": os.unlink,
}


KINDS = ["shard-000001.tar", "manifest.json", "statistics.yaml", ".hydra/*", "playshards.npz"]


KINDS += [f"tables/{table}-*" for table in ("index", "clips", "episodes", "statistics", "sentences", "goals")]


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", KINDS)
def test_damage_is_named_and_only_it_is_repaired(npz, shards, tmp_path, kind, damage):
    out = shutil.copytree(shards / "validation", tmp_path / "out")
    victim = min(out.glob(kind))
    DAMAGE[damage](victim)
    (fault,) = verify(out)
    assert str(victim) in fault
    with pytest.raises(ShardError, match=victim.name):
        everything_in(out)

    others = {path: stamp for path, stamp in datasets.stamps(out).items() if path != victim}
    convert(npz / "validation", out)
    assert datasets.contents(out) == datasets.contents(shards / "validation")
    assert others.items() <= datasets.stamps(out).items()


@pytest.mark.slow
def test_a_repair_keeps_annotations_added_later(npz, shards, tmp_path):
    out = shutil.copytree(shards / "training", tmp_path / "out")
    annotate(out, [(1000, 1040)], ["new"], name="lang_new")
    annotate(out, [(1000, 1040)], ["corrected"], replace=True)
    min(out.glob("tables/index-*")).unlink()
    convert(npz / "training", out)
    assert [Split(out).annotations(name).texts for name in ("lang_new", "lang_annotations")] == [
        ["new"],
        ["corrected"],
    ]
    assert verify(out, npz / "training") == []


@pytest.mark.slow
def test_converting_again_adds_a_set_that_the_source_has_gained(source, tmp_path):
    convert(source, tmp_path / "out")
    datasets.write_annotations(source / "lang_new", [(100, 120)])
    assert convert(source, tmp_path / "out")[0].shards_written == 0
    convert(source, tmp_path / "fresh")
    assert datasets.contents(tmp_path / "out") == datasets.contents(tmp_path / "fresh")
