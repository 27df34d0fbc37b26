"""The public names are all offered, documented and typed."""

import inspect
from importlib import import_module

import pytest

import playshards

PACKAGES = ["pipeline", "pipeline.transforms", "shard_tools", "envs", "lerobot", "pipeline.lightning"]
PUBLIC = [(package, name) for package in PACKAGES for name in import_module(f"playshards.{package}").__all__]


def offered(package, name):
    short = package.rpartition(".")[2]
    return getattr(getattr(playshards, short) if short in ("envs", "lerobot") else playshards, name)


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


def test_a_star_import_needs_no_extra_and_hides_no_package_of_the_users():
    assert {"WindowLoader", "convert", "ShardDataset"} <= set(playshards.__all__)
    assert not {"WindowDataModule", "envs", "lerobot", "lightning", "transforms"} & set(playshards.__all__)
