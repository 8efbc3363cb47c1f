"""GPU architectures, named as nvcc names them: sm_90 is machine code and compute_90 is PTX."""

import os
import re
from collections.abc import Iterable

import torch

from torchmask._build.toolchain import BuildError, check_not_rocm

OLDEST = 75
# Jetson's GPUs share no machine code with the others of their generation.
_INTEGRATED = {87, 101}


def of_visible_gpus() -> set[int]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return {10 * major + minor for major, minor in capabilities}


def supported_among(gpus: set[int]) -> set[int]:
    """A GPU that is too old must not keep the others from working."""
    supported = {gpu for gpu in gpus if gpu >= OLDEST}
    if gpus and not supported:
        raise BuildError(f"compute capability 7.5 or later is needed, not {_capabilities(gpus)}")
    return supported


def to_build() -> tuple[str, ...]:
    """Those of TORCH_CUDA_ARCH_LIST, or else of the visible GPUs."""
    from torch.utils import cpp_extension

    check_not_rocm()
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "native") in ("", "native") and not of_visible_gpus():
        raise BuildError(
            'no GPU is visible, so name the ones to build for, as in TORCH_CUDA_ARCH_LIST="8.0 9.0"'
        )
    try:
        flags = cpp_extension._get_cuda_arch_flags()
    except ValueError as error:
        raise BuildError(f"{error}. Set TORCH_CUDA_ARCH_LIST to ones that torch knows.") from None
    targets = [flag.rpartition("code=")[2] for flag in flags]
    supported = tuple(target for target in targets if _number(target) >= OLDEST)
    if not supported:
        raise BuildError(f"compute capability 7.5 or later is needed, not {', '.join(targets)}")
    return supported


def to_build_for(gpus: set[int]) -> tuple[str, ...]:
    targets = to_build()
    if not cover(targets, gpus):
        raise BuildError(
            f"the visible GPUs need TORCH_CUDA_ARCH_LIST to cover {_capabilities(gpus)}; it gives "
            f"{', '.join(targets)}. Extend it or unset it."
        )
    return targets


def machine_code(targets: Iterable[str]) -> list[str]:
    return [target for target in targets if target.startswith("sm_")]


def numbers(targets: Iterable[str]) -> set[int]:
    return set(map(_number, targets))


def nvcc_flags(targets: Iterable[str]) -> list[str]:
    return [f"-gencode=arch=compute_{t.partition('_')[2]},code={t}" for t in targets]


def cover(targets: Iterable[str], gpus: set[int]) -> bool:
    return all(any(_runs_on(target, gpu) for target in targets) for gpu in gpus)


def nearness(targets: Iterable[str], gpus: set[int]) -> tuple[int, int]:
    """Greater for machine code on more of the GPUs, and then for later architectures that run."""
    return (
        sum(cover(machine_code(targets), {gpu}) for gpu in gpus),
        sum(max(_number(t) for t in targets if _runs_on(t, gpu)) for gpu in gpus),
    )


def _capabilities(gpus: set[int]) -> str:
    return " ".join(f"{gpu / 10:.1f}" for gpu in sorted(gpus))


def _number(target: str) -> int:
    return int(re.sub(r"\D", "", target))


def _runs_on(target: str, gpu: int) -> bool:
    number = _number(target)
    if target.startswith("compute") and not target.endswith("a"):
        return number <= gpu
    if target.endswith("a") or _INTEGRATED & {number, gpu}:
        return number == gpu
    return number <= gpu and number // 10 == gpu // 10
