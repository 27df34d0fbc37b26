"""Small CALVIN-layout datasets, and a plain, slow reading of them to compare against."""

import zipfile
from pathlib import Path

import numpy as np
import torch

EPISODES = [(5200, 5790), (1000, 1069), (1070, 1081), (1082, 1150)]
SHORT_EPISODES = [(300, 360), (100, 139), (140, 147)]
ANNOTATIONS = [(5210, 5274), (1002, 1040), (5430, 5490), (1090, 1150), (5210, 5274), (5726, 5790)]
SCENES = {"scene_A": [1000, 1150], "scene_B": [5200, 9000]}
OBS_SPACE = {
    "rgb_obs": ["rgb_static", "rgb_gripper"],
    "depth_obs": ["depth_static"],
    "state_obs": ["robot_obs"],
    "actions": ["rel_actions"],
    "language": ["language"],
}
STATE_ONLY = {"state_obs": ["robot_obs"], "actions": ["rel_actions"]}


def frame(frame_id, seed=0, side=8):
    random = np.random.default_rng([seed, frame_id])
    return {
        "actions": random.normal(size=7),
        "rel_actions": random.normal(size=7),
        "robot_obs": random.normal(size=15),
        "scene_obs": random.normal(size=24),
        "rgb_static": random.integers(256, size=(side, side + 2, 3), dtype=np.uint8),
        "rgb_gripper": random.integers(256, size=(5, 5, 3), dtype=np.uint8),
        "depth_static": random.random((side, side + 2), dtype=np.float32),
    }


def ids_of(episodes):
    return [i for first, last in episodes for i in range(first, last + 1)]


def annotation_dict(spans, prefix="do", size=6):
    numbers = range(len(spans))
    return {
        "language": {
            "ann": [f"{prefix} thing {n}" for n in numbers],
            "task": [f"task_{n % 3}" for n in numbers],
            "emb": np.random.default_rng(size).normal(size=(len(spans), 1, size)).astype(np.float32),
        },
        "info": {"episodes": [], "indx": [(np.int64(a), np.int64(b)) for a, b in spans]},
    }


def write_annotations(folder, spans, **options):
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "auto_lang_ann.npy", annotation_dict(spans, **options))
    return folder


def write_split(folder, episodes=SHORT_EPISODES, annotations=None, seed=0, side=8):
    folder.mkdir(parents=True, exist_ok=True)
    for frame_id in ids_of(episodes):
        np.savez_compressed(frame_path(folder, frame_id), **frame(frame_id, seed, side))
    np.save(folder / "ep_start_end_ids.npy", np.array(episodes))
    if annotations:
        write_annotations(folder / "lang_annotations", annotations)
    return folder


def write_dataset(root):
    for split in ("training", "validation"):
        folder = write_split(root / split, EPISODES, ANNOTATIONS)
        write_annotations(folder / "lang_other", ANNOTATIONS[:2], prefix="other", size=4)
        np.save(folder / "scene_info.npy", SCENES)
        (folder / ".hydra").mkdir()
        (folder / ".hydra/merged_config.yaml").write_text("env: {}\n")
        (folder / "statistics.yaml").write_text(
            "robot_obs:\n"
            "  - _target_: calvin_models.calvin_agent.utils.transforms.NormalizeVector\n"
            f"    mean: {[0.5] * 15}\n    std: {[2.0] * 14 + [0.0]}\n"
            "act_min_bound: [-1, -1]\n"
        )
    goals = {"task_0": {"ann": ["do it"], "emb": np.ones((1, 1, 6), np.float32)}}
    np.save(root / "validation/lang_annotations/embeddings.npy", goals)
    return root


def frame_path(folder, frame_id):
    return folder / f"episode_{frame_id:07d}.npz"


def read_npz(folder, field, frame_ids):
    ids = np.asarray(frame_ids)
    stacked = np.stack([np.load(frame_path(folder, i))[field] for i in ids.ravel()])
    return stacked.reshape(*ids.shape, *stacked.shape[1:])


def zipped(folder, target, rename=lambda name: f"top/{name}", method=zipfile.ZIP_DEFLATED):
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    np.random.default_rng(0).shuffle(paths)
    with zipfile.ZipFile(target, "w", method) as archive:
        for path in paths:
            archive.writestr(rename(path.relative_to(folder).as_posix()), path.read_bytes())
    return target


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def stamps(folder):
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def flip_byte(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 0x55
    path.write_bytes(data)


def assert_same(left, right, path=""):
    if isinstance(left, dict):
        assert left.keys() == right.keys(), path
        for key in left:
            assert_same(left[key], right[key], f"{path}/{key}")
    elif isinstance(left, list):
        assert len(left) == len(right), path
        for number, pair in enumerate(zip(left, right)):
            assert_same(*pair, f"{path}[{number}]")
    elif isinstance(left, torch.Tensor):
        assert (left.dtype, left.shape) == (right.dtype, right.shape), path
        assert torch.equal(left, right), path
    else:
        assert left == right, path


def seen(batches):
    """(window, size) of everything but the marked repeats."""
    return [
        (idx, size)
        for batch in batches
        for idx, size, repeat in zip(*(batch[key].tolist() for key in ("idx", "window_size", "is_repeat")))
        if not repeat
    ]
