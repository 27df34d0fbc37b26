"""The assembly of a mixture's batches from the requests of its parts."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch, BatchRequest
from playshards.pipeline.batching.batch_spec import BatchSpec
from playshards.pipeline.batching.casts import image_tensor
from playshards.pipeline.batching.mixed_blanks import BlankCamera, glance
from playshards.pipeline.batching.mixed_join import joined
from playshards.pipeline.batching.mixed_layout import MixedLayout, Path
from playshards.pipeline.devices import Workspace
from playshards.pipeline.reading.frames import Read, fill_end, is_on_device
from playshards.pipeline.threads import Task
from playshards.pipeline.windows.outputs import Output
from playshards.shard_tools.sizes import ceil_div


@dataclass(frozen=True)
class SharedCamera:
    """A camera that every part which has it stores alike, so that all can read straight into the batch."""

    holders: dict[int, BlankCamera]  # by part
    window_shape: tuple[int, ...]


def shared_cameras(layout: MixedLayout, batch_specs: Sequence[BatchSpec]) -> dict[Path, SharedCamera]:
    found: dict[Path, dict[int, BlankCamera]] = {}
    for part, batch_spec in enumerate(batch_specs):
        untouched = batch_spec.untouched_cameras()
        for camera in layout.cameras[part]:
            if camera.output in untouched:
                found.setdefault(camera.path, {})[part] = camera

    shared = {}
    for path, holders in found.items():
        leaf = layout.leaves[path]
        shapes = {batch_specs[part].stored.fields[own.output.field].shape for part, own in holders.items()}
        if leaf and len(holders) == layout.holders(path).sum() and len(shapes) == 1:
            shared[path] = SharedCamera(holders, (leaf.shape[0], *shapes.pop()))
    return shared


class MixedRequest:
    """The reads for some of a mixture's windows. Position n is the next window of `requests[sources[n]]`."""

    def __init__(
        self,
        layout: MixedLayout,
        cameras: Mapping[Path, SharedCamera],
        sources: np.ndarray,
        requests: Mapping[int, BatchRequest],
    ) -> None:
        self._layout = layout
        self._sources = sources
        self._requests = requests
        self._numbers = np.empty(len(sources), np.int64)  # of each position, within its part's request
        self._idx = np.empty(len(sources), np.int64)
        self._is_repeat = np.zeros(len(sources), bool)
        for part, request in requests.items():
            places = np.flatnonzero(sources == part)
            self._numbers[places] = np.arange(len(places))
            self._idx[places] = request.windows.idx
            self._is_repeat[places] = request.is_repeat

        self._cameras: dict[Path, SharedCamera] = {}
        self._reads: dict[Path, dict[int, Read]] = {}
        self._shared_outputs: dict[int, list[Output]] = {part: [] for part in requests}
        for path, camera in cameras.items():
            self._share(path, camera)
        self._rest_is_small = all(
            request.large == len(self._shared_outputs[part]) for part, request in requests.items()
        )
        self._rest: Batch | None = None
        self._making_rest = threading.Lock()

    def batch(self, span: slice, workspace: Workspace) -> Batch:
        """The batch of these positions. Several threads may make different ones at once."""
        shared_frames = self._shared_frames(span, workspace)
        if self._rest_is_small and workspace.device.is_cpu:
            with self._making_rest:  # each part costs Python, so the vectors are made once for all batches
                self._rest = self._rest or self._joined(slice(None), workspace)
            batch = _sliced(self._rest, span)
        else:
            batch = self._joined(span, workspace)

        for path, frames in shared_frames.items():
            blank = self._blank_places(self._cameras[path], frames, span)
            images = image_tensor(torch.from_numpy(frames), 2, depth=False)
            batch["rgb_obs"][path[1]] = workspace.device.move(images)
            _mask_camera(batch, path, blank)
        return batch

    def _share(self, path: Path, camera: SharedCamera) -> None:
        outputs = {part: own.output for part, own in camera.holders.items() if part in self._requests}
        reads = {part: self._requests[part].reads[output] for part, output in outputs.items()}
        if any(map(is_on_device, reads.values())):
            return
        self._cameras[path] = camera
        self._reads[path] = reads
        for part, output in outputs.items():
            self._shared_outputs[part].append(output)

    def _shared_frames(self, span: slice, workspace: Workspace) -> dict[Path, np.ndarray]:
        samples = list(zip(self._sources[span].tolist(), self._numbers[span].tolist()))
        per_task = ceil_div(len(samples), workspace.threads.shares)
        frames = {}
        tasks: list[Task] = []
        for path, camera in self._cameras.items():
            out = workspace.allocate((len(samples), *camera.window_shape), np.uint8)
            for begin in range(0, len(samples), per_task):
                own = slice(begin, begin + per_task)
                tasks.append(partial(_fill, out[own], self._reads[path], samples[own]))
            frames[path] = out
        workspace.threads.run(tasks)
        return frames

    def _blank_places(self, camera: SharedCamera, frames: np.ndarray, span: slice) -> list[int]:
        """The samples for which a shared camera is black."""
        brightest = glance(frames)
        sources = self._sources[span]
        blank = []
        for part, own in camera.holders.items():
            if own.may_be_blank(brightest):
                places = np.flatnonzero(sources == part)
                windows = [frames[place] for place in places.tolist()]
                blank += places[
                    own.blank_windows(windows, brightest[places], self._idx[span][places])
                ].tolist()
        return blank

    def _joined(self, span: slice, workspace: Workspace) -> Batch:
        """All but the shared cameras."""
        sources = self._sources[span]
        batches = {}
        blank: list[tuple[Path, list[int]]] = []
        for part, request in self._requests.items():
            places = np.flatnonzero(sources == part)
            if not len(places):
                continue
            first = int(self._numbers[span][places[0]])
            own = slice(first, first + len(places))
            frames = request.frames(own, workspace, self._shared_outputs[part])
            for camera in self._layout.cameras[part]:
                if camera.output in frames:
                    decoded = frames[camera.output]
                    windows = camera.blank_windows(decoded, glance(decoded), request.windows.idx[own])
                    blank.append((camera.path, places[windows].tolist()))
            batches[part] = request.assembled(own, frames, workspace)
            del batches[part]["is_repeat"]

        batch = joined(self._layout, sources, batches, workspace, without=self._cameras)
        batch["is_repeat"] = workspace.device.move(torch.from_numpy(self._is_repeat[span]))
        for path, blank_places in blank:
            _mask_camera(batch, path, blank_places)
        return batch


def _fill(out: np.ndarray, reads: Mapping[int, Read], samples: Sequence[tuple[int, int]]) -> None:
    """Read each sample, a part and a window of its request, into its place.

    The last comes first, since a read may use the places before its own as scratch memory.
    """
    for place in reversed(range(len(samples))):
        part, window = samples[place]
        if part in reads:
            fill_end(reads[part], out[: place + 1], place, window)
        else:
            out[place] = 0


def _mask_camera(batch: Batch, path: Path, places: list[int]) -> None:
    """Make these samples like those of a part that lacks the camera."""
    group, name = path
    for place in places:
        batch[group][name][place] = 0
        batch["field_mask"][group][name][place] = False
        if "mask" in batch:
            batch["mask"][name][place] = False


def _sliced(batch: Batch, windows: slice) -> Batch:
    sliced = {}
    for key, value in batch.items():
        if isinstance(value, dict):
            sliced[key] = _sliced(value, windows)
        else:
            sliced[key] = value[windows]
    return sliced
