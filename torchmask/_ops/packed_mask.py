"""A mask that is read once and used many times."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmask._runtime.dispatch import call
from torchmask._runtime.type_checks import check_tensor


class PackedMask:
    """A snapshot of which elements of a tensor are nonzero, at about one bit an element.

    It serves as the mask of any function, any number of times, and waits for the GPU to tell its
    count at most once.
    """

    def __init__(self, tensor: Tensor) -> None:
        check_tensor("PackedMask", "tensor", tensor)
        self._buffer = call("pack", tensor)
        self._shape = tensor.shape
        self._known_count: list[int] = []  # Empty or one number; shared with every reshape.
        self._replayed = _is_captured(self._buffer)  # Then each replay changes the count.

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._buffer.device

    @property
    def count(self) -> Tensor:
        """The number of trues, as a 0-dim int64 tensor on the mask's device."""
        return self._buffer[0].clone()

    def indices(self, size: int | None = None) -> Tensor:
        """The flat index of each true. With a `size`, cut or padded with -1, and with no wait."""
        count = self._host_count() if size is None else None
        return call("nonzero", self._buffer, (self._numel(),), count, size).squeeze(1).detach()

    def count_before(self, positions: Tensor | Sequence[int]) -> Tensor:
        """The number of trues before each flat position, which must lie in `[0, numel]`."""
        if not isinstance(positions, Tensor):
            positions = torch.tensor(positions, device="cpu")
            positions = positions if positions.numel() else positions.long()
        return call("count_before", self._buffer, self._numel(), positions)

    def reshape(self, shape: int | Sequence[int]) -> "PackedMask":
        """The same bits under another shape. One size may be -1."""
        sizes = (shape,) if isinstance(shape, int) else shape
        return self._with(
            self._buffer, torch.empty(self._shape, device="meta").reshape(sizes).shape
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedMask":
        """The same bits on another device."""
        moved = self._buffer.to(torch.device(device), non_blocking=non_blocking)
        return self._with(moved, self._shape)

    def pin_memory(self) -> "PackedMask":
        """A copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._with(self._buffer.pin_memory(), self._shape)

    def _with(self, buffer: Tensor, shape: torch.Size) -> "PackedMask":
        other = PackedMask.__new__(PackedMask)
        other._buffer, other._shape = buffer, shape
        other._known_count = self._known_count
        other._replayed = self._replayed or _is_captured(buffer)
        return other

    def unpack(self) -> Tensor:
        """The mask as a bool tensor."""
        return call("unpack", self._buffer, self._shape)

    def __repr__(self) -> str:
        # Printing must not wait for a GPU.
        known = self._known_count or (type(self._buffer) is Tensor and self._buffer.is_cpu)
        count = f", count={self._host_count()}" if known else ""
        return f"PackedMask(shape={tuple(self._shape)}{count}, device='{self.device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles hold plain bools, so the packed layout is free to change.
        return PackedMask, (self.unpack(),)

    def _numel(self) -> int:
        return math.prod(self._shape)

    def _host_count(self) -> int:
        if self._known_count:
            return self._known_count[0]
        if _is_captured(self._buffer):
            raise RuntimeError(
                "torchmask: a result whose length depends on a mask cannot be captured in a CUDA "
                "graph; pass size="
            )
        count: int = self._buffer[0].item()  # type: ignore[assignment]
        if torch.compiler.is_compiling():
            torch._check(count >= 0)
        outlives_its_trace = type(self._buffer) is Tensor and not isinstance(count, int)
        if not (self._replayed or outlives_its_trace):
            self._known_count.append(count)
        return count


PackedMask.__module__ = "torchmask"
torch.serialization.add_safe_globals([PackedMask])

Mask = Tensor | PackedMask


def _is_captured(buffer: Tensor) -> bool:
    on_gpu = not torch.compiler.is_compiling() and type(buffer) is Tensor and buffer.is_cuda
    return on_gpu and torch.cuda.is_current_stream_capturing()


def split_mask(mask: Mask) -> tuple[Tensor, torch.Size | None]:
    """Operators take a mask as a tensor and, if that is a packed buffer, the mask's shape."""
    return (mask._buffer, mask._shape) if isinstance(mask, PackedMask) else (mask, None)


def count_for_size(mask: Mask, size: int | None) -> int | None:
    """A PackedMask's count, if the length of the result hangs on it."""
    return mask._host_count() if size is None and isinstance(mask, PackedMask) else None


def _may_wait_for(mask: PackedMask) -> bool:
    is_real = not torch.compiler.is_compiling() and type(mask._buffer) is Tensor
    return is_real and mask._buffer.is_cuda and not _is_captured(mask._buffer)


def count_for_put(input: Tensor, mask: Mask, values: object, dim: int, check: bool) -> int | None:
    """A PackedMask's count, if `values` has a slice for each true, and that is to be checked."""
    if not (check and isinstance(mask, PackedMask) and _may_wait_for(mask)):
        return None
    if not (isinstance(input, Tensor) and isinstance(values, Tensor) and isinstance(dim, int)):
        return None
    row_dims = (input.dim() - dim if dim >= 0 else -dim) - len(mask.shape)
    has_slices = 0 <= row_dims < values.dim() and values.shape[-1 - row_dims] != 1
    return mask._host_count() if has_slices else None


def count_for_check(input: Tensor, mask: Mask, source: Tensor, check: bool) -> int | None:
    """A PackedMask's count, if a check would otherwise wait for it at every call."""
    if not (check and isinstance(mask, PackedMask) and _may_wait_for(mask)):
        return None
    if not (isinstance(input, Tensor) and isinstance(source, Tensor)):
        return None  # The operator names the argument.
    if type(source.numel()) is not int:  # A fake tensor's may depend on data.
        return None
    sizes = itertools.zip_longest(input.shape[::-1], mask.shape[::-1], fillvalue=1)
    long_enough_for_any_count = source.numel() >= math.prod(map(max, sizes))
    return None if long_enough_for_any_count else mask._host_count()
