import numpy as np
import pytest


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("source"), np.random.default_rng(0)
    for frame in range(100, 140):
        np.savez_compressed(
            folder / f"episode_{frame:07d}.npz",
            rgb_static=generator.integers(256, size=(12, 12, 3), dtype=np.uint8),
            rgb_gripper=generator.integers(256, size=(8, 8, 3), dtype=np.uint8),
            robot_obs=generator.normal(size=15),
            scene_obs=generator.normal(size=24),
            rel_actions=generator.normal(size=7),
        )
    np.save(folder / "ep_start_end_ids.npy", [[100, 139]])
    language = {"ann": ["push"], "task": ["push"], "emb": generator.normal(size=(1, 1, 4))}
    (folder / "lang_annotations").mkdir()
    np.save(
        folder / "lang_annotations/auto_lang_ann.npy", {"language": language, "info": {"indx": [(105, 130)]}}
    )
    return folder
