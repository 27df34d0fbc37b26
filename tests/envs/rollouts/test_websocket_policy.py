import contextlib
import pickle
import threading
import time

import msgpack
import numpy as np
import pytest
from websockets.sync.server import serve

from playshards.envs import (
    PlayTableEnv,
    RolloutError,
    RolloutRunner,
    ScriptedPolicy,
    Start,
    WebsocketPolicy,
    evaluate,
    task_solved,
)

pytestmark = pytest.mark.slow
OPTIONS = {"chains": 2, "max_steps": 30}


def packed(array):
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def unpacked(entry):
    return np.frombuffer(entry[b"data"], entry[b"dtype"]).reshape(entry[b"shape"])


@contextlib.contextmanager
def server(answer, busy_seconds=0):
    """Greets as openpi's server does, then sends `answer(bytes)`. Gives its URL and each connection's log."""
    logs = []

    def handle(connection):
        logs.append(log := [])
        connection.send(msgpack.packb({}))
        for message in connection:
            log.append(message)
            if (reply := answer(message)) is None:
                return
            connection.send(reply)

    with serve(
        handle, "127.0.0.1", 0, process_request=lambda *_: time.sleep(busy_seconds), open_timeout=None
    ) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{running.socket.getsockname()[1]}", logs


def scripted(message):
    request = msgpack.unpackb(message)
    obs = {
        "robot_obs": unpacked(request["observation/state"]),
        "scene_obs": unpacked(request["observation/scene"]),
    }
    return msgpack.packb({"actions": packed(ScriptedPolicy().step(obs, request)[None])})


def test_a_served_policy_scores_as_it_does_here_and_no_token_is_saved(table, tmp_path):
    with server(scripted) as (url, logs):
        report = evaluate(table / "shards", f"{url}/?token=hunter2", processes=2, out=tmp_path, **OPTIONS)
    assert (
        report["episodes"] == evaluate(table / "shards", ScriptedPolicy, processes=0, **OPTIONS)["episodes"]
    )
    resets = sorted([msgpack.unpackb(message)["reset"] for message in log].count(True) for log in logs)
    assert resets == sorted(len(episode["steps"]) for episode in report["episodes"])
    assert not any("hunter2" in path.read_text() for path in tmp_path.rglob("*.json"))


def test_openpis_own_codec_reads_our_requests_and_we_read_its_replies():
    codec = pytest.importorskip("openpi_client.msgpack_numpy")
    image, actions = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)[..., :3], np.ones((10, 7), np.float32)
    with server(lambda _: codec.packb({"actions": actions, "ms": np.float32(3)})) as (url, logs):
        policy = WebsocketPolicy(url, lambda obs, goal: {"image": obs, "step": goal})
        np.testing.assert_array_equal(policy.step(image, np.int32(4)), actions, strict=True)
        policy.close()
    np.testing.assert_equal(codec.unpackb(logs[0][0]), {"image": image, "step": 4})


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("Traceback (most recent call last):\nKeyError: 'image'\n", "failed: KeyError: 'image'"),
        (None, "hung up"),
        (msgpack.packb({"action": [0] * 7}), "has no 'actions'"),
        (msgpack.packb({"actions": packed(np.array([None] * 7))}), "OBJECT array"),
        (pickle.dumps({"actions": np.zeros(7)}), "ExtraData"),
    ],
    ids=["error", "hang-up", "no actions", "objects", "pickle"],
)
def test_a_bad_reply_is_an_error_that_names_the_chain(table, reply, message):
    with server(lambda _: reply) as (url, _), pytest.raises(RolloutError, match=f"^Chain 0.*{message}"):
        evaluate(table / "shards", url, processes=0, **OPTIONS)


def test_a_server_that_is_gone_is_named_without_its_password():
    with server(scripted) as (url, _):
        pass
    with pytest.raises(ConnectionError, match=f"Cannot reach the policy server at {url}:") as caught:
        WebsocketPolicy(url.replace("//", "//me:hunter2@"))
    assert "hunter2" not in str(caught.value)


def test_a_server_that_is_busy_is_waited_for_until_the_timeout():
    # The websockets library gives up after ten seconds by itself.
    with server(lambda _: msgpack.packb({"actions": [0] * 7}), busy_seconds=10.5) as (url, _):
        with pytest.raises(ConnectionError, match="timed out"):
            WebsocketPolicy(url, timeout=0.1)
        with contextlib.closing(WebsocketPolicy(url, lambda obs, goal: {})) as policy:
            assert policy.step(None, None) == [0] * 7


def test_a_silent_server_is_named():
    with server(lambda _: time.sleep(1)) as (url, _):
        policy = WebsocketPolicy(url, lambda obs, goal: {}, timeout=0.5)
        with contextlib.closing(policy), pytest.raises(TimeoutError, match=f"{url} was silent"):
            policy.step(None, None)


def test_the_runner_takes_a_server_too():
    with PlayTableEnv([], seed=0) as env:
        starts = [Start("lift_red_block", *map(env.get_obs().get, ("robot_obs", "scene_obs")))]
    with server(scripted) as (url, _), RolloutRunner(lambda: PlayTableEnv([]), task_solved) as runner:
        assert runner.run(url, starts)["successes"] == 1
        with contextlib.closing(WebsocketPolicy(url)) as policy:
            assert runner.run(policy, starts)["successes"] == 1
