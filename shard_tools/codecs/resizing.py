"""Making a camera's frames another size."""

import numpy as np
from PIL import Image

from playshards.shard_tools.fields import Field, Value


def height_axis(shape: tuple[int, ...]) -> int:
    """1 for a picture of (C, H, W), and otherwise 0. Cameras have few channels, and far more columns."""
    return int(len(shape) == 3 and shape[2] not in (1, 2, 3, 4, 6) and shape[0] < shape[2])


def resized(field: Field, value: Value) -> Value:
    """A source's value in the field's shape.

    Bytes and colour are averaged. Anything else, such as depth or labels, takes the nearest pixel, since
    an average across an edge is a value that nothing in the scene has.
    """
    if value.shape == field.shape:
        return value
    axis = height_axis(value.shape)
    height, width = field.shape[axis : axis + 2]
    array = np.asarray(value)
    planes = array if axis else np.moveaxis(np.atleast_3d(array), 2, 0)
    if array.dtype == np.uint8 or (array.dtype.kind == "f" and len(planes) == 3):
        exact = planes if array.dtype == np.uint8 else planes.astype(np.float32)
        pictures = (
            Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in exact
        )
        planes = np.stack([np.asarray(picture, array.dtype) for picture in pictures])
    else:
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip((height, width), planes.shape[1:])
        )
        planes = planes[:, rows[:, None], columns]
    return (planes if axis else np.moveaxis(planes, 0, 2)).reshape(field.shape)
