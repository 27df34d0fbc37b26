"""hf:// sources, through the Hub's own client and a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

from playshards import Split

pytest.importorskip("av")
pytest.importorskip("huggingface_hub")
pytestmark = pytest.mark.slow

WRITTEN = Path(__file__).parents[2] / "data/other_formats"
COMMITS = {"main": "a" * 40, "v2.1": "b" * 40}
FOLDERS = {"a" * 40: WRITTEN / "lerobot-v3.0", "b" * 40: WRITTEN, "c" * 40: WRITTEN / "lerobot-v2.1"}


class Hub(BaseHTTPRequestHandler):
    """Has one dataset, lab/toy."""

    def do_GET(self):
        commits = self.server.commits
        if self.server.refusals:
            self.server.refusals -= 1
            return self.answer(429, b"", {"Retry-After": "1"})
        match unquote(urlsplit(self.path).path).split("/")[1:]:
            case ["api", "datasets", "lab", "toy", kind, revision] if (
                commits.get(revision, revision) in FOLDERS
            ):
                commit = commits.get(revision, revision)
                paths = [path for path in FOLDERS[commit].rglob("*") if path.is_file()]
                files = [
                    {
                        "type": "file",
                        "path": name,
                        "rfilename": name,
                        "size": len(data),
                        "oid": self.tag(data),
                    }
                    for name, data in (
                        (str(path.relative_to(FOLDERS[commit])), path.read_bytes()) for path in paths
                    )
                ]
                answer = files if kind == "tree" else {"id": "lab/toy", "sha": commit, "siblings": files}
                self.answer(200, json.dumps(answer).encode())
            case ["datasets", "lab", "toy", "resolve", commit, *parts]:
                data = FOLDERS[commit].joinpath(*parts).read_bytes()
                self.server.fetched += ["/".join(parts)] * (self.command == "GET")
                self.answer(200, data, {"X-Repo-Commit": commit, "ETag": self.tag(data)})
            case _:
                self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, content, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def tag(self, data):
        return hashlib.sha1(data).hexdigest()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.commits, server.refusals = [], dict(COMMITS), 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path):
    """The client reads its endpoint when it is imported, so each command has a process of its own."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_TOKEN": "dummy",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
    }

    def run(*arguments, fails=False, **variables):
        command = [sys.executable, "-m", "playshards", *map(str, arguments)]
        result = subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, check=False
        )
        assert (result.returncode != 0) == fails, result.stderr
        assert "Traceback" not in result.stderr
        return result.stdout + result.stderr

    return run


def test_a_dataset_is_downloaded_once_and_converted(hub, run, tmp_path):
    for _ in range(2):
        run("convert", "hf://datasets/lab/toy", tmp_path / "shards", "--jobs", 1)
    assert len(hub.fetched) == len(set(hub.fetched)) == 6
    camera = "observation.images.top"
    expected = np.load(WRITTEN / "lerobot-v3.0.npz")[camera]
    assert np.array_equal(Split(tmp_path / "shards/train").read(camera, np.arange(26)), expected)


def test_a_revision_and_a_folder_can_be_named(hub, run, tmp_path):
    run("convert", "hf://lab/toy@v2.1/lerobot-v2.1/", tmp_path / "shards", "--jobs", 1)
    assert {name.split("/")[0] for name in hub.fetched} == {"lerobot-v2.1"}
    assert len(Split(tmp_path / "shards/train").episodes) == 3


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf://datasets/lab/other", "cannot download hf://datasets/lab/other"),
        ("hf://datasets/lab/toy/other", "hf://datasets/lab/toy/other does not exist"),
        ("hf://toy", "expected hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_named(run, tmp_path, source, cause):
    assert cause in run("convert", source, tmp_path / "shards", fails=True)
    assert not (tmp_path / "shards").exists()


def test_the_tag_that_lerobot_takes_is_taken_and_recorded(hub, run, tmp_path):
    hub.commits |= {"main": "c" * 40, "v3.0": "a" * 40}
    hub.refusals = 1
    output = run("convert", "hf://lab/toy", tmp_path / "shards", "--jobs", 1)
    assert f"lab/toy at v3.0, commit {'a' * 40}" in output and "Waiting for 1 s" in output
    origin = {"repository": "lab/toy", "revision": "v3.0", "commit": "a" * 40}
    assert Split(tmp_path / "shards/train").metadata["hub"] == origin
    assert "data/chunk-000/file-000.parquet" in hub.fetched
    run("verify", tmp_path / "shards", "hf://lab/toy", "--jobs", 1, HF_HUB_OFFLINE="1")


def test_only_the_videos_of_the_chosen_fields_are_fetched(hub, run, tmp_path):
    output = run("convert", "hf://lab/toy", tmp_path / "shards", "--fields", "action", "--jobs", 1)
    assert not [name for name in hub.fetched if name.endswith(".mp4")]
    assert "observation.images.top" in output and "none of its videos" not in output
