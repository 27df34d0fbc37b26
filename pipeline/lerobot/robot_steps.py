"""The processor steps with which a checkpoint takes the robot's own frames and state, in plain LeRobot.

Our loader resizes cameras and widens vectors before LeRobot sees them, so the checkpoint must do the same.
It can use only steps that LeRobot ships. These three come with single policies, but LeRobot always registers
them. Its general resize step would not do, since it also takes masks and depth for pictures.
"""

from collections.abc import Collection, Mapping
from typing import Any

from lerobot.policies.evo1.processor_evo1 import Evo1PadStateProcessorStep
from lerobot.policies.g05.processor_g05 import G05ImageTransformStep
from lerobot.policies.wall_oss_05.processor_wall_oss_05 import WallOSS05CropActionProcessorStep
from lerobot.processor import AddBatchDimensionProcessorStep, RenameObservationsProcessorStep


class _Resize(G05ImageTransformStep):
    """It is saved under its parent's name. In training the frames have their size, and it saves a copy."""

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        for key, size in self.camera_sizes.items():
            if key not in observation or observation[key].shape[-2:] != size:
                return super().observation(observation)
        return observation


def fit_cameras(
    preprocessor: Any, policy_type: str, sizes: Mapping[str, tuple[int, int]], lacking: Collection[str]
) -> None:
    """Brings cameras to these sizes, and gives black pictures for the `lacking` ones, as training did.

    Without any sizes, the step of the run that is fine-tuned from stays.
    """
    if policy_type == "g05" or not sizes:  # that policy has the step, with its own sizes
        return
    if policy_type == "smolvla":  # it was trained with a mask, which stands for a camera that is absent
        sizes = {key: size for key, size in sizes.items() if key not in lacking}
    sizes = dict(sizes)
    optional = [key for key in sizes if key in lacking]
    for earlier in preprocessor.steps:
        if isinstance(earlier, G05ImageTransformStep):  # the policy still needs the cameras that it filled in
            filled = [key for key in earlier.optional_camera_keys if key not in sizes]
            sizes |= {key: earlier.camera_sizes[key] for key in filled}
            optional += filled
    step = _Resize(tuple(sizes), sizes, mean=(0, 0, 0), std=(1, 1, 1), optional_camera_keys=optional)
    _put_first(preprocessor, G05ImageTransformStep, [step])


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
