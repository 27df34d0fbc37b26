"""Window-indexed shards and a fast, exact loader for robot data. Every public name is offered here.

Names load on first use, so converting imports no torch. Rollouts are in `playshards.envs`.
"""

from importlib import import_module
from pathlib import Path

import lazy_loader

__version__ = "2.0.0"

# An install has envs/, pipeline/ and shard_tools/ inside this folder. A checkout has them beside it.
_folder = Path(__file__).resolve().parent
if (_folder.parent / "shard_tools/__init__.pyi").is_file():
    __path__ = [str(_folder), str(_folder.parent)]

# Each package lists its own names, in its __init__.pyi.
_names = {
    package: import_module(f"{__name__}.{package}").__all__
    for package in ("pipeline", "pipeline.transforms", "shard_tools")
}
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submodules=["calvin", "envs", "lerobot", "lightning", "transforms"],
    submod_attrs={**_names, "pipeline.lightning": ["WindowDataModule"]},
)
# A star import leaves out what needs an extra, and what would hide a name of torchvision's.
__all__ = [*_names["pipeline"], *_names["shard_tools"]]
