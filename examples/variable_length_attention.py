"""Unpad a batch for variable-length attention, and pad the result again.

One PackedMask serves the queries, keys and values, `cu_seqlens`, and the way back.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

import torchmask as tm


def attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Stands in for a fused kernel that takes `[tokens, heads, width]` and sequence bounds."""
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    parts = [
        F.scaled_dot_product_attention(q[:, a:b], k[:, a:b], v[:, a:b])
        for a, b in pairwise(cu_seqlens.tolist())
    ]
    return torch.cat(parts, 1).transpose(0, 1)


def with_torchmask(q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor) -> Tensor:
    batch, length = attention_mask.shape
    tokens = tm.PackedMask(attention_mask)
    cu_seqlens = tokens.count_before(torch.arange(batch + 1, device=q.device) * length)
    q, k, v = (tm.compress(x, tokens) for x in (q, k, v))
    return tm.decompress(attend(q, k, v, cu_seqlens), tokens)


def with_torch(q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor) -> Tensor:
    index = attention_mask.flatten().nonzero()[:, 0]
    cu_seqlens = F.pad(attention_mask.sum(1).cumsum(0), (1, 0))
    padded = torch.zeros_like(q).flatten(0, 1)
    unpadded_q, k, v = (x.flatten(0, 1)[index] for x in (q, k, v))
    padded[index] = attend(unpadded_q, k, v, cu_seqlens)
    return padded.view_as(q)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lengths = torch.tensor([128, 5, 77, 31], device=device)
    attention_mask = (torch.arange(128, device=device) < lengths[:, None]).long()
    q, k, v = (torch.randn(4, 128, 8, 64, device=device, requires_grad=True) for _ in range(3))

    results = []
    for layer in (with_torchmask, with_torch):
        output = layer(q, k, v, attention_mask)
        results.append((output, torch.autograd.grad(output.square().sum(), (q, k, v))))
    torch.testing.assert_close(*results)
    print(f"{int(lengths.sum())} of {attention_mask.numel()} tokens attended: agrees with torch")


if __name__ == "__main__":
    main()
