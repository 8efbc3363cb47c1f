"""Each way to install runs the ops from outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, make_venv, run_python

from torchmask._build import recipe

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("package")]

# torch is borrowed from an environment that may hold a torchmask too. Python would find that one
# on its path before it asked the finder of an editable install.
USE = """
import importlib.machinery, sys
sys.meta_path.sort(key=lambda finder: finder is importlib.machinery.PathFinder)
import torch, torchmask
from torchmask._build import recipe
print(torchmask.nonzero(torch.tensor([0, 5])).item(), recipe.CPU.key(), recipe.CUDA.key())
print(torchmask.__file__)
"""


def run(*command, cwd=None):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package") / "checkout"
    for name in ("torchmask", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *step, cwd=folder)
    # With neither format named, the wheel is built from the sdist.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=folder)
    return folder


@pytest.mark.parametrize("kind", ["sdist", "wheel", "editable", "git"])
def test_install(checkout, tmp_path, kind):
    what = {
        "sdist": [*checkout.glob("dist/*.tar.gz")],
        "wheel": [*checkout.glob("dist/*.whl")],
        "editable": ["--editable", checkout],
        "git": [f"git+{checkout.as_uri()}"],
    }[kind]
    python = make_venv(tmp_path / "my venv")
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "-I",
        *what,
    )
    process = run_python(USE, python=python, cwd=tmp_path, PYTHONPATH=None)
    assert process.returncode == 0, process.stderr
    result, location = process.stdout.splitlines()
    # The keys cover every source file, so equal keys mean that all of them were shipped.
    assert result == f"1 {recipe.CPU.key()} {recipe.CUDA.key()}"
    assert location.startswith(str(checkout if kind == "editable" else tmp_path))


def test_the_wheel_is_typed_and_licensed(checkout):
    names = zipfile.ZipFile(next(checkout.glob("dist/*.whl"))).namelist()
    assert "torchmask/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)
