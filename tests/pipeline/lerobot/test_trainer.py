"""`playshards lerobot-train` against the real LeRobot, which `.ci/run` installs for Python 3.12."""

import copy
import importlib.metadata
import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

pytest.importorskip("lerobot", reason="needs LeRobot, on Python 3.12: see .ci/run")

from lerobot.annotations.steerable_pipeline import executor, reader, staging, writer
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.scores import add_scores
from lerobot.processor import (
    RelativeActionsProcessorStep,
    RenderTrainingMessagesStep,
    batch_to_transition,
    transition_to_batch,
)
from lerobot.scripts import lerobot_train as script
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset
from lerobot.utils.feature_utils import dataset_to_policy_features

from playshards import convert
from playshards.lerobot import make_loader
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.format.exclusion_table import Exclusion
from tests.pipeline.lerobot.runs import (
    DATA,
    QUIET,
    RANKS,
    ROOT,
    SAMPLES,
    camera,
    needs_samples,
    opened,
    parsed,
    plain_features,
    tiny,
    vector,
    write_dataset,
)
from tests.pipeline.training.arms import STATE, following, joined, mixture, poses, tag_quarter_turn, write_arm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    features = plain_features() | {
        "observation.images.wrist": camera("image", (16, 24, 3)),
        "observation.images.video_mm": camera("video", (64, 64, 1)),
        "observation.images.picture_mm": camera("image", (8, 12, 1)),
        "observation.images.picture_m": camera("image", (8, 12, 1)),
        "observation.effort": vector("float64", 3),
        "next.reward": vector("float32", 1),
        "contacts": vector("int32", 2),
        "grid": vector("float32", 2, 3),
        "next.done": vector("bool", 1),
        "seat": vector("string", 1),
    }
    return write_dataset(tmp_path_factory.mktemp("varied") / "data", features, [12, 9, 14, 5, 11])


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The sample's one episode of 480x640 AV1 as a whole dataset, and LeRobot's migration of that."""
    import pandas

    old, source = tmp_path_factory.mktemp("real") / "v2", SAMPLES / "lerobot"
    for file in (path for path in source.rglob("*") if path.is_file()):
        target = old / str(file.relative_to(source)).replace("000010", "000000")
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".parquet":
            rows = pandas.read_parquet(file)
            rows.assign(episode_index=0, index=range(len(rows))).to_parquet(target)
        elif file.name.startswith("episodes"):
            target.write_text(
                json.dumps(json.loads(file.read_text().splitlines()[10]) | {"episode_index": 0})
            )
        else:
            target.write_bytes(file.read_bytes())
    info = json.loads((old / "meta/info.json").read_text())
    info.update(total_episodes=1, total_frames=len(rows), total_videos=1, splits={"train": "0:1"})
    (old / "meta/info.json").write_text(json.dumps(info))
    convert_dataset("me/toy", root=shutil.copytree(old, old.with_name("v3")), push_to_hub=False)
    return old, old.with_name("v3")


def samples(loader):
    for batch in loader or ():
        yield from ({key: values[n] for key, values in batch.items()} for n in range(len(batch["index"])))


def assert_same_data(ours, theirs, *flags, statistics=True):
    """Everything that the trainer takes from our hooks equals what it takes from its own functions."""
    cfg = parsed(ours, *flags)
    (stock := copy.deepcopy(cfg)).dataset.root = str(theirs)
    hooks = opened(cfg)
    dataset, _ = hooks.make_train_eval_datasets(cfg)
    expected, held_out = script.make_train_eval_datasets(stock)

    assert (dataset.num_frames, dataset.num_episodes) == (expected.num_frames, expected.num_episodes)
    assert dataset.episodes == (expected.episodes or list(range(expected.num_episodes)))
    for name in ("fps", "robot_type", "camera_keys", "depth_keys", "total_frames", "total_episodes"):
        assert getattr(dataset.meta, name) == getattr(expected.meta, name)
    assert dataset.meta.tasks.equals(expected.meta.tasks)
    for column in ("tasks", "length", "dataset_from_index", "dataset_to_index"):
        assert list(dataset.meta.episodes[column]) == list(expected.meta.episodes[column])
    features = (list(dataset_to_policy_features(each.meta.features).items()) for each in (dataset, expected))
    assert next(features) == next(features)
    for key, stats in expected.meta.stats.items() if statistics else ():
        for kind, values in stats.items():
            np.testing.assert_allclose(dataset.meta.stats[key][kind], values, 1e-9, strict=True)

    loaders = hooks.make_dataloaders(cfg, dataset, None, 0, RANKS)
    for loader, own in zip(loaders, script.make_dataloaders(stock, expected, held_out, 0, RANKS)):
        left = {int(sample["index"]): sample for sample in samples(own)}
        for sample in samples(loader):
            wanted = left.pop(int(sample["index"]))
            assert sample.keys() == wanted.keys()
            for key, value in wanted.items():
                if isinstance(value, str | list):
                    assert sample[key] == value
                else:
                    assert sample[key].dtype == value.dtype and torch.equal(sample[key], value), key
        assert not left and (loader is None) == (own is None)


@pytest.mark.parametrize("policy", ["act", "diffusion", "smolvla"])
class TestSamples:
    def test_every_kind_of_feature(self, varied, policy):
        unit = "m" if policy == "diffusion" else "mm"
        assert_same_data(varied, varied, f"--policy.type={policy}", f"--dataset.depth_output_unit={unit}")

    @needs_samples
    def test_real_data(self, real, policy):
        old, new = real
        assert_same_data(old if policy == "act" else new, new, f"--policy.type={policy}")


@pytest.mark.parametrize(
    "flags",
    [
        ["--policy.type=act", "--dataset.episodes=[4,0,3,2]", "--dataset.exclude_episodes=[0]"],
        ["--policy.type=act", "--dataset.episodes=[4,1,0,3]", "--dataset.eval_split=0.3"],
        ["--policy.type=diffusion", "--dataset.eval_split=0.5", "--max_eval_samples=7"],
        ["--policy.type=act", "--dataset.use_imagenet_stats=false"],
    ],
    ids=["episodes", "eval_split", "max_eval_samples", "image_statistics"],
)
def test_flags_choose_what_they_choose_in_lerobot(varied, flags):
    assert_same_data(varied, varied, *flags, statistics="imagenet" in flags[1])


def test_a_rotation_tag_gives_lerobots_pixels(plain, tmp_path):
    source = shutil.copytree(plain, tmp_path / "turned")
    tag_quarter_turn(next(source.glob("videos/**/*.mp4")))
    assert_same_data(source, source, "--policy.type=act")


class TestLanguage:
    @pytest.fixture(scope="class")
    @classmethod
    def annotated(cls, tmp_path_factory):
        """With LeRobot's own writer. The last episode has no annotations, and `seat` changes within each."""
        folder = tmp_path_factory.mktemp("annotated")
        features = {
            STATE: vector("float32", 5),
            "action": vector("float32", 4),
            "seat_changing": vector("string", 1),
        }
        source = write_dataset(folder / "data", features, [12, 9, 5])
        records = list(reader.iter_episodes(source))
        for record in records[:2]:
            times = record.frame_timestamps
            notes = staging.EpisodeStaging(folder / "staging", record.episode_index)
            subtask = {"role": "assistant", "style": "subtask", "camera": None, "tool_calls": None}
            rows = [
                {"content": f"{verb} {record.episode_index}", "timestamp": times[n]}
                for n, verb in ((0, "reach"), (4, "lift"))
            ]
            notes.write("plan", [subtask | row for row in rows])
            notes.write("interjections", [writer.speech_atom(times[6], "Étonnant, no?")])
        writer.LanguageColumnsWriter().write_all(records, folder / "staging", source)
        executor.Executor._ensure_annotation_metadata_in_info(source)
        return source

    def test_every_sample_is_lerobots(self, annotated):
        assert_same_data(annotated, annotated, "--policy.type=act")

    def test_a_recipe_renders_the_same_messages_from_shards_in_a_mixture(self, annotated, plain, tmp_path):
        turns = [
            {"role": "user", "content": "${task}", "stream": "high_level"},
            {
                "role": "assistant",
                "content": "${subtask}",
                "stream": "high_level",
                "target": True,
                "if_present": "subtask",
            },
        ]
        render = RenderTrainingMessagesStep({"messages": turns})

        def messages(batch):
            return transition_to_batch(render(batch_to_transition(batch)))["messages_rendered"]

        convert(annotated, tmp_path / "shards")
        file = mixture(tmp_path, {"root": "shards"}, {"root": plain})
        got = joined(make_loader(file, shuffle=False))
        own = (got["dataset_index"] == 0).nonzero()[:, 0].tolist()
        dataset = LeRobotDataset("me/toy", annotated)
        expected = messages(script.lerobot_collate_fn([dataset[n] for n in range(len(dataset))]))
        rendered = messages(got)
        assert [rendered[n] for n in own] == expected and expected[5][1]["content"] == "lift 0"
        assert (
            opened(parsed(file, "--policy.type=act")).make_train_eval_datasets(None)[0].meta.tools
            == dataset.meta.tools
        )


def test_neither_side_has_an_excluded_frame_and_only_training_sets_the_statistics(tmp_path):
    convert(write_arm(tmp_path / "arm", episodes=2, camera=None), tmp_path / "shards")
    exclude(tmp_path / "shards/train", [Exclusion("action", 5, 5), Exclusion(None, 40, 41)])
    cfg = parsed(tmp_path / "shards", *tiny("linear"), "--dataset.eval_split=0.5")
    hooks = opened(cfg)
    training, evaluation = map(joined, hooks.make_dataloaders(cfg, None, None, 0, RANKS))
    assert sorted(training["index"].tolist()) == [n for n in range(30) if n not in (4, 5)]
    assert evaluation["index"].tolist() == [n for n in range(30, 60) if n not in (39, 40, 41)]
    stats = hooks.make_train_eval_datasets(cfg)[0].meta.stats
    assert np.allclose(stats[STATE]["mean"], training[STATE].mean(0), atol=1e-4)


def test_a_mixture_is_evaluated_with_trainings_statistics(tmp_path):
    write_arm(tmp_path / "a", camera=None)
    write_arm(tmp_path / "b", partial(following, scale=0.01), robot="small", camera=None)
    cfg = parsed(mixture(tmp_path, {"root": "a"}, {"root": "b"}), *tiny("linear"), "--dataset.eval_split=0.1")
    evaluation = joined(opened(cfg).make_dataloaders(cfg, None, None, 0, RANKS)[1])
    # The second robot is the first in a smaller unit, so mapping it by training's statistics gives the first.
    states = evaluation[STATE][evaluation["index"].argsort()]
    assert np.allclose(states, np.tile(poses(2), (2, 1)), atol=1e-3)


@pytest.mark.parametrize(
    "policy",
    [
        "pi0",
        "pi05",
        "pi0_fast",
        "vla_jepa",
        "flux3",
        "lingbot_vla_v2",
        "g05",
        "dm05",
        "fastwam",
        "fineart_vla",
    ],
)
def test_relative_actions_have_the_statistics_of_what_lerobots_step_makes(tmp_path, policy):
    convert(write_arm(tmp_path / "arm"), tmp_path / "shards")
    flags = ["--policy.use_relative_actions=true", '--policy.relative_exclude_joints=["ELB"]']
    needed = {
        "flux3": [
            "--policy.conditioning=frame",
            "--policy.chunk_size=16",
            "--policy.n_action_steps=16",
            "--policy.condition_on_past_actions=false",
            "--policy.action_representation=absolute",
        ],
        "fineart_vla": ["--policy.auto_fit_fast_tokenizer=false"],
    }
    cfg = parsed(tmp_path / "shards", f"--policy.type={policy}", *flags, *needed.get(policy, ()))
    hooks = opened(cfg)
    meta = hooks.make_train_eval_datasets(cfg)[0].meta
    got = joined(hooks.make_dataloaders(cfg, None, None, 0, RANKS)[0])
    step = RelativeActionsProcessorStep(True, ["ELB"], meta.features["action"]["names"])
    targets = transition_to_batch(step(batch_to_transition(got)))["action"][~got["action_is_pad"]]
    for kind, level in (("q01", 0.01), ("q99", 0.99), ("min", 0), ("max", 1)):
        assert np.allclose(meta.stats["action"][kind], np.quantile(targets, level, 0), atol=0.02)
    assert meta.stats["action"]["mean"].round(-1).tolist() == [0, 40, 0]


def test_relative_actions_beside_a_history_of_states_are_refused(plain):
    flags = ["--policy.use_relative_actions=true", "--policy.use_proprioceptive_memory=true"]
    with pytest.raises(ValueError, match="relative to the oldest state"):
        opened(parsed(plain, "--policy.type=pi05", *flags))


class TestUnusualKeys:
    def test_openpis_need_no_file(self, train, tmp_path):
        source = write_arm(
            tmp_path / "arm", lambda n: {"state": poses(n), "actions": poses(n) + 1}, camera="image"
        )
        (step,) = train(f"--dataset.root={source}", *tiny("linear"), "--steps=1", "--save_checkpoint=false")
        assert step["action"].shape == (4, 2, 3) and step[STATE].shape == (4, 3)
        assert step["observation.images.image"].shape == (4, 3, 32, 48)

    @pytest.mark.parametrize("other", ["action", "action.joints"])
    def test_rename_map_can_name_the_action(self, tmp_path, other):
        features = {
            STATE: vector("float32", 5),
            other: vector("float32", 4),
            "action.pose": vector("float32", 3),
        }
        source = write_dataset(tmp_path / "data", features, [6, 5])
        rename_map = json.dumps({"action.pose": "action", other: "action.unused"})
        assert_same_data(source, source, "--policy.type=act", f"--rename_map={rename_map}")


@pytest.mark.parametrize(
    ("source", "policy"),
    [("v2.1", "act"), ("v3.0", "diffusion"), pytest.param("rlds", "act", marks=needs_samples)],
)
def test_the_trainer_runs(train, plain, source, policy):
    root, width = {"v2.1": (DATA / "lerobot-v2.1", 2), "v3.0": (plain, 4), "rlds": (SAMPLES / "rlds", 7)}[
        source
    ]
    flags = ["--steps=2", "--save_checkpoint=false"]
    if source != "v2.1":  # whose episodes each have a task of their own
        flags += ["--dataset.eval_split=0.1", "--eval_steps=2", "--max_eval_samples=4"]
    steps = train(f"--dataset.root={root}", "--resize", "40x48", *tiny(policy), *flags)
    assert [step["action"].shape for step in steps] == [(4, 4, width)] * 2
    assert {value.shape[-3:] for key, value in steps[0].items() if "images" in key and value.ndim > 3} == {
        (3, 40, 48)
    }


@pytest.mark.parametrize("kind", ["ColorJitter", "RandomInvert"])
def test_image_transforms_change_the_pictures(train, plain, kind):
    """LeRobot runs the first with a generator, and the second with torch's global one."""
    settings = {"brightness": [0.5, 0.5]} if kind == "ColorJitter" else {"p": 1.0}
    transforms = json.dumps({"only": {"type": kind, "kwargs": settings}})
    (step,) = train(
        f"--dataset.root={plain}",
        *tiny("act"),
        "--steps=1",
        "--save_checkpoint=false",
        "--dataset.image_transforms.enable=true",
        f"--dataset.image_transforms.tfs={transforms}",
        '--policy.normalization_mapping={"VISUAL": "IDENTITY"}',
    )
    dataset, key = LeRobotDataset("me/toy", plain), "observation.images.top"
    stored = torch.stack([dataset[n][key] for n in step["index"].tolist()])
    assert (step[key] - (stored / 2 if kind == "ColorJitter" else 1 - stored)).abs().max() < 1 / 255


def test_sample_weighting_gets_each_frames_score(train, plain, tmp_path):
    dataset = LeRobotDataset("me/toy", shutil.copytree(plain, tmp_path / "scored"))

    def progress(episode):
        frames = np.arange(dataset.meta.episodes[episode]["length"])
        return frames, {"progress": frames * (-0.05 if episode == 1 else 0.05)}

    info = {"signals": {"progress": {"description": "progress", "greater_is_better": True}}}
    add_scores(dataset, "sarm", progress, info=info)
    weighting = ["--sample_weighting.score_name=sarm", "--sample_weighting.signal_name=progress"]
    steps = train(
        "--dataset.repo_id=me/toy",
        f"--dataset.root={dataset.root}",
        "--policy.type=linear",
        *QUIET,
        *weighting,
        "--steps=3",
        "--save_checkpoint=false",
    )
    going_back = [sum(16 <= index < 27 for index in step["index"]) for step in steps]
    assert [step["sample_weight_num_zero_weight"] for step in steps] == going_back != [0] * 3


@pytest.mark.parametrize(
    "flag",
    [
        "--dataset.streaming=true",
        "--dataset.streaming_byte_budget_gb=2",
        "--dataset.repo_type=bucket",
        "--job.target=a10g-small",
        "--sample_weighting.type=rabc",
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(train, flag):
    assert flag.partition("=")[0] in train(
        f"--dataset.root={DATA / 'lerobot-v2.1'}", *tiny("act"), flag, fails=True
    )


def test_settings_of_lerobots_own_loader_are_named(plain, capsys):
    opened(parsed(plain, *tiny("act"), "--dataset.video_backend=pyav", "--tolerance_s=1"))
    assert "have no effect: --dataset.video_backend, --tolerance_s\n" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["0.7.0", "0.8.0"])
def test_another_version_is_refused_with_the_range(train, monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert f"needs lerobot>=0.7.1,<0.8, not {version}" in train(fails=True)


def test_the_frame_cache_flags_reach_the_loader(train, plain, tmp_path):
    flags = [f"--dataset.root={plain}", *tiny("linear"), "--steps=1", "--save_checkpoint=false"]
    for size, is_used in (("0", False), ("64MiB", True)):
        train(*flags, f"--frame-cache-dir={tmp_path / size}", f"--frame-cache-bytes={size}", out=f"run{size}")
        assert any((tmp_path / size).rglob("*")) == is_used
    assert "--frame-cache-bytes" in train(*flags, "--frame-cache-bytes=much", fails=True)


def test_an_error_of_lerobots_own_keeps_its_traceback(train, plain):
    told = train(f"--dataset.root={plain}", *tiny("act"), "--eval_steps=2", fails=True)
    assert "in validate" in told and "ValueError: eval_steps > 0" in told


def test_the_benchmark_runs(plain, tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "benchmarks.trainer",
        plain,
        "--workers=0",
        "--policy=linear",
        "--steps=2",
        "--repeats=1",
        "--work",
        tmp_path,
    ]
    printed = subprocess.run(arguments, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.count("data_s") == 6
