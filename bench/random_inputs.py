"""Tensors, masks and indices as users bring them: of any shape, permuted or sliced."""

import math
import random
from typing import TypeVar

import torch
from torch import Tensor

from bench.workloads import Shape

_SIZES = (2, 3, 4, 5, 8, 16, 17, 32, 49, 64, 100, 128, 250, 256, 768, 1000, 1024)

_T = TypeVar("_T")


class Draw(random.Random):
    """The random choices of one case, whose size lies between two powers of two.

    As a string, it lists them.
    """

    def __init__(self, seed: int, device: str, powers: tuple[int, int]) -> None:
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device = device
        self.dtype = self.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        self.backward = self.random() < 0.5
        self.shape = self._shape(int(2 ** self.uniform(*powers)))
        self._layout = self.choice(["contiguous", "permuted", "sliced"])
        self._notes: list[str] = []

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return ", ".join([f"{dtype} {self.shape}", *self._notes, *["backward"] * self.backward])

    def note(self, name: str, value: _T) -> _T:
        if value:
            self._notes.append(name if value is True else f"{name} {value}")
        return value

    def _shape(self, numel: int) -> Shape:
        """Sizes from the list, and one that makes up the number of elements."""
        dims = self.randint(2, 5)
        while math.prod(sizes := self.choices(_SIZES, k=dims - 1)) > numel // 2:
            pass
        sizes.insert(self.randrange(dims), numel // math.prod(sizes))
        return tuple(sizes)

    def dim(self) -> int:
        dim = self.randrange(len(self.shape))
        self._notes.append(f"dim {dim}")
        return dim

    def width(self, *choices: int) -> int:
        """For a new last dim. Neither a result nor a weight may dwarf the input."""
        features = self.shape[-1]
        most = 8 * min(features, math.prod(self.shape) // features)
        return self.choice([n for n in choices if n <= most])

    def data(self, shape: Shape | None = None) -> Tensor:
        """In the case's kind of layout. Two tensors need not have the same strides."""
        shape = shape or self.shape
        dims = list(range(len(shape)))
        order = self.sample(dims, len(dims)) if self._layout == "permuted" else dims
        room, step, cut = list(shape), 1, self.choice(dims)
        if self._layout == "sliced":
            step = self.choice([1, 1, 2])
            room[cut] = shape[cut] * step + self.choice([0, 1] if step > 1 else [1, 3, shape[cut]])
        whole = torch.empty_permuted(room, order, dtype=self.dtype, device=self.device).normal_()
        tensor: Tensor = whole[(*[slice(None)] * cut, slice(0, shape[cut] * step, step))]
        self.note("strides", not tensor.is_contiguous() and tensor.stride())
        return tensor

    def copy_of(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    def weight(self, rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, device=self.device).div(math.sqrt(columns)).to(self.dtype)

    def _density(self) -> float:
        return self.note("density", self.choice([0.02, 0.15, 0.5, 0.5, 0.9]))

    def mask_for(self, x: Tensor, may_broadcast: bool = True) -> Tensor:
        """With the strides of `x > 0`, or contiguous, or broadcast along some dims."""
        kind = self.note(
            "mask", self.choice(["alike", "alike", "contiguous", *["broadcast"] * may_broadcast])
        )
        if kind == "alike":
            return torch.rand_like(x, dtype=torch.float32) < self._density()
        shape = [1 if kind == "broadcast" and self.random() < 0.5 else n for n in x.shape]
        return self._mask(self.note("of", tuple(shape)) if kind == "broadcast" else self.shape)

    def mask_over_dims(self) -> tuple[Tensor, int]:
        first = self.dim()
        last = self.randrange(first, len(self.shape))
        return self._mask(self.note("mask of", self.shape[first : last + 1])), first

    def _mask(self, shape: Shape) -> Tensor:
        mask = torch.rand(shape, device=self.device) < self._density()
        mask.view(-1)[0] = True
        return mask

    def _count(self, length: int) -> int:
        return self.note("indices", math.ceil(length * self.choice([0.25, 1, 2])))

    def index(self, length: int) -> Tensor:
        return torch.randint(length, (self._count(length),), device=self.device)

    def aligned_index(self, dim: int) -> Tensor:
        """As `torch.gather` takes it. Half of them are expanded along the dims after `dim`."""
        shape = (*self.shape[:dim], self._count(self.shape[dim]), *self.shape[dim + 1 :])
        own = self.choice([dim + 1, len(shape)])
        self.note("expanded", own < len(shape))
        index = torch.randint(self.shape[dim], shape[:own], device=self.device)
        return index.view(*shape[:own], *[1] * (len(shape) - own)).expand(shape)
