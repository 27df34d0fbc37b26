"""Unpickling that runs no code: a pickle may name only inert stand-ins, which become plain data after."""

import io
import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from playshards.shard_tools import limits

_CONTAINER_BYTES = 64  # about what Python needs for an empty list


class _Inert:
    """Records how the pickle would have built an object."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PickledArray(_Inert): ...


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
    "_reconstruct": _PickledArray,
    "_frombuffer": _BufferArray,
    "scalar": _Scalar,
    "dtype": _Dtype,
    "ndarray": _Inert,
}
# omegaconf's containers mention these types, and Any, in their bookkeeping.
_MENTIONED = ("dict", "list", "int", "long", "str", "unicode", "object", "type")
_OTHERS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): _Dict,
    ("collections", "defaultdict"): _Dict,
    ("_codecs", "encode"): _latin1,
    ("builtins", "bytes"): _latin1,
    **{("builtins", name): _Inert for name in _MENTIONED},
    ("typing", "Any"): _Inert,
}


def _as_list(load_tuple: Callable[[Any], None]) -> Callable[[Any], None]:
    def load(unpickler: Any) -> None:
        load_tuple(unpickler)
        unpickler.stack[-1] = list(unpickler.stack[-1])

    return load


# The pure-Python unpickler keeps its memo in a dict; the C one allocates as far as the largest index named.
class _Unpickler(pickle._Unpickler):  # noqa: SLF001
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012, SLF001
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]  # which allocates only what it has read
    # Tuples become lists at once, since hashing nested, shared tuples as a key would never end.
    for code in pickle.TUPLE + pickle.EMPTY_TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        dispatch[code] = _as_list(dispatch[code])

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
    return _Resolver(len(data)).plain(_Unpickler(io.BytesIO(data), encoding="latin1").load())


class _Resolver:
    """Turns stand-ins into plain data. A shared part is converted once, but counts each time it is used."""

    def __init__(self, pickle_bytes: int) -> None:
        self._pickle_bytes = pickle_bytes
        self._unfolded = 0
        self._seen: dict[int, tuple[Any, int]] = {}

    def plain(self, value: Any) -> Any:
        if not isinstance(value, _Inert | dict | list):
            self._unfolded += len(value) if isinstance(value, str | bytes) else 8
            return value
        before = self._unfolded
        if id(value) not in self._seen:
            result = self._converted(value)
            size = self._unfolded - before + _CONTAINER_BYTES
            if type(result) is np.ndarray:
                size += result.itemsize * math.prod(filter(None, result.shape))
            self._seen[id(value)] = result, size
        result, size = self._seen[id(value)]
        self._unfolded = before + size
        limits.check_unpacked(self._unfolded, self._pickle_bytes, "its content")
        return result

    def _converted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.plain(key): self.plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.plain(item) for item in value]
        if isinstance(value, _Config):
            return self.plain(value.state["_content" if "_content" in value.state else "_val"])
        if isinstance(value, _Scalar):
            dtype, data = value.args[:2]
            if not data:  # an empty string has no bytes
                return self.plain("")
            return self.plain(_array(data, dtype, (), "C").item())
        if isinstance(value, _BufferArray):
            return _array(*value.args[:4])
        if not isinstance(value, _PickledArray):
            raise pickle.UnpicklingError("it holds something other than arrays and plain containers")
        shape, dtype, fortran, data = value.state[-4:]
        if not isinstance(data, list):
            return _array(data, dtype, shape, "F" if fortran else "C")
        if math.prod(map(int, shape)) != len(data):
            raise pickle.UnpicklingError("an array's shape does not match its content")
        if not data:
            return []
        items = np.fromiter(self.plain(data), dtype=object, count=len(data))
        return items.reshape(shape).tolist()


def _array(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if isinstance(data, str):
        data = _latin1(data)
    # frombuffer refuses object dtypes, so bytes from the file never become pointers.
    return np.frombuffer(data, np.dtype(dtype.state[1] + dtype.args[0])).reshape(shape, order=order)
