"""Keeps `import pipeline`, `import shard_tools` and `import envs` working, as aliases.

The three folders are imported as `playshards.pipeline` and so on, because many labs have an `envs` or a
`pipeline` of their own. Under a bare name only the `__init__.py` runs. Each module below it is then the
user's own, if they have a folder of that name with that module in it, and otherwise the very module that
the full name gives.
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

# Where the modules lie that released programs, Hydra targets and pickles know by another path.
_MOVED = {
    "pipeline.collation": "pipeline.batching.collation",
    "pipeline.dataset": "pipeline.datasets.window_dataset",
    "pipeline.joint": "pipeline.loading.joint_loader",
    "pipeline.loader": "pipeline.loading.loader",
    "pipeline.offsets": "pipeline.windows.offsets",
    "pipeline.processing": "pipeline.batching.processing",
    "pipeline.stream": "pipeline.loading.stream",
    "shard_tools.annotating": "shard_tools.commands.annotating",
    "shard_tools.annotations": "shard_tools.format.annotations",
    "shard_tools.cli": "shard_tools.commands.cli",
    "shard_tools.codec": "shard_tools.codecs.table",
    "shard_tools.manifest": "shard_tools.format.manifest",
    "shard_tools.split": "shard_tools.format.split",
    "shard_tools.verification": "shard_tools.commands.verification",
    "shard_tools.writer": "shard_tools.conversion.writer",
}


class _Aliases(Loader):
    def __init__(self, package: str, users_folders: list[str]) -> None:
        self._package, self._users_folders = package, users_folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, *below = name.split(".")
        if package != self._package or not below or not self._is_ours(package, below[0]):
            return None
        found = find_spec(f"playshards.{_MOVED.get(name, name)}")
        if found and below == ["__main__"]:  # `python -m` runs the file itself
            return spec_from_file_location(name, found.origin)
        return found and ModuleSpec(name, self, loader_state=found.name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)

    def _is_ours(self, package: str, child: str) -> bool:
        still_ours = getattr(sys.modules.get(package), "__path__", None) is self._users_folders
        return still_ours and not PathFinder.find_spec(f"{package}.{child}", self._users_folders)


def serve_bare_name(namespace: dict[str, Any]) -> None:
    """Called by each folder's `__init__.py`. It does nothing if that runs under its full name."""
    package = namespace["__name__"]
    if package.startswith("playshards."):
        return
    folders = (Path(entry, package).absolute() for entry in sys.path)
    users = [str(folder) for folder in folders if folder.is_dir() and not (folder / "__init__.py").exists()]
    namespace["__path__"] = users
    sys.meta_path.insert(0, _Aliases(package, users))
