"""Sorts one end of the edges, or finds the sort that an earlier layer made of the same nodes.

An index can change without its version changing, so only its contents decide. A sort is held
weakly: it lasts while autograd's graph needs it.
"""

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from torchmask._ops.groups import Groups

_recent: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def groups_of(index: Tensor, size: int) -> Groups:
    """It waits for the GPU."""
    place = torch.cuda.current_stream(index.device) if index.is_cuda else index.device
    # The offset tells the two rows of an edge_index apart.
    key = (place, len(index), index.storage_offset(), size, torch.is_inference_mode_enabled())
    ids = _recent.get(key)
    if ids is not None and torch.equal(ids, index):
        return Groups._of_parts(ids, vars(ids)["sort_of_ids"], is_in_order=False)

    for node in torch.stack(index.aminmax()).tolist() if len(index) else ():
        if not 0 <= node < size:
            raise IndexError(
                f"'edge_index' names node {node}, but valid indices lie in the interval [0, {size})"
            )
    groups = Groups(index, size, check=False)
    vars(groups._ids)["sort_of_ids"] = groups._sort
    _recent[key] = groups._ids
    return groups
