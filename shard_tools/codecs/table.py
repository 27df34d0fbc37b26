"""The codecs, under the names that a manifest records."""

from urllib.parse import quote

import numpy as np

from playshards.shard_tools.codecs import images, lossless, video
from playshards.shard_tools.codecs.resizing import resized
from playshards.shard_tools.fields import LOSSLESS, Field, Value

CODECS = {
    LOSSLESS: lossless.CODEC,
    "jpeg": images.codec(".jpeg.npz"),
    "jpeg_bgr": images.codec(".jpeg_bgr.npz", bgr=True),
    "png": images.codec(".png.npz"),
    "png_bgr": images.codec(".png_bgr.npz", bgr=True),
    "video": video.CODEC,
}


def member_name(clip_key: str, field: Field) -> str:
    return f"{clip_key}.{quote(field.name, safe='')}{CODECS[field.codec].suffix}"


def as_stored(field: Field, value: Value) -> np.ndarray:
    """The array that reading gives for a source's value, once it is stored in this field."""
    array = np.asarray(resized(field, value))
    return array if field.quality is None else images.after_jpeg(field, array)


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
