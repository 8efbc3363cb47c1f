"""PyTorch's own samples and error inputs for each routed op, with every size routed."""

import functools

import pytest
import torch
from routing import at_any_size, check_unchanged, enabled, routed_ops
from torch.utils import _pytree as pytree

# Importing torch's OpInfos is slow, so one worker runs all of these tests.
pytestmark = pytest.mark.xdist_group("op_db")

# The name of an OpInfo, and the route that some of its samples must take.
OPS = {
    **{
        name: name for name in ["masked_select", "masked_scatter", "masked_fill", "nonzero", "take"]
    },
    **{name: name for name in ["index_select", "gather", "index_add", "scatter_add"]},
    "scatter_reduce": "scatter_reduce",
    "nonzero_static": "nonzero_static",
    "argwhere": "nonzero",
    "take_along_dim": "gather",
    "__getitem__": "index",
    "index_put": "index_put_",
    "nn.functional.embedding": "embedding",
    "nn.functional.embedding_bag": "embedding_bag_backward",
}
DROPOUTS = ["dropout", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int64, torch.bool]


@functools.cache
def infos(name):
    # That import forbids changes to torch.backends' flags, which other tests make.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if info.name == name]


def run(function, sample, in_place=False, derive=True):
    """The result, the arguments afterwards and two gradients, on copies of the sample."""

    def copy(x):
        own = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        dense = x.layout == torch.strided and 0 not in x.stride()
        return (own.copy_(x.detach()) if dense else x.detach()).requires_grad_(x.requires_grad)

    given = pytree.tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))
    x, args, kwargs = given
    leaves = [t for t in pytree.tree_leaves(given) if torch.is_tensor(t) and t.requires_grad]
    result = function(x.clone() if in_place else x, *args, **kwargs)
    grads = [None, None]
    if derive and torch.is_tensor(result) and result.requires_grad:
        grad = torch.arange(result.numel(), device=result.device).view(result.shape) % 3
        grads[: len(leaves)] = torch.autograd.grad(
            result, leaves[:2], grad.to(result.dtype), allow_unused=True
        )
    return result, [t for t in pytree.tree_leaves(given) if torch.is_tensor(t)], grads[:2]


@pytest.mark.parametrize("name", OPS)
def test_samples(device, name):
    with routed_ops() as routed:
        for info in infos(name):
            for dtype in (dtype for dtype in DTYPES if info.supports_dtype(dtype, device)):
                derives = dtype in info.supported_backward_dtypes(device) and info.supports_autograd
                loose = {"rtol": 0.05, "atol": 0.3} if dtype == torch.bfloat16 else {}
                if name == "nn.functional.embedding_bag" and dtype == torch.float32:
                    loose = {"rtol": 1e-4, "atol": 1e-4}
                for grad in {False, derives}:
                    for sample in info.sample_inputs(device, dtype, requires_grad=grad):
                        if device == "cuda" and sample.kwargs.get("max_norm") is not None:
                            continue  # torch's renormalisation races on repeated ids there.
                        for each in (sample, sample.noncontiguous()):
                            check_unchanged(functools.partial(run, info.op, each), 2, **loose)
                        if info.inplace_variant:
                            check_unchanged(
                                functools.partial(run, info.inplace_variant, sample, True),
                                2,
                                **loose,
                            )
    assert OPS[name] in routed


def test_error_inputs(device):
    errors = 0
    for name in [*OPS, *(f"nn.functional.{name}" for name in DROPOUTS)]:
        for info in (info for info in infos(name) if info.error_inputs_func):
            for error in info.error_inputs(device):
                sample = error.sample_input
                with (
                    enabled(),
                    at_any_size(),
                    pytest.raises(error.error_type, match=error.error_regex),
                ):
                    info.op(sample.input, *sample.args, **sample.kwargs)
                errors += 1
    assert errors > 15
