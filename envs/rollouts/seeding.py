"""Make the global random generators a function of the rollout, whichever process runs it."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

SIMULATOR = 0
POLICY = 1


def derived_seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def seed_globals(*key: int) -> None:
    seed_globals_with(derived_seed(*key))


def seed_globals_with(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextlib.contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Leave the caller's generators as they were, so that evaluating does not change a training run."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
