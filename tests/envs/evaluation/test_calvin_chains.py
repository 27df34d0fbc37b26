"""tests/data/calvin_chains.json was recorded from CALVIN's own code, with the real pyhash."""

import json
from pathlib import Path

import numpy as np
import pytest

from playshards.envs import calvin_chains
from playshards.envs.evaluation.calvin_chains import _choices

RECORDED = json.loads((Path(__file__).parents[2] / "data" / "calvin_chains.json").read_text())


def assert_recorded(chains):
    assert len(chains) == len(RECORDED) == 25
    for chain, recorded in zip(chains, RECORDED):
        assert list(chain.tasks) == recorded["tasks"]
        assert chain.robot_obs.tolist() == recorded["robot_obs"]
        assert chain.scene_obs.tolist() == recorded["scene_obs"]


@pytest.mark.slow
def test_the_first_chains_and_starts_are_calvins():
    chains = calvin_chains(1000)
    assert_recorded(chains[:25])
    assert len(chains) == 1000 and len({chain.scene_obs.tobytes() for chain in chains}) == 192
    assert sum("turn_off_led" in chain.tasks for chain in chains) == 185
    assert [chain.tasks for chain in calvin_chains(3)] != [chain.tasks for chain in chains[:3]]


@pytest.mark.parametrize("seed", [0, 191])
def test_draws_in_blocks_are_those_of_single_calls(seed):
    blocks, legacy = _choices(seed, 34), np.random.RandomState(seed)
    draws = np.concatenate([next(blocks), next(blocks)[:50]])
    np.testing.assert_array_equal(draws, [legacy.choice(34, 5, replace=False) for _ in draws])


@pytest.mark.parametrize(("encoding", "sort_keys"), [("utf-8", False), ("utf-8-sig", True), ("utf-16", True)])
def test_chains_are_read_from_a_file_however_it_was_saved(tmp_path, encoding, sort_keys):
    path = tmp_path / "eval_sequences.json"
    pairs = [[each["initial_condition"], each["tasks"]] for each in RECORDED]
    path.write_text(json.dumps(pairs, sort_keys=sort_keys), encoding=encoding)
    assert_recorded(calvin_chains(file=path))
    assert [list(chain.tasks) for chain in calvin_chains(2, file=path)] == [tasks for _, tasks in pairs[:2]]
    with pytest.raises(ValueError, match="has 25 chains, not the 26"):
        calvin_chains(26, file=path)


@pytest.mark.parametrize(
    ("condition", "tasks", "message"),
    [
        ({"slider": "up"}, ["open_drawer"], "none of CALVIN's initial conditions"),
        ({"lamp": 1}, ["open_drawer"], "lamp"),
        ({}, ["juggle"], "not all tasks of CALVIN"),
    ],
)
def test_a_bad_file_is_refused_with_the_chain_named(tmp_path, condition, tasks, message):
    good = RECORDED[0]["initial_condition"]
    (path := tmp_path / "bad.json").write_text(
        json.dumps([[good, ["open_drawer"]], [good | condition, tasks]])
    )
    with pytest.raises(ValueError, match=f"bad.json.*chain 1.*{message}"):
        calvin_chains(file=path)


@pytest.mark.parametrize("count", [0, 2.5, 10**9])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="n must be"):
        calvin_chains(count)
