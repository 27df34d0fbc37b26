"""The batch size of the DataLoader that is asking for a window, found on the call stack.

Workers must take turns in whole batches, or each would end on a short one and `len()` would be wrong. torch
does not tell a dataset the batch size, but its fetcher holds the batch's indices in a local variable. If a
later torch renames that, windows still come once each, and ranks still take equally many steps.
`WindowStream(batch_size=...)` makes this unnecessary.
"""

import inspect


def callers_batch_size() -> int:
    frame = inspect.currentframe()
    while frame and "possibly_batched_index" not in frame.f_code.co_varnames:
        frame = frame.f_back
    indices = frame.f_locals["possibly_batched_index"] if frame else None
    return len(indices) if isinstance(indices, list) else 1
