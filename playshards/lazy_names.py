"""Public names that load on first use, so that each program imports only the parts that it needs."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def lazy_exports(
    package: str, names_by_module: Mapping[str, Sequence[str]]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__all__`, `__getattr__` and `__dir__`. Modules are named from the package down."""
    modules = {name: module for module, names in names_by_module.items() for name in names}
    namespace = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
        return namespace[name]

    return sorted(modules), load, lambda: sorted({*namespace, *modules})
