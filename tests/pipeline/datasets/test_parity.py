"""The answers that CALVIN's own loader gave on a generated dataset, in 14 configurations."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from playshards import WindowDataset, WindowLoader, WindowStream, convert
from playshards.calvin import ShardDataset

DATA = Path(__file__).parents[2] / "data"
CASES = json.loads((DATA / "parity_expected.json").read_text())
KEYS = ["actions", "depth_obs", "idx", "lang", "rgb_obs", "robot_obs", "state_info", "use_for_aux_lang_loss"]
TRANSFORMS = {
    "double": lambda x: x * 2,
    "reverse_time": lambda x: x.flip(0),
    "to_float": lambda x: x.float() / 256,
    "minus_robot_obs": lambda pair: pair[0] - pair[1][:, :7],
}


@pytest.fixture(scope="module")
def parity(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    convert(DATA / "parity_dataset.zip", folder)
    return folder


def digest(window, row=...):
    hashed = b""
    for key in filter(window.__contains__, KEYS):
        nested = isinstance(window[key], dict)
        for name in sorted(window[key]) if nested else [None]:
            array = np.asarray(window[key][name] if nested else window[key])[row]
            hashed += f"{key}{f'/{name}' * nested} {array.dtype} {array.shape}".encode() + array.tobytes()
    return hashlib.sha256(hashed).hexdigest()[:8]


def open_case(parity, case, kind=WindowDataset):
    transforms = {field: TRANSFORMS[name] for field, name in case["arguments"].get("transforms", {}).items()}
    return kind(parity / case["split"], **{**case["arguments"], "transforms": transforms})


@pytest.mark.slow
@pytest.mark.parametrize("kind", [WindowDataset, ShardDataset])
@pytest.mark.parametrize("name", CASES)
def test_random_access(parity, name, kind):
    case = CASES[name]
    dataset = open_case(parity, case, kind)
    assert dataset.episode_lookup.tolist() == case["starts"]
    assert dataset.batch_spec().spec.table.caps.tolist() == case["caps"]
    keys = range(len(dataset)) if dataset.validation else enumerate(case["sizes"])
    assert [digest(dataset[key]) for key in keys] == case["digests"]


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name]["split"] == "validation"])
def test_the_loader(parity, name, shuffle):
    dataset = open_case(parity, CASES[name])
    loader = WindowLoader(WindowStream(dataset, shuffle), batch_size=13 if dataset.pad else 1, threads=2)
    found = {idx: digest(batch, row) for batch in loader for row, idx in enumerate(batch["idx"].tolist())}
    assert found == dict(enumerate(CASES[name]["digests"]))
