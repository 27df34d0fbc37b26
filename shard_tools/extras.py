"""Importing a library that only one of the extras installs."""

import importlib
from typing import Any

from playshards.shard_tools.errors import ShardError


def require(module: str, extra: str) -> Any:
    """The module, or a `ShardError` with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ShardError(
            f"this needs {error.name}, which comes with the {extra!r} extra: "
            f"run pip install '.[{extra}]' in the playshards checkout"
        ) from None
