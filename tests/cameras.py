"""Small pictures and videos, written by their formats' own libraries, and shards made of them."""

import io

import numpy as np
from PIL import Image

from playshards import Split
from playshards.shard_tools.codecs.table import stored_fields
from playshards.shard_tools.fields import fields_of
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import shard_name
from playshards.shard_tools.writing.shard_file import ShardFile


def moving_scene(frames, height=64, width=80):
    """A colourful texture that drifts, so that every frame differs and codecs have motion to predict."""
    coarse = np.random.default_rng(0).integers(256, size=(height // 4, (width + frames) // 4 + 1, 3))
    texture = np.asarray(Image.fromarray(coarse.astype(np.uint8)).resize((width + frames, height)))
    return np.stack([texture[:, start : start + width] for start in range(frames)])


def picture(array, kind, **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind, **options)
    return file.getvalue()


def write_video(
    path, frames, encoder="libx264", options=None, pix_fmt="yuv420p", shift=0, rate=30, **settings
):
    import av

    given = "rgb24" if frames.ndim == 4 else pix_fmt if pix_fmt.startswith("gray") else "gray16le"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(encoder, rate, options or {})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pix_fmt
        stream.codec_context.thread_count = 1
        for key, value in settings.items():
            setattr(stream.codec_context, key, value)
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), given)
            frame.pts = number + shift
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def plain_decode(file):
    import av

    with av.open(file if hasattr(file, "read") else str(file)) as container:
        return np.stack([rgb(frame) for frame in container.decode(video=0)])


def rgb(frame):
    """PyAV before 17 must be told the frame's range, and heeds its matrix only if the target's differs."""
    import av

    if int(av.__version__.split(".")[0]) >= 17:
        return frame.to_ndarray(format="rgb24")
    return frame.to_ndarray(
        format="rgb24", dst_colorspace=7, src_color_range=frame.color_range, dst_color_range=2
    )


def numbered(count, first=0, size=(48, 64)):
    """Frames that spell their own numbers in 16 stripes."""
    bits = np.arange(first, first + count)[:, None] >> np.arange(16) & 1
    rows = np.repeat(20 + 210 * bits, size[1] // 16, axis=1).astype(np.uint8)
    return np.broadcast_to(rows[:, None, :, None], (count, *size, 3))


def spelt(frames):
    stripes = np.asarray(frames).reshape(len(frames), frames.shape[1], 16, -1).mean((1, 3))
    return ((stripes > 128) << np.arange(16)).sum(1).tolist()


def join_videos(path, parts, **options):
    """Packets end to end under the first part's header, as a stream copy leaves them."""
    import av

    with av.open(str(path), "w", options=options) as joined:
        seconds = 0
        for part in parts:
            with av.open(str(part)) as file:
                source = file.streams.video[0]
                stream = joined.streams.video[0] if seconds else joined.add_stream_from_template(source, True)
                packets, shift = [p for p in file.demux(source) if p.size], round(seconds / source.time_base)
                for packet in packets:
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    joined.mux(packet)
                seconds += len(packets) / 30
    return path


def write_split(folder, frames, *, clips=(), forced=(), shards=(), codec=None, resize=None, **entries):
    """Store frames as one episode, asking for new clips and starting new shards at the given frames."""
    folder.mkdir(parents=True)
    fields = stored_fields(fields_of(frames[0], "the first frame"), codec, resize)
    contents = Contents(fields)
    for number, ids in enumerate(np.split(np.arange(len(frames)), shards)):
        with (folder / shard_name(number)).open("wb") as file:
            shard = ShardFile(file, shard_name(number), fields, "fast")
            for frame_id in ids.tolist():
                if frame_id in clips or frame_id in forced:
                    shard.end_clip(force=frame_id in forced)
                shard.add(frame_id, frames[frame_id])
            contents.add(shard.finish())
    files = {}
    entries = {
        "episodes": np.array([[0, len(frames) - 1]]),
        "split": "training",
        "profile": "fast",
        "language_only": False,
        "scenes": {},
        "annotations": {},
        "side_files": [],
        "left_out": [],
        **entries,
    }
    return publish(folder, contents.manifest(files, **entries), files)


def publish(folder, manifest, files):
    (folder / "tables").mkdir(exist_ok=True)
    for file, content in files.items():
        (folder / file.name).write_bytes(content)
    (folder / "manifest.json").write_bytes(manifest.to_bytes())
    return Split(folder)
