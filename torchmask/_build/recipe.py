"""What goes into each library, and the keys that tell one build from another."""

import hashlib
import platform
import runpy
from dataclasses import dataclass
from pathlib import Path

import torch

from torchmask._build.toolchain import cuda_release

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the sources inside the package. A checkout has them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).parent
SHIPPED = _PACKAGE / "_libraries"  # Only the wheel of `make wheel` has this folder.

# No fused multiply-add on either device, so that both round alike.
CXX_FLAGS = ["-O3", "-fopenmp-simd", "-ffp-contract=off", "-fvisibility=hidden"]
CXX_FLAGS += ["-fno-trapping-math"]  # Without it, gcc vectorises no loop that selects by a float.
NVCC_FLAGS = ["-O3", "--fmad=false", "-std=c++17", "--expt-relaxed-constexpr"]
NVCC_FLAGS += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
LINK_FLAGS = ["-Wl,--as-needed", "-Wl,--exclude-libs,ALL"]


@dataclass(frozen=True)
class Recipe:
    name: str
    # Patterns under csrc/. Each file is compiled by itself.
    files: tuple[str, ...]
    # Folders whose files are compiled as one, because torch's headers take far longer than they do.
    # With few cores several share a compiler, so they stand in the order that balances two.
    units: tuple[str, ...]
    headers: tuple[str, ...]

    def key(self) -> str:
        """Names a build on this machine, for the torch that is running."""
        if self is CUDA:  # It holds CUDA's runtime, which needs a driver of its major version.
            return self._digest(cuda_release().partition(".")[0], platform.libc_ver())
        return self._digest((torch.__version__, torch.version.git_version), platform.libc_ver())

    def portable_key(self, torch_folder: Path = TORCH) -> str:
        """Names a build for a wheel. The main library serves every build of one release of torch
        that has the same commit and configuration, such as its CPU and CUDA builds."""
        if self is CUDA:
            return self._digest()
        version = runpy.run_path(str(torch_folder / "version.py"))
        release = version["__version__"].partition("+")[0], version["git_version"], version["debug"]
        macros = matching(torch_folder, ("include/torch/headeronly/macros/cmake_macros.h",))
        return self._digest(
            release, torch.compiled_with_cxx11_abi(), [*map(Path.read_text, macros)]
        )

    def _digest(self, *facts: object) -> str:
        patterns = (*self.files, *self.headers, *(f"{unit}/*" for unit in self.units))
        system = platform.system(), platform.machine()
        return _digest(patterns, *facts, system, CXX_FLAGS, NVCC_FLAGS, LINK_FLAGS)


def matching(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(root.glob(pattern))]


def abi_flag() -> str:
    """The two libraries share their jobs, and each refuses the other unless this is the same."""
    return f"-DTORCHMASK_ABI=0x{_digest(_SHARED)[:15]}"


def _digest(patterns: tuple[str, ...], *facts: object) -> str:
    digest = hashlib.sha256(repr(facts).encode())
    for path in matching(SOURCES, patterns):
        digest.update(path.relative_to(SOURCES).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:20]


_SHARED = ("kernels/core/**/*.h",)

# The main library: the operators and the CPU kernels. CUDA tensors need it too.
CPU = Recipe(
    "cpu",
    files=("kernels/cpu/**/*.cpp",),
    units=tuple(
        f"torch/{name}"
        for name in ("routes", "index", "support", "masks", "segment", "lora", "dropout")
    ),
    headers=(*_SHARED, "kernels/cpu/**/*.h", "kernels/cuda/tuning.h"),
)
CUDA = Recipe(
    "cuda",
    files=("kernels/cuda/**/*.cu",),
    units=(),
    headers=(*_SHARED, "kernels/cuda/**/*.h", "kernels/cuda/**/*.cuh"),
)
