"""What is loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from playshards import transforms as t

DATA_PER_BUDGET = 4  # the frames that a workload reads take this many times `decoded_bytes`
STATE_FIELDS = ("robot_obs", "scene_obs", "rel_actions")


@dataclass(frozen=True)
class Workload:
    label: str
    rgb: tuple[str, ...] = ("rgb_static", "rgb_gripper")
    depth: tuple[str, ...] = ()
    language: bool = False
    min_size: int = 16
    max_size: int = 32
    one_frame: bool = False  # observe only the window's first frame
    noise: bool = False
    hulc_transforms: bool = False
    has_peers: bool = True

    @property
    def images(self) -> tuple[str, ...]:
        return self.rgb + self.depth

    @property
    def fields(self) -> tuple[str, ...]:
        return self.images + STATE_FIELDS

    def observed(self, size: int) -> int:
        """How many frames of a window of this size have their images and state read."""
        return 1 if self.one_frame else size

    def transforms(self, npz: Path, random: bool) -> dict[str, Callable[[Any], Any]]:
        """Without `random`, shifts are by zero pixels, so that loaders can be compared."""
        if not self.hulc_transforms:
            return {}

        def camera(side: int, pad: int) -> t.Compose:
            shift = t.RandomShiftsAug(pad if random else 0)
            return t.Compose([t.Resize(side), shift, t.ScaleImageTensor(), t.Normalize([0.5], [0.5])])

        # Any statistics cost the same, and not every dataset brings its own.
        state = np.load(npz / "episode_0000000.npz")["robot_obs"]
        return {
            "rgb_static": camera(200, 10),
            "rgb_gripper": camera(84, 4),
            "robot_obs": t.NormalizeVector(state.tolist(), (1 + np.abs(state)).tolist()),
        }


WORKLOADS = {
    "design": Workload("RGB windows of 16-32 frames"),
    "depth": Workload("RGB and depth windows", depth=("depth_static", "depth_gripper")),
    "language": Workload("Language windows", language=True),
    "one-frame": Workload("One frame, ten actions", language=True, min_size=10, max_size=10, one_frame=True),
    "noise": Workload("Noisy cameras", noise=True),
    "state": Workload("State only", rgb=(), has_peers=False),
    "hulc": Workload("HULC's training transforms", min_size=20, hulc_transforms=True, has_peers=False),
}
