"""A field, which is one array of every frame, and the checks that frames agree on their fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed

Frame = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Field:
    """One array of every frame. `short` marks a field that has no value for an episode's last frame."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    short: bool = False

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

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype.name, "shape": list(self.shape), "short": self.short}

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
        fields = [Field(name, array.dtype, array.shape) for name, array in sorted(frame.items())]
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
