"""The public names: those of every release still work, and all are documented and typed."""

import ast
import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest

import playshards
from playshards.__main__ import main

DATA = Path(__file__).parent / "data"
# One file for each release. Of the second's members, it holds those that its manual names.
RELEASED = [
    pytest.param(path, released, id=f"{file.stem}-{path}")
    for file in sorted(DATA.glob("released_names*.json"))
    for path, released in json.loads(file.read_text()).items()
]
LAZY = ["pipeline", "pipeline.transforms", "shard_tools", "envs"]
PACKAGES = [*LAZY, "lerobot", "pipeline.calvin", "pipeline.lightning"]
PUBLIC = [(package, name) for package in PACKAGES for name in import_module(f"playshards.{package}").__all__]


def offered(package, name):
    short = package.rpartition(".")[2]
    return getattr(getattr(playshards, short) if short in ("envs", "lerobot") else playshards, name)


@pytest.mark.parametrize(("path", "released"), RELEASED)
def test_a_released_name_keeps_its_paths_arguments_and_members(path, released):
    package, name = path.rsplit(".", 1)
    today = offered(package, name)
    # Pickles and Hydra targets may name the module that defined it. If that has moved, see aliases.py.
    for module in (package, released["module"]):
        assert getattr(import_module(f"playshards.{module}"), name) is today
        assert getattr(import_module(module), name) is today
    assert [member for member in released["members"] if not hasattr(today, member)] == []
    if released["positional"] or released["keywords"]:
        parameters = inspect.signature(today).parameters
        assert list(parameters)[: len(released["positional"])] == released["positional"]
        inspect.signature(today).bind_partial(*released["positional"], **dict.fromkeys(released["keywords"]))


@pytest.mark.parametrize(("name", "flags"), json.loads((DATA / "released_flags.json").read_text()).items())
def test_a_released_command_keeps_its_flags(name, flags):
    command = main.commands[name]
    assert set(flags) <= {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize(("package", "name"), PUBLIC)
def test_a_public_name_is_offered_and_its_docstring_has_every_argument(package, name):
    public = offered(package, name)
    assert public is getattr(import_module(f"playshards.{package}"), name)
    assert public.__doc__
    if not (inspect.isclass(public) and issubclass(public, Exception)):
        parameters = inspect.signature(public).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        assert [argument for argument in named if argument not in public.__doc__] == []
        assert "Example" in public.__doc__


@pytest.mark.parametrize("package", LAZY)
def test_type_checkers_are_shown_the_names_that_load_on_first_use(package):
    module = import_module(f"playshards.{package}")
    (for_checkers,) = [node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.If)]
    shown = {
        alias.name: getattr(import_module(line.module), alias.name)
        for line in for_checkers.body
        for alias in line.names
    }
    assert shown == {name: getattr(module, name) for name in module.__all__}
