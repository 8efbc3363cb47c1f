"""Finding compilers, choosing GPU architectures, and the command line."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import run_python

from torchmask._build import architectures, cache, recipe, toolchain


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    cache.folder().mkdir()


@pytest.fixture
def cuda_13(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)


def make_toolkit(home, version):
    for folder in ("bin", "include"):
        (home / folder).mkdir(parents=True)
    (home / "include" / "cuda_runtime.h").touch()
    (home / "bin" / "nvcc").write_text(f"#!/bin/sh\necho 'release {version}, V{version}.1'\n")
    (home / "bin" / "nvcc").chmod(0o755)
    return home


@pytest.mark.parametrize("cxx", ["missing++", "env c++", "it's", ""])
def test_a_cxx_that_names_no_program(monkeypatch, cxx):
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(RuntimeError, match=re.escape(f"{cxx!r} was not found. Install g++")):
        toolchain.find_cxx()


def test_a_cxx_whose_path_has_a_space(tmp_path, monkeypatch):
    cxx = tmp_path / "my c++"
    cxx.touch(mode=0o755)
    monkeypatch.setenv("CXX", str(cxx))
    assert toolchain.find_cxx() == str(cxx)


def test_a_missing_nvcc(cuda_13, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"no usable nvcc.*pip install \"\.\[cuda\]\""):
        toolchain.find_toolkit()


def test_a_mismatched_nvcc(cuda_13, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(make_toolkit(tmp_path / "old", "11.8")))
    with pytest.raises(RuntimeError, match=r"need nvcc 13\.x to match torch, but .* is 11\.8"):
        toolchain.find_toolkit()


def test_nvcc_from_pypi_is_found(cuda_13, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    home = make_toolkit(tmp_path / "nvidia" / "cu13", "13.2")
    assert (toolchain.find_toolkit().home, toolchain.find_toolkit().version) == (home, "13.2")


def test_nvcc_from_pypi_finds_the_runtime_in_torchs_environment(cuda_13, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path / "inner"), str(tmp_path / "outer")])
    inner, outer = (make_toolkit(Path(entry, "nvidia", "cu13"), "13.0") for entry in sys.path)
    (inner / "include" / "cuda_runtime.h").unlink()
    (outer / "bin" / "nvcc").unlink()
    toolkit = toolchain.find_toolkit()
    assert (toolkit.home, toolkit.find("include/cuda_runtime.h").parents[1]) == (inner, outer)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_cuda_tensor_without_nvcc_is_an_error(tmp_path, monkeypatch):
    name = cache.path_of(recipe.CPU).name
    monkeypatch.undo()
    with cache.provide(recipe.CPU) as built:
        (tmp_path / "torchmask" / name).symlink_to(built)
    code = "import torch, torchmask; torchmask.dropout(torch.ones(4).cuda())"
    process = run_python(code, TORCH_EXTENSIONS_DIR=tmp_path, CUDA_HOME=tmp_path)
    assert 'pip install ".[cuda]"' in process.stderr


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ({86}, ("sm_80", "sm_90")),
        ({90}, ("sm_80", "sm_90")),
        ({120}, ("compute_75",)),
        ({75, 90}, ("compute_75",)),
    ],
)
def test_the_nearest_cached_library_that_covers_the_gpus_is_reused(gpus, expected):
    for targets in [("sm_80", "sm_90"), ("compute_75",), ("sm_100",)]:
        cache.path_of(recipe.CUDA, targets).touch()
    assert cache.cuda_targets_for(gpus) == expected


def test_the_arch_list_is_honoured(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0 8.0;9.0+PTX")
    assert set(architectures.to_build()) == {"sm_80", "sm_90", "compute_90"}
    with pytest.raises(RuntimeError, match=r"to cover 7\.5"):
        cache.cuda_targets_for({75})


def command(*args, **environment):
    code = "import runpy; runpy.run_module('torchmask', run_name='__main__')"
    return run_python(code, *args, python=sys.executable, **environment)


@pytest.mark.slow
def test_info_build_and_clean():
    own, stale = cache.path_of(recipe.CPU), cache.folder() / f"cuda-{'0' * 20}-sm_90.so"
    foreign = [cache.folder() / "notes.so", cache.folder().parent / own.name]
    for path in (own, stale, *foreign):
        path.touch()
    info = command("info", CXX="missing").stdout
    assert f"{own.name}, 0.0 MiB, current" in info
    assert f"{stale.name}, 0.0 MiB, for another" in info
    assert "'missing' was not found" in info
    assert command("build", "--only", "cpu").stdout == f"{own}\n"

    assert command("clean").stdout.startswith("Removed 2 files")
    assert [path for path in (own, stale, *foreign) if path.exists()] == foreign
    failed = command("build", CXX="missing")
    assert failed.returncode == 1
    assert len(failed.stderr.splitlines()) == 1
