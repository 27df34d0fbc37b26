"""Frames to tensors: transform and pad. A single window is a batch of one, so there is one path."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.batching.blueprint import Blueprint
from playshards.pipeline.batching.buffers import stacked_strides
from playshards.pipeline.batching.processing import image_tensor, joined_state
from playshards.pipeline.batching.workbench import Workbench
from playshards.pipeline.threads import Task, run_alone
from playshards.pipeline.transforms.base import Randomness, on_window, runs_on_batches
from playshards.pipeline.transforms.keys import action_keys, standing_still
from playshards.pipeline.windows.offsets import Positions, Windows
from playshards.pipeline.windows.outputs import Output

Batch = dict[str, Any]

# torch cannot assign to tensors of these dtypes, and its older versions do not have them.
_SIGNED = {"torch.uint16": torch.int16, "torch.uint32": torch.int32, "torch.uint64": torch.int64}


class Assembly:
    """`frames` are NumPy arrays, but those of the blueprint's `device_fields` may be on the device already.

    A camera that has no frames here is left out of the batch: a mixture puts those together itself.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        windows: Windows,
        positions: Sequence[Positions],
        frames: Mapping[Output, Any],
        bench: Workbench,
    ) -> None:
        self._blueprint, self._outputs, self._bench = blueprint, blueprint.spec.outputs, bench
        self._windows, self._positions, self._arrays = windows, positions, frames

    def batch(self, labels: Mapping[str, np.ndarray]) -> Batch:
        """`labels` has a further value for each window."""
        blueprint, outputs = self._blueprint, self._outputs
        batch: Batch = {"robot_obs": self._state()}
        for group, images in outputs.images.items():
            batch[group] = {o.name: self._image(o, group) for o in images if o in self._arrays}
        if outputs.actions:
            batch["actions"] = self._actions()
        if outputs.extra:
            batch["extra"] = {output.field: self._extra(output) for output in outputs.extra}
        batch["state_info"] = {
            o.field: self._padded(self._moved(self._arrays[o]), o) for o in outputs.state_info
        }
        batch["lang"] = self._language()
        for name, values in {**blueprint.labels.of(self._windows), **labels}.items():
            batch[name] = values if isinstance(values, list) else self._moved(values)
        if blueprint.offsets is not None:
            masks = {name: self._positions[output.layout] for name, output in outputs.by_mask_name().items()}
            batch["mask"] = {
                name: self._moved(at.real.reshape(-1, *at.shape).copy()) for name, at in masks.items()
            }
        return batch

    def _moved(self, array: np.ndarray) -> torch.Tensor:
        return self._bench.device.move(torch.from_numpy(array))

    def _image(self, output: Output, group: str) -> torch.Tensor:
        span = self._blueprint.pixel_ranges.get(output.field)
        frames = image_tensor(torch.as_tensor(self._arrays[output]), 2, depth=group == "depth_obs", span=span)
        transform, at = self._blueprint.transform(output, group), self._positions[output.layout]
        return self._padded(self._transformed(frames, transform, output.name, at, large=True), output)

    def _extra(self, output: Output) -> torch.Tensor:
        frames, at = torch.from_numpy(self._arrays[output]), self._positions[output.layout]
        transform = self._blueprint.transform(output, "extra")
        return self._padded(self._transformed(frames, transform, output.field, at), output)

    def _state(self) -> torch.Tensor:
        outputs = self._outputs.state
        if not outputs:
            return self._moved(np.empty((len(self._windows.idx), 0), np.float32))
        at = self._positions[outputs[0].layout]
        vectors = [self._floats(output) for output in outputs]
        raw = [self._moved(vector) for vector in vectors]
        transformed = [
            plain
            if (transform := self._blueprint.transform(output, "state_obs")) is None
            else self._transformed(torch.from_numpy(vector), transform, output.field, at)
            for output, vector, plain in zip(outputs, vectors, raw)
        ]
        return self._padded(joined_state(raw, transformed, self._blueprint.proprio_state), outputs[0])

    def _floats(self, output: Output) -> np.ndarray:
        array = self._arrays[output]
        return array.reshape(*array.shape[:2], array[0, 0].size).astype(np.float32)

    def _actions(self) -> torch.Tensor:
        output, fields = self._outputs.actions[0], self._outputs.names["actions"]
        at, transforms = self._positions[output.layout], self._blueprint.transforms
        stored, keys = self._stored_actions.astype(np.float32), action_keys(transforms, fields)
        stored = stored.reshape(*stored.shape[:2], stored[0, 0].size)
        if not keys:
            if self._blueprint.relative_actions:
                stored[..., :-1][~at.real] = 0  # the last column is the gripper, which holds
            return self._padded(self._moved(stored), output)
        actions = torch.from_numpy(stored)
        for key in keys:
            if key == "actions" and not runs_on_batches(transforms[key]):
                actions = self._each_window(self._action_pair, transforms[key], key, at).float()
            else:
                given = actions if runs_on_batches(transforms[key]) else actions.cpu()
                actions = self._transformed(given, transforms[key], key, at)
        actions = self._bench.device.move(actions)
        if self._blueprint.relative_actions and not at.real.all():
            real = self._moved(at.real[:, : actions.shape[1]].copy())
            real = real.view(*real.shape, *[1] * (actions.ndim - 2))
            still = standing_still(transforms, fields, actions.shape[-1]).to(actions)
            actions[..., :-1] = torch.where(real, actions, still)[..., :-1]
        return self._padded(actions, output)

    def _action_pair(self, window: int, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """What CALVIN gives a transform under "actions": the actions and the robot's pose, as stored."""
        pose = [self._arrays[o] for o in self._outputs.actions[len(self._outputs.names["actions"]) :]]
        return self._stored_actions[window, frames], pose[0][window, frames] if pose else None

    @cached_property
    def _stored_actions(self) -> np.ndarray:
        parts = [self._arrays[o] for o in self._outputs.actions[: len(self._outputs.names["actions"])]]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2)

    def _language(self) -> torch.Tensor:
        embeddings = self._blueprint.labels.embeddings(self._windows)
        transform = self._blueprint.transforms.get("language") if self._blueprint.labels.annotations else None
        if transform is None:
            return self._moved(embeddings)
        elements = np.broadcast_to(np.arange(embeddings.shape[1]), embeddings.shape[:2])
        randomness = Randomness(self._windows.keys, elements).branch(draws.label("language"))
        vectors = [
            on_window(transform, x, randomness.window(n)) for n, x in enumerate(torch.from_numpy(embeddings))
        ]
        return self._bench.device.move(torch.stack([torch.as_tensor(vector) for vector in vectors]))

    def _transformed(
        self, frames: torch.Tensor, transform: Any, name: str, at: Positions, large: bool = False
    ) -> torch.Tensor:
        """Host frames to transformed frames on the device. Ours run there, and users' callables before."""
        device = self._bench.device
        if transform is None:
            return device.move(frames)
        if not runs_on_batches(transform):
            return device.move(
                self._each_window(lambda n, chosen: _taken(frames[n], chosen), transform, name, at, large)
            )
        randomness = Randomness(self._windows.keys, at.offsets).branch(draws.label(name))
        if not (large and device.is_cpu):
            return transform.on_batch(device.move(frames), randomness)
        # A window's temporaries stay in the cache and in the allocator; a batch's would be fresh memory.
        return self._stacked(
            lambda n: transform.on_batch(frames[n : n + 1], randomness.window(n))[0], run_alone
        )

    def _each_window(
        self,
        inputs: Callable[[int, np.ndarray], Any],
        transform: Any,
        name: str,
        at: Positions,
        large: bool = False,
    ) -> torch.Tensor:
        """Give a callable each window's frames once, in time order, and lay its results out again."""
        keys = draws.mix(self._windows.keys, draws.label(name))

        def run(window: int) -> torch.Tensor:
            first, inverse = at.distinct(window)
            randomness = Randomness(keys[window : window + 1], at.offsets[window, first][None])
            result = torch.as_tensor(on_window(transform, inputs(window, first), randomness))
            if len(result) != len(first):  # as in CALVIN, a result of another length gets the same padding
                if self._blueprint.offsets:
                    raise ValueError(f"with offsets, the transform of {name} must keep the number of frames")
                inverse = np.minimum(np.arange(len(result) + len(inverse) - len(first)), len(result) - 1)
            return _taken(result, inverse)

        return self._stacked(run, self._bench.run) if large else torch.stack(list(map(run, range(len(keys)))))

    def _stacked(
        self, make: Callable[[int], torch.Tensor], run: Callable[[Sequence[Task]], None]
    ) -> torch.Tensor:
        """The windows that `make` gives, in a reused buffer."""
        count, first = len(self._windows.idx), make(0)
        if count == 1:
            return first[None]
        memory = self._bench.allocate((count, first.numel() * first.element_size()), np.uint8)
        out = (
            torch.from_numpy(memory)
            .view(first.dtype)
            .as_strided((count, *first.shape), stacked_strides(first))
        )

        def place(number: int) -> None:
            window = make(number) if number else first
            if window.shape != first.shape:
                raise ValueError(
                    f"a transform gave windows of {tuple(first.shape)} and {tuple(window.shape)}"
                )
            out[number] = window

        run([partial(place, number) for number in range(count)])
        return out

    def _padded(self, frames: torch.Tensor, output: Output) -> torch.Tensor:
        """Clamping has repeated the last frame. What remains is zeros, if asked for, and the shape."""
        at = self._positions[output.layout]
        if self._blueprint.pad_with == "zeros" and not at.real.all():
            padding = torch.from_numpy(~at.real).to(frames.device)
            frames.view(_SIGNED.get(str(frames.dtype), frames.dtype))[padding] = 0
        return frames if len(at.shape) == 1 else frames.reshape(len(frames), *at.shape, *frames.shape[2:])


def _taken(frames: torch.Tensor, index: np.ndarray) -> torch.Tensor:
    """A copy of `frames[index]`. A classic window takes two block copies; indexing goes by element."""
    count = int(index[-1]) + 1
    if not np.array_equal(index, np.minimum(np.arange(len(index)), count - 1)):
        return frames[index]
    taken = frames.new_empty_strided((len(index), *frames.shape[1:]), stacked_strides(frames[0]))
    taken[:count], taken[count:] = frames[:count], frames[count - 1]
    return taken
