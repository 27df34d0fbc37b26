"""The sentence, and its embedding, that a policy is given for each task of each chain."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from playshards.envs.evaluation.calvin_chains import Chain
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.annotations import DEFAULT_SET, GOALS_FILE, Goals, goals_from_calvin
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.npz.npy_format import load_npy


class Instruction(NamedTuple):
    task: str
    sentence: str
    embedding: np.ndarray


def stored_goals(split: Split | Path, lang_folder: str | None, window_dataset: Any) -> Goals:
    """The embeddings.npy of the set asked for, or else of the set that the policy was trained on."""
    name = lang_folder or getattr(window_dataset, "lang_folder", DEFAULT_SET)
    goals: Goals = {}
    if isinstance(split, Split):
        goals = split.goals(name) if name in split.annotation_sets else {}
    elif (path := split / name / GOALS_FILE).exists():
        goals = goals_from_calvin(load_npy(path.read_bytes(), str(path)), str(path))
    if lang_folder and not goals:
        raise ValueError(f"The dataset has no {lang_folder}/{GOALS_FILE}")
    return goals


def goals_of_chains(
    chains: Sequence[Chain], stored: Goals, file: str | os.PathLike[str] | None
) -> list[list[Instruction]]:
    """Sentences come from `file`, or else from the dataset's embeddings.npy, which is `stored`.

    The embeddings are empty unless the dataset has one for every sentence.
    """
    by_task = {task: goal["ann"] for task, goal in stored.items()}
    if file is None and (missing := {task for chain in chains for task in chain.tasks} - by_task.keys()):
        raise ValueError(
            f"The dataset's embeddings.npy has no sentence for {listed(sorted(missing), 3)}. Give the "
            "sentences with --sentences (sentences= in Python); CALVIN's are in its checkout, at "
            "calvin_models/conf/annotations/new_playtable_validation.yaml"
        )
    sentences = (
        _read(Path(file), chains) if file else [[by_task[task][0] for task in each.tasks] for each in chains]
    )
    known = {goal["ann"][0]: np.reshape(goal["emb"], (len(goal["ann"]), -1))[0] for goal in stored.values()}
    if not all(sentence in known for row in sentences for sentence in row):
        known = {}
    return [
        [
            Instruction(task, sentence, known.get(sentence, np.empty(0)))
            for task, sentence in zip(chain.tasks, row)
        ]
        for chain, row in zip(chains, sentences)
    ]


def _read(path: Path, chains: Sequence[Chain]) -> list[list[str]]:
    expected = f"{path} must map each task to a list of sentences, or list the sentences of each chain"
    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{expected}: {error}") from None
    rows = []
    for number, chain in enumerate(chains):
        try:
            if isinstance(content, dict):
                row = [each if isinstance(each := content[task], str) else each[0] for task in chain.tasks]
            else:
                row = content[number]
        except (LookupError, TypeError):
            row = None
        if not isinstance(row, list) or [type(each) for each in row] != [str] * len(chain.tasks):
            raise ValueError(f"{expected}, but does not cover chain {number}: {', '.join(chain.tasks)}")
        rows.append(row)
    return rows
