"""Finds the compilers."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch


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
            "apt install g++), or set CXX to the name or path of one compiler that has OpenMP."
        )
    return path


def find_toolkit() -> Toolkit:
    """The toolkit that CUDA_HOME names, or else the first of torch's major version."""
    check_not_rocm()
    if torch.version.cuda is None:
        raise BuildError(f"torch {torch.__version__} has no CUDA. Install a CUDA build of torch.")
    major = torch.version.cuda.split(".")[0]
    from_pypi = tuple(Path(entry, "nvidia", f"cu{major}").absolute() for entry in sys.path)
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        homes = [Path(chosen)]
    else:
        homes = list(from_pypi)
        if nvcc := shutil.which("nvcc"):
            homes.append(Path(nvcc).resolve().parents[1])
        homes.append(Path("/usr/local/cuda"))

    candidates = (_toolkit_at(home, from_pypi if home in from_pypi else ()) for home in homes)
    found = [toolkit for toolkit in candidates if toolkit]
    for toolkit in found:
        if toolkit.version.split(".")[0] == major:
            return toolkit
    if found:
        problem = f"the nvcc in {found[0].home} is {found[0].version}"
    else:
        problem = f"CUDA_HOME is {chosen}, which has no usable nvcc" if chosen else "none was found"
    raise BuildError(
        f"CUDA tensors need nvcc {major}.x to match torch, but {problem}. Set CUDA_HOME to a CUDA "
        f"{major} toolkit, or leave it unset and install torchmask's cuda extra: "
        'pip install ".[cuda]" in its folder.'
    )


def _toolkit_at(home: Path, other_parts: tuple[Path, ...]) -> Toolkit | None:
    nvcc = shutil.which("nvcc", path=home / "bin")
    if nvcc is None:
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+\.\d+)", banner)
    toolkit = Toolkit(home.absolute(), release[1], other_parts) if release else None
    return toolkit if toolkit and toolkit.find("include/cuda_runtime.h") else None
