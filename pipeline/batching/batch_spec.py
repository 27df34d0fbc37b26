"""All that a dataset hands to the code that makes its batches."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from playshards.pipeline.reading.frames import Resized, ShardFrames
from playshards.pipeline.transforms.base import extra_key, runs_on_batches, steps_of, transform_for
from playshards.pipeline.transforms.color import ColorJitter
from playshards.pipeline.transforms.geometry import FixedSteps, split_fixed
from playshards.pipeline.windows.labels import Labels
from playshards.pipeline.windows.outputs import Output
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_roles import has_channels_first
from playshards.shard_tools.format.pixel_scales import PixelRange

_GROUP_BYTES = 20 << 20
_LARGEST_GROUP = 32


@dataclass(frozen=True)
class BatchSpec:
    """A dataset's windows, where their frames are stored, and the steps from those frames to tensors."""

    spec: WindowSpec
    stored: ShardFrames
    labels: Labels
    transforms: Mapping[str, Any]
    proprio_state: Mapping[str, Any]
    relative_actions: bool
    pad_with: str
    offsets: Mapping[str, Any] | None
    pixel_ranges: Mapping[str, PixelRange]

    def resizing_early(self, stored: ShardFrames, enlarging: bool = False) -> "BatchSpec":
        """The same windows from these frames, with the cameras' fixed steps run where frames are decoded.

        Steps that make a frame larger are only moved there with `enlarging`.
        """
        early = {}
        transforms = dict(self.transforms)
        cameras = self.cameras() if transforms else {}
        for output, group in cameras.items():
            field = stored.fields[output.field]
            if group != "rgb_obs" or not _is_as_decoded(field):
                continue
            fixed, later = split_fixed(self.transform(output, group))
            if not fixed:
                continue
            height, width, channels = field.shape
            shape = (*fixed.size(height, width), channels)
            worthwhile = enlarging or math.prod(shape) < field.frame_bytes
            if shape != field.shape and worthwhile and not has_channels_first(shape):
                early[field.name] = _resized(shape, fixed, later)
                transforms[field.name] = later
        return replace(self, stored=stored.resized(early), transforms=transforms)

    def transform(self, output: Output, group: str) -> Callable[[Any], Any] | None:
        """The transform of an image, a state field or an extra field."""
        if not self.transforms:
            return None
        if group == "extra":
            return self.transforms.get(extra_key(self.transforms, output.field, self.spec.outputs.names))
        return transform_for(self.transforms, output.name, group)

    def window_bytes(self) -> int:
        """The size of a padded window's frames, before any transform."""
        outputs = self.spec.outputs
        return sum(
            len(outputs.layouts[output.layout].entries) * self.stored.fields[output.field].frame_bytes
            for output in outputs.reads
        )

    def windows_at_once(self) -> int:
        """How many single windows to make together, as views of one small batch."""
        if not self.spec.pad:
            return 1
        fitting = _GROUP_BYTES // max(1, self.window_bytes())
        return max(1, min(_LARGEST_GROUP, fitting))

    def cameras(self) -> dict[Output, str]:
        """The group of each image whose field serves nothing else."""
        outputs = self.spec.outputs
        uses = [output.field for output in (*outputs.all_images, *outputs.vectors)]
        cameras = {}
        for group, images in outputs.images.items():
            for output in images:
                alone = uses.count(output.field) == 1 and not output.alias
                if alone and not self.stored.fields[output.field].low_dimensional:
                    cameras[output] = group
        return cameras

    def device_fields(self) -> set[str]:
        """The fields whose frames may arrive on the device. A user's own callable gets them on the host."""
        fields = set()
        for output, group in self.cameras().items():
            transform = self.transform(output, group)
            if transform is None or runs_on_batches(transform):
                fields.add(output.field)
        return fields

    def transforms_cameras(self) -> bool:
        """Whether any camera has a step that runs for every window."""
        return any(self.transform(output, group) for output, group in self.cameras().items())

    def untouched_cameras(self) -> list[Output]:
        """The colour images whose stored bytes are the batch's, with only their axes reordered."""
        return [
            output
            for output, group in self.cameras().items()
            if group == "rgb_obs"
            and self.stored.fields[output.field].dtype == np.uint8
            and self.transform(output, group) is None
            and self.pad_with == "repeat"
            and len(self.spec.outputs.layouts[output.layout].shape) == 1
        ]


def _resized(shape: tuple[int, ...], fixed: FixedSteps, later: Any) -> Resized:
    """Colour jitter works on whole channels. If it comes next, the frames are held with those apart."""
    height, width, channels = shape
    apart = (channels, height, width)
    if isinstance(next(steps_of(later)), ColorJitter) and has_channels_first(apart):
        return Resized(apart, replace(fixed, channels_first=True))
    return Resized(shape, fixed)


def _is_as_decoded(field: Field) -> bool:
    """Whether a camera's frames are bytes with their channels last, as decoders give them."""
    return field.dtype == np.uint8 and len(field.shape) == 3 and not has_channels_first(field.shape)
