"""The wheel of `make wheel`, installed outside the checkout, with no tools and an empty cache."""

import re
import subprocess
from pathlib import Path

import pytest
from support import make_venv, run_python

pytestmark = [pytest.mark.wheel, pytest.mark.slow]

# torch is borrowed from an environment that may hold an editable torchmask too.
START = """
import importlib.machinery, runpy, sys, time, torch
sys.meta_path.sort(key=lambda finder: finder is importlib.machinery.PathFinder)
"""
USE = "import torchmask; print(torchmask.nonzero(torch.tensor([0, 5]).to(sys.argv[1])).item())"
INFO = "sys.argv[1:] = ['info']; runpy.run_module('torchmask', run_name='__main__')"


@pytest.fixture
def installed(request, tmp_path):
    """Runs code in a new environment that has the wheel. `libraries` is the wheel's folder."""
    wheel, python = Path(request.config.getoption("wheel")), make_venv(tmp_path / "my venv")
    install = ["-m", "pip", "install", "--no-deps", "--no-index", "-I", wheel.resolve()]
    subprocess.run([python, *install], check=True, capture_output=True)
    bare = {"PATH": "", "CXX": "missing", "CUDA_HOME": "missing", "PYTHONPATH": None}

    def run(code, *args):
        cache = {"TORCH_EXTENSIONS_DIR": tmp_path / "cache"}
        return run_python(START + code, *args, python=python, cwd=tmp_path, **bare, **cache)

    (run.libraries,) = tmp_path.glob("my venv/lib/*/site-packages/torchmask/_libraries")
    return run


def test_its_tag_and_size(request):
    wheel = Path(request.config.getoption("wheel"))
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 100e6


def test_it_runs_with_no_tools_and_writes_no_cache(installed, tmp_path, device):
    process = installed(USE, device)
    assert (process.stdout, process.stderr) == ("1\n", "")
    assert not (tmp_path / "cache").exists()
    assert re.search(rf"{device.upper()} +library from the wheel", installed(INFO).stdout)


def test_its_cuda_library_loads_with_no_gpu_and_no_torch(installed):
    (library,) = installed.libraries.glob("cuda-*.so")
    code = f"""
import ctypes
entry = ctypes.CDLL({str(library)!r}).torchmask_cuda
entry.restype = ctypes.POINTER(ctypes.c_uint64)
print(entry()[0])
"""
    flag = installed("from torchmask._build import recipe; print(recipe.abi_flag())").stdout
    assert int(run_python(code).stdout) == int(flag.partition("=")[2], 16)


def assert_only_the_main_library_is_compiled(installed, change=""):
    process = installed(change + USE, "cpu")
    assert "the C++ compiler 'missing' was not found" in process.stderr
    assert "CPU        library to be compiled" in installed(change + INFO).stdout
    shipped = "from torchmask._build import cache, recipe; print(len(cache._shipped(recipe.CUDA)))"
    assert installed(change + shipped).stdout == "1\n"


@pytest.mark.parametrize("change", ["git_version='0'", "__version__='9.0.0'", "debug=True"])
def test_an_unknown_torch_gets_no_library_from_it(installed, change):
    another = f"runpy.run_path = lambda path, run=runpy.run_path: run(path) | dict({change})\n"
    assert_only_the_main_library_is_compiled(installed, another)


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:999] + b[1000:]])
def test_a_damaged_library_is_not_loaded(installed, damage):
    for library in installed.libraries.glob("cpu-*.so"):
        library.write_bytes(damage(library.read_bytes()))
    assert_only_the_main_library_is_compiled(installed)


def test_a_library_of_other_sources_is_not_loaded(installed):
    with (installed.libraries.parent / "csrc/kernels/cpu/tuning.h").open("a") as source:
        source.write("\n")
    assert_only_the_main_library_is_compiled(installed)
