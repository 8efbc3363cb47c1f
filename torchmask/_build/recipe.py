"""What goes into each library, and the key that tells one build from another."""

import hashlib
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the sources inside the package. A checkout has them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

# No fused multiply-add on either device, so that both round alike.
CXX_FLAGS = ["-O3", "-fopenmp-simd", "-ffp-contract=off", "-fvisibility=hidden"]
CXX_FLAGS += ["-fno-trapping-math"]  # Without it, gcc vectorises no loop that selects by a float.
NVCC_FLAGS = ["-O3", "--fmad=false"]
LINK_FLAGS = ["-Wl,--as-needed"]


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
        digest = hashlib.sha256()
        torch_build = (torch.__version__, torch.version.git_version, torch.version.cuda)
        system = (platform.system(), platform.machine(), platform.libc_ver())
        digest.update(repr((torch_build, system, CXX_FLAGS, NVCC_FLAGS, LINK_FLAGS)).encode())
        patterns = (*self.files, *self.headers, *(f"{unit}/*" for unit in self.units))
        for path in matching(SOURCES, patterns):
            digest.update(path.relative_to(SOURCES).as_posix().encode() + b"\0" + path.read_bytes())
        return digest.hexdigest()[:20]


def matching(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(root.glob(pattern))]


# The operators and the CPU kernels. CUDA tensors need this library too.
CPU = Recipe(
    "cpu",
    files=("cpu/**/*.cpp",),
    units=(
        "ops/routes",
        "ops/index",
        "ops/support",
        "ops/masks",
        "ops/segment",
        "ops/lora",
        "ops/dropout",
    ),
    headers=("core/**/*.h", "cpu/**/*.h", "cuda/tuning.h"),
)
CUDA = Recipe(
    "cuda",
    files=("ops/cuda_library.cpp", "cuda/**/*.cu"),
    units=(),
    headers=("core/**/*.h", "cuda/**/*.h", "cuda/**/*.cuh", "ops/support/gpu.h"),
)
