"""The processor steps with which a checkpoint takes the robot's own frames and state, in plain LeRobot.

Our loader resizes cameras and widens vectors before LeRobot sees them, so the checkpoint must do the same.
It can use only steps that LeRobot ships. These three come with single policies, but LeRobot always registers
them. Its general resize step would not do, since it also takes masks and depth for pictures.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lerobot.policies.evo1.processor_evo1 import Evo1PadStateProcessorStep
from lerobot.policies.lawam.processor_lawam import LaWAMResizeImagesProcessorStep
from lerobot.policies.wall_oss_05.processor_wall_oss_05 import WallOSS05CropActionProcessorStep
from lerobot.processor import AddBatchDimensionProcessorStep, RenameObservationsProcessorStep


class _Resize(LaWAMResizeImagesProcessorStep):
    """It is saved under its parent's name. In training the frames have their size, and it saves a copy."""

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        frames = [observation.get(key) for key in self.image_features]
        if all(each is not None and each.shape[-2:] == self.image_hw for each in frames):
            return observation
        return super().observation(observation)


def resize_cameras(preprocessor: Any, policy_type: str, sizes: Mapping[str, tuple[int, int]]) -> None:
    """Brings these cameras to their sizes. For the others, a step of an earlier run stays."""
    if policy_type == "lawam":  # it has the step, for its own size
        return
    wanted = {}
    for step in preprocessor.steps:
        if isinstance(step, LaWAMResizeImagesProcessorStep):
            wanted |= dict.fromkeys(step.image_features, step.image_hw)
    keys_by_size = defaultdict(list)
    for key, size in (wanted | dict(sizes)).items():
        keys_by_size[size].append(key)
    steps = [_Resize(image_features=keys, image_hw=size) for size, keys in keys_by_size.items()]
    _put_first(preprocessor, LaWAMResizeImagesProcessorStep, steps)


def widen_state(preprocessor: Any, policy_type: str, own_width: int, width: int) -> None:
    """Pads the robot's state with zeros to the width of a mixture's, if that is greater."""
    if policy_type == "evo1":  # it pads by itself
        return
    steps = []
    if own_width < width:
        steps.append(Evo1PadStateProcessorStep(width))
    _put_first(preprocessor, Evo1PadStateProcessorStep, steps)


def narrow_action(postprocessor: Any, policy_type: str, own_width: int, width: int) -> None:
    """Cuts the action to the robot's own columns, if a mixture's has more."""
    steps = list(postprocessor.steps)
    crops = [step for step in steps if isinstance(step, WallOSS05CropActionProcessorStep)]
    own_crops = int(policy_type == "wall_oss_05")
    if len(crops) > own_crops:
        steps.pop()  # an earlier run's
    if own_width < width:
        steps.append(WallOSS05CropActionProcessorStep(own_width))
    postprocessor.steps = steps


def _put_first(preprocessor: Any, kind: type, steps: list[Any]) -> None:
    """Replaces the steps of this kind. The new ones come as soon as keys are renamed and there is a batch."""
    kept = [step for step in preprocessor.steps if not isinstance(step, kind)]
    place = 0
    opening = (RenameObservationsProcessorStep, AddBatchDimensionProcessorStep)
    while place < len(kept) and isinstance(kept[place], opening):
        place += 1
    preprocessor.steps = [*kept[:place], *steps, *kept[place:]]
