"""What a batch is made with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.pipeline.batching.devices import HOST, Device
from playshards.pipeline.threads import Task, run_alone


@dataclass(frozen=True)
class Workbench:
    """Memory, threads and a device. The default is plain and serial."""

    allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.empty
    run: Callable[[Sequence[Task]], None] = run_alone
    shares: int = 1  # tasks to cut each field's decoding into
    device: Device = HOST


PLAIN = Workbench()
