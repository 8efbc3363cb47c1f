"""A plan on the device: it moves tensors between their padded and their packed layout."""

import torch
from torch import Tensor

from torchmask._integrations.transfers import parts_of
from torchmask._integrations.transformers.plan import Plan
from torchmask._ops.groups import Groups
from torchmask._ops.take import take


class PackedTokens:
    """It stands in for the `attention_mask`, and is no dataclass, which FSDP2 would take apart."""

    ndim = 4  # transformers leaves a mask of that many dims as it is.

    def __init__(self, plan: Plan, uploaded: Tensor, is_for_a_graph: bool = False) -> None:
        """`uploaded` holds the plan's arrays, end to end. A graph may use only the plan's sizes."""
        self.is_for_a_graph = is_for_a_graph
        self.plan, self.shape, self.count = plan, plan.mask.shape, plan.count
        parts = parts_of(uploaded, plan.arrays())
        self.positions, tokens, self.query_offsets, self.key_offsets, *keys = parts
        # It is not the caller's mask, which the program may refill before the backward pass.
        self.mask = tokens.ge(0).view(self.shape)
        self._to_pack: Tensor | Groups = self.positions
        self._to_unpack: Tensor | Groups = tokens
        self._keys = None
        if keys:  # Then gradients are sums, which a Groups makes deterministic.
            self._keys = reused(keys[0], self.count)
            self._to_unpack = reused(tokens, self.count)

    @property
    def shares_prefixes(self) -> bool:
        return self._keys is not None

    def indices(self) -> list[Tensor]:
        """Those whose lengths change with the number of tokens."""
        held = [self._to_pack, self._to_unpack, self._keys]
        parts = [p for i in held for p in (vars(i).values() if isinstance(i, Groups) else [i])]
        return [part for part in parts if isinstance(part, Tensor)]

    def prepare_to_pad(self) -> None:
        """For attention that unpacks and packs in every block."""
        self._to_pack = reused(self._to_pack, self.mask.numel())
        self._to_unpack = reused(self._to_unpack, self.count)

    def pack(self, padded: Tensor) -> Tensor:
        """From `[rows, columns, ...]` to `[tokens, ...]`."""
        return take_rows(padded.flatten(0, 1), self._to_pack)

    def unpack(self, packed: Tensor) -> Tensor:
        """The reverse. Padding gets zeros, and a shared token the result of its first copy."""
        return torch.unflatten(take_rows(packed, self._to_unpack), 0, self.mask.shape)

    def keys_by_row(self, packed: Tensor) -> Tensor:
        return packed if self._keys is None else take_rows(packed, self._keys)


def reused(index: Tensor | Groups, size: int) -> Tensor | Groups:
    """Sorts an index once, for all of the gradients that it will serve."""
    if isinstance(index, Groups) or not torch.is_grad_enabled():
        return index
    return Groups(index, size, check=False)


def take_rows(tensor: Tensor, index: Tensor | Groups) -> Tensor:
    """An index of -1 reads zeros."""
    if index.device != tensor.device:  # The blocks are spread over several GPUs.
        index = index.to(tensor.device)
    return take(tensor, index, 0, mode="raise" if isinstance(index, Groups) else "fill")
