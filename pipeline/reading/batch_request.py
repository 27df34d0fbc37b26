"""From windows to their batch: plan the reads, carry them out, and hand the frames to the assembly."""

from collections.abc import Collection
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Assembly, Batch
from playshards.pipeline.batching.blueprint import Blueprint
from playshards.pipeline.batching.workbench import PLAIN, Workbench
from playshards.pipeline.reading.decoded_cache import CacheSupply, DecodedCache
from playshards.pipeline.reading.fetching import RangeFetcher, fetching_threads
from playshards.pipeline.reading.frames import Frames, filling, is_on_device
from playshards.pipeline.reading.stored_frames import StoredFrames
from playshards.pipeline.threads import Task, ThreadPool
from playshards.pipeline.windows.offsets import Windows
from playshards.pipeline.windows.outputs import Output


class BatchRequest:
    """The reads for some windows, planned together. Making one starts any fetching."""

    def __init__(self, blueprint: Blueprint, windows: Windows, frames: Frames) -> None:
        self._blueprint, self._windows = blueprint, windows
        self._positions = blueprint.spec.positions(windows)
        self.reads = {
            output: frames(output.field, self._positions[output.layout].rows)
            for output in blueprint.spec.outputs.reads
        }

    def result(
        self,
        bench: Workbench = PLAIN,
        part: slice | None = None,
        without: Collection[Output] = (),
        **labels: np.ndarray,
    ) -> Batch:
        """What default collation makes of these windows, or a part of them, less the cameras in `without`."""
        part = part or slice(0, len(self._windows.idx))
        positions = [positions[part] for positions in self._positions]
        frames: dict[Output, np.ndarray | torch.Tensor] = {}
        tasks: list[Task] = []
        for output, read in self.reads.items():
            stored = self._blueprint.fields[output.field]
            if output in without:
                continue
            if stored.low_dimensional:
                frames[output] = read.result(part)
            elif is_on_device(read):
                frames[output] = read.device_result(part, bench)
            else:
                shape = (*positions[output.layout].rows.shape, *stored.shape)
                out = frames[output] = bench.allocate(shape, stored.dtype)
                tasks += filling(read, out, part.start, bench.shares)
        bench.run(tasks)
        return Assembly(self._blueprint, self._windows[part], positions, frames, bench).batch(labels)


def read_now(
    blueprint: Blueprint,
    windows: Windows,
    stored: StoredFrames,
    bench: Workbench = PLAIN,
    cache: DecodedCache | None = None,
) -> Batch:
    """A batch outside any pass."""
    with ExitStack() as stack:
        fetcher = None
        if not stored.split.store.direct:
            fetcher = RangeFetcher(
                stored.split, stack.enter_context(closing(fetching_threads([stored.split])))
            )
        frames: Frames = partial(stored.request, fetcher=fetcher)
        if cache:
            frames = CacheSupply(cache, stored, ThreadPool("", 0), fetcher).request
        return BatchRequest(blueprint, windows, frames).result(bench)
