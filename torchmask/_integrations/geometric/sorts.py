"""Sorts one end of the edges, or finds the sort that an earlier layer made of the same nodes.

An index can change without its version changing, so only its contents decide. A sort is held
weakly: it lasts while autograd's graph needs it.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmask._integrations.checkpoints import saved_tensor_hooks
from torchmask._integrations.transfers import start_to_host
from torchmask._ops.aggregate import Reduce
from torchmask._ops.groups import Groups
from torchmask._ops.scatter import scatter_reduce
from torchmask._ops.take import index_select

_recent: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


class End(NamedTuple):
    ids: Tensor
    nodes: int


class Sorts:
    """Those of one call of a layer, which compares each index with its sort just once."""

    def __init__(self) -> None:
        self.checked: dict[Hashable, tuple[End, Groups]] = {}
        self.has_unsorted = False

    # Autograd would hold a sort, at 12 bytes an edge. That pays only where it spares a tensor of
    # edges by features, so these two, which make or take such a tensor, save just the index.

    def gather_unsorted(self, nodes: Tensor, end: End) -> Tensor:
        self.has_unsorted = True
        return index_select(nodes, 0, end.ids)

    def reduce_unsorted(self, rows: Tensor, end: End, reduce: Reduce) -> Tensor:
        self.has_unsorted = True
        zeros = rows.new_zeros(()).expand(end.nodes, *rows.shape[1:])
        index = end.ids.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
        return scatter_reduce(zeros, 0, index, rows, reduce, include_self=False)

    def use(self, kernel: Callable[..., Tensor], *ends: End) -> Tensor:
        """Calls a pure function with a `Groups` for each end.

        A recent sort is nearly always right. So a GPU starts on the kernel with it, and has work
        while the host waits to hear whether the index is still the same.
        """
        keys, guessed, result = list(map(_identity, ends)), {}, None
        for key, end in zip(keys, ends, strict=True):
            if key not in self.checked:
                recent = _recent_sort(end)
                self.checked[key] = end, recent or _sort(end)
                if recent:
                    guessed[key] = end, start_to_host(recent._ids.ne(end.ids).any())
        # A checkpoint would save the tensors of a wrong guess in only one of its runs.
        if guessed and ends[0].ids.is_cuda and not saved_tensor_hooks():
            result = kernel(*(self.checked[key][1] for key in keys))
        for key, (end, differs) in guessed.items():
            if differs():
                self.checked[key], result = (end, _sort(end)), None
        return kernel(*(self.checked[key][1] for key in keys)) if result is None else result


def _identity(end: End) -> Hashable:
    version = 0 if end.ids.is_inference() else end.ids._version
    return end.ids.data_ptr(), end.ids.stride(), len(end.ids), version, end.nodes


def _likeness(end: End) -> Hashable:
    """The offset tells the two rows of an edge_index apart."""
    ids = end.ids
    place = torch.cuda.current_stream(ids.device) if ids.is_cuda else ids.device
    return place, len(ids), ids.storage_offset(), end.nodes, torch.is_inference_mode_enabled()


def _recent_sort(end: End) -> Groups | None:
    ids = _recent.get(_likeness(end))
    return None if ids is None else Groups._of_parts(ids, vars(ids)["sort"], is_in_order=False)


def _sort(end: End) -> Groups:
    index, nodes = end
    for node in torch.stack(index.aminmax()).tolist() if len(index) else ():
        if not 0 <= node < nodes:
            interval = f"valid indices lie in the interval [0, {nodes})"
            raise IndexError(f"'edge_index' names node {node}, but {interval}")
    groups = Groups(index, nodes, check=False)
    vars(groups._ids)["sort"] = groups._sort
    _recent[_likeness(end)] = groups._ids
    return groups
