"""Keeps the module paths of earlier releases importing, for programs, Hydra targets and pickles.

An old path gives the very module that today's path gives. A module may have moved, or be asked for under
a bare name: `pipeline`, `shard_tools` or `envs`, without `playshards.` in front. Many labs have a folder
of such a name, and a module in theirs comes before ours.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

# A released path, and the path that followed it, which may have moved in turn.
_MOVED = {
    "envs.evaluation.chain": "envs.evaluation.calvin_chains",
    "envs.evaluation.websocket_policy": "envs.rollouts.websocket_policy",
    "envs.summaries": "envs.preprocess_agent",
    "pipeline.collation": "pipeline.batching.collation",
    "pipeline.dataset": "pipeline.datasets.window_dataset",
    "pipeline.joint": "pipeline.loading.joint_loader",
    "pipeline.loader": "pipeline.loading.loader",
    "pipeline.offsets": "pipeline.windows.offsets",
    "pipeline.processing": "pipeline.batching.processing",
    "pipeline.stream": "pipeline.loading.stream",
    "pipeline.windows.episodes": "pipeline.windows.subsets",
    "shard_tools.annotating": "shard_tools.editing.annotation_sets",
    "shard_tools.annotations": "shard_tools.format.annotations",
    "shard_tools.cli": "shard_tools.commands.cli",
    "shard_tools.codec": "shard_tools.codecs.table",
    "shard_tools.commands.annotating": "shard_tools.editing.annotation_sets",
    "shard_tools.conversion.adding_fields": "shard_tools.editing.added_fields",
    "shard_tools.conversion.job": "shard_tools.conversion.convert",
    "shard_tools.conversion.writer": "shard_tools.editing.writer",
    "shard_tools.manifest": "shard_tools.format.manifest",
    "shard_tools.split": "shard_tools.format.split",
    "shard_tools.verification": "shard_tools.commands.verification",
    "shard_tools.writer": "shard_tools.editing.writer",
}


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


class MovedModules:
    """An import finder that comes last, so it is asked only for modules that have no file."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, below = name.partition(".")
        if package != "playshards":
            return None
        if below in _MOVED:
            return ModuleSpec(name, _Alias(), loader_state=f"playshards.{_MOVED[below]}")
        was_a_folder = any(old.startswith(f"{below}.") for old in _MOVED)
        return ModuleSpec(name, None, is_package=True) if was_a_folder else None


class _BareModules:
    def __init__(self, package: str, users_folders: list[str]) -> None:
        self._package, self._users_folders = package, users_folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, *below = name.split(".")
        if package != self._package or not below or not self._is_ours(package, below[0]):
            return None
        found = find_spec(f"playshards.{name}")
        if found and below == ["__main__"]:  # `python -m` runs the file itself
            return spec_from_file_location(name, found.origin)
        return found and ModuleSpec(name, _Alias(), loader_state=found.name)

    def _is_ours(self, package: str, child: str) -> bool:
        still_ours = getattr(sys.modules.get(package), "__path__", None) is self._users_folders
        return still_ours and not PathFinder.find_spec(f"{package}.{child}", self._users_folders)


def serve_bare_name(namespace: dict[str, Any]) -> None:
    """Make a package with a bare name stand for ours. Under a full name, this does nothing.

    An install has such packages in `bare_names/`. In a checkout's root, Python finds the real folders first.
    """
    package = namespace["__name__"]
    if package.startswith("playshards."):
        return
    ours = importlib.import_module(f"playshards.{package}")
    folders = (Path(entry, package).absolute() for entry in sys.path)
    users = [str(folder) for folder in folders if folder.is_dir() and not (folder / "__init__.py").exists()]
    namespace.update(__all__=ours.__all__, __getattr__=ours.__getattr__, __dir__=ours.__dir__, __path__=users)
    sys.meta_path.insert(0, _BareModules(package, users))
