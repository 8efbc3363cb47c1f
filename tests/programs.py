"""One call of each differentiable op, for tests that put all of them through the same thing.

Each takes a float [6, 8] tensor, a [6, 8] mask and a vector of indices below 6.
"""

import torch

import torchmask as tm


def inputs(device, rows=6, dtype=torch.float32):
    x = torch.randn(rows, 8, dtype=dtype, device=device)
    mask = torch.rand(rows, 8, device=device) < 0.5
    mask[:2, 0], mask[2, 0] = True, False
    return x, mask, torch.randint(rows, (rows + 3,), device=device)


def _one_mask_for_all(x, mask, index):
    packed = tm.PackedMask(mask)
    product = tm.compress(x, packed) * tm.masked_select(x + 1, packed) + packed.indices()
    return tm.masked_scatter(x, packed, product)


def _packed_queries(x, mask, index):
    packed = tm.PackedMask(mask)
    counts = packed.count + packed.count_before(index).sum() + packed.reshape(-1).indices(4).sum()
    return x * packed.unpack() + counts


def _in_place(x, mask, index):
    y = tm.masked_fill_(x * 2, mask[0], -1)
    tm.masked_scatter_(y, mask, x, check=False)
    tm.dropout(y[1], inplace=True, seed=5)
    return y


def _unmask(x, mask, index):
    return tm.unmask([mask, ~mask], [tm.compress(x, mask), tm.compress(x * 2, ~mask)])


def _unmask_rows(x, mask, index):
    rows = torch.arange(x.shape[0], device=x.device)
    return tm.unmask([rows < 2, rows < 3], [x[3:5], x[:1]], default=x[2], check=False)


def _writes_in_place(x, mask, index):
    y = tm.index_add_(x * 2, 0, index[:6], x[:6], check=False)
    tm.index_copy_(y, 1, index[:2] % 6, x[:, :2], check=False)
    tm.scatter_reduce_(y, 0, index[:3, None].expand(-1, 8), x[:3].cos(), "amax", check=False)
    return tm.masked_put_(y, mask[:, 0], x[0], accumulate=True)


def _message_passing(x, mask, index):
    targets, sources = (tm.Groups(ids, x.shape[0], check=False) for ids in (index, index // 2))
    weights = tm.take(x[:, 0], sources) + targets.order + targets.counts.sum()
    return tm.aggregate(x, targets, "mean", index=sources, weights=weights)


def _attention(x, mask, index):
    heads, targets = x.unflatten(1, (2, 4)), tm.Groups(index, x.shape[0], check=False)
    weights = tm.segment_softmax(
        tm.edge_dot(heads, heads * 2, targets, index // 2, check=False), targets
    )
    return tm.aggregate(heads, targets, index=index // 2, weights=weights, check=False)


def _pooling(x, mask, index):
    offsets = torch.arange(3, device=x.device) * 2
    groups = tm.Groups.from_offsets(offsets, x.shape[0], check=False)
    return tm.aggregate(x, groups, "amin", weights=x[:, 1].exp())


# Their shapes do not depend on data, and they never wait for a GPU.
STATIC = {
    "dropout": lambda x, mask, index: tm.dropout(x, seed=1),
    "dropout_transposed": lambda x, mask, index: tm.dropout(x.T, shared_dims=(1,), seed=1),
    "alpha_dropout": lambda x, mask, index: tm.alpha_dropout(x, 0.3, True, seed=1),
    "dropout_mask": lambda x, mask, index: (
        x * tm.dropout_mask(x.shape, 0.5, seed=1, device=x.device)
    ),
    "dropout_add": lambda x, mask, index: tm.dropout_add(x, x * x, bias=x[0], seed=1),
    "drop_path_add": lambda x, mask, index: tm.dropout_add(x, x * x, shared_dims=(1,), seed=1),
    "dropout_linear": lambda x, mask, index: tm.dropout_linear(x, x[:3], x[0, :3], seed=1),
    "lora_linear": lambda x, mask, index: tm.lora_linear(
        x, x[:4], x[0, :4], x[2:4], x[:4, :2], 0.25, 0.5, seed=1
    ),
    "lora_add": lambda x, mask, index: tm.lora_add(x[:, :4], x, x[2:4], x[:4, :2], 0.25),
    "select_size": lambda x, mask, index: tm.masked_select(x, mask, size=30, fill_value=x[0, 0]),
    "scatter": lambda x, mask, index: tm.masked_scatter(x, mask, x * 2, check=False),
    "scatter_rows": lambda x, mask, index: tm.masked_scatter(x, mask[:, :1], x * 2, check=False),
    "fill": lambda x, mask, index: tm.masked_fill(x, mask, -2.5),
    "fill_tensor": lambda x, mask, index: tm.masked_fill(x, mask[0], x[1, 1]),
    "compress_size": lambda x, mask, index: tm.compress(x, mask[0], 1, size=5),
    "decompress": lambda x, mask, index: tm.decompress(x[:3], mask[:, 0], fill_value=x[4]),
    "unmask_rows": _unmask_rows,
    "nonzero_static": lambda x, mask, index: x[0, 0] * tm.nonzero_static(mask, size=9)[:, 1],
    "packed_queries": _packed_queries,
    "in_place": _in_place,
    "take": lambda x, mask, index: tm.take(x, index - 3, check=False),
    "take_fill": lambda x, mask, index: tm.take(x, index * 2, 1, mode="fill", fill_value=x[0, 0]),
    "take_floating": lambda x, mask, index: tm.take(x, index * 1.5, 0, mode="wrap"),
    "index_select": lambda x, mask, index: tm.index_select(x, 0, index, check=False),
    "embedding": lambda x, mask, index: tm.embedding(index, x, check=False),
    "embedding_max_norm": lambda x, mask, index: (
        x[0] * tm.embedding(index, x.detach() * 2, max_norm=1.0, check=False)
    ),
    "put": lambda x, mask, index: tm.masked_put(x, mask[0], x[:, :1] * 2, 1),
    "put_adding": lambda x, mask, index: tm.masked_put(x, mask, x[0, 0], accumulate=True),
    "gather": lambda x, mask, index: tm.gather(x, 0, index[:8].view(2, 4), check=False),
    "index_add": lambda x, mask, index: tm.index_add(x, 0, index[:4], x[:4], alpha=2, check=False),
    "index_copy": lambda x, mask, index: tm.index_copy(x, 0, index[:4], x[:4] * 2, check=False),
    "scatter_add": lambda x, mask, index: tm.scatter_add(
        x, 0, index[:8].view(2, 4), x, check=False
    ),
    "scatter_mean": lambda x, mask, index: tm.scatter_reduce(
        x, 0, index[:4, None].expand(-1, 8), x, "mean", include_self=False, check=False
    ),
    "writes_in_place": _writes_in_place,
    "message_passing": _message_passing,
    "attention": _attention,
    "pooling": _pooling,
    "embedding_bag": lambda x, mask, index: tm.embedding_bag(
        index, x, torch.arange(3, device=x.device) * 2, padding_idx=1, check=False
    ),
}

DYNAMIC = {
    "select": lambda x, mask, index: tm.masked_select(x, mask),
    "select_rows": lambda x, mask, index: tm.masked_select(x, mask[:, :1]),
    "compress": lambda x, mask, index: tm.dropout(tm.compress(x, mask[:, 0]), seed=1),
    "round_trip": lambda x, mask, index: tm.decompress(tm.compress(x, mask) * 2, mask),
    "nonzero": lambda x, mask, index: tm.take(x, tm.nonzero(mask)[:, 1], 1),
    "nonzero_tuple": lambda x, mask, index: x[tm.nonzero(mask, as_tuple=True)],
    "unmask": _unmask,
    "put_each": lambda x, mask, index: tm.masked_put(
        x, mask, tm.compress(x, mask) * 2, accumulate=True
    ),
    "one_mask_for_all": _one_mask_for_all,
}

ALL = STATIC | DYNAMIC


def value_and_gradient(program, x, *rest):
    x = x.detach().requires_grad_()
    y = program(x, *rest)
    return y.detach(), torch.autograd.grad(y.sin().sum(), x)[0]
