"""A policy in another process or environment, behind the websocket protocol of openpi.

openpi's own client is not used, because it holds NumPy below 2.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from playshards.shard_tools.extras import require
from playshards.shard_tools.storage.locations import shown, without_credentials

MAX_REPLY_BYTES = 64 << 20
_IMAGE_KEYS = {"rgb_static": "observation/image", "rgb_gripper": "observation/wrist_image"}


class WebsocketPolicy:
    """Asks a server that speaks openpi's protocol for each chunk of actions. Nothing is unpickled.

    openpi's own server ignores "seed", so its samples depend on the order in which requests reach it.

    Args:
        url: The server, as ws://host:port or wss://host:port.
        request: A function from `(obs, goal)` to the dict to send, for a server with keys of its own.
            By default the dict has "observation/image" and "observation/wrist_image" (uint8, H x W x 3),
            "observation/state" (robot_obs), "observation/scene" (scene_obs), "prompt", "task", "seed",
            and "reset", which is true in a task's first request.
        headers: Sent when connecting, such as {"Authorization": "Api-Key ..."}.
        timeout: Seconds to wait for a busy server to accept us, and for each reply, or None.

    Raises:
        ConnectionError: The server cannot be reached, or hangs up.
        TimeoutError: It has not answered in time.
        RuntimeError: It reports an error, or its reply has no "actions".

    Example:
        def make_policy():
            return WebsocketPolicy("ws://localhost:8000", lambda obs, goal: {"state": obs["robot_obs"]})
    """

    def __init__(
        self,
        url: str,
        request: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 600,
    ) -> None:
        self._arguments = url, request, headers, timeout
        self._request = request or self._default_request
        self._timeout = timeout
        self._msgpack = require("msgpack", "envs")
        self._closed = require("websockets.exceptions", "envs").WebSocketException
        self._name = f"policy server at {shown(url)}"
        self._starting = True
        self._open = contextlib.ExitStack()
        connect = require("websockets.sync.client", "envs").connect
        # While openpi's server compiles or runs its model, it answers neither pings nor a handshake.
        waits = {"open_timeout": timeout, "ping_interval": None}
        try:
            self._connection = self._open.enter_context(
                connect(url, additional_headers=headers, compression=None, max_size=MAX_REPLY_BYTES, **waits)
            )
        except (OSError, self._closed) as error:
            cause = without_credentials(str(error), url)
            raise ConnectionError(f"Cannot reach the {self._name}: {cause}") from None
        self._exchange(None)  # the server greets with its metadata

    def reset(self) -> None:
        """Mark the next request as a task's first."""
        self._starting = True

    def step(self, obs: Any, goal: Any) -> Any:
        """The reply's "actions", of shape (T, A) or (A,)."""
        reply = self._exchange(self._request(obs, goal))
        self._starting = False
        if not isinstance(reply, dict) or "actions" not in reply:
            raise RuntimeError(f"The reply from the {self._name} has no 'actions': {reply!r:.200}")
        return reply["actions"]

    def close(self) -> None:
        """Hang up."""
        self._open.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Each copy gets its own connection, by which a server can keep the simulators' memories apart."""
        return WebsocketPolicy, self._arguments

    def __deepcopy__(self, _: object) -> "WebsocketPolicy":
        return WebsocketPolicy(*self._arguments)

    def _default_request(self, obs: Any, goal: Any) -> dict[str, Any]:
        return {
            **{_IMAGE_KEYS.get(name, f"observation/{name}"): image for name, image in obs["rgb_obs"].items()},
            "observation/state": obs["robot_obs"],
            "observation/scene": obs["scene_obs"],
            "prompt": goal["lang_text"],
            **{key: goal[key] for key in ("task", "seed") if key in goal},
            "reset": self._starting,
        }

    def _exchange(self, request: Mapping[str, Any] | None) -> Any:
        try:
            if request is not None:
                self._connection.send(self._msgpack.packb(dict(request), default=_packed))
            reply = self._connection.recv(timeout=self._timeout)
        except TimeoutError:
            raise TimeoutError(f"The {self._name} was silent for {self._timeout} s") from None
        except self._closed as error:
            raise ConnectionError(f"The {self._name} hung up: {error}") from None
        if isinstance(reply, str):  # a traceback, whose last line says the most
            last_line = reply.strip().rpartition("\n")[2]
            raise RuntimeError(f"The {self._name} failed: {last_line}\n\n{reply}")
        return self._msgpack.unpackb(reply, object_hook=_unpacked)


def _packed(value: Any) -> dict[bytes, Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "biufSU":
        raise TypeError(f"A {type(value).__name__} of dtype {array.dtype} cannot be sent to a policy server")
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": array.dtype.str}
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _unpacked(entry: dict[Any, Any]) -> Any:
    if b"__ndarray__" in entry:
        # frombuffer refuses object dtypes, so bytes from the network never become pointers.
        return np.frombuffer(entry[b"data"], entry[b"dtype"]).reshape(entry[b"shape"])
    if b"__npgeneric__" in entry:
        return entry[b"data"]
    return entry
