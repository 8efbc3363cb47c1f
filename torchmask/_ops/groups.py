"""An index that is sorted once and used many times."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmask._runtime.dispatch import call_for_pair
from torchmask._runtime.tracing import is_exporting


class Groups:
    """A snapshot of which of `size` groups each member belongs to, sorted by group.

    Member `j` belongs to group `ids[j]`, or to none if that is -1. Any other id outside `[0, size)`
    is an IndexError. The tensors that it gives are int64 copies, and none waits for the GPU.
    """

    def __init__(self, ids: Tensor, size: int, *, check: bool = True) -> None:
        # The sort is the offsets and then, unless the members are in order, the order and its ids.
        self._ids, self._sort = call_for_pair("Groups", ids, size, is_exporting(), check)
        self._is_in_order = False

    @classmethod
    def from_offsets(cls, offsets: Tensor, length: int, *, check: bool = True) -> "Groups":
        """Of `length` members, group `g` has `offsets[g]` to `offsets[g + 1]`. It sorts nothing."""
        return cls._from_offsets("Groups.from_offsets", offsets, length, check)

    @classmethod
    def _from_offsets(cls, function: str, offsets: Tensor, length: int, check: bool) -> "Groups":
        parts = call_for_pair("from_offsets", offsets, length, is_exporting(), check, function)
        return cls._of_parts(*parts, is_in_order=True)

    @classmethod
    def _of_parts(cls, ids: Tensor, sort: Tensor, is_in_order: bool) -> "Groups":
        groups = cls.__new__(cls)
        groups._ids, groups._sort, groups._is_in_order = ids, sort, is_in_order
        return groups

    @property
    def size(self) -> int:
        """The number of groups."""
        return self._sort.shape[0] - 1 - (0 if self._is_in_order else 2 * self._ids.shape[0])

    @property
    def device(self) -> torch.device:
        return self._ids.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Groups":
        """The same groups on another device, with no new sort."""
        device = torch.device(device)
        return self._with(lambda part: part.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Groups":
        """A copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._with(Tensor.pin_memory)

    def _with(self, move: Callable[[Tensor], Tensor]) -> "Groups":
        return self._of_parts(move(self._ids), move(self._sort), self._is_in_order)

    @property
    def ids(self) -> Tensor:
        """The group of each member, or -1."""
        return self._ids.to(torch.int64, copy=True)

    @property
    def order(self) -> Tensor:
        """The members by group, stably, with those of no group last."""
        if self._is_in_order:
            return torch.arange(self._ids.shape[0], device=self._ids.device)
        return self._sort.narrow(0, self.size + 1, self._ids.shape[0]).to(torch.int64, copy=True)

    @property
    def offsets(self) -> Tensor:
        """Group `g` is `order[offsets[g]:offsets[g + 1]]`."""
        return self._sort.narrow(0, 0, self.size + 1).to(torch.int64, copy=True)

    @property
    def counts(self) -> Tensor:
        """The number of members of each group."""
        return (self._sort.narrow(0, 1, self.size) - self._sort.narrow(0, 0, self.size)).long()

    def __repr__(self) -> str:
        return f"Groups(members={self._ids.shape[0]}, size={self.size}, device='{self.device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles hold plain ids, so the layout of the sort is free to change.
        return Groups, (self.ids, self.size)


Groups.__module__ = "torchmask"
torch.serialization.add_safe_globals([Groups])


def split_groups(groups: Groups) -> tuple[Tensor, Tensor, int]:
    """Operators take a Groups as its ids, their sort and its size."""
    return groups._ids, groups._sort, groups.size


def split_index(index: Tensor | Groups) -> tuple[Tensor, Tensor | None, int | None]:
    return split_groups(index) if isinstance(index, Groups) else (index, None, None)


def check_groups(function: str, groups: object) -> None:
    if not isinstance(groups, Groups):
        raise TypeError(
            f"{function}: groups must be a Groups, not {type(groups).__name__}; "
            "make one with Groups(ids, size)"
        )
