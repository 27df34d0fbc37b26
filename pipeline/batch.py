"""Windows to tensors: read, transform, pad. A single window is a batch of one, so there is one path."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pipeline import draws
from pipeline.devices import Device, open_device
from pipeline.offsets import Positions, Windows
from pipeline.outputs import Output
from pipeline.processing import image_tensor, joined_state
from pipeline.transforms.base import Randomness, on_window, runs_on_batches
from shard_tools.reader import Fetcher, FrameRequest

if TYPE_CHECKING:
    from pipeline.dataset import WindowDataset

Batch = dict[str, Any]

_TASK_BYTES = 4 << 20  # decoded bytes per task: enough to hide the hand-over, few enough to share out evenly


@dataclass(frozen=True)
class Workbench:
    """The memory, threads and device that a batch is made with. The default is plain and serial."""

    allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.empty
    map: Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]] = map
    device: Device = field(default_factory=lambda: open_device(None))


PLAIN = Workbench()


class BatchRequest:
    """Making one starts any fetching."""

    def __init__(self, dataset: "WindowDataset", windows: Windows, fetcher: Fetcher | None = None) -> None:
        self._dataset, self._windows = dataset, windows
        outputs = dataset._outputs
        self._positions = [
            layout.positions(windows, dataset._bounds, dataset.pad) for layout in outputs.layouts
        ]
        self._requests = {
            output: dataset._source(output.field).request(self._positions[output.layout].rows, fetcher)
            for output in outputs.reads
        }
        self._arrays: dict[Output, np.ndarray] = {}
        self._bench = PLAIN

    def result(self, bench: Workbench = PLAIN, **extra: np.ndarray) -> Batch:
        """What default collation makes of these windows. `extra` adds one value per window."""
        self._bench = bench
        self._decode()
        dataset, outputs = self._dataset, self._dataset._outputs
        batch: Batch = {"robot_obs": self._state()}
        for group, images in outputs.images.items():
            batch[group] = {output.field: self._image(output, group == "depth_obs") for output in images}
        if outputs.actions:
            batch["actions"] = self._actions()
        batch["state_info"] = {
            o.field: self._padded(self._moved(self._arrays[o]), o) for o in outputs.state_info
        }
        batch["lang"] = self._language()
        for name, values in {**dataset._labels(self._windows), **extra}.items():
            batch[name] = values if isinstance(values, list) else self._moved(values)
        if dataset.offsets is not None:
            masks = {name: self._positions[output.layout] for name, output in outputs.by_mask_name().items()}
            batch["mask"] = {
                name: self._moved(at.real.reshape(-1, *at.shape).copy()) for name, at in masks.items()
            }
        return batch

    def _decode(self) -> None:
        tasks: list[Callable[[], None]] = []
        small = []
        for output, request in self._requests.items():
            stored = self._dataset.split.fields[output.field]
            if stored.low_dimensional or not isinstance(request, FrameRequest):
                small.append(output)
                continue
            out = self._arrays[output] = self._bench.allocate(request.shape, stored.dtype)
            step = max(1, _TASK_BYTES // max(1, out[0].nbytes))
            tasks += [
                partial(request.fill, out, n, min(n + step, len(out))) for n in range(0, len(out), step)
            ]
        running = self._bench.map(lambda task: task(), tasks)
        for output in small:
            self._arrays[output] = self._requests[output].result()
        for _ in running:
            pass

    def _moved(self, array: np.ndarray) -> torch.Tensor:
        return self._bench.device.move(torch.from_numpy(array))

    def _image(self, output: Output, depth: bool) -> torch.Tensor:
        frames = image_tensor(torch.from_numpy(self._arrays[output]), 2, depth=depth)
        transformed = self._transformed(frames, output.field, self._positions[output.layout], large=True)
        return self._padded(transformed, output)

    def _state(self) -> torch.Tensor:
        outputs = self._dataset._outputs.state
        if not outputs:
            return self._moved(np.empty((len(self._windows.idx), 0), np.float32))
        at, transforms = self._positions[outputs[0].layout], self._dataset.transforms
        vectors = [self._floats(output) for output in outputs]
        raw = [self._moved(vector) for vector in vectors]
        transformed = [
            self._transformed(torch.from_numpy(vector), output.field, at)
            if output.field in transforms
            else plain
            for output, vector, plain in zip(outputs, vectors, raw)
        ]
        return self._padded(joined_state(raw, transformed, self._dataset._proprio), outputs[0])

    def _floats(self, output: Output) -> np.ndarray:
        array = self._arrays[output]
        return array.reshape(*array.shape[:2], array[0, 0].size).astype(np.float32)

    def _actions(self) -> torch.Tensor:
        output, *pose = self._dataset._outputs.actions
        at = self._positions[output.layout]
        if "actions" in self._dataset.transforms:
            stored, robot_obs = self._arrays[output], self._arrays[pose[0]] if pose else None

            def pair(window: int, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
                return stored[window, frames], None if robot_obs is None else robot_obs[window, frames]

            actions = self._each_window(pair, "actions", at).float().numpy()
        else:
            actions = self._floats(output)
        if self._dataset.relative_actions:
            actions[..., :-1][~at.real[:, : actions.shape[1]]] = (
                0  # the last column is the gripper, which holds
            )
        return self._padded(self._moved(actions), output)

    def _language(self) -> torch.Tensor:
        embeddings = self._dataset._embeddings(self._windows)
        transform = self._dataset.transforms.get("language") if self._dataset.with_lang else None
        if transform is None:
            return self._moved(embeddings)
        elements = np.broadcast_to(np.arange(embeddings.shape[1]), embeddings.shape[:2])
        randomness = Randomness(self._windows.keys, elements).branch(draws.label("language"))
        vectors = [
            on_window(transform, x, randomness.window(n)) for n, x in enumerate(torch.from_numpy(embeddings))
        ]
        return self._bench.device.move(torch.stack([torch.as_tensor(vector) for vector in vectors]))

    def _transformed(
        self, frames: torch.Tensor, name: str, at: Positions, large: bool = False
    ) -> torch.Tensor:
        """Host frames to transformed frames on the device. Ours run there, and users' callables before."""
        transform: Any = self._dataset.transforms.get(name)
        device = self._bench.device
        if transform is None:
            return device.move(frames)
        if not runs_on_batches(transform):
            return device.move(self._each_window(lambda n, chosen: frames[n, chosen], name, at, large))
        randomness = Randomness(self._windows.keys, at.offsets).branch(draws.label(name))
        if not (large and device.is_cpu):
            return transform.on_batch(device.move(frames), randomness)
        # A window's temporaries stay in the cache and in the allocator; a batch's would be fresh memory.
        each = (transform.on_batch(frames[n : n + 1], randomness.window(n))[0] for n in range(len(frames)))
        return self._stacked(each, large)

    def _each_window(
        self, inputs: Callable[[int, np.ndarray], Any], name: str, at: Positions, large: bool = False
    ) -> torch.Tensor:
        """Give a callable each window's frames once, in time order, and lay its results out again."""
        transform = self._dataset.transforms[name]
        keys = draws.mix(self._windows.keys, draws.label(name))

        def run(window: int) -> torch.Tensor:
            first, inverse = at.distinct(window)
            randomness = Randomness(keys[window : window + 1], at.offsets[window, first][None])
            result = torch.as_tensor(on_window(transform, inputs(window, first), randomness))
            if len(result) != len(first):  # as in CALVIN, a result of another length gets the same padding
                if self._dataset.offsets:
                    raise ValueError(f"with offsets, the transform of {name} must keep the number of frames")
                inverse = np.minimum(np.arange(len(result) + len(inverse) - len(first)), len(result) - 1)
            return result[inverse]

        return self._stacked(self._bench.map(run, range(len(keys))), large)

    def _stacked(self, windows: Iterator[torch.Tensor], large: bool) -> torch.Tensor:
        count = len(self._windows.idx)
        if count == 1:
            return next(windows)[None]
        if not large:
            return torch.stack(list(windows))
        first = next(windows)
        # The same memory order as the windows, so that each copy is a plain one.
        strides = (first.numel(), *torch.empty_like(first, device="meta").stride())
        memory = torch.from_numpy(
            self._bench.allocate((count, first.numel() * first.element_size()), np.uint8)
        )
        out = memory.view(first.dtype).as_strided((count, *first.shape), strides)
        out[0] = first
        for number, window in enumerate(windows, 1):
            if window.shape != first.shape:
                raise ValueError(
                    f"a transform gave windows of {tuple(first.shape)} and of {tuple(window.shape)}"
                )
            out[number] = window
        return out

    def _padded(self, frames: torch.Tensor, output: Output) -> torch.Tensor:
        """Clamping has repeated the last frame. What remains is zeros, if asked for, and the shape."""
        at = self._positions[output.layout]
        if self._dataset.pad_with == "zeros" and not at.real.all():
            frames[self._moved(~at.real)] = 0
        return frames if len(at.shape) == 1 else frames.reshape(len(frames), *at.shape, *frames.shape[2:])


def only_window(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch of one as a window: one value per window becomes a Python scalar, as CALVIN's `idx` is."""

    def unbatched(value: Any) -> Any:
        return (
            {name: unbatched(item) for name, item in value.items()} if isinstance(value, dict) else value[0]
        )

    return {
        name: value.item()
        if isinstance(value, torch.Tensor) and value.ndim == 1 and name != "lang"
        else unbatched(value)
        for name, value in batch.items()
    }
