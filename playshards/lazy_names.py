"""Public names that load on first use, so that each program imports only the parts that it needs."""

import ast
import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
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


# MOVED: what follows goes once every package calls lazy_exports.
@cache
def _origins(package: str) -> dict[str, str]:
    """The module of each name that a package's `__init__.py` imports, if only for type checkers."""
    origins: dict[str, str] = {}
    for node in ast.walk(ast.parse(pkgutil.get_data(package, "__init__.py") or b"")):
        if isinstance(node, ast.ImportFrom) and node.module:
            names = [alias.name for alias in node.names]
            if names == ["*"]:
                names = importlib.import_module(node.module).__all__
            origins |= dict.fromkeys(names, node.module)
    return origins


def lazy_names(namespace: dict[str, Any]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package that imports its names under `if TYPE_CHECKING`."""
    package = namespace["__name__"]

    def load(name: str) -> Any:
        origin = None if name.startswith("_") else _origins(package).get(name)
        if origin is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if origin == package:
            return importlib.import_module(f"{package}.{name}")
        namespace[name] = getattr(importlib.import_module(origin), name)
        return namespace[name]

    return load, lambda: sorted({*namespace, *namespace["__all__"]})
