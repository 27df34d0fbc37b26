"""A batch's assembly: plan its reads, carry them out, then transform and pad the frames.

A single window is a batch of one, so there is one path.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.batching.batch_spec import BatchSpec
from playshards.pipeline.batching.casts import image_tensor, joined_state
from playshards.pipeline.buffers import stacked_strides
from playshards.pipeline.devices import PLAIN, Workspace
from playshards.pipeline.reading.frame_cache import FrameCache
from playshards.pipeline.reading.frames import Frames, filling, is_on_device
from playshards.pipeline.reading.source import frames_now
from playshards.pipeline.threads import Task
from playshards.pipeline.transforms.actions import standing_still
from playshards.pipeline.transforms.base import (
    WindowContext,
    action_keys,
    on_images,
    on_window,
    runs_on_batches,
)
from playshards.pipeline.windows.offsets import Positions, Windows
from playshards.pipeline.windows.outputs import Output
from playshards.shard_tools.format.pixel_scales import BYTES

Batch = dict[str, Any]

# torch cannot assign to tensors of these dtypes, and its older versions do not have them.
_SIGNED = {"torch.uint16": torch.int16, "torch.uint32": torch.int32, "torch.uint64": torch.int64}


class BatchRequest:
    """The reads for some windows, planned together. Making one starts any fetching.

    Attributes:
        reads: The read of each output.
        large: How many of those are of images or other large fields.
        is_repeat: Whether the epoch has had each window before. It is empty outside a pass.
    """

    def __init__(
        self, batch_spec: BatchSpec, windows: Windows, frames: Frames, is_repeat: np.ndarray | None = None
    ) -> None:
        self.batch_spec = batch_spec
        self.windows = windows
        self.is_repeat = np.empty(0, bool) if is_repeat is None else is_repeat
        self._positions = batch_spec.spec.positions(windows)
        self.reads = {
            output: frames(output.field, self._positions[output.layout].rows)
            for output in batch_spec.spec.outputs.reads
        }
        self.large = sum(not batch_spec.stored.fields[output.field].low_dimensional for output in self.reads)

    def batch(self, span: slice, workspace: Workspace, without: Collection[Output] = ()) -> Batch:
        """What default collation makes of some of these windows, less the cameras in `without`."""
        return self.assembled(span, self.frames(span, workspace, without), workspace)

    def frames(
        self, span: slice, workspace: Workspace, without: Collection[Output] = ()
    ) -> dict[Output, Any]:
        """The stored frames of some of these windows, as arrays, or as tensors if on the device already."""
        frames: dict[Output, Any] = {}
        tasks: list[Task] = []
        for output, read in self.reads.items():
            if output in without:
                continue
            field = self.batch_spec.stored.fields[output.field]
            if field.low_dimensional:
                frames[output] = read.result(span)
            elif is_on_device(read):
                frames[output] = read.device_result(span, workspace)
            else:
                rows = self._positions[output.layout].rows[span]
                frames[output] = workspace.allocate((*rows.shape, *field.shape), field.dtype)
                tasks += filling(read, frames[output], span.start, workspace.threads.shares)
        workspace.threads.run(tasks)
        return frames

    def assembled(self, span: slice, frames: Mapping[Output, Any], workspace: Workspace) -> Batch:
        """The batch of these `frames`. It lacks the cameras that they lack, which a mixture adds itself."""
        positions = [positions[span] for positions in self._positions]
        labels = {}
        if len(self.is_repeat):
            labels["is_repeat"] = self.is_repeat[span]
        return Assembly(self.batch_spec, self.windows[span], positions, frames, workspace).batch(labels)


def read_now(
    batch_spec: BatchSpec, windows: Windows, workspace: Workspace = PLAIN, cache: FrameCache | None = None
) -> Batch:
    """A batch outside any pass."""
    with frames_now(batch_spec.stored, batch_spec.spec, cache) as frames:
        return BatchRequest(batch_spec, windows, frames).batch(slice(0, len(windows.idx)), workspace)


class Assembly:
    """Turns the stored frames of some windows into a batch of transformed, padded tensors."""

    def __init__(
        self,
        batch_spec: BatchSpec,
        windows: Windows,
        positions: Sequence[Positions],
        frames: Mapping[Output, Any],
        workspace: Workspace,
    ) -> None:
        self._batch_spec = batch_spec
        self._outputs = batch_spec.spec.outputs
        self._windows = windows
        self._positions = positions
        self._frames = frames
        self._workspace = workspace

    def batch(self, more_labels: Mapping[str, np.ndarray]) -> Batch:
        """`more_labels` has further keys of the batch, with a value for each window."""
        outputs = self._outputs
        batch: Batch = {"robot_obs": self._state()}
        for group, images in outputs.images.items():
            present = [output for output in images if output in self._frames]
            batch[group] = {output.name: self._image(output, group) for output in present}
        if outputs.actions:
            batch["actions"] = self._actions()
        if outputs.extra:
            batch["extra"] = {output.field: self._extra(output) for output in outputs.extra}
        batch["state_info"] = {output.field: self._as_stored(output) for output in outputs.state_info}
        batch["lang"] = self._language()
        labels = {**self._batch_spec.labels.of(self._windows), **more_labels}
        for name, values in labels.items():
            batch[name] = values if isinstance(values, list) else self._moved(values)
        if self._batch_spec.offsets is not None:
            batch["mask"] = {name: self._mask(output) for name, output in outputs.by_mask_name().items()}
        return batch

    def _image(self, output: Output, group: str) -> torch.Tensor:
        stored = torch.as_tensor(self._frames[output])
        span = self._batch_spec.pixel_ranges.get(output.name, BYTES)
        frames = image_tensor(stored, 2, depth=group == "depth_obs", span=span)
        transform = self._batch_spec.transform(output, group)
        return self._padded(self._transformed(frames, transform, output.name, output, large=True), output)

    def _extra(self, output: Output) -> torch.Tensor:
        frames = torch.from_numpy(self._frames[output])
        transform = self._batch_spec.transform(output, "extra")
        return self._padded(self._transformed(frames, transform, output.field, output), output)

    def _as_stored(self, output: Output) -> torch.Tensor:
        return self._padded(self._moved(self._frames[output]), output)

    def _mask(self, output: Output) -> torch.Tensor:
        at = self._positions[output.layout]
        return self._moved(at.real.reshape(-1, *at.shape).copy())

    def _state(self) -> torch.Tensor:
        outputs = self._outputs.state
        if not outputs:
            return self._moved(np.empty((len(self._windows.idx), 0), np.float32))
        raw = []
        transformed = []
        for output in outputs:
            floats = torch.from_numpy(_columns(self._frames[output]).astype(np.float32))
            raw.append(self._workspace.device.move(floats))
            transform = self._batch_spec.transform(output, "state_obs")
            if transform is None:
                transformed.append(raw[-1])
            else:
                transformed.append(self._transformed(floats, transform, output.field, output))
        return self._padded(joined_state(raw, transformed, self._batch_spec.proprio_state), outputs[0])

    def _actions(self) -> torch.Tensor:
        output = self._outputs.action_parts[0]
        at = self._positions[output.layout]
        stored = at.values(self._joined(self._outputs.action_parts))
        floats = _columns(stored).astype(np.float32)
        keys = action_keys(self._batch_spec.transforms, self._outputs.names["actions"])
        pads_with_rest = self._batch_spec.relative_actions and not at.real.all()
        if keys:
            actions = self._transformed_actions(torch.from_numpy(floats), stored, keys)
            if pads_with_rest:
                actions = self._resting(actions, at.real, floats.shape[-1])
        else:
            if pads_with_rest:
                floats[~at.real] = np.where(self._outputs.motion, 0, floats[~at.real])
            actions = self._moved(floats)
        return self._padded(actions, output)

    def _transformed_actions(
        self, actions: torch.Tensor, stored: np.ndarray, keys: list[str]
    ) -> torch.Tensor:
        output = self._outputs.action_parts[0]
        state = None
        if self._outputs.start_state:
            state = self._joined(self._outputs.start_state).reshape(len(actions), -1)
        for key in keys:
            transform = self._batch_spec.transforms[key]
            if runs_on_batches(transform):
                actions = self._transformed(actions, transform, key, output, state=state)
            elif key == "actions":
                pose = self._joined(self._outputs.pose) if self._outputs.pose else None
                pairs = partial(_action_pair, stored, pose)
                actions = self._each_window(pairs, transform, key, output, state=state).float()
            else:
                actions = self._transformed(actions.cpu(), transform, key, output, state=state)
        return self._workspace.device.move(actions)

    def _resting(self, actions: torch.Tensor, real: np.ndarray, stored_width: int) -> torch.Tensor:
        """Transformed deltas, padded with what the transforms make of no motion. The gripper holds."""
        steps = actions.shape[1]
        width = actions.shape[-1]
        motion = self._outputs.motion
        if width != stored_width:
            motion = np.arange(width) < width - 1
        padding = ~real[:, :steps].reshape(len(real), -1, *[1] * (actions.ndim - 2))
        still = standing_still(self._batch_spec.transforms, self._outputs.names["actions"], width).to(actions)
        if still.ndim == 2:  # it differs from step to step
            still = still[:steps]
        return torch.where(self._moved(padding & motion), still, actions)

    def _joined(self, outputs: Sequence[Output]) -> np.ndarray:
        """One field as stored, or the columns of several side by side."""
        if len(outputs) == 1:
            return self._frames[outputs[0]]
        return np.concatenate([_columns(self._frames[output]) for output in outputs], axis=2)

    def _language(self) -> torch.Tensor:
        labels = self._batch_spec.labels
        embeddings = labels.embeddings(self._windows)
        transform = self._batch_spec.transforms.get("language")
        if transform is None or not labels.annotations:
            return self._moved(embeddings)
        elements = np.broadcast_to(np.arange(embeddings.shape[1]), embeddings.shape[:2])
        context = WindowContext(self._windows.keys, elements).branch(draws.label("language"))
        vectors = [
            torch.as_tensor(on_window(transform, embedding, context.window(number)))
            for number, embedding in enumerate(torch.from_numpy(embeddings))
        ]
        return self._workspace.device.move(torch.stack(vectors))

    def _moved(self, array: np.ndarray) -> torch.Tensor:
        return self._workspace.device.move(torch.from_numpy(array))

    def _transformed(
        self,
        frames: torch.Tensor,
        transform: Any,
        name: str,
        output: Output,
        large: bool = False,
        state: np.ndarray | None = None,
    ) -> torch.Tensor:
        """Host frames to transformed frames on the device. Ours run there, and users' callables before.

        `name` keeps the random draws of this transform apart from those of others.
        """
        device = self._workspace.device
        if transform is None:
            return device.move(frames)
        if not runs_on_batches(transform):

            def frames_of(window: int, places: np.ndarray) -> torch.Tensor:
                return _taken(frames[window], places)

            return device.move(self._each_window(frames_of, transform, name, output, large, state))
        offsets = self._positions[output.layout].offsets
        context = WindowContext(self._windows.keys, offsets, state).branch(draws.label(name))
        if large:
            return on_images(transform, device.move(frames), context, self._workspace.allocate)
        return transform.on_batch(device.move(frames), context)

    def _each_window(
        self,
        inputs: Callable[[int, np.ndarray], Any],
        transform: Any,
        name: str,
        output: Output,
        large: bool = False,
        state: np.ndarray | None = None,
    ) -> torch.Tensor:
        """Give a callable each window's frames once, in time order, and lay its results out again."""
        at = self._positions[output.layout]
        context = WindowContext(self._windows.keys, at.offsets, state).branch(draws.label(name))

        def run(window: int) -> torch.Tensor:
            first, inverse = at.distinct(window)
            own_context = context.part(slice(window, window + 1), first)
            result = torch.as_tensor(on_window(transform, inputs(window, first), own_context))
            if len(result) != len(first):  # as in CALVIN, a result of another length gets the same padding
                if self._batch_spec.offsets:
                    raise ValueError(f"with offsets, the transform of {name} must keep the number of frames")
                padding = len(inverse) - len(first)
                inverse = np.minimum(np.arange(len(result) + padding), len(result) - 1)
            return _taken(result, inverse)

        count = len(self._windows.idx)
        if large:
            return _stacked(run, count, self._workspace)
        return torch.stack([run(window) for window in range(count)])

    def _padded(self, frames: torch.Tensor, output: Output) -> torch.Tensor:
        """Clamping has repeated the last frame. What remains is zeros, if asked for, and the shape."""
        at = self._positions[output.layout]
        if self._batch_spec.pad_with == "zeros" and not at.real.all():
            padding = torch.from_numpy(~at.real).to(frames.device)
            frames.view(_SIGNED.get(str(frames.dtype), frames.dtype))[padding] = 0
        if len(at.shape) == 1:
            return frames
        return frames.reshape(len(frames), *at.shape, *frames.shape[2:])


def _columns(frames: np.ndarray) -> np.ndarray:
    """(windows, positions, ...) with each frame flattened."""
    return frames.reshape(*frames.shape[:2], math.prod(frames.shape[2:]))


def _action_pair(
    actions: np.ndarray, pose: np.ndarray | None, window: int, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """What CALVIN gives a transform under "actions": a window's actions and the robot's pose, as stored."""
    if pose is None:
        return actions[window, places], None
    return actions[window, places], pose[window, places]


def _stacked(make: Callable[[int], torch.Tensor], count: int, workspace: Workspace) -> torch.Tensor:
    """The windows that `make` gives, in a reused buffer."""
    first = make(0)
    if count == 1:
        return first[None]
    memory = torch.from_numpy(workspace.allocate((count, first.numel() * first.element_size()), np.uint8))
    stacked = memory.view(first.dtype).as_strided((count, *first.shape), stacked_strides(first))

    def place(number: int) -> None:
        window = make(number) if number else first
        if window.shape != first.shape:
            raise ValueError(f"a transform gave windows of {tuple(first.shape)} and {tuple(window.shape)}")
        stacked[number] = window

    workspace.threads.run([partial(place, number) for number in range(count)])
    return stacked


def _taken(frames: torch.Tensor, index: np.ndarray) -> torch.Tensor:
    """A copy of `frames[index]`. A classic window takes two block copies; indexing goes by element."""
    count = int(index[-1]) + 1
    if not np.array_equal(index, np.minimum(np.arange(len(index)), count - 1)):
        return frames[index]
    taken = frames.new_empty_strided((len(index), *frames.shape[1:]), stacked_strides(frames[0]))
    taken[:count] = frames[:count]
    taken[count:] = frames[count - 1]
    return taken
