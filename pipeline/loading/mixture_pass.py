"""A pass through a mixture: one pass through each part, whose windows meet in the batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.blueprint import Blueprint
from playshards.pipeline.batching.mixed_layout import MixedLayout, Path
from playshards.pipeline.batching.mixing import joined
from playshards.pipeline.batching.processing import image_tensor
from playshards.pipeline.batching.workbench import Workbench
from playshards.pipeline.loading.epoch_pass import DatasetPass, Maker
from playshards.pipeline.ordering.mixture_order import MixedShare
from playshards.pipeline.reading.batch_request import BatchRequest
from playshards.pipeline.reading.frames import is_on_device
from playshards.pipeline.threads import Task
from playshards.pipeline.windows.outputs import Output


@dataclass(frozen=True)
class _SharedCamera:
    """A camera that every part which has it stores alike, so all can read straight into the one batch."""

    outputs: dict[int, Output]
    window_shape: tuple[int, ...]


def _shared_cameras(layout: MixedLayout, blueprints: Sequence[Blueprint]) -> dict[Path, _SharedCamera]:
    found: dict[Path, dict[int, Output]] = {}
    for part, (blueprint, renamed) in enumerate(zip(blueprints, layout.renamed)):
        for output in blueprint.untouched_cameras():
            found.setdefault(("rgb_obs", renamed.get(output.field, output.field)), {})[part] = output
    shared = {}
    for path, outputs in found.items():
        leaf, shapes = layout.leaves[path], {blueprints[n].fields[o.field].shape for n, o in outputs.items()}
        if leaf and leaf.mask is not None and leaf.mask.sum() == len(outputs) and len(shapes) == 1:
            shared[path] = _SharedCamera(outputs, (leaf.shape[0], *shapes.pop()))
    return shared


class MixturePass:
    def __init__(
        self,
        layout: MixedLayout,
        blueprints: Sequence[Blueprint],
        share: MixedShare,
        passes: Sequence[DatasetPass],
        begin: int,
        end: int,
    ) -> None:
        self._layout, self._share, self._passes, self.end = layout, share, passes, end
        self._cameras = _shared_cameras(layout, blueprints)
        self._requested = np.bincount(share.sources[:begin], minlength=len(passes)).tolist()
        self._done, self._done_before = list(self._requested), begin

    def request(self, begin: int, end: int) -> Maker:
        sources, requests, is_repeat = self._share.sources[begin:end], {}, np.empty(end - begin, bool)
        for part, count in self._counts(begin, end).items():
            first, self._requested[part] = self._requested[part], self._requested[part] + count
            is_repeat[sources == part] = self._share.parts[part].laps[first : first + count] != 0
            requests[part] = self._passes[part].plan(first, first + count)
        return partial(self._make, sources, requests, is_repeat)

    def done_before(self, position: int) -> None:
        for part, count in self._counts(self._done_before, position).items():
            self._done[part] += count
            self._passes[part].done_before(self._done[part])
        self._done_before = position

    def _counts(self, begin: int, end: int) -> dict[int, int]:
        counts = np.bincount(self._share.sources[begin:end]).tolist()
        return {part: count for part, count in enumerate(counts) if count}

    def _make(
        self,
        sources: np.ndarray,
        requests: Mapping[int, tuple[BatchRequest, slice]],
        is_repeat: np.ndarray,
        bench: Workbench,
    ) -> Batch:
        frames: dict[Path, np.ndarray] = {}
        tasks: list[Task] = []
        for path, camera in self._cameras.items():
            reads = {n: requests[n][0].reads[output] for n, output in camera.outputs.items() if n in requests}
            if any(map(is_on_device, reads.values())):
                continue
            out = frames[path] = bench.allocate((len(sources), *camera.window_shape), np.uint8)
            for part, (_, own) in requests.items():
                for window, place in enumerate(np.flatnonzero(sources == part).tolist(), own.start):
                    target = out[place : place + 1]
                    tasks.append(
                        partial(reads[part].fill, target, window)
                        if part in reads
                        else partial(target.fill, 0)
                    )
        bench.run(tasks)
        batches = {}
        for part, (request, own) in requests.items():
            read = [
                self._cameras[path].outputs[part] for path in frames if part in self._cameras[path].outputs
            ]
            batches[part] = request.result(bench, own, read)
        ready = {
            path: bench.device.move(image_tensor(torch.from_numpy(out), 2, depth=False))
            for path, out in frames.items()
        }
        batch = joined(self._layout, sources, batches, bench, ready)
        return {**batch, "is_repeat": bench.device.move(torch.from_numpy(is_repeat))}
