"""GPU architectures, named as nvcc names them: sm_90 is machine code and compute_90 is PTX."""

import os
import re
from collections.abc import Iterable

import torch

from torchmask._build.toolchain import BuildError, check_not_rocm

OLDEST = 75


def of_visible_gpus() -> set[int]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return {10 * major + minor for major, minor in capabilities}


def to_build() -> tuple[str, ...]:
    """Those of TORCH_CUDA_ARCH_LIST, or else of the visible GPUs."""
    from torch.utils import cpp_extension

    check_not_rocm()
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "native") in ("", "native") and not of_visible_gpus():
        raise BuildError(
            'no GPU is visible, so name the ones to build for, as in TORCH_CUDA_ARCH_LIST="8.0 9.0"'
        )
    targets = [flag.rpartition("code=")[2] for flag in cpp_extension._get_cuda_arch_flags()]
    supported = tuple(target for target in targets if _number(target) >= OLDEST)
    if not supported:
        raise BuildError(f"compute capability 7.5 or later is needed, not {', '.join(targets)}")
    return supported


def numbers(targets: Iterable[str]) -> set[int]:
    return set(map(_number, targets))


def nvcc_flags(targets: Iterable[str]) -> list[str]:
    return [f"-gencode=arch=compute_{t.partition('_')[2]},code={t}" for t in targets]


def cover(targets: Iterable[str], gpus: set[int]) -> bool:
    return all(any(_runs_on(target, gpu) for target in targets) for gpu in gpus)


def nearness(targets: Iterable[str], gpus: set[int]) -> int:
    """Greater for code that was built for later architectures among those that run."""
    return sum(max(_number(t) for t in targets if _runs_on(t, gpu)) for gpu in gpus)


def _number(target: str) -> int:
    return int(re.sub(r"\D", "", target))


def _runs_on(target: str, gpu: int) -> bool:
    number = _number(target)
    if target.endswith("a"):
        return number == gpu
    return number <= gpu and (target.startswith("compute") or number // 10 == gpu // 10)
