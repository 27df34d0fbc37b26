"""JPEG, PNG and resizing: what is stored, what is read back, and what is refused."""

import io
import json
import tarfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from playshards import ShardError, decode_member
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.codecs.table import as_stored, stored_fields
from playshards.shard_tools.fields import Field
from tests.cameras import moving_scene, picture, write_split

SCENE = moving_scene(12, 24, 32)
DEPTH = SCENE[..., 0].astype(np.uint16) * 200
UINT8 = np.dtype(np.uint8)


def pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def store(folder, values, **options):
    options = {key: {"camera": value} for key, value in options.items()}
    return write_split(folder / "split", [{"camera": v} for v in values], clips=[5], shards=[9], **options)


def read_members(folder):
    with tarfile.open(folder / "split/shard-000000.tar") as tar:
        return np.concatenate([decode_member(m.name, tar.extractfile(m).read()) for m in tar])


@pytest.mark.parametrize(
    ("frames", "kind"),
    [
        (SCENE, "JPEG"),
        (SCENE[..., 0], "JPEG"),
        (SCENE, "PNG"),
        (np.concatenate([SCENE, SCENE[..., :1]], axis=3), "PNG"),
        (DEPTH, "PNG"),
    ],
    ids=["jpeg", "grey jpeg", "png", "png with alpha", "16-bit png"],
)
def test_pictures_are_kept_byte_for_byte_and_read_as_pillow_reads_them(tmp_path, frames, kind):
    files = [picture(frame, kind) for frame in frames]
    split = store(tmp_path, [StoredImage(data + bytes(9), "padded") for data in files])
    expected = frames if kind == "PNG" else np.stack([pillow(data) for data in files])
    rows = np.array([[3, 4, 5, 6, 6, 6], [11, 8, 9, 10, 0, 0]])
    found = split.reader("camera").request(rows).result()
    assert found.dtype == frames.dtype
    assert np.array_equal(found, expected[rows])
    assert np.array_equal(read_members(tmp_path), expected[:9])
    assert b"".join(files[:5]) in (tmp_path / "split/shard-000000.tar").read_bytes()
    assert split.fields["camera"].describe_codec() == f"source ({kind.lower()})"


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_what_opencv_wrote_comes_back_in_its_order(tmp_path, suffix):
    cv2 = pytest.importorskip("cv2", reason="needs the envs extra")
    files = [cv2.imencode(suffix, np.ascontiguousarray(frame))[1] for frame in SCENE]
    split = store(tmp_path, [StoredImage(data.tobytes(), "a", bgr=True) for data in files])
    expected = np.stack([cv2.imdecode(data, cv2.IMREAD_COLOR) for data in files])
    assert np.array_equal(split.read("camera", range(12)), expected)
    assert np.array_equal(read_members(tmp_path), expected[:9])


def test_declared_channels_and_palettes():
    grey = picture(SCENE[0, ..., 0], "PNG")
    assert np.array_equal(StoredImage(grey, "a", channels=1), SCENE[0, ..., :1])
    assert np.array_equal(StoredImage(grey, "a", channels=3), SCENE[0][..., [0, 0, 0]])
    file, palette = io.BytesIO(), Image.fromarray(SCENE[0]).quantize()
    palette.save(file, "PNG")
    assert np.array_equal(StoredImage(file.getvalue(), "a"), palette.convert("RGB"))


@pytest.mark.parametrize("bgr", [False, True])
def test_an_array_among_kept_jpegs_loses_nothing(tmp_path, bgr):
    split = store(tmp_path, [StoredImage(picture(SCENE[0], "JPEG"), "a", bgr=bgr), *SCENE[1:]])
    assert np.array_equal(split.read("camera", range(1, 12)), SCENE[1:])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.8])
def test_a_truncated_picture_is_named(kind, kept):
    data = picture(SCENE[0], kind)
    with pytest.raises(ShardError, match="frame 7 is not a whole JPEG or PNG"):
        StoredImage(data[: int(kept * len(data))], "frame 7")


def test_16_bit_colour_is_refused_rather_than_cut_to_8_bits():
    cv2 = pytest.importorskip("cv2", reason="needs the envs extra")
    with pytest.raises(ShardError, match="16-bit PNG"):
        StoredImage(cv2.imencode(".png", SCENE[0].astype(np.uint16))[1].tobytes(), "a")


@pytest.mark.parametrize(
    "layout",
    [lambda x: x, lambda x: np.moveaxis(x, 3, 1), lambda x: x[..., 0], lambda x: x[..., :1]],
    ids=["colour", "channels first", "grey", "one channel"],
)
def test_jpeg_is_pillows_at_the_quality_asked_for_and_is_recorded(tmp_path, layout):
    frames = layout(SCENE)
    split = store(tmp_path, frames, codec="jpeg:70")
    pictures = SCENE if frames[0].size == SCENE[0].size else SCENE[..., 0]
    expected = np.stack([pillow(picture(frame, "JPEG", quality=70)) for frame in pictures])
    expected = layout(expected if expected.ndim == 4 else expected[..., None])
    assert np.array_equal(split.read("camera", range(12)), expected)
    assert np.array_equal(read_members(tmp_path), expected[:9])
    assert np.array_equal(as_stored(split.fields["camera"], frames[3]), expected[3])
    manifest = json.loads((tmp_path / "split/manifest.json").read_text())
    assert manifest["fields"][0].items() >= {"codec": "jpeg", "quality": 70}.items()


@pytest.mark.parametrize("first", [False, True], ids=["channels last", "channels first"])
def test_colour_is_resized_as_pillow_does_and_then_kept_exactly(tmp_path, first):
    expected = np.stack([Image.fromarray(f).resize((14, 10), Image.Resampling.BILINEAR) for f in SCENE])
    frames, expected = (np.moveaxis(x, 3, 1) if first else x for x in (SCENE, expected))
    split = store(tmp_path, frames, resize="10x14")
    assert np.array_equal(split.read("camera", range(12)), expected)
    field = split.fields["camera"]
    assert (field.codec, field.lossy, field.resized_from) == ("lossless", True, frames.shape[1:])


def test_depth_is_resized_without_inventing_values(tmp_path):
    split = store(tmp_path, DEPTH, resize=(8, 16))
    assert np.array_equal(split.read("camera", range(12)), DEPTH[:, 1::3, 1::2])


def test_nothing_lossy_happens_unless_it_is_asked_for():
    fields = [Field("raw", UINT8, (24, 32, 3)), Field("kept", UINT8, (24, 32, 3), codec="video")]
    assert stored_fields(fields) == fields
    assert stored_fields(fields, {"kept": "source"}, {"kept": "24x32"}) == fields
    assert stored_fields(fields, resize={"kept": "12x16"})[1].codec == "lossless"
    assert stored_fields(fields, {"raw": "jpeg"})[0].describe_codec() == "jpeg:90 (lossy)"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"codec": {"raw": "webp"}}, ValueError, "must be lossless, source, jpeg"),
        ({"codec": {"raw": "jpeg:0"}}, ValueError, "from 1 to 100"),
        ({"codec": {"raw": "jpeg:101"}}, ValueError, "from 1 to 100"),
        ({"codec": "jpeg"}, ValueError, "must be a dict"),
        ({"codec": {"rwa": "jpeg"}}, ShardError, "'rwa'. It has: raw, kept"),
        ({"codec": {"raw": "source"}}, ShardError, "does not come as JPEG, PNG or video"),
        ({"codec": {"depth": "jpeg"}}, ShardError, "holds uint8 pictures"),
        ({"codec": {"kept": "source"}, "resize": {"kept": "8x8"}}, ShardError, "is to be resized"),
        ({"resize": {"raw": "224"}}, ValueError, "such as 224x224"),
        ({"resize": {"raw": (0, 5)}}, ValueError, "such as 224x224"),
        ({"resize": {"raw": "99999x99999"}}, ShardError, "above the limit"),
        ({"resize": {"state": "8x8"}}, ShardError, "not a picture"),
    ],
)
def test_bad_choices_are_refused_with_the_cause(options, error, message):
    fields = [
        Field("raw", UINT8, (24, 32, 3)),
        Field("kept", UINT8, (24, 32, 3), codec="jpeg"),
        Field("depth", np.dtype("f4"), (24, 32)),
        Field("state", UINT8, (7,)),
    ]
    with pytest.raises(error, match=message):
        stored_fields(fields, **options)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_picture_comes_out_as_opencv_reads_it(tmp_path, orientation):
    cv2 = pytest.importorskip("cv2", reason="needs the envs extra")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    files = [picture(frame, "JPEG", exif=exif) for frame in SCENE]
    split = store(tmp_path, [StoredImage(data, "a", bgr=True) for data in files])
    expected = [cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) for data in files]
    assert np.array_equal(split.read("camera", range(12)), expected)
    assert np.array_equal(StoredImage(files[0], "a", upright=False), pillow(files[0]))


@pytest.mark.parametrize("size", [(24, 32), (17, 23), (2, 3)])
def test_every_kind_of_jpeg_has_pillows_pixels(tmp_path, size):
    frame = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    files = [picture(frame, "JPEG", subsampling=n, progressive=bool(n % 2)) for n in (0, 1, 2)]
    for mode in ("L", "CMYK"):
        Image.fromarray(frame).convert(mode).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    files.append(files[2][:-2] + b"stray" + files[2][-2:])
    split = store(tmp_path, [StoredImage(data, "a", channels=3) for data in files])
    expected = [np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in files]
    assert np.array_equal(split.read("camera", range(6)), expected)


def test_stored_pictures_are_handed_over_as_their_files(tmp_path):
    files = [picture(frame, "JPEG") for frame in SCENE]
    split = store(tmp_path, [StoredImage(data, "a", bgr=True) for data in files])
    stored = list(split.stored("camera", ids := [3, 4, 4, 5, 11, 0]))
    assert [(each.data, each.codec) for each in stored] == [(files[n], "jpeg_bgr") for n in ids]
