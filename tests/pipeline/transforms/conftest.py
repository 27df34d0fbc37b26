import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from playshards import WindowLoader, convert


@pytest.fixture(scope="session")
def make_arm(tmp_path_factory):
    """Converts a LeRobot dataset without cameras. The state has the action's joints in another order."""

    def make(episodes):
        source = tmp_path_factory.mktemp("arm")
        (source / "meta").mkdir()
        (source / "data").mkdir()
        names = {
            "observation.state": ["shoulder", "gripper", "elbow", "rail"],
            "action": ["shoulder", "elbow", "gripper"],
        }
        features = {
            key: {"dtype": "float32", "shape": [len(own)], "names": own} for key, own in names.items()
        }
        info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000, "features": features}
        (source / "meta/info.json").write_text(
            json.dumps(info | {"data_path": "data/{episode_index}.parquet"})
        )
        rows = [
            {"episode_index": n, "length": len(e["action"]), "tasks": ["go"]} for n, e in enumerate(episodes)
        ]
        (source / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (source / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "go"}')
        for number, episode in enumerate(episodes):
            columns = {key: pa.array(list(values), pa.list_(pa.float32())) for key, values in episode.items()}
            pq.write_table(pa.table(columns), source / f"data/{number}.parquet")
        dest = tmp_path_factory.mktemp("arm_shards")
        convert(source, dest / "out", jobs=1)
        return next(dest.rglob("manifest.json")).parent

    return make


@pytest.fixture(scope="session")
def arm_episodes():
    """The last of the four lies far from the others, and the rail never moves."""
    random, episodes = np.random.default_rng(0), []
    for length, spread in ((90, 1), (40, 2), (6, 1), (60, 50)):
        state = (3 + random.normal(0, 0.1 * spread, (length, 4)).cumsum(0)).astype(np.float32)
        state[:, 3] = 1.7
        action = state[:, [0, 2, 1]] + random.normal(0, 0.01, (length, 3)).astype(np.float32)
        episodes.append({"observation.state": state, "action": action})
    return episodes


@pytest.fixture(scope="session")
def arm(make_arm, arm_episodes):
    return make_arm(arm_episodes)


@pytest.fixture
def first_batch_on_meta():
    """The transforms run on the device, as they do on CUDA."""

    def first_batch(dataset):
        loader = WindowLoader(dataset, 8, device="meta")
        loader._device.suits_threads = True
        return next(iter(loader))

    return first_batch
