"""Real servers on loopback, and a proxy that spoils their answers."""

import getpass
import hashlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import unquote, urlsplit

import pytest
import tenacity

HOST = "127.0.0.1"
patiently = tenacity.retry(stop=tenacity.stop_after_delay(90), wait=tenacity.wait_fixed(0.2), reraise=True)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(name, arguments, folder, port):
    program = shutil.which(name) or pytest.skip(f"{name} is not on PATH; .ci/run installs it")
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([program, *arguments], cwd=folder, stdout=log, stderr=log)
    try:
        patiently(socket.create_connection)((HOST, port)).close()
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def nginx(root, folder):
    (port,) = free_ports(1)
    temporary = "".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; user {getpass.getuser()}; pid {folder}/pid; error_log stderr;
        events {{}}
        http {{
            access_log off; {temporary}
            server {{
                listen {HOST}:{port};
                location /shards/ {{ alias {root}/; }}
                location /shards-listed/ {{ alias {root}/; autoindex on; }}
                location /shards-no-ranges/ {{ alias {root}/; max_ranges 0; }}
                location /shards-gzip/ {{ alias {root}/; gzip on; gzip_types *; }}
            }}
        }}""")
    with running(
        "nginx", ["-p", str(folder), "-e", "stderr", "-c", str(folder / "nginx.conf")], folder, port
    ):
        yield f"http://{HOST}:{port}/shards"


@contextmanager
def seaweedfs(folder):
    s3fs = pytest.importorskip("s3fs")
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    arguments = [
        "server",
        f"-dir={folder}",
        f"-ip={HOST}",
        f"-ip.bind={HOST}",
        f"-s3.ip.bind={HOST}",
        "-s3",
        f"-s3.config={folder}/s3.json",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=64",
        "-volume.minFreeSpace=0",
        "-master.raftHashicorp",
        *(f"{name}={port}" for name, port in zip(names, ports)),
    ]
    options = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": f"http://{HOST}:{ports[0]}",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    with running("weed", arguments, folder, ports[0]):
        filesystem = s3fs.S3FileSystem(**options)
        patiently(filesystem.call_s3)("create_bucket", Bucket="data")
        patiently(filesystem.pipe_file)("data/ready", b"ready" * 1000)
        yield options


class FaultyProxy(ThreadingHTTPServer):
    """Passes requests on to a real server. `fault(n)` says what befalls the n-th request for a shard."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Handler)
        self.upstream = urlsplit(upstream)
        self.url = f"http://{HOST}:{self.server_port}{self.upstream.path}"
        self.fault = lambda number: None
        self.shard_requests = []
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = None
        if self.path.endswith(".tar"):
            self.server.shard_requests.append((self.path, self.headers["Range"]))
            fault = self.server.fault(len(self.server.shard_requests))
        if fault == "stall":
            self.server.ended.wait()
        if fault in ("drop", "stall"):
            return
        if fault == "5xx":
            return self.send_error(503)
        headers = dict(self.headers)
        upstream = http.client.HTTPConnection(self.server.upstream.netloc)
        upstream.request(self.command, self.path, headers=headers)
        response = upstream.getresponse()
        body = response.read()
        upstream.close()
        if fault == "short, and says so":
            body = body[: len(body) // 2]
        self.send_response(response.status)
        for name in ("Content-Range", "ETag", "Last-Modified"):
            if response.getheader(name):
                self.send_header(name, response.getheader(name))
        self.send_header("Content-Length", len(body) or response.getheader("Content-Length", 0))
        self.end_headers()
        self.wfile.write({"short": body[: len(body) // 2], "garbled": body[::-1]}.get(fault, body))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class Relay(ThreadingTCPServer):
    """Stands before a server of any kind, counts what passes, and may delay requests or cut replies off.

    `cuts(n)` says whether the connection breaks in the middle of the reply to the n-th request.
    """

    request_queue_size = 128
    daemon_threads = True

    def __init__(self, upstream, delay=0.0):
        super().__init__((HOST, 0), _RelayHandler)
        self.upstream_port = urlsplit(upstream).port
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.delay = delay
        self.cuts = lambda number: False
        self.requests = []
        self.reply_sizes = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def forget(self):
        self.requests.clear()
        self.reply_sizes.clear()


class _RelayHandler(BaseRequestHandler):
    def handle(self):
        self.is_cut = False
        with socket.create_connection((HOST, self.server.upstream_port)) as upstream, suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pass_replies, args=(upstream,), daemon=True).start()
            while data := self.request.recv(1 << 16):
                if re.match(rb"[A-Z]+ /\S* HTTP/", data):
                    self.server.requests.append(data.partition(b"\r")[0].decode())
                    self.is_cut = self.server.cuts(len(self.server.requests))
                    time.sleep(self.server.delay)
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def pass_replies(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(1 << 20):
                if self.is_cut:
                    self.request.sendall(data[: len(data) // 2])
                    break
                self.server.reply_sizes.append(len(data))
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


def s3_environment(options):
    """For a process that is to find the server of these options as a user's would, and no other."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))
    }
    return inherited | {
        "AWS_ENDPOINT_URL": options["endpoint_url"],
        "FSSPEC_S3_ENDPOINT_URL": options["endpoint_url"],
        "AWS_ACCESS_KEY_ID": options["key"],
        "AWS_SECRET_ACCESS_KEY": options["secret"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class WebServer(ThreadingHTTPServer):
    """Serves a folder, with ranges and lasting connections. `meddle(request)` may answer in its place."""

    request_queue_size = 128

    def __init__(self, root, meddle=lambda request: False):
        super().__init__((HOST, 0), _FileHandler)
        self.root, self.meddle, self.sent = root, meddle, []
        self.url = f"http://{HOST}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass


class _FileHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.name = unquote(urlsplit(self.path).path).lstrip("/")
        if not self.server.meddle(self):
            self.send_file(self.name)

    do_HEAD = do_GET

    def send_file(self, name, sized=True, headers=()):
        if not (path := self.server.root / name).is_file():
            return self.reply(404)
        content = path.read_bytes()
        if not self.headers["Range"]:
            return self.reply(200, content, headers, sized)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        span = f"bytes {first}-{min(last, len(content) - 1)}/{len(content) if sized else '*'}"
        return self.reply(206, content[first : last + 1], {"Content-Range": span, **dict(headers)}, sized)

    def reply(self, status, body=b"", headers=(), sized=True):
        self.send_response(status)
        framing = {"Content-Length": len(body)} if sized else {"Connection": "close"}
        for name, value in {**framing, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append((self.name, len(body)))
            self.wfile.write(body)
        return True

    def log_message(self, *arguments):
        pass


@contextmanager
def ftp(root, folder):
    pytest.importorskip("pyftpdlib")
    (port,) = free_ports(1)
    arguments = [
        "-m",
        "pyftpdlib",
        "-i",
        HOST,
        "-p",
        str(port),
        "-d",
        str(root),
        "-u",
        "lab",
        "-P",
        "hunter2",
    ]
    with running(sys.executable, arguments, folder, port):
        yield f"ftp://lab:hunter2@{HOST}:{port}"


class Hub(WebServer):
    """Answers as the Hugging Face Hub does, for one dataset. `revisions` has each tag's folder.

    `fetched` lists the files that were asked for. The next `refusals` requests get the status 429.
    """

    def __init__(self, revisions, name="lab/toy"):
        super().__init__(Path("/"), self._answer)
        self.revisions = revisions
        self.name = name
        self.fetched = []
        self.refusals = 0

    def commit(self, revision):
        return hashlib.sha1(bytes(self.revisions[revision])).hexdigest()

    def environment(self, home):
        """For a process of its own, since the Hub's client reads these when it is imported."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": "dummy",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }

    def _answer(self, request):
        if self.refusals:
            self.refusals -= 1
            return request.reply(429, headers={"Retry-After": "1"})
        address = re.fullmatch(rf"(?:api/)?datasets/{self.name}(?:/([\w-]+)/([^/]+)/?(.*))?", request.name)
        if not address:
            return request.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, name = address.groups()
        revision = {self.commit(known): known for known in self.revisions}.get(revision, revision or "main")
        if revision not in self.revisions:
            return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        top = self.revisions[revision]
        commit = self.commit(revision)
        path = top / (name or "")
        if not path.exists():
            return request.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if kind == "resolve":
            if request.command == "GET":
                self.fetched.append(name)
            tag = hashlib.sha1(path.read_bytes()).hexdigest()
            return request.send_file(path, headers={"X-Repo-Commit": commit, "ETag": tag})
        is_shallow = kind == "tree" and "recursive=true" not in request.path.lower()
        entries = [_hub_entry(inner, top) for inner in path.glob("*" if is_shallow else "**/*")]
        if kind == "tree":
            return request.reply(200, json.dumps(entries).encode())
        files = [{"rfilename": entry["path"]} for entry in entries if entry["type"] == "file"]
        return request.reply(200, json.dumps({"id": self.name, "sha": commit, "siblings": files}).encode())


def _hub_entry(path, top):
    entry = {"type": "directory", "path": str(path.relative_to(top)), "size": 0, "oid": "0" * 40}
    if path.is_file():
        entry |= {
            "type": "file",
            "size": path.stat().st_size,
            "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
        }
    return entry
