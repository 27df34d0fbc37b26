"""What `convert --append` adds, skips and refuses."""

import numpy as np
import pytest

from playshards import ShardError, Split, convert, verify
from playshards.shard_tools.writing.shard_file import continued_content
from tests import datasets
from tests.shard_tools.helpers import assert_tidy, tars


@pytest.mark.slow
def test_append_adds_what_a_source_has_gained(source, tmp_path, command):
    convert(source, out := tmp_path / "out", profile="small")
    before, reader = tars(out), Split(out)
    episodes = [*datasets.SHORT_EPISODES, (500, 539)]
    datasets.write_split(source, episodes, annotations=[(305, 340), (100, 130), (502, 535)])
    assert "--append" in command("convert", source, out, "--profile", "small", fails=True)
    assert "lacks 40 frames" in command("verify", out, source, "--jobs", 1, fails=True)
    assert "appended 1 episode; 3 of the source's were there" in command("convert", source, out, "--append")
    assert before.items() < tars(out).items()
    assert (len(reader.episodes), len(reader.annotations().texts)) == (3, 2)

    convert(source, tmp_path / "fresh")
    split, fresh, ids = Split(out), Split(tmp_path / "fresh"), datasets.ids_of(episodes)
    assert split.episodes.tolist() == fresh.episodes.tolist()
    assert split.manifest.annotations == fresh.manifest.annotations
    assert all(np.array_equal(split.read(name, ids), fresh.read(name, ids)) for name in fresh.fields)
    assert "every frame equals the source" in command("verify", out, source, "--jobs", 1)
    stamps = datasets.stamps(out)
    assert convert(source, out, append=True)[0].shards_written == 0
    assert datasets.stamps(out) == stamps
    assert_tidy(out)


def test_a_later_append_reads_only_the_files_that_have_changed(tmp_path, monkeypatch):
    def record(number, value):
        np.savez(source / f"{number}.npz", action=np.full((300, 2), value))

    def counting(content, frame_id, *arguments):
        compared.add(frame_id // 300)
        return continued_content(content, frame_id, *arguments)

    (source := tmp_path / "npz").mkdir()
    compared = set()
    monkeypatch.setattr("playshards.shard_tools.conversion.comparison.continued_content", counting)
    for number in range(4):
        record(number, number)
        compared.clear()
        convert(source, out := tmp_path / "out", append=True)
        assert compared == {number - 1} - {-1}
    record(0, 0)
    record(1, 9)
    convert(source, out, append=True)
    assert Split(out).read("action", Split(out).episodes[:, 1])[:, 0].tolist() == [0, 1, 2, 3, 9]


@pytest.mark.slow
def test_append_gives_another_sources_episodes_new_ids(out, source, tmp_path):
    other = datasets.write_split(tmp_path / "other", [(0, 9), (100, 139)], annotations=[(101, 130)])
    np.savez(datasets.frame_path(other, 139), **datasets.frame(139, seed=1))  # all but its end is stored
    np.save(other / "scene_info.npy", {"B": [0, 139]})
    convert(other, out, append=True)
    split = Split(out)
    assert split.episodes.tolist()[3:] == [[361, 370], [461, 500]]
    assert (split.annotations().ranges.tolist()[2:], split.scenes) == ([[462, 491]], {"B": [361, 500]})
    assert np.array_equal(split.read("actions", 500), datasets.frame(139, seed=1)["actions"])
    for origin, others in ((source, 2), (other, 3)):
        faults = verify(out, origin)
        assert faults == []
        assert f"{others} episodes of other origin" in faults.gaps[0]
    np.savez(datasets.frame_path(other, 5), **datasets.frame(5, seed=1))
    assert "lacks 1 episode" in verify(out, other)[0]


@pytest.mark.slow
def test_append_converts_around_bad_frames_once(out, tmp_path):
    other = datasets.write_split(tmp_path / "other", [(0, 9)])
    datasets.frame_path(other, 4).write_bytes(b"")
    with pytest.raises(ShardError, match="it is empty"):
        convert(other, out, append=True)
    for _ in range(2):
        (report,) = convert(other, out, append=True, skip_bad_frames=True)
        assert [(entry["first"], entry["last"]) for entry in report.left_out] == [(4, 4)]
        assert Split(out).episodes.tolist()[3:] == [[361, 364], [366, 370]]
    assert verify(out, other) == []
    assert_tidy(out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fields", "actions"], "does not have the fields"),
        (["--profile", "small"], "has the profile fast"),
        (["--codec", "rgb_static=jpeg"], "jpeg:90"),
        (["--overwrite"], "cannot be combined"),
        (["--language-only"], "cannot be combined"),
        (["--part", "0/2"], "cannot be shared"),
        ([], "has embeddings of 6 values"),
    ],
)
def test_append_refuses_what_does_not_fit(out, tmp_path, command, flags, message):
    other = datasets.write_split(tmp_path / "other", [(0, 3)])
    datasets.write_annotations(other / "lang_annotations", [(0, 3)], size=2)
    before = datasets.stamps(out)
    assert message in command("convert", other, out, "--append", "--jobs", 1, *flags, fails=True)
    assert datasets.stamps(out) == before
