"""Kills, full disks, parts, repairs and other back ends all end in the same bytes."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from shard_tools import ShardError, Split, annotate, convert, verify
from tests import datasets, servers

CONVERT = [sys.executable, "-m", "shard_tools", "convert"]

# Dies just before the n-th rename or removal, which are the only moments at which the destination changes.
KILLED_AT_STEP = """
import os, signal, sys
from shard_tools import convert
steps = int(sys.argv[3])
def hook(event, arguments):
    global steps
    if event in ("os.rename", "os.remove", "os.rmdir"):
        steps -= 1
        if steps < 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
convert(sys.argv[1], sys.argv[2], overwrite=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", sorted(np.random.default_rng(0).choice(48, 8, replace=False)))
@pytest.mark.parametrize("over_other_data", [False, True])
def test_a_kill_at_any_step_is_carried_on_from(npz, shards, short_shards, tmp_path, step, over_other_data):
    out = tmp_path / "out"
    if over_other_data:
        shutil.copytree(short_shards, out)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_STEP, npz / "training", out, str(step)])
    assert killed.returncode == -signal.SIGKILL
    if (out / "manifest.json").exists():
        assert verify(out) == []
    convert(npz / "training", out, overwrite=over_other_data)
    assert datasets.contents(out) == datasets.contents(shards / "training")


@pytest.mark.slow
def test_a_killed_parallel_job_leaves_no_worker_and_keeps_its_shards(npz, shards, tmp_path):
    job = subprocess.Popen([*CONVERT, npz, tmp_path, "--jobs", "2"], stderr=subprocess.DEVNULL)
    while not list(tmp_path.glob("training/unfinished/*.receipt")) and job.poll() is None:
        time.sleep(0.002)
    children = psutil.Process(job.pid).children()
    job.kill()
    job.wait()

    @servers.patiently
    def all_have_ended():
        assert not [
            child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
        ]

    all_have_ended()
    reports = convert(npz, tmp_path)
    assert sum(report.shards_written for report in reports) < sum(report.shards for report in reports)
    assert datasets.contents(tmp_path) == datasets.contents(shards)


@pytest.mark.slow
def test_a_full_disk_is_named_and_carried_on_from(npz, shards, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    full = subprocess.run([*CONVERT, npz, tmp_path], preexec_fn=limit_files, capture_output=True, text=True)
    assert full.returncode == 1
    assert "cannot write" in full.stderr
    assert "Traceback" not in full.stderr
    convert(npz, tmp_path)
    assert datasets.contents(tmp_path) == datasets.contents(shards)


@pytest.mark.slow
def test_a_source_mended_halfway_is_converted_as_it_is_now(tmp_path):
    source = datasets.write_split(tmp_path / "npz", [(0, 600)])
    datasets.frame_path(source, 590).write_bytes(b"")
    with pytest.raises(ShardError):
        convert(source, tmp_path / "out")
    for frame_id in (5, 590):
        np.savez(datasets.frame_path(source, frame_id), **datasets.frame(frame_id, seed=1))
    assert convert(source, tmp_path / "out")[0].shards_written == 2
    assert verify(tmp_path / "out", source) == []


@pytest.mark.slow
@pytest.mark.parametrize("parts", [2, 3, 8])
def test_parts_at_the_same_time(npz, shards, tmp_path, parts):
    commands = [[*CONVERT, npz, tmp_path, "--jobs", "1", "--part", f"{n}/{parts}"] for n in range(parts)]
    jobs = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    for job in jobs:
        _, messages = job.communicate()
        assert job.returncode == 0, messages
    assert datasets.contents(tmp_path) == datasets.contents(shards)


@pytest.mark.slow
def test_the_last_part_publishes_and_repeats_change_nothing(npz, shards, tmp_path):
    for part in (2, 0, 0):
        assert not convert(npz / "training", tmp_path, part=(part, 3))[0].finished
        with pytest.raises(ShardError, match="interrupted"):
            Split(tmp_path)
    with pytest.raises(ShardError, match="an unfinished conversion with profile fast, not small"):
        convert(npz / "training", tmp_path, part=(1, 3), profile="small")
    assert convert(npz / "training", tmp_path, part=(1, 3))[0].finished
    before = datasets.stamps(tmp_path)
    for part in ((0, 1), (1, 3), (7, 9)):
        assert convert(npz / "training", tmp_path, part=part)[0].finished
    assert datasets.stamps(tmp_path) == before
    assert datasets.contents(tmp_path) == datasets.contents(shards / "training")


OTHER_DATA = {
    "profile fast, not small": lambda source: {"profile": "small"},
    "fields actions": lambda source: {"fields": ["actions"]},
    "language_only False": lambda source: {"language_only": True},
    "other data in frames": lambda source: np.savez(datasets.frame_path(source, 320), **datasets.frame(1)),
    "other episodes": lambda source: np.save(source / "ep_start_end_ids.npy", [[100, 147], [300, 360]]),
    "other scene ranges": lambda source: np.save(source / "scene_info.npy", {"A": [0, 9]}),
    r"another statistics\.yaml": lambda source: (source / "statistics.yaml").touch(),
    "other annotations": lambda source: np.save(
        source / "lang_annotations/auto_lang_ann.npy", datasets.annotation_dict([(100, 120)])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("difference", OTHER_DATA)
def test_a_finished_destination_is_replaced_only_on_request(source, tmp_path, difference):
    convert(source, tmp_path / "out")
    before = datasets.stamps(tmp_path / "out")
    options = OTHER_DATA[difference](source) or {}
    with pytest.raises(ShardError, match=f"{difference}.*--overwrite"):
        convert(source, tmp_path / "out", **options)
    assert datasets.stamps(tmp_path / "out") == before
    convert(source, tmp_path / "out", overwrite=True, **options)
    convert(source, tmp_path / "fresh", **options)
    assert datasets.contents(tmp_path / "out") == datasets.contents(tmp_path / "fresh")


def reversed_episodes(source):
    np.save(source / "ep_start_end_ids.npy", np.load(source / "ep_start_end_ids.npy")[::-1])


OTHER_THAN_UNLISTED = {
    "profile": lambda source: {"profile": "small"},
    "fields": lambda source: {"fields": ["actions"]},
    "a frame": OTHER_DATA["other data in frames"],
    "fewer episodes": lambda source: np.save(source / "ep_start_end_ids.npy", [[100, 147]]),
    "the order of the episodes": reversed_episodes,
    "a side file": lambda source: os.truncate(source / "statistics.yaml", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("difference", OTHER_THAN_UNLISTED)
@pytest.mark.parametrize("loss", [os.unlink, datasets.flip_byte])
def test_losing_the_manifest_does_not_open_a_destination_to_other_data(source, tmp_path, difference, loss):
    (source / "statistics.yaml").write_text("{}")
    convert(source, tmp_path / "out")
    loss(tmp_path / "out/manifest.json")
    before = datasets.stamps(tmp_path / "out")
    options = OTHER_THAN_UNLISTED[difference](source) or {}
    for part in ((0, 1), (1, 2)):
        with pytest.raises(ShardError, match=r"manifest\.json is missing or damaged.*--overwrite"):
            convert(source, tmp_path / "out", part=part, skip_bad_frames=True, **options)
    assert datasets.stamps(tmp_path / "out") == before
    convert(source, tmp_path / "out", overwrite=True, skip_bad_frames=True, **options)
    assert verify(tmp_path / "out", source) == []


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
def test_conversion_to_s3_in_parts_and_repair(npz, shards, s3):
    import s3fs

    filesystem = s3fs.S3FileSystem(**s3, use_listings_cache=False)

    def stored():
        return {
            path.removeprefix("data/job/"): filesystem.cat_file(path) for path in filesystem.find("data/job")
        }

    convert(npz, "s3://data/job", part=(1, 2), storage_options=s3)
    convert(npz, "s3://data/job", part=(0, 2), jobs=2, storage_options=s3)
    assert stored() == datasets.contents(shards)
    filesystem.pipe_file("data/job/training/shard-000001.tar", b"damaged")
    (fault,) = verify("s3://data/job", storage_options=s3)
    assert "s3://data/job/training/shard-000001.tar" in fault
    assert [report.shards_written for report in convert(npz, "s3://data/job", storage_options=s3)] == [1, 0]
    assert stored() == datasets.contents(shards)


@pytest.mark.slow
def test_conversion_to_a_file_url(source, short_shards, tmp_path):
    convert(source, f"file://{tmp_path}/out")
    assert datasets.contents(tmp_path / "out") == datasets.contents(short_shards)


ON_RAY = """
import sys, ray
from shard_tools import ShardError, convert
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20)
convert(sys.argv[1], sys.argv[2], backend="ray")
convert(sys.argv[1], sys.argv[2] + "-jpeg", backend="ray", codec={"rgb_static": "jpeg"})
try:
    convert(sys.argv[3], sys.argv[4], backend="ray")
except ShardError as error:
    print("refused:", error)
"""


@pytest.mark.slow
def test_ray_gives_the_same_shards_and_plain_errors(npz, shards, source, tmp_path):
    pytest.importorskip("ray")
    datasets.frame_path(source, 333).write_bytes(b"")
    # Without this file, Ray asks the cloud's metadata addresses where it runs, even with telemetry off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    on_loopback = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    arguments = [sys.executable, "-c", ON_RAY, npz, tmp_path / "out", source, tmp_path / "bad"]
    output = subprocess.check_output(arguments, env=os.environ | on_loopback, text=True)
    assert datasets.contents(tmp_path / "out") == datasets.contents(shards)
    assert Split(tmp_path / "out-jpeg/training").fields["rgb_static"].lossy
    assert verify(tmp_path / "out-jpeg", npz) == []
    assert f"refused: {source}/episode_0000333.npz cannot be read: it is empty" in output
