"""Install the project into a clean environment outside the checkout, and run the README's example there.

python -m tests.installed wheel
python -m tests.installed git
python -m tests.installed zip           # as a code host offers it for download
python3.10 -m tests.installed oldest    # the lowest versions that setup.cfg allows; also runs the core tests
"""

import configparser
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tests.doc_examples import python_blocks

ROOT = Path(__file__).resolve().parents[1]
KINDS = ["wheel", "git", "zip", "oldest"]

CONVERT = """
import importlib.util, sys
import playshards
assert playshards.__file__.startswith(sys.prefix)
assert not any(importlib.util.find_spec(name) for name in ("envs", "pipeline", "shard_tools"))
playshards.convert("parity_dataset.zip", "converted_in_python")
assert "torch" not in sys.modules
"""

LOAD = """
import numpy, torch
from torch.utils.data import DataLoader
from playshards import WindowDataset, WindowLoader, WindowStream
windows = WindowDataset("shards/training")
stream = WindowStream(windows, batch_size=32)
pairs = list(zip(WindowLoader(windows, 32), DataLoader(stream, 32, num_workers=2), strict=True))
assert all(torch.equal(a["rgb_obs"]["rgb_static"], b["rgb_obs"]["rgb_static"]) for a, b in pairs)
assert sorted(idx for batch, _ in pairs for idx in batch["idx"].tolist()) == list(range(182))
print("converted and loaded with NumPy", numpy.__version__, "and torch", torch.__version__)
"""

WITHOUT_EXTRAS = """
import pathlib, playshards, webdataset
assert playshards.envs.PreprocessAgent and len(playshards.envs.calvin_chains(1)) == 1
tars = [str(path) for path in pathlib.Path("shards/training").glob("*.tar")]
clip = next(iter(webdataset.WebDataset(tars, shardshuffle=False).decode(playshards.decode_member)))
assert clip["robot_obs.npy.zst"].shape[1:] == (15,)
"""


def oldest_versions():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    wanted = [
        setup["options"]["install_requires"],
        *(extras[name] for name in ("s3", "hdf5", "rlds", "video")),
    ]
    return [f"{name}=={version}" for name, version in re.findall(r"(\S+)>=(\S+)", "\n".join(wanted))]


def main(kind):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def run(*arguments, inside=folder):
            environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
            subprocess.run(list(map(str, arguments)), cwd=inside, env=environment, check=True)

        package = f"git+{ROOT.as_uri()}"
        if kind == "wheel":
            run(sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT)
            (package,) = folder.glob("*.whl")
        if kind == "zip":
            package = str(folder / "source.zip")
            run("git", "archive", "--prefix=playshards/", "--output", package, "HEAD", inside=ROOT)
        venv.create(folder / "env", with_pip=True)
        pins = ["--constraint", ROOT / "requirements-dev.txt"]
        if kind == "oldest":
            pins = [*oldest_versions(), "pytest", "pytest-timeout", "psutil", "hydra-core", "scipy"]
        run("env/bin/pip", "install", "--quiet", "--no-compile", package, *pins)
        shutil.copy(ROOT / "tests/data/parity_dataset.zip", folder)
        run("env/bin/playshards", "convert", "parity_dataset.zip", "shards")
        run("env/bin/playshards", "verify", "shards", "parity_dataset.zip")
        readme = "\n".join(python_blocks(ROOT / "README.md"))
        assert "WindowLoader" in readme
        for program in (readme, CONVERT, LOAD, WITHOUT_EXTRAS):
            run("env/bin/python", "-c", program)
        if kind == "oldest":
            # The frameworks, and the launcher flags that their tests use, need torch 2.
            core = [ROOT / "tests" / name for name in ("shard_tools", "pipeline")]
            run("env/bin/pytest", *core, "--ignore", ROOT / "tests/pipeline/loading/test_frameworks.py")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in KINDS:
        sys.exit(__doc__)
    main(sys.argv[1])
