import pytest

from playshards import envs
from playshards.envs import egl
from playshards.shard_tools import convert


@pytest.fixture(autouse=True)
def no_egl_device_chosen(monkeypatch):
    for name in (egl.VISIBLE_DEVICES, egl.CHOSEN_BY_US):
        # Setting it first makes monkeypatch undo whatever the test leaves behind.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


@pytest.fixture
def no_egl_driver(monkeypatch, tmp_path):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", str(tmp_path / "no_such_driver.json"))


@pytest.fixture(scope="session")
def filmed(tmp_path_factory):
    """A short recording with both cameras, under `npz`, and its shards, under `shards`."""
    root = tmp_path_factory.mktemp("filmed")
    envs.record(root / "npz", episodes=1, validation_episodes=1, frames=70, jobs=2)
    convert(root / "npz", root / "shards")
    return root


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    """A longer recording without cameras, laid out like `filmed`."""
    root = tmp_path_factory.mktemp("played")
    envs.record(root / "npz", episodes=1, validation_episodes=1, frames=900, cameras=[], jobs=2)
    convert(root / "npz", root / "shards")
    return root


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """The least that an evaluation needs: a recording without cameras, laid out like `filmed`."""
    root = tmp_path_factory.mktemp("table")
    envs.record(root / "npz", episodes=1, frames=80, cameras=[])
    convert(root / "npz", root / "shards", jobs=1)
    return root


@pytest.fixture
def working_egl(monkeypatch, no_egl_device_chosen):
    for name in (egl.VISIBLE_DEVICES, egl.CHOSEN_BY_US):
        monkeypatch.setenv(name, "0")
    if problem := egl.egl_problem():
        pytest.skip(f"EGL cannot render here: {problem}")
