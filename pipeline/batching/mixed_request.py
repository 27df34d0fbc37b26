"""The assembly of a mixture's batches from the requests of its parts."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch, BatchRequest, BatchSpec
from playshards.pipeline.batching.mixed_layout import MixedLayout, Path, joined
from playshards.pipeline.batching.processing import image_tensor
from playshards.pipeline.devices import Workspace
from playshards.pipeline.reading.frames import Read, fill_end, is_on_device
from playshards.pipeline.threads import Task
from playshards.pipeline.windows.outputs import Output


@dataclass(frozen=True)
class SharedCamera:
    """A camera that every part which has it stores alike, so all can read straight into the one batch."""

    outputs: dict[int, Output]
    window_shape: tuple[int, ...]


def shared_cameras(layout: MixedLayout, batch_specs: Sequence[BatchSpec]) -> dict[Path, SharedCamera]:
    found: dict[Path, dict[int, Output]] = {}
    for part, (batch_spec, renamed) in enumerate(zip(batch_specs, layout.renamed)):
        for output in batch_spec.untouched_cameras():
            found.setdefault(("rgb_obs", renamed.get(output.field, output.field)), {})[part] = output
    shared = {}
    for path, outputs in found.items():
        leaf = layout.leaves[path]
        shapes = {batch_specs[n].stored.fields[o.field].shape for n, o in outputs.items()}
        if leaf and leaf.mask is not None and leaf.mask.sum() == len(outputs) and len(shapes) == 1:
            shared[path] = SharedCamera(outputs, (leaf.shape[0], *shapes.pop()))
    return shared


def _fill(out: np.ndarray, windows: Sequence[tuple[Read | None, int]]) -> None:
    for place, (read, window) in reversed(list(enumerate(windows))):
        if read is None:
            out[place] = 0
        else:
            fill_end(read, out[: place + 1], place, window)


def _sliced(batch: Batch, windows: slice) -> Batch:
    return {name: _sliced(v, windows) if isinstance(v, dict) else v[windows] for name, v in batch.items()}


class MixedRequest:
    """Position n is the next window of `requests[sources[n]]`."""

    def __init__(
        self,
        layout: MixedLayout,
        cameras: Mapping[Path, SharedCamera],
        sources: np.ndarray,
        requests: Mapping[int, BatchRequest],
    ) -> None:
        self._layout, self._sources, self._requests = layout, sources, requests
        self._cameras: dict[Path, tuple[SharedCamera, dict[int, Read]]] = {}
        for path, camera in cameras.items():
            reads = {n: requests[n].reads[output] for n, output in camera.outputs.items() if n in requests}
            if not any(map(is_on_device, reads.values())):
                self._cameras[path] = camera, reads
        self._shared = {
            part: [camera.outputs[part] for camera, reads in self._cameras.values() if part in reads]
            for part in requests
        }
        self._rest_is_small = all(requests[part].large == len(own) for part, own in self._shared.items())
        self._windows = np.empty(len(sources), np.int64)  # of each position, within its part's request
        for part in requests:
            self._windows[sources == part] = np.arange(np.count_nonzero(sources == part))
        self._rest: Batch | None = None
        self._making_rest = threading.Lock()

    def batch(self, span: slice, workspace: Workspace) -> Batch:
        samples = list(zip(self._sources[span].tolist(), self._windows[span].tolist()))
        frames: dict[Path, np.ndarray] = {}
        tasks: list[Task] = []
        for path, (camera, reads) in self._cameras.items():
            out = frames[path] = workspace.allocate((len(samples), *camera.window_shape), np.uint8)
            own = [(reads.get(part), window) for part, window in samples]
            step = -(-len(out) // workspace.threads.shares)
            tasks += [partial(_fill, out[n : n + step], own[n : n + step]) for n in range(0, len(out), step)]
        workspace.threads.run(tasks)
        if self._rest_is_small and workspace.device.is_cpu:
            with self._making_rest:  # each part costs Python, so the vectors are made once for all batches
                self._rest = self._rest or self._joined(slice(None), workspace)
            batch = _sliced(self._rest, span)
        else:
            batch = self._joined(span, workspace)
        for (group, name), out in frames.items():
            batch[group][name] = workspace.device.move(image_tensor(torch.from_numpy(out), 2, depth=False))
        return batch

    def _joined(self, span: slice, workspace: Workspace) -> Batch:
        """All but the shared cameras."""
        sources, batches, repeats = self._sources[span], {}, np.empty(len(self._sources[span]), bool)
        for part, request in self._requests.items():
            if len(own := self._windows[span][sources == part].tolist()):
                batches[part] = request.batch(slice(own[0], own[-1] + 1), workspace, self._shared[part])
                del batches[part]["is_repeat"]
                repeats[sources == part] = request.is_repeat[own]
        rest = joined(self._layout, sources, batches, workspace, without=self._cameras)
        return {**rest, "is_repeat": workspace.device.move(torch.from_numpy(repeats))}
