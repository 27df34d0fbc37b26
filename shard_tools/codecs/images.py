"""Pictures: resizing them, and the codecs for JPEG and PNG, whose values Pillow's decoder defines.

A picture is a chunk, and a member is an uncompressed npz. `data` holds the pictures' files end to end, `ends`
says where each one ends, and `shape` is the field's.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.interface import Codec, Decoder, Encoder, Member, Piece, Slots, chunk_rows
from playshards.shard_tools.errors import ShardError, UndecodableError
from playshards.shard_tools.fields import Field, StoredFrame, Value

_JPEG = b"\xff\xd8\xff"
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_DEPTH_AND_COLOUR = slice(24, 26)
_PNG_GREY_16 = b"\x10\x00"
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_LONGEST_JPEG_SIDE = 65_500


def is_image(data: bytes) -> bool:
    """Whether these bytes start as a JPEG or PNG file does."""
    return bytes(data[:8]).startswith((_JPEG, _PNG))


def fits_jpeg(field: Field) -> bool:
    return (
        field.dtype == np.uint8
        and len(field.shape) in (2, 3)
        and _channels(field.shape) in (1, 3)
        and 0 < min(field.shape) <= max(field.shape) <= _LONGEST_JPEG_SIDE
    )


class StoredImage(StoredFrame):
    """A JPEG or PNG file, checked to be whole.

    Colour is (H, W, 3), or (H, W, 4) with transparency, and grey is (H, W), unless `channels` says otherwise.
    `bgr` gives the channels in OpenCV's order, for a file that OpenCV wrote from an array.
    A picture whose EXIF says that it is turned becomes an upright PNG, unless `upright` is false.
    """

    def __init__(
        self, data: bytes, where: str, channels: int | None = None, bgr: bool = False, upright: bool = True
    ) -> None:
        self.data = data = bytes(data).rstrip(b"\0")  # recorders pad pictures to one length
        is_png = data.startswith(_PNG)
        try:
            with _opened(data) as image:
                width, height = image.size
                limits.check_size(width * height, limits.FRAME_BYTES, f"{where}: a picture")
                own = len(image.getbands())
                if image.mode in ("P", "CMYK"):
                    own = 4 if "transparency" in image.info else 3
                image.draft(None, (1, 1))  # a JPEG is then checked at an eighth of its size
                image.load()
                turned = upright and image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
            if turned:
                with _opened(data) as image:
                    picture = ImageOps.exif_transpose(image)
                    if picture.mode == "CMYK":
                        picture = picture.convert("RGB")
                    file = io.BytesIO()
                    picture.save(file, "PNG", exif=b"")
                self.data = file.getvalue()
                width, height = picture.size
        except UndecodableError as error:
            raise ShardError(f"{where} is not a whole JPEG or PNG picture: {error}") from None
        deep = is_png and data[_PNG_DEPTH_AND_COLOUR][0] == 16
        if deep and (data[_PNG_DEPTH_AND_COLOUR] != _PNG_GREY_16 or channels not in (None, 1)):
            raise ShardError(
                f"{where} is a 16-bit PNG with several channels, of which Pillow would lose bits"
            )
        self.dtype = np.dtype(np.uint16 if deep else np.uint8)
        self.shape = (height, width, channels or own)
        if own == 1 and not channels:
            self.shape = (height, width)
        self.bgr = bgr and (channels or own) >= 3
        self.codec = "png" if is_png else "jpeg"
        if self.bgr:
            self.codec += "_bgr"

    def pixels(self) -> np.ndarray:
        return _decoded(self.data, self.shape, self.bgr).astype(self.dtype, copy=False)

    def fingerprint(self) -> bytes:
        return self.data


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
    planes = array
    if not axis:
        planes = np.moveaxis(np.atleast_3d(array), 2, 0)
    if array.dtype == np.uint8 or (array.dtype.kind == "f" and len(planes) == 3):
        exact = planes if array.dtype == np.uint8 else planes.astype(np.float32)
        pictures = (Image.fromarray(one).resize((width, height), Image.Resampling.BILINEAR) for one in exact)
        planes = np.stack([np.asarray(picture, array.dtype) for picture in pictures])
    else:
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip((height, width), planes.shape[1:])
        )
        planes = planes[:, rows[:, None], columns]
    if not axis:
        planes = np.moveaxis(planes, 0, 2)
    return planes.reshape(field.shape)


def after_jpeg(field: Field, array: np.ndarray) -> np.ndarray:
    return _decoded(encode_image(array, field.quality, bgr=False), field.shape, bgr=False)


def _channels(shape: tuple[int, ...]) -> int:
    if len(shape) == 2:
        return 1
    return shape[0 if height_axis(shape) else 2]


def swapped(array: np.ndarray, axis: int = 2) -> np.ndarray:
    """A picture with red and blue exchanged."""
    return np.take(array, [2, 1, 0, 3][: array.shape[axis]], axis)


@contextmanager
def _opened(data: bytes | memoryview) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
    except Image.UnidentifiedImageError:
        raise UndecodableError("its header is that of neither") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UndecodableError(error) from None


def _decoded(data: bytes | memoryview, shape: tuple[int, ...], bgr: bool) -> np.ndarray:
    axis = height_axis(shape)
    mode = _MODES[_channels(shape)]
    with _opened(data) as image:
        if image.size[::-1] != shape[axis : axis + 2]:
            raise ValueError(f"a picture of {image.height}x{image.width} is in a field of shape {shape}")
        array = np.asarray(image if image.mode in (mode, "I", "I;16") else image.convert(mode))
    if bgr:
        array = swapped(array)
    if axis:
        return np.moveaxis(np.atleast_3d(array), 2, 0)
    return array.reshape(shape)


def encode_image(array: np.ndarray, quality: int | None, bgr: bool) -> bytes:
    """A JPEG of this quality, or without one a PNG, which loses nothing."""
    array = np.moveaxis(array, 0, 2) if height_axis(array.shape) else np.atleast_3d(array)
    if array.shape[2] == 1:
        array = array[..., 0]
    elif bgr:
        array = swapped(array)
    image = Image.fromarray(array)
    file = io.BytesIO()
    if quality is None:
        image.save(file, "PNG")
    else:
        image.save(file, "JPEG", quality=quality, optimize=True)
    return file.getvalue()


class ImageEncoder(Encoder):
    def __init__(self, field: Field, profile: str, bgr: bool) -> None:
        self._field = field
        self._bgr = bgr
        self._pictures: list[bytes] = []

    @property
    def held_bytes(self) -> int:
        return sum(map(len, self._pictures))

    def add(self, value: Value) -> None:
        quality = self._field.quality
        if isinstance(value, StoredImage) and quality is None and value.bgr == self._bgr:
            self._pictures.append(value.data)
        else:
            self._pictures.append(encode_image(np.asarray(value), quality, self._bgr))

    def finish(self) -> Member:
        pictures = self._pictures
        self._pictures = []
        file = io.BytesIO()
        data = np.frombuffer(b"".join(pictures), np.uint8)
        ends = np.cumsum([len(picture) for picture in pictures], dtype="<u4")
        np.savez(file, data=data, ends=ends, shape=np.array(self._field.shape, "<u4"))
        content = file.getvalue()
        return Member([content], chunk_rows(zip(repeat(1), pictures), content.index(pictures[0])))


class ImageDecoder(Decoder):
    def __init__(self, field: Field, bgr: bool) -> None:
        super().__init__(field)
        self._bgr = bgr
        grey = _channels(field.shape) == 1
        self._order = "BGR" if bgr else "RGB"
        colours = "YCbCr"
        if grey:
            self._order = "GRAY"
            colours = "Gray"
        self._ordinary = None  # the header of a JPEG that can be decoded straight into a slot
        if fits_jpeg(field) and not height_axis(field.shape):
            self._ordinary = (*field.shape[:2], colours)

    def decode(self, data: memoryview | None, pieces: list[Piece], slots: Slots) -> None:
        assert data is not None
        shape = self.field.shape
        for begin, end, _, _, _, slot, repeats in pieces:
            slot -= slots.first
            frame = slots.scratch(self.field, 1)[0] if slots.steps else slots.frames[slot]
            if not self._straight_into(frame, data[begin:end]):
                try:
                    slots.put(slot, _decoded(data[begin:end], shape, self._bgr))
                except UndecodableError as error:
                    error.slot = slots.first + slot
                    raise
            elif slots.steps:
                slots.put(slot, frame)
            if repeats:
                slots.frames[slot + 1 : slot + 1 + repeats] = slots.frames[slot]

    def _straight_into(self, frame: np.ndarray, data: memoryview) -> bool:
        """Decode an ordinary JPEG without Pillow's copies. Both use libjpeg-turbo, so pixels are equal."""
        if self._ordinary and data[:3] == _JPEG:
            with suppress(ValueError):  # Pillow takes what is unusual, and says what is wrong
                if simplejpeg.decode_jpeg_header(data)[:3] == self._ordinary:
                    simplejpeg.decode_jpeg(data, self._order, buffer=frame)
                    return True
        return False


def _decode_member(content: bytes, bgr: bool) -> np.ndarray:
    with np.load(io.BytesIO(content)) as member:
        pictures = np.split(member["data"], member["ends"][:-1])
        shape = tuple(member["shape"].tolist())
    frames = np.stack([_decoded(picture.data, shape, bgr) for picture in pictures])
    if frames.dtype == np.uint8:  # older Pillows widen to int32
        return frames
    return frames.astype(np.uint16)


def codec(suffix: str, bgr: bool = False) -> Codec:
    encoder = partial(ImageEncoder, bgr=bgr)
    decoder = partial(ImageDecoder, bgr=bgr)
    return Codec(suffix, encoder, decoder, partial(_decode_member, bgr=bgr))
