"""A field, which is one array of every frame, and the checks that frames agree on their fields."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed

LOSSLESS = "lossless"


class StoredFrame(ABC):
    """One picture as its source stores it, still compressed. `np.asarray` decodes it."""

    codec: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @abstractmethod
    def pixels(self) -> np.ndarray:
        """The decoded picture."""

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Bytes that change when the picture does, and that take no decoding."""

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pixels(), dtype)


Value = np.ndarray | StoredFrame
Frame = Mapping[str, Value]


@dataclass(frozen=True)
class Field:
    """One array of every frame.

    Attributes:
        name: The source's name for it.
        dtype: The type of its values.
        shape: Its shape in one frame, as it is read.
        short: Whether it has no value for an episode's last frame.
        codec: How it is stored: "lossless", "jpeg", "png" or "video". "_bgr" marks OpenCV's order.
        quality: The JPEG quality, if the conversion encoded it. None if the source's bytes were kept.
        resized_from: The source's shape, if the conversion resized it.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    short: bool = False
    codec: str = LOSSLESS
    quality: int | None = None
    resized_from: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biufc":
            raise ShardError(f"field {self.name!r} has dtype {self.dtype}, but only numbers can be stored")
        limits.check_size(self.frame_bytes, limits.FRAME_BYTES, f"one frame of field {self.name!r}")

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def low_dimensional(self) -> bool:
        return len(self.shape) <= 1 and math.prod(self.shape) <= 1024

    @property
    def lossy(self) -> bool:
        """Whether the conversion changed the source's values, which it does only when asked."""
        return self.quality is not None or self.resized_from is not None

    @property
    def as_given(self) -> "Field":
        """The field that frames must fit before they are resized and encoded."""
        return Field(self.name, self.dtype, self.resized_from or self.shape, self.short)

    def describe_codec(self) -> str:
        """How the field is stored, in words, such as "jpeg:90 (lossy), resized from 480x640x3"."""
        if self.quality is not None:
            text = f"{self.codec}:{self.quality} (lossy)"
        else:
            text = self.codec if self.codec == LOSSLESS else f"source ({self.codec})"
        if not self.resized_from:
            return text
        return f"{text}, resized from {'x'.join(map(str, self.resized_from))}"

    def to_json(self) -> dict[str, Any]:
        """The manifest's entry. That of a plain, lossless field leaves the keys of its codec out."""
        entry = {"name": self.name, "dtype": self.dtype.name, "shape": list(self.shape), "short": self.short}
        if self.codec == LOSSLESS and not self.lossy:
            return entry
        resized_from = self.resized_from and list(self.resized_from)
        return {**entry, "codec": self.codec, "quality": self.quality, "resized_from": resized_from}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Field":
        if not all(type(side) is int and side >= 0 for side in entry["shape"]):
            raise ValueError("a field's shape is not made of whole numbers")
        name = entry["name"]
        dtype = np.dtype(entry["dtype"])
        shape = tuple(entry["shape"])
        codec = entry.get("codec", LOSSLESS)
        source_shape = tuple(entry.get("resized_from") or ()) or None
        return cls(name, dtype, shape, entry["short"], codec, entry.get("quality"), source_shape)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {self.shape}"


def check_fields(fields: Sequence[Field], where: str) -> None:
    if not 0 < len(fields) <= limits.FIELDS:
        raise ShardError(f"{where} has {len(fields):,} fields; a dataset needs 1 to {limits.FIELDS:,}")
    limits.check_size(sum(field.frame_bytes for field in fields), limits.FRAME_BYTES, f"{where}: one frame")
    if len({field.name.lower() for field in fields}) < len(fields):
        raise ShardError(
            f"{where} has fields whose names differ only in case, which WebDataset cannot tell apart"
        )


def fields_of(frame: Frame, where: str) -> list[Field]:
    try:
        fields = [
            Field(name, value.dtype, value.shape, codec=getattr(value, "codec", LOSSLESS))
            for name, value in sorted(frame.items())
        ]
    except ShardError as error:
        raise ShardError(f"{where}: {error}") from None
    check_fields(fields, where)
    return fields


def check_frame(frame: Frame, fields: Sequence[Field], where: str) -> None:
    for field in fields:
        if field.name not in frame:
            raise ShardError(f"{where} lacks the field {field.name!r}, which other frames have")
        array = frame[field.name]
        if (array.dtype, array.shape) != (field.dtype, field.shape):
            raise ShardError(
                f"{where}: field {field.name!r} is {array.dtype} {array.shape}, "
                f"but {field.dtype} {field.shape} in other frames"
            )
    if len(frame) > len(fields):
        extra = sorted(frame.keys() - {field.name for field in fields})
        raise ShardError(f"{where} has fields that other frames lack: {listed(extra)}")
