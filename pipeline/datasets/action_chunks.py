"""The windows of FLOWER's and MDT's `ExtendedDiskDataset`, expressed as offsets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.pipeline.arguments import at_least
from playshards.pipeline.windows.offsets import Goal, Windows

_FUTURE_CAMERAS = {"gen_static": "rgb_static", "gen_gripper": "rgb_gripper"}


@dataclass(frozen=True)
class ActionChunks:
    """Some observed frames, and the actions from the last of them on.

    MDT's windows, which have a `frame_diff`, add a goal frame and future images.
    """

    observed: int
    actions: int
    frame_diff: int | None

    @classmethod
    def parse(
        cls, obs_seq_len: Any, action_seq_len: Any, img_gen_frame_diff: Any, cameras: Sequence[str]
    ) -> "ActionChunks":
        if img_gen_frame_diff is None and set(cameras) & set(_FUTURE_CAMERAS):
            img_gen_frame_diff = 3  # MDT's default
        return cls(
            at_least(1, "obs_seq_len", obs_seq_len),
            at_least(1, "action_seq_len", action_seq_len),
            None if img_gen_frame_diff is None else at_least(-1, "img_gen_frame_diff", img_gen_frame_diff),
        )

    @property
    def _future(self) -> Goal:
        assert self.frame_diff is not None
        nearest, farthest = (0, self.actions - 1) if self.frame_diff < 0 else (self.frame_diff,) * 2
        return Goal(nearest, farthest, origin=self.observed - 1)

    def aliases(self, cameras: Sequence[str]) -> dict[str, str]:
        return {name: _FUTURE_CAMERAS[name] for name in cameras if name in _FUTURE_CAMERAS}

    def offsets(self, aliases: Mapping[str, str]) -> dict[str, Any]:
        seen: list[int | Goal] = [*range(self.observed)]
        now = self.observed - 1
        if self.frame_diff is not None:
            # MDT's goal lies the window's size beyond the frame that follows the last action.
            seen.append(Goal(now + self.actions + 1, now + self.actions + 1, origin="end"))
        chunk = [*range(now, now + self.actions)]
        offsets = {**dict.fromkeys(("rgb_obs", "depth_obs", "state_obs"), seen), "actions": chunk}
        return offsets | {name: [self._future] for name in aliases}

    def future_frame_diff(self, windows: Windows) -> np.ndarray:
        return self._future.offsets(windows) - (self.observed - 1)
