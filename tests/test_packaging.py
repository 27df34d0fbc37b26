"""What pip makes of the repository's zip, and what a user's programs and mypy then see."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import playshards
from tests.doc_examples import python_blocks

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PARTS = ["envs", "pipeline", "shard_tools"]
TYPED = (".py", ".pyi", "py.typed")
SHIPPED = ["playshards", *PARTS, "setup.cfg", "pyproject.toml", "README.md", "LICENSE"]


def run(*arguments, cwd, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done.stdout


def copy_without_links(folder):
    """The source as it comes out of a zip, which holds no links."""

    def left_out(parent, names):
        return [name for name in names if name == "__pycache__" or Path(parent, name).is_symlink()]

    folder.mkdir()
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=left_out)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def install(folder, *what):
    """The Python of a new environment, which borrows our dependencies but not our install of playshards."""
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, *what, cwd=folder)
    return python


@pytest.fixture(scope="module")
def from_zip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zip")
    copy_without_links(folder / "source")
    return install(folder, shutil.make_archive(folder / "playshards-main", "zip", folder, "source"))


@pytest.fixture(scope="module")
def editable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("editable")
    return install(folder, "-e", copy_without_links(folder / "source"))


def test_git_holds_no_links():
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    assert [line for line in run("git", "ls-files", "-s", cwd=ROOT).splitlines() if line[:2] == "12"] == []


def test_the_zip_installs_every_module_and_stub_once(from_zip, tmp_path):
    (packages,) = from_zip.parents[1].glob("lib/*/site-packages")
    with zipfile.ZipFile(from_zip.parents[2] / "playshards-main.zip") as archive:
        modules = [name.removeprefix("source/") for name in archive.namelist() if name.endswith(TYPED)]
    expected = ["playshards/" + name.removeprefix("playshards/") for name in modules]
    installed = [str(file.relative_to(packages)) for file in packages.rglob("*") if file.name.endswith(TYPED)]
    assert sorted(installed) == sorted(expected)
    assert (packages / f"playshards-{playshards.__version__}.dist-info").is_dir()
    assert playshards.__version__ in run(from_zip.with_name("playshards"), "--version", cwd=tmp_path)


ONE_NAME = """
import importlib.util, sys
import playshards
assert [name for name in ("envs", "pipeline", "shard_tools") if importlib.util.find_spec(name)] == []
assert playshards.convert is playshards.shard_tools.convert and "convert" in dir(playshards)
assert playshards.envs.Chain.__module__.startswith("playshards.envs.")
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("kind", ["from_zip", "editable"])
def test_an_install_puts_one_name_on_the_path(kind, request, tmp_path):
    run(request.getfixturevalue(kind), "-c", ONE_NAME, cwd=tmp_path)


def test_a_checkout_runs_without_an_install_and_without_links(tmp_path):
    checkout = copy_without_links(tmp_path / "source")
    program = "import inspect, playshards; print(inspect.getfile(playshards.Split))"
    assert Path(run(sys.executable, "-c", program, cwd=checkout).strip()).is_relative_to(checkout)
    assert "record" in run(sys.executable, "-m", "playshards", "--help", cwd=checkout)


def test_an_editable_install_runs_files_that_came_after_it(editable, tmp_path):
    (editable.parents[2] / "source/shard_tools/pulled.py").write_text("print('pulled')")
    assert run(editable, "-c", "import playshards.shard_tools.pulled", cwd=tmp_path) == "pulled\n"


def test_a_users_mypy_sees_an_editable_install_and_accepts_the_examples(editable, tmp_path):
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text("\n".join(python_blocks(page)))
    (tmp_path / "wrong.py").write_text(
        "import playshards\nplayshards.Split(1)\nplayshards.Resize()\nplayshards.envs.nothing\n"
    )
    # The blocks of a page are separate programs, so they may use one name for two things.
    flags = ["--ignore-missing-imports", "--no-implicit-reexport", "--allow-redefinition"]
    output = run(editable, "-m", "mypy", *flags, ".", cwd=tmp_path, check=False)
    errors = [line.partition(": ")[0] for line in output.splitlines() if ": error" in line]
    assert errors == ["wrong.py:2", "wrong.py:3", "wrong.py:4"], output
