import multiprocessing.util
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from playshards import convert
from playshards.__main__ import main
from tests import datasets, servers


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No cache of the user's is touched, and no client goes looking for cloud credentials."""
    temporary = tempfile.mkdtemp()
    # At exit, and last, since the frame cache and multiprocessing clear their own folders in it.
    multiprocessing.util.Finalize(None, shutil.rmtree, (temporary, True), exitpriority=-200)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TMPDIR", temporary)
        patch.setattr(tempfile, "tempdir", temporary)
        # Sockets' paths must be short, so their folder is fixed before a test chooses a long one.
        multiprocessing.util.get_temp_dir()
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
        yield


@pytest.fixture(scope="session")
def npz(tmp_path_factory):
    return datasets.write_dataset(tmp_path_factory.mktemp("npz"))


@pytest.fixture(scope="session")
def shards(npz, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    convert(npz, folder)
    return folder


@pytest.fixture(scope="session")
def short_shards(tmp_path_factory):
    """One shard with 69 windows."""
    folder = tmp_path_factory.mktemp("short")
    convert(
        datasets.write_split(folder / "npz/training", annotations=[(305, 340), (100, 130)]),
        folder / "training",
    )
    return folder / "training"


@pytest.fixture
def source(tmp_path):
    """A small split that a test may spoil."""
    return datasets.write_split(tmp_path / "npz/training", annotations=[(305, 340), (100, 130)])


@pytest.fixture
def command():
    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result.output if fails else result.stdout

    return run


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("PLAYSHARDS_SAMPLES"):
        pytest.skip("PLAYSHARDS_SAMPLES does not name a folder of real samples")
    return Path(os.environ["PLAYSHARDS_SAMPLES"])


@pytest.fixture(scope="session")
def nginx(shards, tmp_path_factory):
    """The URL of the shards. Under `<URL>-no-ranges`, the server ignores Range."""
    with servers.nginx(shards, tmp_path_factory.mktemp("nginx")) as url:
        yield url


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """Storage options for a server with the bucket `data`."""
    with servers.seaweedfs(tmp_path_factory.mktemp("s3")) as options:
        yield options
