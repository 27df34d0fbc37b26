"""A pass through a mixture: one pass through each part, whose windows meet in the batches."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.blueprint import Blueprint
from playshards.pipeline.batching.finishing import sliced
from playshards.pipeline.batching.mixed_layout import MixedLayout, Path
from playshards.pipeline.batching.mixing import joined
from playshards.pipeline.batching.processing import image_tensor
from playshards.pipeline.batching.workbench import Workbench
from playshards.pipeline.loading.epoch_pass import DatasetPass, Maker
from playshards.pipeline.ordering.mixture_order import MixedShare
from playshards.pipeline.reading.batch_request import BatchRequest
from playshards.pipeline.reading.frames import Read, fill_end, is_on_device
from playshards.pipeline.threads import Task
from playshards.pipeline.windows.outputs import Output

_PLANNED_WINDOWS = 512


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


def _fill(out: np.ndarray, windows: Sequence[tuple[Read | None, int]]) -> None:
    for place, (read, window) in reversed(list(enumerate(windows))):
        if read is None:
            out[place] = 0
        else:
            fill_end(read, out[: place + 1], place, window)


class _Plan:
    """The requests for some positions. All but the shared cameras is made once, for all their batches."""

    def __init__(
        self,
        layout: MixedLayout,
        cameras: Mapping[Path, _SharedCamera],
        sources: np.ndarray,
        is_repeat: np.ndarray,
        requests: Mapping[int, tuple[BatchRequest, slice]],
    ) -> None:
        self._layout, self._sources, self._is_repeat, self._requests = layout, sources, is_repeat, requests
        self._cameras: dict[Path, tuple[_SharedCamera, dict[int, Read]]] = {}
        for path, camera in cameras.items():
            reads = {n: requests[n][0].reads[output] for n, output in camera.outputs.items() if n in requests}
            if not any(map(is_on_device, reads.values())):
                self._cameras[path] = camera, reads
        self._windows = np.empty(len(sources), np.int64)  # of each position, within its part's request
        for part, (_, own) in requests.items():
            self._windows[sources == part] = range(own.start, own.stop)
        self._rest: Batch | None = None
        self._making_rest = threading.Lock()

    def batch(self, span: slice, bench: Workbench) -> Batch:
        samples = list(zip(self._sources[span].tolist(), self._windows[span].tolist()))
        frames: dict[Path, np.ndarray] = {}
        tasks: list[Task] = []
        for path, (camera, reads) in self._cameras.items():
            out = frames[path] = bench.allocate((len(samples), *camera.window_shape), np.uint8)
            own, step = [(reads.get(part), window) for part, window in samples], -(-len(out) // bench.shares)
            tasks += [partial(_fill, out[n : n + step], own[n : n + step]) for n in range(0, len(out), step)]
        bench.run(tasks)
        with self._making_rest:
            self._rest = self._rest or self._make_rest(bench)
        batch = sliced(self._rest, span)
        for (group, name), out in frames.items():
            batch[group][name] = bench.device.move(image_tensor(torch.from_numpy(out), 2, depth=False))
        return batch

    def _make_rest(self, bench: Workbench) -> Batch:
        batches = {}
        for part, (request, own) in self._requests.items():
            shared = [camera.outputs[part] for camera, reads in self._cameras.values() if part in reads]
            batches[part] = request.result(bench, own, shared)
        rest = joined(self._layout, self._sources, batches, bench, without=self._cameras)
        return {**rest, "is_repeat": bench.device.move(torch.from_numpy(self._is_repeat))}


class MixturePass:
    def __init__(
        self,
        layout: MixedLayout,
        blueprints: Sequence[Blueprint],
        share: MixedShare,
        passes: Sequence[DatasetPass],
        begin: int,
        end: int,
        device_is_cpu: bool,
    ) -> None:
        self._layout, self._share, self._passes, self.end = layout, share, passes, end
        self._cameras = _shared_cameras(layout, blueprints)
        self._requested = np.bincount(share.sources[:begin], minlength=len(passes)).tolist()
        self._done, self._done_before = list(self._requested), begin
        self._planned: tuple[slice, _Plan] | None = None
        large = sum(not b.fields[o.field].low_dimensional for b in blueprints for o in b.spec.outputs.reads)
        rest_is_small = large == sum(len(camera.outputs) for camera in self._cameras.values())
        self._plans_ahead = rest_is_small and device_is_cpu

    def request(self, begin: int, end: int) -> Maker:
        if self._planned is None or end > self._planned[0].stop:
            span = slice(begin, self._horizon(begin, end))
            sources, requests, is_repeat = self._share.sources[span], {}, np.empty(span.stop - begin, bool)
            for part, count in self._counts(begin, span.stop).items():
                first, self._requested[part] = self._requested[part], self._requested[part] + count
                is_repeat[sources == part] = self._share.parts[part].laps[first : first + count] != 0
                requests[part] = self._passes[part].plan(first, first + count)
            self._planned = span, _Plan(self._layout, self._cameras, sources, is_repeat, requests)
        span, plan = self._planned
        return partial(plan.batch, slice(begin - span.start, end - span.start))

    def done_before(self, position: int) -> None:
        for part, count in self._counts(self._done_before, position).items():
            self._done[part] += count
            self._passes[part].done_before(self._done[part])
        self._done_before = position

    def _counts(self, begin: int, end: int) -> dict[int, int]:
        counts = np.bincount(self._share.sources[begin:end]).tolist()
        return {part: count for part, count in enumerate(counts) if count}

    def _horizon(self, begin: int, end: int) -> int:
        """The end of as many batches like this one as every part can plan now. Each part costs Python."""
        count = end - begin
        stop = min(self.end, begin + count * max(1, _PLANNED_WINDOWS // count if self._plans_ahead else 1))
        sources = self._share.sources[begin:stop]
        for part, wanted in self._counts(begin, stop).items() if stop > end else ():
            first = self._requested[part]
            possible = self._passes[part].horizon(first, first + wanted) - first
            if possible < wanted:
                stop = min(stop, begin + int(np.flatnonzero(sources == part)[possible]) // count * count)
        return max(end, stop)
