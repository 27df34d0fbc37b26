"""Unpickling that runs no code: a pickle may name only inert stand-ins, which become plain data after."""

import io
import math
import pickle
from typing import Any

import numpy as np


class _Inert:
    """Records how the pickle would have built an object."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Array(_Inert): ...


class _BufferArray(_Inert): ...


class _Scalar(_Inert): ...


class _Dtype(_Inert): ...


class _Config(_Inert): ...


class _Dict(dict[Any, Any]):
    def __init__(self, *default_factory: Any) -> None:
        super().__init__()


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")  # how protocol 2 spells bytes


_NUMPY = {
    "_reconstruct": _Array,
    "_frombuffer": _BufferArray,
    "scalar": _Scalar,
    "dtype": _Dtype,
    "ndarray": _Inert,
}
_OTHERS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): _Dict,
    ("collections", "defaultdict"): _Dict,
    ("_codecs", "encode"): _latin1,
    ("builtins", "bytes"): _latin1,
    # omegaconf's containers mention these types in their bookkeeping.
    **{
        ("builtins", name): _Inert
        for name in ("dict", "list", "int", "long", "str", "unicode", "object", "type")
    },
    ("typing", "Any"): _Inert,
}


# The pure-Python unpickler keeps its memo in a dict; the C one allocates as far as the largest index named.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0].replace("__builtin__", "builtins")
        if package == "numpy" and name in _NUMPY:
            return _NUMPY[name]
        if package == "omegaconf":
            return _Config
        if (package, name) in _OTHERS:
            return _OTHERS[package, name]
        raise pickle.UnpicklingError(
            f"it names {module}.{name}, but only arrays and plain containers are loaded"
        )


def loads(data: bytes) -> Any:
    """Object arrays come back as nested lists, or as their one element if they have no axes."""
    return _plain(_Unpickler(io.BytesIO(data), encoding="latin1").load(), {})


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    if not isinstance(value, _Inert | dict | list | tuple):
        return value
    if id(value) not in seen:  # shared parts are converted once
        seen[id(value)] = _converted(value, seen)
    return seen[id(value)]


def _converted(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, dict):
        return {_plain(key, seen): _plain(item, seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, seen) for item in value]
    if isinstance(value, _Config):
        return _plain(value.state["_content" if "_content" in value.state else "_val"], seen)
    if isinstance(value, _Scalar):
        return _array(value.args[1], value.args[0], (), "C").item() if value.args[1] else ""
    if isinstance(value, _BufferArray):
        return _array(*value.args[:4])
    if not isinstance(value, _Array):
        raise pickle.UnpicklingError("it holds something other than arrays and plain containers")
    shape, dtype, fortran, data = value.state[-4:]
    if not isinstance(data, list):
        return _array(data, dtype, shape, "F" if fortran else "C")
    if math.prod(shape) != len(data):
        raise pickle.UnpicklingError("an array's shape does not match its content")
    items = np.fromiter(_plain(data, seen), dtype=object, count=len(data))
    return items.reshape(shape).tolist() if data else []


def _array(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    content = _latin1(data) if isinstance(data, str) else data
    # frombuffer refuses object dtypes, so bytes from the file never become pointers.
    return np.frombuffer(content, np.dtype(dtype.state[1] + dtype.args[0])).reshape(shape, order=order)
