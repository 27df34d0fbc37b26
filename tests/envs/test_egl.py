import ctypes
import os
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from playshards.envs import CalvinEnvWrapper, PlayTableEnv, egl


@pytest.fixture
def three_gpus(monkeypatch):
    """A libEGL whose devices 0..3 are CUDA's 2, a software renderer, CUDA's 0 and CUDA's 1."""
    cuda_by_handle = {100: 2, 101: None, 102: 0, 103: 1}
    pointer = ctypes.POINTER

    @ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, pointer(ctypes.c_void_p), pointer(ctypes.c_int))
    def list_devices(room, devices, count):
        for slot, handle in zip(range(room), cuda_by_handle):
            devices[slot] = handle
        count[0] = len(cuda_by_handle)
        return 1

    @ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, pointer(ctypes.c_ssize_t))
    def query(handle, attribute, value):
        if attribute != 0x323A or cuda_by_handle[handle] is None:
            return 0
        value[0] = cuda_by_handle[handle]
        return 1

    functions = {b"eglQueryDevicesEXT": list_devices, b"eglQueryDeviceAttribEXT": query}
    library = SimpleNamespace(
        eglGetProcAddress=lambda name: ctypes.cast(functions[name], ctypes.c_void_p).value
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(egl, "cuda_index_by_egl_device", egl.ask_driver)


def test_each_cuda_device_gets_its_egl_device_and_our_own_choice_can_change(three_gpus):
    chosen = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for device in ("cuda:0", torch.device("cuda", 1), "cuda:2", "cpu", "cuda"):
            CalvinEnvWrapper.set_egl_device(device)
            chosen.append(os.environ["EGL_VISIBLE_DEVICES"])
    assert chosen == ["2", "3", "0", "2", "2"]


@pytest.mark.slow
def test_no_match_warns_and_uses_device_zero():
    with pytest.warns(UserWarning, match="No EGL device matches CUDA device 99"):
        CalvinEnvWrapper.set_egl_device("cuda:99")
    assert os.environ["EGL_VISIBLE_DEVICES"] == "0"


def test_the_users_choice_is_kept(three_gpus, monkeypatch):
    monkeypatch.setenv("EGL_VISIBLE_DEVICES", "7")
    with pytest.warns(UserWarning, match="already set to '7'"):
        CalvinEnvWrapper.set_egl_device("cuda:0")
    assert os.environ["EGL_VISIBLE_DEVICES"] == "7"


@pytest.mark.slow
def test_asking_for_egl_without_a_driver_says_how_to_use_the_cpu(no_egl_driver):
    with pytest.raises(RuntimeError, match="use_egl=False"):
        PlayTableEnv(use_egl=True)


@pytest.mark.slow
def test_egl_sees_the_same_scene_as_the_cpu():
    if problem := egl.egl_problem():
        pytest.skip(f"EGL cannot render here: {problem}")
    assert len(egl.cuda_index_by_egl_device()) >= 1
    with PlayTableEnv(seed=1) as cpu, PlayTableEnv(seed=1, use_egl=True) as hardware:
        expected, obs = cpu.reset(), hardware.reset()
        with pytest.raises(RuntimeError, match="one simulator per process"):
            PlayTableEnv(use_egl=True)
    for name, depth in expected["depth_obs"].items():
        assert np.median(np.abs(obs["depth_obs"][name] - depth)) < 0.01
    assert not np.array_equal(obs["rgb_obs"]["rgb_static"], expected["rgb_obs"]["rgb_static"])


@pytest.mark.slow
def test_the_first_egl_images_of_the_play_table_are_as_later_ones(working_egl):
    with PlayTableEnv(use_egl=True) as env:
        np.testing.assert_equal(env.reset()["rgb_obs"], env.get_obs()["rgb_obs"])
