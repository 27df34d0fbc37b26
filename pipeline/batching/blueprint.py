"""`Blueprint`: all that a dataset hands to the code that makes its batches, apart from the frames."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.pipeline.batching.casts import PixelRange
from playshards.pipeline.transforms.base import runs_on_batches
from playshards.pipeline.transforms.keys import Transforms, extra_key, transform_for
from playshards.pipeline.windows.labels import Labels
from playshards.pipeline.windows.outputs import Output
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools.fields import Field

_GROUP_BYTES = 20 << 20


@dataclass(frozen=True)
class Blueprint:
    spec: WindowSpec
    fields: Mapping[str, Field]
    labels: Labels
    transforms: Transforms
    proprio_state: Mapping[str, Any]
    relative_actions: bool
    pad_with: str
    offsets: Mapping[str, Any] | None
    settings: Mapping[str, Any]  # what a saved state must agree on, besides the spec's own
    pixel_ranges: Mapping[str, PixelRange]

    def transform(self, output: Output, group: str) -> Callable[[Any], Any] | None:
        if group == "extra":
            return self.transforms.get(extra_key(self.transforms, output.field, self.spec.outputs.names))
        return transform_for(self.transforms, output.name, group)

    def window_bytes(self) -> int:
        """The size of a padded window's frames, before any transform."""
        layouts, reads = self.spec.outputs.layouts, self.spec.outputs.reads
        return sum(len(layouts[o.layout].entries) * self.fields[o.field].frame_bytes for o in reads)

    def windows_at_once(self) -> int:
        """How many single windows to make together, as views of one small batch."""
        return max(1, min(32, _GROUP_BYTES // max(1, self.window_bytes()))) if self.spec.pad else 1

    def cameras(self) -> dict[Output, str]:
        """The group of each image whose field serves nothing else."""
        outputs = self.spec.outputs
        images = [(output, group) for group, found in outputs.images.items() for output in found]
        uses = [output.field for output, _ in images] + [output.field for output in outputs.vectors]
        return {
            output: group
            for output, group in images
            if uses.count(output.field) == 1
            and not output.alias
            and not self.fields[output.field].low_dimensional
        }

    def device_fields(self) -> set[str]:
        """The fields whose frames may arrive on the device. A user's own callable gets them on the host."""
        transforms = {output.field: self.transform(output, group) for output, group in self.cameras().items()}
        return {name for name, step in transforms.items() if step is None or runs_on_batches(step)}

    def untouched_cameras(self) -> list[Output]:
        """The colour images whose stored bytes are the batch's, with only their axes reordered."""
        return [
            output
            for output, group in self.cameras().items()
            if group == "rgb_obs"
            and self.fields[output.field].dtype == np.uint8
            and self.transform(output, group) is None
            and self.pad_with == "repeat"
            and len(self.spec.outputs.layouts[output.layout].shape) == 1
        ]
