"""Every public op, with each of torch's special tensors in each tensor argument, in each grad mode.

A tensor that stands for values gives the result of an ordinary tensor with those values, which the
other tests hold to torch's. Anything else is an error that names the cause.
"""

import inspect
import re

import pytest
import torch
from torch.testing import assert_close

import torchmask as tm

MASK = torch.arange(16).view(4, 4) % 3 == 0
INDEX = torch.tensor([2, 0, 2, 3])

# A parameter's name says which tensor it gets: see `arguments`. "target" and "out" are written to.
CALLS = {
    "dropout": lambda real, seed: tm.dropout(real, seed=seed),
    "dropout in place": lambda real_target, seed: tm.dropout(real_target, inplace=True, seed=seed),
    "dropout1d": lambda real, seed: tm.dropout1d(real, seed=seed),
    "dropout2d": lambda real, seed: tm.dropout2d(real, seed=seed),
    "dropout3d": lambda real, seed: tm.dropout3d(real, seed=seed),
    "alpha_dropout": lambda real, seed: tm.alpha_dropout(real, 0.5, True, seed=seed),
    "feature_alpha_dropout": lambda real: tm.feature_alpha_dropout(real, 0.5, True, seed=1),
    "dropout_mask": lambda seed: tm.dropout_mask((9,), 0.5, seed=seed),
    "dropout_add": lambda real, real_2, real_row: tm.dropout_add(
        real, real_2, bias=real_row, seed=1
    ),
    "dropout_linear": lambda real, real_2, real_row, seed: tm.dropout_linear(
        real, real_2, real_row, seed=seed
    ),
    "lora_linear": lambda real, real_2, real_row, real_3, real_4, seed: tm.lora_linear(
        real, real_2, real_row, real_3, real_4, 2, 0.5, seed=seed
    ),
    "lora_add": lambda real, real_2, real_3, real_4: tm.lora_add(real, real_2, real_3, real_4),
    "masked_select": lambda x, mask: tm.masked_select(x, mask),
    "masked_select rows": lambda x, column_mask: tm.masked_select(x, column_mask),
    "masked_select size": lambda x, mask, value: tm.masked_select(
        x, mask, size=15, fill_value=value
    ),
    "masked_select out": lambda mask, out: tm.masked_select(
        MASK.to(mask.device) * 1j, mask, out=out
    ),
    "masked_scatter": lambda x, mask, y: tm.masked_scatter(x, mask, y),
    "masked_scatter_": lambda target, mask, y: tm.masked_scatter_(target, mask, y),
    "masked_fill": lambda x, mask, value: tm.masked_fill(x, mask, value),
    "masked_fill_": lambda target, mask, value: tm.masked_fill_(target, mask, value),
    "compress": lambda x, row_mask: tm.compress(x, row_mask),
    "decompress": lambda x, row_mask, y: tm.decompress(x, row_mask, fill_value=y),
    "unmask": lambda mask, six, y: tm.unmask([mask], [six], default=y),
    "nonzero": lambda x: tm.nonzero(x),
    "argwhere": lambda mask: tm.argwhere(mask),
    "nonzero_static": lambda x: tm.nonzero_static(x, size=5),
    "PackedMask": lambda x, index: tm.PackedMask(x).count_before(index),
    "take": lambda x, index, value: tm.take(x, index, 1, mode="fill", fill_value=value),
    "take out": lambda index, out: tm.take(MASK.to(index.device) * 1j, index, out=out),
    "index_select": lambda x, index: tm.index_select(x, 0, index),
    "embedding": lambda index, x: tm.embedding(index, x, scale_grad_by_freq=True),
    "masked_put": lambda x, mask, six: tm.masked_put(x, mask, six),
    "masked_put_": lambda target, mask, six: tm.masked_put_(target, mask, six, accumulate=True),
    "gather": lambda x, indices: tm.gather(x, 1, indices),
    "index_add": lambda x, index, y: tm.index_add(x, 0, index, y, alpha=2),
    "index_add_": lambda target, index, y: tm.index_add_(target, 0, index, y),
    "index_copy": lambda x, index, y: tm.index_copy(x, 1, index, y),
    "index_copy_": lambda target, index, y: tm.index_copy_(target, 0, index, y),
    "scatter_add": lambda x, indices, y: tm.scatter_add(x, 0, indices, y),
    "scatter_add_": lambda target, indices, y: tm.scatter_add_(target, 1, indices, y),
    "scatter_reduce": lambda real, indices, real_2: tm.scatter_reduce(
        real, 0, indices, real_2, "amax"
    ),
    "scatter_reduce_": lambda target, indices, y: tm.scatter_reduce_(target, 0, indices, y, "mean"),
    "Groups": lambda index: tm.Groups(index, 4).order,
    "Groups.from_offsets": lambda offsets: tm.Groups.from_offsets(offsets, 4).ids,
    "aggregate": lambda x, index, real_row: tm.aggregate(
        x, tm.Groups(INDEX, 5), "mean", index=index, weights=real_row
    ),
    "edge_dot": lambda real, real_2, index: tm.edge_dot(real, real_2, index, tm.Groups(INDEX, 4)),
    "segment_softmax": lambda real: tm.segment_softmax(real, tm.Groups(INDEX, 5)),
    "embedding_bag": lambda index, real, offsets, real_row: tm.embedding_bag(
        index, real, offsets, mode="sum", per_sample_weights=real_row
    ),
}

NOT_OPS = {
    "enable",
    "disable",
    "report",
    "route_counts",
    "load_ops",
    "nn",
    "override",
    "patch",
    "unpatch",
    "masked_copy",
    "masked_copy_",
}


def argument(name, device):
    shapes = {"value": (), "out": (0,), "six": (6,), "real_row": (4,)}
    fixed = {
        "mask": MASK,
        "row_mask": MASK[0],
        "column_mask": MASK[:, :1],
        "index": INDEX,
        "indices": torch.stack([INDEX, INDEX.flip(0)]),
        "offsets": torch.tensor([0, 1, 3]),
        "seed": torch.tensor(7),
    }
    if name in fixed:
        return fixed[name].to(device, copy=True)
    dtype = torch.float32 if name.startswith("real") else torch.complex64
    return torch.randn(shapes.get(name, (4, 4)), dtype=dtype).to(device)


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


# Each gives a special tensor in place of `x`, or None if that dtype has none.
SPECIAL = {
    "conj": lambda x: x.conj().resolve_conj().conj() if x.is_complex() else None,
    "neg": lambda x: torch._neg_view(-x) if x.dtype != torch.bool else None,
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
    "inference": in_inference_mode,
    "sparse": torch.Tensor.to_sparse,
    "meta": lambda x: x.to("meta"),
}

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def refusal(call, parameter, kind, mode):
    """What the error must say, where there may be one."""
    written = parameter.endswith(("target", "out"))
    if kind == "sparse":
        return "dense"
    if kind == "meta":
        return "[Mm]eta"
    if kind == "zero" and written:
        return "ZeroTensors are immutable"
    if kind == "zero" and (call, parameter) == ("unmask", "mask"):
        return "wins 0 positions"
    if kind == "zero" and call.startswith("masked_put") and parameter == "mask":
        return "selects 0 slices"
    if kind == "inference" and mode != "inference" and written:
        return "inference tensor"
    if kind == "inference" and mode == "grad":
        return "Inference tensors cannot be saved"
    return None


def outcome(call, arguments, special, mode):
    """The result, the arguments afterwards and, in grad mode, the gradients."""
    leaves = []
    for name, tensor in arguments.items():
        differentiable = tensor.is_floating_point() or tensor.is_complex()
        if mode == "grad" and differentiable and name not in (special, "out"):
            leaves.append(tensor.requires_grad_())
            arguments[name] = tensor.clone()
    with MODES[mode]():
        result = CALLS[call](**arguments)
    if not any(result is tensor for tensor in arguments.values()):
        # Autograd saves a softmax, and notices a write to it only through a true view.
        assert not result._is_view() or call == "segment_softmax"
    grads = []
    if result.requires_grad:
        grads = torch.autograd.grad(result, leaves, torch.ones_like(result), allow_unused=True)
    return [result, *arguments.values(), *grads]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", SPECIAL)
@pytest.mark.parametrize("mode", MODES)
def test_gives_the_ordinary_result_or_names_the_cause(device, call, kind, mode):
    parameters = inspect.signature(CALLS[call]).parameters
    for parameter in parameters:
        ordinary = {name: argument(name, device) for name in parameters}
        if kind == "zero":
            ordinary[parameter].zero_()
        given = {name: tensor.clone() for name, tensor in ordinary.items()}
        given[parameter] = SPECIAL[kind](given[parameter])
        if given[parameter] is None:
            continue
        message = refusal(call, parameter, kind, mode)
        try:
            actual = outcome(call, given, parameter, mode)
        except RuntimeError as error:
            assert message is not None, (parameter, error)
            assert re.search(message, str(error)), (parameter, error)
            continue
        assert kind != "sparse", parameter
        if kind == "meta":
            assert actual[0].is_meta, parameter
        else:
            actual = [x.clone() if x is not None else x for x in actual]
            assert_close({parameter: actual}, {parameter: outcome(call, ordinary, parameter, mode)})


def test_every_op_is_in_the_table():
    assert set(tm.__all__) - NOT_OPS <= set(CALLS)


def test_repeated_writes_to_a_conjugated_view_in_inference_mode(device):
    z, mask = torch.zeros(4, 4, dtype=torch.complex64, device=device), MASK.to(device)
    with torch.inference_mode():
        for _ in range(2000):
            tm.masked_fill_(z.conj(), mask, 1j)
    assert_close(z, mask * -1j)
