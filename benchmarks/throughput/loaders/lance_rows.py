"""Lance: one row per frame, and one batched `take` for all the frames of a batch.

Images are fixed-size lists, channels first, which become arrays without a copy. The state is kept in RAM.
It runs on threads: Lance releases the GIL and must not be forked, and they spare it a DataLoader's copies.
"""

import json
import warnings
from collections.abc import Iterator
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import default_collate

from benchmarks.throughput.batching import on_threads
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Batch, Plan, Windows, channels_first, frame_count, load_frames
from benchmarks.throughput.workloads import STATE_FIELDS


def prepare(job: Job) -> int:
    arrays = channels_first(load_frames(job.npz, job.workload.fields, 0, frame_count(job.npz)))
    columns = {name: pa.FixedSizeListArray.from_arrays(a.ravel(), a[0].size) for name, a in arrays.items()}
    lance.write_dataset(pa.table(columns), job.store / "frames.lance")
    (job.store / "shapes.json").write_text(json.dumps({name: a.shape[1:] for name, a in arrays.items()}))
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    workload, windows = job.workload, Windows(job)
    dataset = lance.dataset(job.store / "frames.lance")
    shapes = json.loads((job.store / "shapes.json").read_text())
    torch.set_num_threads(1)  # as in a DataLoader's workers
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def arrays(table: Any) -> dict[str, np.ndarray]:
        return {name: _values(table[name]).reshape(-1, *shapes[name]) for name in table.column_names}

    state = {name: a.copy() for name, a in arrays(dataset.to_table(columns=list(STATE_FIELDS))).items()}

    def make(number: int, plan: Plan) -> Batch:
        spans = [windows.starts[idx] + np.arange(workload.observed(size)) for idx, size in plan]
        rows = np.unique(np.concatenate(spans))  # Lance takes sorted rows without reordering them
        images = arrays(dataset.take(rows, columns=list(workload.images)))
        made = []
        for (idx, size), span in zip(plan, spans):
            frames = {name: array[rows.searchsorted(span[0]) :] for name, array in images.items()}
            made.append(windows.tensors(idx, size, frames | {n: a[span[0] :] for n, a in state.items()}))
        return default_collate(made)

    return on_threads(job, windows.plans(), make)


def _values(column: Any) -> np.ndarray:
    """Joining chunks copies, even if there is just one."""
    return (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()).flatten().to_numpy()
