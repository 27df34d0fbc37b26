"""Writes rlds/ with TensorFlow Datasets 4.9, and rlds.npz with what that library reads back.

Run it in this folder, in an environment that has tensorflow and tensorflow-datasets.
"""

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets import features

RANDOM = np.random.default_rng(0)


def noise(shape, dtype=np.uint8):
    return RANDOM.integers(0, np.iinfo(dtype).max, shape).astype(dtype)


def step(number):
    """Each feature's declaration, and its value."""
    return {
        "observation": {
            "image": (features.Image(shape=(8, 12, 3), encoding_format="jpeg"), noise((8, 12, 3))),
            "png": (features.Image(shape=(4, 6, 3), encoding_format="png"), noise((4, 6, 3))),
            "any_size": (features.Image(), noise((5, 7, 3))),
            "grey": (features.Image(shape=(4, 6, 1)), noise((4, 6, 1))),
            "depth16": (features.Image(shape=(4, 6, 1), dtype=np.uint16), noise((4, 6, 1), np.uint16)),
            "depth32": (features.Image(shape=(4, 6, 1), dtype=np.float32), RANDOM.random((4, 6, 1), "f4")),
            "raw": (features.Tensor(shape=(2, 3), dtype=np.float64, encoding="bytes"), RANDOM.random((2, 3))),
            "packed": (features.Tensor(shape=(4,), dtype=np.int16, encoding="zlib"), noise(4, np.int16)),
            "state": (features.Tensor(shape=(3,), dtype=np.float64), RANDOM.random(3)),
            "mask": (features.Tensor(shape=(2, 2), dtype=np.uint8), noise((2, 2))),
            "natural_language_instruction": (features.Text(), "öffne" if number < 2 else "close"),
        },
        "action": (features.Tensor(shape=(2,), dtype=np.float32), RANDOM.random(2, "f4")),
        "label": (features.ClassLabel(num_classes=2), number % 2),
        "large": (features.Tensor(shape=(3,), dtype=np.int64), np.array([-1 - number, 2**62, -(2**63)])),
        "unsigned": (np.uint64, np.uint64(2**64 - 1 - number)),
        "is_first": (np.bool_, number == 0),
        "remark": (features.Text(), str(number)),
        "operator": (features.Text(), "left seat"),
    }


def about(number):
    return {
        "file_path": (features.Text(), f"runs/{number}"),
        "goal": (features.Tensor(shape=(2,), dtype=np.float32), np.array([number, 0.5], "f4")),
        "goal_image": (features.Image(shape=(4, 6, 3)), noise((4, 6, 3))),
        "success": (np.bool_, number == 1),
        "tags": (features.Sequence(features.Text()), ["new", "slow"][:number]),
    }


def side(pairs, which):
    return {key: side(pair, which) if isinstance(pair, dict) else pair[which] for key, pair in pairs.items()}


class Toy(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        declared = {"steps": features.Dataset(side(step(0), 0)), "episode_metadata": side(about(0), 0)}
        return tfds.core.DatasetInfo(
            builder=self, features=features.FeaturesDict(declared), disable_shuffling=True
        )

    def _split_generators(self, _):
        return {"train": self._generate_examples(4), "test": self._generate_examples(2)}

    def _generate_examples(self, count):
        for number in range(count):
            steps = [side(step(place), 1) for place in range(4 + number)]
            yield number, {"steps": steps, "episode_metadata": side(about(number), 1)}


setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)  # noqa: B010
builder = Toy(data_dir="rlds")
builder.download_and_prepare(
    download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
)
# By default TensorFlow decodes JPEG with a faster, rougher transform than other libraries do.
accurate = tfds.decode.make_decoder()(
    lambda data, _: tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE")
)
decoders = {"steps": {"observation": {"image": accurate()}}}
read = {}
for split in builder.info.splits:
    episodes = builder.as_dataset(
        split=split, decoders=decoders, read_config=tfds.ReadConfig(interleave_cycle_length=1)
    )
    for episode in tfds.as_numpy(episodes):
        for found in episode["steps"]:
            found |= {f"observation/{name}": value for name, value in found.pop("observation").items()}
            for name, value in found.items():
                if not isinstance(value, bytes):
                    read.setdefault(f"{split}/{name}", []).append(value)
np.savez_compressed("rlds.npz", **read)
