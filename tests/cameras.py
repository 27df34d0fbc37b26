"""Small pictures and videos, written by their formats' own libraries, and shards made of them."""

import io

import numpy as np
from PIL import Image

from playshards.shard_tools.codecs.choices import stored_fields
from playshards.shard_tools.conversion.shard_file import ShardFile
from playshards.shard_tools.fields import fields_of
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import shard_name
from shard_tools import Split


def moving_scene(frames, height=64, width=80):
    """A colourful texture that drifts, so that every frame differs and codecs have motion to predict."""
    coarse = np.random.default_rng(0).integers(256, size=(height // 4, (width + frames) // 4 + 1, 3))
    texture = np.asarray(Image.fromarray(coarse.astype(np.uint8)).resize((width + frames, height)))
    return np.stack([texture[:, start : start + width] for start in range(frames)])


def picture(array, kind, **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind, **options)
    return file.getvalue()


def write_video(path, frames, encoder="libx264", options=None, pix_fmt="yuv420p", shift=0, **settings):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream(encoder, 30, options or {})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pix_fmt
        stream.codec_context.thread_count = 1
        for key, value in settings.items():
            setattr(stream.codec_context, key, value)
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), "rgb24")
            frame.pts = number + shift
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def plain_decode(file):
    import av

    with av.open(file if hasattr(file, "read") else str(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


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
        "episodes": np.array([[0, len(frames) - 1]]), "split": "training", "profile": "fast",
        "language_only": False, "scenes": {}, "annotations": {}, "side_files": [], "left_out": [], **entries,
    }  # fmt: skip
    return publish(folder, contents.manifest(files, **entries), files)


def publish(folder, manifest, files):
    (folder / "tables").mkdir(exist_ok=True)
    for file, content in files.items():
        (folder / file.name).write_bytes(content)
    (folder / "manifest.json").write_bytes(manifest.to_bytes())
    return Split(folder)
