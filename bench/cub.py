"""Builds and calls the CUB peer."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from torchmask._build import toolchain


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        nvcc, built = toolchain.find_toolkit().home / "bin" / "nvcc", Path(folder, "cub.so")
        flags = ["-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run([nvcc, *flags, Path(__file__).with_suffix(".cu"), "-o", built], check=True)
        return ctypes.CDLL(str(built))


def select(mask: Tensor, data: Tensor | None = None) -> Tensor:
    """The selected elements of `data`, or their positions, at the front of a full-size tensor.

    Unlike the other peers it does not bring the count to the host.
    """
    output = torch.empty_like(mask, dtype=torch.int64 if data is None else data.dtype)
    count, size = mask.new_empty((), dtype=torch.int64), ctypes.c_size_t()

    def address(tensor: Tensor | None) -> ctypes.c_void_p:
        return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())

    def run(scratch: Tensor | None) -> None:
        status = _library().select_flagged(
            address(scratch),
            ctypes.byref(size),
            address(data),
            0 if data is None else data.itemsize,
            *map(address, (mask, output, count)),
            ctypes.c_int64(mask.numel()),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        if status != 0:
            raise RuntimeError(f"CUB failed with CUDA error {status}")

    run(None)
    run(mask.new_empty(size.value))
    return output
