"""Finds the compilers."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_DEFAULT_HOME = Path("/usr/local/cuda")
_OLDEST, _LATEST = "12.6", "13.0"
STATIC_RUNTIME = ("lib*/libcudart_static.a", "lib/*-linux-gnu/libcudart_static.a")

# The first nvcc that compiles for each architecture that 12.6 does not know.
_FIRST_NVCC = {88: "13.0", 100: "12.8", 103: "12.9", 110: "13.0", 120: "12.8", 121: "12.9"}

_PYPI_PARTS = ("nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-runtime", "nvidia-nvvm")

# This needs each of those parts. A file with no kernel compiles even with the wrong crt.
_TRIAL_KERNEL = """
#include <cuda/std/type_traits>
__global__ void kernel(int* cell) { *cell = 1; }
"""


class BuildError(RuntimeError):
    def __str__(self) -> str:
        return f"torchmask cannot build its kernels: {super().__str__()}"


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    # PyPI's runtime lies with torch, which may be in another environment than PyPI's nvcc.
    other_parts: tuple[Path, ...] = ()

    def find(self, *patterns: str) -> Path | None:
        """The first match in the toolkit, whether NVIDIA, PyPI, conda or Debian laid it out."""
        matches = (
            path
            for pattern in patterns
            for part in (self.home, *self.other_parts)
            for layout in ("", "targets/*/")
            for path in sorted(part.glob(layout + pattern))
        )
        return next(matches, None)

    def stage(self, folder: Path) -> list[str]:
        """Returns the command that runs it in this folder, through links that need no quoting."""
        (folder / "cuda_runtime").symlink_to(self.find("include/cuda_runtime.h").parent)  # type: ignore[union-attr]
        (folder / "cuda").symlink_to(self.home)
        home = self.home if re.fullmatch(r"[\w./+-]+", str(self.home)) else "cuda"
        host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
        return [f"{home}/bin/nvcc", *host, "-Icuda_runtime"]


def check_system() -> None:
    if (system := platform.system()) != "Linux":
        raise BuildError(f"only Linux is supported, not {system.replace('Darwin', 'macOS')}.")


def check_not_rocm() -> None:
    """torch for ROCm presents AMD's GPUs as CUDA devices."""
    if torch.version.hip:
        raise BuildError("only NVIDIA's GPUs are supported, and this torch is built for ROCm.")


def find_cxx() -> str:
    """As torch reads CXX: one program, with no arguments."""
    program = os.environ.get("CXX", "c++")
    path = shutil.which(program)
    if path is None:
        raise BuildError(
            f"the C++ compiler {program!r} was not found. Install g++ (on Debian and Ubuntu: "
            "apt install g++), or set CXX to the name or path of one compiler."
        )
    return path


def cuda_release() -> str:
    """The driver runs torch's CUDA, so it runs any that is no later. A CPU build sets no bound."""
    return torch.version.cuda or _LATEST


def find_toolkit(architectures: Collection[int] = ()) -> Toolkit:
    """The one that CUDA_HOME names, or else the first that can build for these GPUs."""
    check_not_rocm()
    release = cuda_release()
    major = _major(release)
    need = f"nvcc {_OLDEST} to {major}.x"
    if recent := [(_FIRST_NVCC[n], n) for n in architectures if n in _FIRST_NVCC]:
        first, number = max(recent)
        if _major(first) > major:
            raise BuildError(
                f"sm_{number} needs nvcc {first} or later, but torch is built for CUDA {release}. "
                f"Install a torch for CUDA {_major(first)}."
            )
        need += f", and {first} or later for sm_{number}"
        release = max(release, first, key=_numbers)

    from_pypi = tuple(Path(entry, "nvidia", f"cu{major}").absolute() for entry in sys.path)
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        homes = [Path(chosen)]
    else:
        homes = list(from_pypi)
        if nvcc := shutil.which("nvcc"):
            homes.append(Path(nvcc).resolve().parents[1])
        homes.append(_DEFAULT_HOME)

    faults = []
    for home in dict.fromkeys(homes):
        if toolkit := _toolkit_at(home, from_pypi if home in from_pypi else ()):
            fault = _fault_of(toolkit, major, architectures)
            if fault is None:
                return toolkit
            faults.append(f"the nvcc in {toolkit.home} {fault}")
    absent = f"CUDA_HOME is {chosen}, which has no usable nvcc" if chosen else "none was found"
    raise BuildError(
        f"CUDA tensors need {need}, but {'; '.join(faults) or absent}. Set CUDA_HOME to a CUDA "
        f"{release} toolkit, or leave it unset and run: {_install_command(release)}"
    )


def run(command: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a tool, and gathers all that it prints in `stdout`."""
    return subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
        **options,
    )


def errors_in(output: str) -> list[str]:
    """The lines of a compiler's output that say why it failed."""
    lines = output.strip().splitlines()
    errors = [line for line in lines if re.search(r"\b(error|fatal)\b *:|#error", line)]
    return [line[:300] for line in list(dict.fromkeys(errors))[:3] or lines[-3:]]


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))


def _major(release: str) -> int:
    return _numbers(release)[0]


def _install_command(release: str) -> str:
    # PyPI's nvcc package for CUDA 12 holds only ptxas.
    if _major(release) == 12:
        return f"conda install -c conda-forge cuda-nvcc={release}"
    return f'pip install "cuda-toolkit[cccl,crt,nvcc,nvvm]=={release}.*"'


def _toolkit_at(home: Path, other_parts: tuple[Path, ...]) -> Toolkit | None:
    nvcc = shutil.which("nvcc", path=home / "bin")
    if nvcc is None:
        return None
    release = re.search(r"release (\d+\.\d+)", run([nvcc, "--version"]).stdout)
    toolkit = Toolkit(home.absolute(), release[1], other_parts) if release else None
    return toolkit if toolkit and toolkit.find("include/cuda_runtime.h") else None


def _fault_of(toolkit: Toolkit, major: int, architectures: Collection[int]) -> str | None:
    if not _numbers(_OLDEST) <= _numbers(toolkit.version) < (major + 1,):
        return f"is {toolkit.version}"
    if not toolkit.find(*STATIC_RUNTIME):
        return "has no libcudart_static.a"
    known = run([toolkit.home / "bin" / "nvcc", "--list-gpu-code"]).stdout.split()
    if unknown := [f"sm_{n}" for n in sorted(architectures) if f"sm_{n}" not in known]:
        return f"is {toolkit.version}, which cannot compile for {', '.join(unknown)}"
    trial = _compile_trial_kernel(toolkit)
    if trial.returncode == 0:
        return None
    if toolkit.other_parts and (mismatch := _mismatched_packages(toolkit)):
        return f"is {toolkit.version}, and does not work with {' and '.join(mismatch)}"
    return (
        f"cannot compile a small kernel ({' '.join(errors_in(trial.stdout)[:1])}). "
        "If its host compiler is at fault, set CC to another"
    )


def _compile_trial_kernel(toolkit: Toolkit) -> subprocess.CompletedProcess[str]:
    """Versions alone do not tell which mixtures of parts and host compilers work."""
    with tempfile.TemporaryDirectory(prefix="torchmask-") as name:
        folder = Path(name)
        (folder / "trial.cu").write_text(_TRIAL_KERNEL)
        return run([*toolkit.stage(folder), "-c", "trial.cu"], cwd=folder)


def _mismatched_packages(toolkit: Toolkit) -> list[str]:
    """PyPI's nvcc does not pin its other parts, so pip may take them from another release."""
    installed = (next(iter(metadata.distributions(name=name)), None) for name in _PYPI_PARTS)
    return [
        f"{name} {package.version if package else 'missing'}"
        for name, package in zip(_PYPI_PARTS, installed, strict=True)
        if not (package and package.version.startswith(f"{toolkit.version}."))
    ]
