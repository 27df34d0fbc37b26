"""Lance: one row per frame, and one batched `take` for all the frames of a batch.

Images are fixed-size lists, which become arrays without a copy. Lance cannot read into a given buffer, so
they are copied once, into the batch. It runs on threads, since it releases the GIL and must not be forked.
"""

from collections.abc import Iterator

import lance
import numpy as np
import pyarrow as pa

from benchmarks.throughput.batching import into_buffers
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Arrays, Batch, Plan


def prepare(job: Job) -> int:
    arrays = {name: job.array(name) for name in job.workload.fields}
    columns = {name: pa.FixedSizeListArray.from_arrays(a.ravel(), a[0].size) for name, a in arrays.items()}
    lance.write_dataset(pa.table(columns), job.store / "frames.lance")
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    dataset = lance.dataset(job.store / "frames.lance")

    def fill(out: Arrays, plan: Plan) -> Plan:
        rows = np.unique(plan.rows)  # Lance takes sorted rows without reordering them
        table = dataset.take(rows, columns=list(out))
        for name, buffer in out.items():
            frames = _values(table[name]).reshape(-1, *buffer.shape[2:])
            frames.take(rows.searchsorted(plan.rows), axis=0, out=buffer, mode="clip")
        return plan

    return into_buffers(job, fill)


def _values(column: pa.ChunkedArray) -> np.ndarray:
    """Joining chunks copies, even if there is just one."""
    return (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()).flatten().to_numpy()
