"""The features that features.json declares, and turning a record's flat lists back into their values."""

import math
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.sources.rlds.records import Example

STEPS = "steps/"


@dataclass(frozen=True)
class Feature:
    path: str  # from the episode down
    kind: str  # "numbers", "bytes", "zlib", "image", "text", or "other" for one that cannot be read
    dtype: str = ""
    shape: tuple[int, ...] = ()  # of one step; -1 where it is not declared
    optional: bool = False  # a record may lack it

    @property
    def in_steps(self) -> bool:
        return self.path.startswith(STEPS)

    @property
    def name(self) -> str:
        return self.path.removeprefix(STEPS)

    @property
    def may_vary(self) -> bool:
        return self.optional or (-1 in self.shape and self.kind != "image")

    def values(self, example: Example, where: str) -> tuple[int, Callable[[int], Any]]:
        """How many values a record has, and a function that reads one of them."""
        if self.kind == "numbers":
            flat = example.numbers(self.path).astype(self.dtype)
            array = flat.reshape(-1, *self.shape) if self.in_steps else flat.reshape(1, *self.shape)
            return len(array), lambda row: array[row, ...]
        spans = list(example.strings(self.path))
        return len(spans), lambda row: self._decoded(example.read(spans[row]), f"{where}: {self.name}")

    def sample(self, example: Example, where: str) -> Any:
        """A value like those of a record's steps. Only a picture itself shows its size and its codec."""
        if self.kind == "numbers":
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        if (span := next(example.strings(self.path), None)) is None:
            raise ValueError(f"it has no value of {self.name}")
        return self._decoded(example.read(span), f"{where}: {self.name}")

    def _decoded(self, data: bytes, where: str) -> Any:
        if self.kind == "text":
            return data.decode(errors="backslashreplace")
        if self.kind == "image" and self.dtype == "float32":  # a PNG whose four channels are a float's bytes
            return np.ascontiguousarray(StoredImage(data, where, channels=4, upright=False)).view("<f4")
        if self.kind == "image":
            return StoredImage(
                data, where, channels=self.shape[-1] if self.shape[-1] > 0 else None, upright=False
            )
        if self.kind == "zlib":
            try:
                data = zlib.decompressobj().decompress(data, limits.FRAME_BYTES)
            except zlib.error as error:
                raise ValueError(f"{self.name} is damaged: {error}") from None
        return np.frombuffer(data, self.dtype).reshape(self.shape)


def features_of(description: dict[str, Any]) -> list[Feature]:
    if "content" in description:  # before TFDS 4.5, the top level had a wrapper
        description = {"featuresDict": description["content"]}
    return sorted(_leaves(description, "", ()), key=lambda feature: feature.path)


def _leaves(node: dict[str, Any], path: str, lengths: tuple[int, ...]) -> Iterator[Feature]:
    """`lengths` are those of the sequences around a node, other than the steps."""
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            yield from _leaves(child, f"{path}/{name}" if path else name, lengths)
    elif "sequence" in node:
        inner = (
            lengths if f"{path}/" == STEPS else (*lengths, _size(node["sequence"].get("length", -1), path))
        )
        yield from _leaves(node["sequence"]["feature"], path, inner)
    else:
        yield _leaf(node, path, lengths)


def _size(entry: Any, path: str) -> int:
    if not re.fullmatch(r"-1|\d+", str(entry)):
        raise ValueError(f"{path} has the size {entry!r}, which is no whole number")
    return int(entry)


def _leaf(node: dict[str, Any], path: str, lengths: tuple[int, ...]) -> Feature:
    if "classLabel" in node:
        node = {"tensor": {"dtype": "int64"}}
    elif "text" in node:
        node = {"tensor": {"dtype": "string"}}
    in_steps = path.startswith(STEPS)
    if not (declared := node.get("tensor") or node.get("image")) or len(lengths) > (0 if in_steps else 1):
        return Feature(path, "other")
    shape = (*lengths, *(_size(size, path) for size in declared.get("shape", {}).get("dimensions", ())))
    dtype, optional = declared["dtype"], bool(declared.get("optional"))
    kind = "image" if "image" in node else declared.get("encoding", "none").lower().replace("none", "numbers")
    if dtype == "string":
        return Feature(path, "other" if shape and in_steps and shape != (1,) else "text", "", shape, optional)
    if kind == "numbers":
        readable = math.prod(shape) != 0 and shape.count(-1) <= (0 if in_steps else 1)
    else:
        readable = not lengths and (kind == "image" or (kind in ("bytes", "zlib") and shape.count(-1) <= 1))
    if not readable or dtype not in np.sctypeDict:
        return Feature(path, "other")
    return Feature(path, kind, dtype, shape, optional)
