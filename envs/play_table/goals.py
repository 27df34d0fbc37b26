"""The embeddings of the table's sentences."""

import re
from typing import Any

import mmh3
import numpy as np

from playshards.envs.play_table.tasks import TASKS

# The width of CALVIN's default embeddings, so that its model configurations fit.
EMBEDDING_SIZE = 384


def embed(sentence: str) -> np.ndarray:
    """A unit vector of shape (1, 384): the sum of a fixed random vector per word. No language model."""
    seeds = [mmh3.hash(word, signed=False) for word in re.findall(r"\w+", sentence.lower())]
    # RandomState's stream is frozen, so recordings made with different NumPy versions agree.
    total = np.sum([np.random.RandomState(seed).standard_normal(EMBEDDING_SIZE) for seed in seeds], axis=0)
    return (total / np.linalg.norm(total)).astype(np.float32)[None]


def standard_goals() -> dict[str, dict[str, Any]]:
    """Each task's first sentence and its embedding, as CALVIN's embeddings.npy holds them."""
    return {
        name: {"ann": [task.sentences[0]], "emb": embed(task.sentences[0])[None]}
        for name, task in TASKS.items()
    }
