"""The public names: those of the first release still work, and all are documented."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest

import playshards

RELEASED = json.loads((Path(__file__).parent / "data/released_names.json").read_text())
PACKAGES = ["pipeline", "pipeline.transforms", "pipeline.calvin", "pipeline.lightning", "shard_tools", "envs"]
PUBLIC = [(package, name) for package in PACKAGES for name in import_module(f"playshards.{package}").__all__]


def offered(package, name):
    return getattr(playshards.envs if package == "envs" else playshards, name)


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_keeps_its_paths_arguments_and_members(path):
    (package, name), released = path.rsplit(".", 1), RELEASED[path]
    today = offered(package, name)
    # Pickles and Hydra targets may name the module that defined it.
    assert getattr(import_module(package), name) is getattr(import_module(released["module"]), name) is today
    assert [member for member in released["members"] if not hasattr(today, member)] == []
    if released["positional"] or released["keywords"]:
        parameters = inspect.signature(today).parameters
        assert list(parameters)[: len(released["positional"])] == released["positional"]
        inspect.signature(today).bind_partial(*released["positional"], **dict.fromkeys(released["keywords"]))


@pytest.mark.parametrize(("package", "name"), PUBLIC)
def test_a_public_name_is_offered_and_its_docstring_has_every_argument(package, name):
    public = offered(package, name)
    assert public is getattr(import_module(package), name)
    assert public.__doc__
    if not (inspect.isclass(public) and issubclass(public, Exception)):
        parameters = inspect.signature(public).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        assert [argument for argument in named if argument not in public.__doc__] == []
        assert "Example" in public.__doc__
