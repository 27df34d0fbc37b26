"""Find out whether PyBullet can render through EGL, and on which device."""

import ctypes
import functools
import importlib.util
import json
import os
import subprocess
import sys
import warnings

VISIBLE_DEVICES = "EGL_VISIBLE_DEVICES"
# Tells our own earlier choice from the user's, also in child processes such as DDP's other ranks.
CHOSEN_BY_US = "PLAYSHARDS_EGL_CHOICE"
EGL_CUDA_DEVICE_NV = 0x323A
PLUGIN_SUFFIX = "_eglRendererPlugin"
# A new simulator's first images lack shadows, so this many are drawn and thrown away.
SHADOWLESS_RENDERS = 2

_RENDER_ONE_IMAGE = """
import sys, pybullet
pybullet.connect(pybullet.DIRECT)
if pybullet.loadPlugin(sys.argv[1], sys.argv[2]) < 0:
    sys.exit("the plugin did not load")
pybullet.getCameraImage(8, 8)
"""


def cuda_index_by_egl_device() -> list[int | None]:
    """The CUDA index of each EGL device, in EGL's order; None for devices that CUDA does not see."""
    # In a child process, since loading a driver cannot be undone and a broken one can crash.
    child = subprocess.run([sys.executable, "-I", __file__], capture_output=True, text=True, timeout=120)
    if child.returncode == 0:
        return json.loads(child.stdout.splitlines()[-1])
    return []


def ask_driver() -> list[int | None]:
    try:
        library = ctypes.CDLL("libEGL.so.1")
    except OSError:
        return []
    address_of = library.eglGetProcAddress
    address_of.restype = ctypes.c_void_p
    address_of.argtypes = [ctypes.c_char_p]
    list_address = address_of(b"eglQueryDevicesEXT")
    query_address = address_of(b"eglQueryDeviceAttribEXT")
    if not list_address or not query_address:
        return []
    pointer = ctypes.c_void_p
    boolean = ctypes.c_uint
    list_devices = ctypes.CFUNCTYPE(boolean, ctypes.c_int, pointer, pointer)(list_address)
    query = ctypes.CFUNCTYPE(boolean, pointer, ctypes.c_int, pointer)(query_address)

    count = ctypes.c_int(0)
    if not list_devices(0, None, ctypes.byref(count)) or count.value == 0:
        return []
    devices = (pointer * count.value)()
    list_devices(count.value, devices, ctypes.byref(count))

    def cuda_index(device: int | None) -> int | None:
        index = ctypes.c_ssize_t()
        if query(device, EGL_CUDA_DEVICE_NV, ctypes.byref(index)):
            return index.value
        return None

    return [cuda_index(device) for device in devices[: count.value]]


def select_egl_device(cuda_index: int) -> None:
    """Point PyBullet's EGL renderer at the GPU that CUDA calls `cuda_index`, unless the user chose one."""
    current = os.environ.get(VISIBLE_DEVICES)
    if current is not None and current != os.environ.get(CHOSEN_BY_US):
        warnings.warn(
            f"{VISIBLE_DEVICES} is already set to {current!r} and is kept. "
            f"Unset it to render on the GPU of CUDA device {cuda_index}.",
            stacklevel=3,
        )
        return
    try:
        egl_index = cuda_index_by_egl_device().index(cuda_index)
    except ValueError:
        egl_index = 0
        warnings.warn(
            f"No EGL device matches CUDA device {cuda_index}, so {VISIBLE_DEVICES} is set to 0. "
            "With several GPUs, every rank then renders on the same one; NVIDIA's EGL driver fixes that.",
            stacklevel=3,
        )
    os.environ[VISIBLE_DEVICES] = os.environ[CHOSEN_BY_US] = str(egl_index)


def plugin_path() -> str | None:
    """The file of PyBullet's EGL plugin, which only its Linux builds have."""
    spec = importlib.util.find_spec("eglRenderer")
    if spec:
        return spec.origin
    return None


def egl_problem() -> str | None:
    """Why EGL rendering would fail with the current environment variables, or None if it works."""
    if plugin_path() is None:
        return "this build of PyBullet has no EGL plugin"
    child = _trial()
    if child.returncode == 0:
        return None
    lines = [line for line in child.stderr.splitlines() if line.strip() and "build time" not in line]
    if lines:
        return lines[-1].strip().rstrip(".")
    return f"a trial render ended with code {child.returncode}"


def driver_name() -> str:
    """What the driver calls its device, which tells a GPU from Mesa's software rendering."""
    return _trial().stdout.partition("GL_RENDERER=")[2].partition("\n")[0].strip()


def _trial() -> subprocess.CompletedProcess[str]:
    return _try_rendering(plugin_path(), frozenset(item for item in os.environ.items() if "EGL" in item[0]))


@functools.cache
def _try_rendering(plugin: str, settings: frozenset[tuple[str, str]]) -> subprocess.CompletedProcess[str]:
    # Without a driver the plugin exits or segfaults instead of raising, so a child process takes the risk.
    command = [sys.executable, "-c", _RENDER_ONE_IMAGE, plugin, PLUGIN_SUFFIX]
    env = os.environ | dict(settings)
    return subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=120)


def require_egl() -> None:
    """Raise an error that says how to go on if EGL cannot render."""
    if problem := egl_problem():
        raise RuntimeError(
            f"EGL cannot render here ({problem}). Install an EGL driver, "
            "or render on the CPU: pass use_egl=False, or leave out --egl."
        )


def will_use_egl(asked: bool | None, recorded: bool) -> bool:
    """What the user asked for, or else what the dataset was recorded with. EGL must work if it is chosen."""
    if asked is not None:
        if asked:
            require_egl()
        return asked
    if recorded and (problem := egl_problem()):
        raise RuntimeError(
            f"The dataset's images were made through EGL, which cannot render here ({problem}). The CPU "
            "shades differently, which lowers scores. Install an EGL driver, or accept the CPU's images: "
            "pass use_egl=False, or --no-egl."
        )
    return recorded


if __name__ == "__main__":
    print(json.dumps(ask_driver()))
