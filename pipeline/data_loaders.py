"""What the DataLoader that asks for windows will do with them, which torch does not tell a dataset."""

import inspect
from typing import NamedTuple

from torch.utils.data import default_collate, get_worker_info


class Asker(NamedTuple):
    batch_size: int = 1
    stacks_on_one_thread: bool = False  # with default collation, in a worker


def asking_data_loader() -> Asker:
    """Found in the call stack. No window's content depends on it, so finding nothing is safe."""
    frame = inspect.currentframe()
    while frame and "possibly_batched_index" not in frame.f_code.co_varnames:
        frame = frame.f_back
    if frame is None or not isinstance(indices := frame.f_locals["possibly_batched_index"], list):
        return Asker()
    collate_fn = getattr(frame.f_locals.get("self"), "collate_fn", None)
    return Asker(len(indices), collate_fn is default_collate and get_worker_info() is not None)
