"""Checkpointing, autocast, inference mode, saved-tensor hooks and torch.func."""

import contextlib

import programs
import pytest
import torch
from programs import value_and_gradient
from support import assert_same, leaf, operators_called
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchmask as tm

every_program = pytest.mark.parametrize("name", programs.ALL)


@every_program
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, name, reentrant):
    x, *rest = programs.inputs(device)

    def block(x):
        return programs.ALL[name](tm.dropout(x), *rest).sin()

    grads = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        own = x.clone().requires_grad_()
        run(own).sum().backward()
        grads.append(own.grad)
    assert_close(*grads)


@every_program
def test_inference_mode_autocast_and_hooks(device, name):
    program, args = programs.ALL[name], programs.inputs(device)
    expected = value_and_gradient(program, *args)
    with torch.inference_mode():
        assert_same(program(*(arg.clone() for arg in args)), expected[0])
    with torch.autograd.graph.save_on_cpu():
        assert_close(value_and_gradient(program, *args), expected)
    with torch.autocast(device, torch.bfloat16):
        result = program(*args)
    multiplies = name in ("dropout_linear", "lora_linear")
    assert result.dtype == (torch.bfloat16 if multiplies else torch.float32)


def test_an_inference_tensor_is_not_changed_outside_the_mode(device):
    with torch.inference_mode():
        x = torch.ones(9, device=device)
    with pytest.raises(RuntimeError, match="inference tensor"):
        tm.dropout(x, inplace=True)
    assert (x == 1).all()


def test_saved_state_is_freed_by_backward(device):
    y = tm.dropout(leaf(3, device=device)).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


@every_program
def test_transforms_agree_with_plain_autograd(device, name):
    x, *rest = programs.inputs(device, dtype=torch.float64)

    def function(x):
        return programs.ALL[name](x, *rest)

    def loss(x):
        return function(x).sin().sum()

    jacobian, tangent = torch.autograd.functional.jacobian(function, x), torch.randn_like(x)
    assert jacobian.any()
    assert_close(grad(loss)(x), torch.autograd.functional.jacobian(loss, x))
    assert_close(jvp(function, (x,), (tangent,))[1], (jacobian * tangent).sum((-2, -1)))
    assert_close(jacrev(function)(x), jacobian)
    assert_close(torch.autograd.functional.jacobian(function, x, vectorize=True), jacobian)
    assert_close(jacfwd(function)(x), jacobian)
    assert_close(hessian(loss)(x), torch.autograd.functional.hessian(loss, x))


@every_program
def test_vmap_over_data(device, name):
    _, mask, index = programs.inputs(device)
    xs = torch.randn(6, 3, 8, device=device)
    expected = torch.stack([programs.ALL[name](x, mask, index) for x in xs.unbind(1)])
    assert_close(vmap(programs.ALL[name], (1, None, None))(xs, mask, index), expected)


@pytest.mark.parametrize("name", programs.STATIC)
def test_per_sample_gradients(device, name):
    samples = [programs.inputs(device) for _ in range(3)]
    expected = torch.stack([value_and_gradient(programs.ALL[name], *args)[1] for args in samples])
    gradient = grad(lambda *args: programs.ALL[name](*args).sin().sum())
    assert_close(vmap(gradient)(*map(torch.stack, zip(*samples, strict=True))), expected)


def test_vmap_over_ids_alone(device):
    weight, ids = torch.randn(5, 2, device=device), torch.randint(5, (4, 3), device=device)
    assert_same(vmap(lambda i: tm.embedding(i, weight), 1)(ids), weight[ids.T])


def test_vmap_refuses_lengths_that_differ(device):
    with pytest.raises(RuntimeError, match="vmap"):
        vmap(tm.nonzero)(torch.eye(3, device=device))


@pytest.mark.parametrize(
    "function",
    [
        tm.dropout,
        lambda x: tm.dropout_add(x, x),
        lambda x: tm.dropout_linear(x, torch.diag(x.detach())),
    ],
)
def test_vmap_randomness(device, function):
    xs = torch.ones(4, 64, device=device)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(function)(xs)
    for randomness, masks in [("same", 1), ("different", 4)]:
        grads, ys = vmap(
            grad(lambda x: ((y := function(x)).sum(), y), has_aux=True), randomness=randomness
        )(xs)
        assert len(ys.unique(dim=0)) == masks
        assert_same(grads, ys)
        unbatched = vmap(lambda _: function(xs[0]), randomness=randomness)(xs)
        assert len(unbatched.unique(dim=0)) == masks


@pytest.mark.parametrize("name", programs.STATIC)
def test_functionalize(device, name):
    args = programs.inputs(device)
    assert_close(functionalize(programs.ALL[name])(*args), programs.ALL[name](*args))


def test_vmap_over_no_samples(device):
    x, mask, _ = programs.inputs(device)
    assert vmap(tm.masked_fill, (0, 0, None))(x[:0], mask[:0], 1).shape == (0, 8)
    assert vmap(tm.dropout, randomness="different")(x[:0]).shape == (0, 8)


def test_a_generator_that_checkpointing_will_not_restore_is_warned_of(device):
    generator = torch.Generator(device)
    y = checkpoint(
        lambda x: tm.dropout(x, generator=generator), leaf(8, device=device), use_reentrant=False
    )
    with pytest.warns(UserWarning, match="Checkpointing restores only"):
        y.sum().backward()


def test_a_mask_may_change_between_vmap_and_backward(device):
    xs, mask = leaf(2, 3, device=device), torch.tensor([True, False, False], device=device)
    ys = vmap(lambda x: tm.masked_fill(x, mask, 0))(xs)
    mask.fill_(True)
    assert torch.autograd.grad(ys.sum(), xs)[0].tolist() == [[0, 1, 1]] * 2


def test_vmap_of_a_traced_fill(device):
    x, mask, _ = programs.inputs(device)
    graph, xs = make_fx(lambda x: tm.masked_fill(x, mask, 1))(x), torch.stack([x, -x])
    assert_same(vmap(graph)(xs), xs.masked_fill(mask, 1))


def test_a_mask_packed_in_inference_mode_serves_training(device):
    with torch.inference_mode():
        packed = tm.PackedMask(torch.tensor([True, False, True], device=device))
    x = leaf(3, device=device)
    assert torch.autograd.grad(tm.masked_select(x, packed).sum(), x)[0].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "name",
    ["dropout", "dropout_add", "dropout_linear", "scatter", "fill", "decompress", "embedding"],
)
def test_a_sparse_gradient_flows_back(device, name):
    x, mask, index = programs.inputs(device)
    grads = []
    for sparse in (False, True):
        table = programs.ALL[name](x.requires_grad_(), mask, index)
        rows = torch.nn.functional.embedding(index, table, sparse=sparse)
        grads.append(torch.autograd.grad(rows.square().sum(), x)[0])
    assert grads[1].is_sparse == (name == "dropout")
    assert_close(grads[1].to_dense(), grads[0])


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_with_a_dispatch_mode_around_one_pass(device, watched):
    x = torch.ones(512, device=device, requires_grad=True)
    with operators_called() if watched == "forward" else contextlib.nullcontext():
        y = checkpoint(tm.dropout, x, use_reentrant=False)
    with operators_called() if watched == "backward" else contextlib.nullcontext():
        y.sum().backward()
    assert_same(x.grad, y)
