"""A batch's assembly: plan its reads, carry them out, then transform and pad the frames.

A single window is a batch of one, so there is one path.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.batching.processing import PixelRange, image_tensor, joined_state
from playshards.pipeline.buffers import stacked_strides
from playshards.pipeline.devices import PLAIN, Workspace
from playshards.pipeline.reading.decoded_cache import CachedSource, DecodedCache
from playshards.pipeline.reading.frames import (
    Frames,
    FrameSource,
    Resized,
    ShardFrames,
    fetching_threads,
    filling,
    is_on_device,
)
from playshards.pipeline.threads import NO_THREADS, Task
from playshards.pipeline.transforms.actions import standing_still
from playshards.pipeline.transforms.base import (
    WindowContext,
    action_keys,
    extra_key,
    on_images,
    on_window,
    runs_on_batches,
    transform_for,
)
from playshards.pipeline.transforms.geometry import split_fixed
from playshards.pipeline.windows.offsets import Positions, Windows
from playshards.pipeline.windows.outputs import Output
from playshards.pipeline.windows.spec import Labels, WindowSpec
from playshards.shard_tools.format.field_roles import has_channels_first

Batch = dict[str, Any]

# torch cannot assign to tensors of these dtypes, and its older versions do not have them.
_SIGNED = {"torch.uint16": torch.int16, "torch.uint32": torch.int32, "torch.uint64": torch.int64}
_GROUP_BYTES = 20 << 20


@dataclass(frozen=True)
class BatchSpec:
    """All that a dataset hands to the code that makes its batches."""

    spec: WindowSpec
    stored: ShardFrames
    labels: Labels
    transforms: Mapping[str, Any]
    proprio_state: Mapping[str, Any]
    relative_actions: bool
    pad_with: str
    offsets: Mapping[str, Any] | None
    pixel_ranges: Mapping[str, PixelRange]

    def resizing_early(self, stored: ShardFrames, enlarging: bool = False) -> "BatchSpec":
        """The same windows from these frames, with the cameras' fixed steps run where frames are decoded."""
        steps, rest = {}, {}
        for output, group in self.cameras().items() if self.transforms else ():
            field = stored.fields[output.field]
            as_decoded = (
                field.dtype == np.uint8 and len(field.shape) == 3 and not has_channels_first(field.shape)
            )
            if group == "rgb_obs" and as_decoded:
                fixed, later = split_fixed(self.transform(output, group))
                size = fixed.size(*field.shape[:2]) if fixed else field.shape[:2]
                shape = (*size, field.shape[2])
                smaller = math.prod(shape) < field.frame_bytes
                if shape != field.shape and (smaller or enlarging) and not has_channels_first(shape):
                    steps[field.name], rest[field.name] = Resized(shape, fixed), later
        return replace(self, stored=stored.resized(steps), transforms={**self.transforms, **rest})

    def transform(self, output: Output, group: str) -> Callable[[Any], Any] | None:
        if not self.transforms:
            return None
        if group == "extra":
            return self.transforms.get(extra_key(self.transforms, output.field, self.spec.outputs.names))
        return transform_for(self.transforms, output.name, group)

    def window_bytes(self) -> int:
        """The size of a padded window's frames, before any transform."""
        layouts, reads = self.spec.outputs.layouts, self.spec.outputs.reads
        return sum(len(layouts[o.layout].entries) * self.stored.fields[o.field].frame_bytes for o in reads)

    def windows_at_once(self) -> int:
        """How many single windows to make together, as views of one small batch."""
        return max(1, min(32, _GROUP_BYTES // max(1, self.window_bytes()))) if self.spec.pad else 1

    def cameras(self) -> dict[Output, str]:
        """The group of each image whose field serves nothing else."""
        outputs = self.spec.outputs
        images = [(output, group) for group, found in outputs.images.items() for output in found]
        uses = [output.field for output, _ in images] + [output.field for output in outputs.vectors]
        return {
            output: group
            for output, group in images
            if uses.count(output.field) == 1
            and not output.alias
            and not self.stored.fields[output.field].low_dimensional
        }

    def device_fields(self) -> set[str]:
        """The fields whose frames may arrive on the device. A user's own callable gets them on the host."""
        transforms = {output.field: self.transform(output, group) for output, group in self.cameras().items()}
        return {name for name, step in transforms.items() if step is None or runs_on_batches(step)}

    def untouched_cameras(self) -> list[Output]:
        """The colour images whose stored bytes are the batch's, with only their axes reordered."""
        return [
            output
            for output, group in self.cameras().items()
            if group == "rgb_obs"
            and self.stored.fields[output.field].dtype == np.uint8
            and self.transform(output, group) is None
            and self.pad_with == "repeat"
            and len(self.spec.outputs.layouts[output.layout].shape) == 1
        ]


class BatchRequest:
    """The reads for some windows, planned together. Making one starts any fetching."""

    def __init__(
        self, batch_spec: BatchSpec, windows: Windows, frames: Frames, is_repeat: np.ndarray | None = None
    ) -> None:
        self._batch_spec, self._windows = batch_spec, windows
        self.is_repeat = np.empty(0, bool) if is_repeat is None else is_repeat
        self._positions = batch_spec.spec.positions(windows)
        self.reads = {
            output: frames(output.field, self._positions[output.layout].rows)
            for output in batch_spec.spec.outputs.reads
        }
        self.large = sum(not batch_spec.stored.fields[output.field].low_dimensional for output in self.reads)

    def batch(self, span: slice, workspace: Workspace, without: Collection[Output] = ()) -> Batch:
        """What default collation makes of some of these windows, less the cameras in `without`."""
        positions = [positions[span] for positions in self._positions]
        frames: dict[Output, np.ndarray | torch.Tensor] = {}
        tasks: list[Task] = []
        for output, read in self.reads.items():
            stored = self._batch_spec.stored.fields[output.field]
            if output in without:
                continue
            if stored.low_dimensional:
                frames[output] = read.result(span)
            elif is_on_device(read):
                frames[output] = read.device_result(span, workspace)
            else:
                shape = (*positions[output.layout].rows.shape, *stored.shape)
                out = frames[output] = workspace.allocate(shape, stored.dtype)
                tasks += filling(read, out, span.start, workspace.threads.shares)
        workspace.threads.run(tasks)
        labels = {"is_repeat": self.is_repeat[span]} if len(self.is_repeat) else {}
        return Assembly(self._batch_spec, self._windows[span], positions, frames, workspace).batch(labels)


def read_now(
    batch_spec: BatchSpec, windows: Windows, workspace: Workspace = PLAIN, cache: DecodedCache | None = None
) -> Batch:
    """A batch outside any pass."""
    stored = batch_spec.stored
    with closing(fetching_threads([stored.split])) as fetching:
        source = CachedSource(stored, fetching, cache, NO_THREADS) if cache else FrameSource(stored, fetching)
        return BatchRequest(batch_spec, windows, source.request).batch(slice(0, len(windows.idx)), workspace)


class Assembly:
    """`frames` are NumPy arrays, but those of the batch_spec's `device_fields` may be on the device already.

    A camera that has no frames here is left out of the batch: a mixture puts those together itself.
    """

    def __init__(
        self,
        batch_spec: BatchSpec,
        windows: Windows,
        positions: Sequence[Positions],
        frames: Mapping[Output, Any],
        workspace: Workspace,
    ) -> None:
        self._batch_spec, self._outputs, self._workspace = batch_spec, batch_spec.spec.outputs, workspace
        self._windows, self._positions, self._arrays = windows, positions, frames

    def batch(self, labels: Mapping[str, np.ndarray]) -> Batch:
        """`labels` has a further value for each window."""
        batch_spec, outputs = self._batch_spec, self._outputs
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
        for name, values in {**batch_spec.labels.of(self._windows), **labels}.items():
            batch[name] = values if isinstance(values, list) else self._moved(values)
        if batch_spec.offsets is not None:
            masks = {name: self._positions[output.layout] for name, output in outputs.by_mask_name().items()}
            batch["mask"] = {
                name: self._moved(at.real.reshape(-1, *at.shape).copy()) for name, at in masks.items()
            }
        return batch

    def _moved(self, array: np.ndarray) -> torch.Tensor:
        return self._workspace.device.move(torch.from_numpy(array))

    def _image(self, output: Output, group: str) -> torch.Tensor:
        span = self._batch_spec.pixel_ranges.get(output.field)
        frames = image_tensor(torch.as_tensor(self._arrays[output]), 2, depth=group == "depth_obs", span=span)
        transform, at = self._batch_spec.transform(output, group), self._positions[output.layout]
        return self._padded(self._transformed(frames, transform, output.name, at, large=True), output)

    def _extra(self, output: Output) -> torch.Tensor:
        frames, at = torch.from_numpy(self._arrays[output]), self._positions[output.layout]
        transform = self._batch_spec.transform(output, "extra")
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
            if (transform := self._batch_spec.transform(output, "state_obs")) is None
            else self._transformed(torch.from_numpy(vector), transform, output.field, at)
            for output, vector, plain in zip(outputs, vectors, raw)
        ]
        return self._padded(joined_state(raw, transformed, self._batch_spec.proprio_state), outputs[0])

    def _floats(self, output: Output) -> np.ndarray:
        array = self._arrays[output]
        return array.reshape(*array.shape[:2], array[0, 0].size).astype(np.float32)

    def _actions(self) -> torch.Tensor:
        output, fields = self._outputs.actions[0], self._outputs.names["actions"]
        at, transforms = self._positions[output.layout], self._batch_spec.transforms
        stored = self._stored_actions.astype(np.float32)
        keys = action_keys(transforms, fields) if transforms else []
        stored = stored.reshape(*stored.shape[:2], stored[0, 0].size)
        if not keys:
            if self._batch_spec.relative_actions:
                stored[..., :-1][~at.real] = 0  # the last column is the gripper, which holds
            return self._padded(self._moved(stored), output)
        actions, state = torch.from_numpy(stored), self._joined(self._outputs.start_state)
        state = None if state is None else state.reshape(len(state), -1)
        for key in keys:
            if key == "actions" and not runs_on_batches(transforms[key]):
                actions = self._each_window(self._action_pair, transforms[key], key, at, state=state).float()
            else:
                given = actions if runs_on_batches(transforms[key]) else actions.cpu()
                actions = self._transformed(given, transforms[key], key, at, state=state)
        actions = self._workspace.device.move(actions)
        if self._batch_spec.relative_actions and not at.real.all():
            real = self._moved(at.real[:, : actions.shape[1]].copy())
            real = real.view(*real.shape, *[1] * (actions.ndim - 2))
            still = standing_still(transforms, fields, actions.shape[-1]).to(actions)
            still = still[: actions.shape[1]] if still.ndim == 2 else still
            actions[..., :-1] = torch.where(real, actions, still)[..., :-1]
        return self._padded(actions, output)

    def _action_pair(self, window: int, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """What CALVIN gives a transform under "actions": the actions and the robot's pose, as stored."""
        pose = self._stored_pose
        return self._stored_actions[window, frames], None if pose is None else pose[window, frames]

    @cached_property
    def _stored_actions(self) -> Any:
        return self._joined(self._outputs.actions[: len(self._outputs.names["actions"])])

    @cached_property
    def _stored_pose(self) -> np.ndarray | None:
        return self._joined(self._outputs.actions[len(self._outputs.names["actions"]) :])

    def _joined(self, outputs: Sequence[Output]) -> np.ndarray | None:
        parts = [self._arrays[output] for output in outputs]
        if len(parts) < 2:
            return parts[0] if parts else None
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2)

    def _language(self) -> torch.Tensor:
        embeddings = self._batch_spec.labels.embeddings(self._windows)
        transform = (
            self._batch_spec.transforms.get("language") if self._batch_spec.labels.annotations else None
        )
        if transform is None:
            return self._moved(embeddings)
        elements = np.broadcast_to(np.arange(embeddings.shape[1]), embeddings.shape[:2])
        context = WindowContext(self._windows.keys, elements).branch(draws.label("language"))
        vectors = [
            on_window(transform, x, context.window(n)) for n, x in enumerate(torch.from_numpy(embeddings))
        ]
        return self._workspace.device.move(torch.stack([torch.as_tensor(vector) for vector in vectors]))

    def _transformed(
        self,
        frames: torch.Tensor,
        transform: Any,
        name: str,
        at: Positions,
        large: bool = False,
        state: np.ndarray | None = None,
    ) -> torch.Tensor:
        """Host frames to transformed frames on the device. Ours run there, and users' callables before."""
        device = self._workspace.device
        if transform is None:
            return device.move(frames)
        if not runs_on_batches(transform):
            return device.move(
                self._each_window(
                    lambda n, chosen: _taken(frames[n], chosen), transform, name, at, large, state
                )
            )
        context = WindowContext(self._windows.keys, at.offsets, state).branch(draws.label(name))
        if large:
            return on_images(transform, device.move(frames), context, self._workspace.allocate)
        return transform.on_batch(device.move(frames), context)

    def _each_window(
        self,
        inputs: Callable[[int, np.ndarray], Any],
        transform: Any,
        name: str,
        at: Positions,
        large: bool = False,
        state: np.ndarray | None = None,
    ) -> torch.Tensor:
        """Give a callable each window's frames once, in time order, and lay its results out again."""
        keys = draws.mix(self._windows.keys, draws.label(name))

        def run(window: int) -> torch.Tensor:
            first, inverse = at.distinct(window)
            own = slice(window, window + 1)
            context = WindowContext(
                keys[own], at.offsets[window, first][None], None if state is None else state[own]
            )
            result = torch.as_tensor(on_window(transform, inputs(window, first), context))
            if len(result) != len(first):  # as in CALVIN, a result of another length gets the same padding
                if self._batch_spec.offsets:
                    raise ValueError(f"with offsets, the transform of {name} must keep the number of frames")
                inverse = np.minimum(np.arange(len(result) + len(inverse) - len(first)), len(result) - 1)
            return _taken(result, inverse)

        return self._stacked(run) if large else torch.stack(list(map(run, range(len(keys)))))

    def _stacked(self, make: Callable[[int], torch.Tensor]) -> torch.Tensor:
        """The windows that `make` gives, in a reused buffer."""
        count, first = len(self._windows.idx), make(0)
        if count == 1:
            return first[None]
        memory = self._workspace.allocate((count, first.numel() * first.element_size()), np.uint8)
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

        self._workspace.threads.run([partial(place, number) for number in range(count)])
        return out

    def _padded(self, frames: torch.Tensor, output: Output) -> torch.Tensor:
        """Clamping has repeated the last frame. What remains is zeros, if asked for, and the shape."""
        at = self._positions[output.layout]
        if self._batch_spec.pad_with == "zeros" and not at.real.all():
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
