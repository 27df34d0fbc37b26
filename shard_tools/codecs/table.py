"""The codecs by name, and how `codec=` and `resize=` choose among them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import quote

import numpy as np

from playshards.shard_tools.codecs import images, lossless, video
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import LOSSLESS, Field, Value

CODECS = {
    LOSSLESS: lossless.CODEC,
    "jpeg": images.codec(".jpeg.npz"),
    "jpeg_bgr": images.codec(".jpeg_bgr.npz", bgr=True),
    "png": images.codec(".png.npz"),
    "png_bgr": images.codec(".png_bgr.npz", bgr=True),
    "video": video.CODEC,
}
DEFAULT_QUALITY = 90

Size = str | Sequence[int]


def member_name(clip_key: str, field: Field) -> str:
    return f"{clip_key}.{quote(field.name, safe='')}{CODECS[field.codec].suffix}"


def as_stored(field: Field, value: Value) -> np.ndarray:
    """The array that reading gives for a source's value, once it is stored in this field."""
    array = np.asarray(images.resized(field, value))
    if field.quality is None:
        return array
    return images.after_jpeg(field, array)


def decode_member(key: str, data: bytes) -> np.ndarray | None:
    """Decode one member of a shard, as a handler for `webdataset.WebDataset(...).decode(...)`.

    Args:
        key: The member's name, or the end of it. Its suffix names the codec.
        data: The member's bytes.

    Returns:
        The clip's frames of that field, of shape (frames, *field shape) and in the field's dtype, or None
        if the suffix is not a codec's.

    Raises:
        ShardError: The member is video and PyAV is not installed.

    Example:
        clips = webdataset.WebDataset("shard-000000.tar", shardshuffle=False).decode(decode_member)
    """
    return next((codec.decode_member(data) for codec in CODECS.values() if key.endswith(codec.suffix)), None)


def stored_fields(
    fields: Sequence[Field], codec: Mapping[str, str] | None = None, resize: Mapping[str, Size] | None = None
) -> list[Field]:
    """A source's fields as they will be stored.

    Raises:
        ValueError: A codec or a size is misspelt.
        ShardError: A field is unknown, or cannot be stored as asked.
    """
    names = [field.name for field in fields]
    for option, chosen in (("codec", codec), ("resize", resize)):
        if chosen is not None and not isinstance(chosen, Mapping):
            raise ValueError(f"{option}={chosen!r} must be a dict with a field's name as each key")
        if unknown := [repr(name) for name in chosen or () if name not in names]:
            raise ShardError(
                f"{option} names no field of the source: {listed(unknown)}. It has: {listed(names)}"
            )
    codec = codec or {}
    resize = resize or {}
    stored = []
    for field in fields:
        if field.name in resize:
            field = _with_size(field, resize[field.name])
        if field.name in codec:
            field = _with_codec(field, codec[field.name])
        stored.append(field)
    return stored


def _with_size(field: Field, size: Size) -> Field:
    text = size if isinstance(size, str) else "x".join(map(str, np.ravel(size)))
    if not (match := re.fullmatch(r"([1-9]\d{0,5})[xX]([1-9]\d{0,5})", text)):
        raise ValueError(
            f"the size {size!r} for {field.name!r} must be a height and a width, such as 224x224"
        )
    if len(field.shape) not in (2, 3) or not field.frame_bytes:
        raise ShardError(f"cannot resize {field}: it is not a picture")
    axis = images.height_axis(field.shape)
    shape = (*field.shape[:axis], int(match[1]), int(match[2]), *field.shape[axis + 2 :])
    if shape == field.shape:
        return field
    return replace(field, shape=shape, codec=LOSSLESS, resized_from=field.shape)


def _with_codec(field: Field, choice: str) -> Field:
    if choice == LOSSLESS:
        return replace(field, codec=LOSSLESS)
    if choice == "source":
        if field.codec == LOSSLESS:
            cause = "it is to be resized" if field.resized_from else "it does not come as JPEG, PNG or video"
            raise ShardError(
                f"{field.name!r} cannot keep the codec 'source': {cause}. Choose lossless or jpeg."
            )
        return field
    if not (match := re.fullmatch(r"jpeg(?::(100|[1-9]\d?))?", str(choice))):
        raise ValueError(
            f"the codec {choice!r} for {field.name!r} must be lossless, source, jpeg, "
            "or jpeg:QUALITY with a quality from 1 to 100"
        )
    if not images.fits_jpeg(field):
        raise ShardError(f"cannot store {field} as JPEG, which holds uint8 pictures of one or three channels")
    return replace(field, codec="jpeg", quality=int(match[1] or DEFAULT_QUALITY))
