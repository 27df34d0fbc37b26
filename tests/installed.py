"""Install the project into a clean environment outside the checkout, then convert and stream from there.

python -m tests.installed wheel
python -m tests.installed git
python3.10 -m tests.installed oldest    # the lowest versions that setup.cfg allows; also runs the core tests
"""

import configparser
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

STREAM = """
import importlib.util, sys
import numpy, torch, pipeline
from torch.utils.data import DataLoader
from pipeline import WindowDataset, WindowLoader, WindowStream
assert pipeline.__file__.startswith(sys.prefix) and importlib.util.find_spec("envs")
stream = WindowStream(WindowDataset("shards/training"))
pairs = list(zip(WindowLoader(stream), DataLoader(stream, 32, num_workers=2), strict=True))
assert all(torch.equal(a["rgb_obs"]["rgb_static"], b["rgb_obs"]["rgb_static"]) for a, b in pairs)
assert sorted(idx for batch, _ in pairs for idx in batch["idx"].tolist()) == list(range(182))
print("converted and streamed with NumPy", numpy.__version__, "and torch", torch.__version__)
"""


def oldest_versions():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    wanted = [setup["options"]["install_requires"], extras["s3"]]
    return [f"{name}=={version}" for name, version in re.findall(r"(\S+)>=(\S+)", "\n".join(wanted))]


def main(kind):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def run(*arguments):
            subprocess.run(list(map(str, arguments)), cwd=folder, check=True)

        package = f"git+{ROOT.as_uri()}"
        if kind == "wheel":
            run(sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT)
            (package,) = folder.glob("*.whl")
        venv.create(folder / "env", with_pip=True)
        pins = ["--constraint", ROOT / "requirements-dev.txt"]
        if kind == "oldest":
            pins = [*oldest_versions(), "pytest", "pytest-timeout", "psutil", "hydra-core"]
        run("env/bin/pip", "install", "--quiet", package, *pins)
        shutil.copy(ROOT / "tests/data/parity_dataset.zip", folder)
        run("env/bin/playshards", "convert", "parity_dataset.zip", "shards")
        run("env/bin/playshards", "verify", "shards", "parity_dataset.zip")
        run("env/bin/python", "-c", STREAM)
        if kind == "oldest":
            # The frameworks, and the launcher flags that their tests use, need torch 2.
            core = [ROOT / "tests" / name for name in ("shard_tools", "pipeline", "test_version1.py")]
            run("env/bin/pytest", *core, "--ignore", ROOT / "tests/pipeline/test_frameworks.py")


if __name__ == "__main__":
    main(*sys.argv[1:])
