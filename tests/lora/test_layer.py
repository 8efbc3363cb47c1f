"""lora_linear and lora_add, against peft's formula in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    LAYOUTS,
    REALS,
    assert_near,
    assert_same,
    check_derivatives,
    leaf,
    random,
    reference_dropout,
    reference_mask,
    rng_state,
    saved_bytes,
)
from torch.utils.flop_counter import FlopCounterMode

import torchmask as tm

HALF, BF16, FLOAT, DOUBLE = REALS
SCALING, SEED = 0.75, 7


def operands(device, dtype=FLOAT, adapters=None, tokens=(37,), features=264, out=136, rank=16):
    """The input, weight, bias, lora_a and lora_b. The adapter's term is as large as the base's."""
    adapters = adapters or dtype
    return [
        random((*tokens, features), dtype, device),
        random((out, features), dtype, device) / max(1, features) ** 0.5,
        random((out,), dtype, device),
        random((rank, features), adapters, device) / max(1, features) ** 0.5,
        random((out, rank), adapters, device) / max(1, rank) ** 0.5,
    ]


def formula(x, weight, bias, a, b, p):
    term = F.linear(F.linear(reference_dropout(x, p, SEED), a), b)
    return F.linear(x, weight, bias) + SCALING * term


def by_lora_linear(x, weight, bias, a, b, p):
    return tm.lora_linear(x, weight, bias, a, b, SCALING, p, seed=SEED)


def by_lora_add(x, weight, bias, a, b, p):
    return tm.lora_add(F.linear(x, weight, bias), x, a, b, SCALING, p, seed=SEED)


both_functions = pytest.mark.parametrize("layer", [by_lora_linear, by_lora_add])


def check_layer(layer, tensors, p=0.3, trained=range(5), autocast=None):
    inputs = [t.detach().requires_grad_(k in trained) for k, t in enumerate(tensors)]
    exact_inputs = [t.detach().double().requires_grad_() for t in inputs]
    coarsest = autocast or max((t.dtype for t in inputs), key=lambda d: torch.finfo(d).eps)
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        result = layer(*inputs, p)
    exact = formula(*exact_inputs, p)
    assert result.dtype == (autocast or inputs[1].dtype)
    assert_near(result, exact, coarsest)

    grad = torch.randn_like(result)
    grads = torch.autograd.grad(result, [inputs[k] for k in trained], grad)
    exact_grads = torch.autograd.grad(exact, exact_inputs, grad.double())
    for k, actual in zip(trained, grads, strict=True):
        assert actual.dtype == inputs[k].dtype
        assert_near(actual, exact_grads[k], coarsest)


@both_functions
@pytest.mark.parametrize(("dtype", "adapters"), list(itertools.product(REALS, REALS)))
@pytest.mark.parametrize("p", [0, 0.3])
def test_every_pair_of_dtypes(device, layer, dtype, adapters, p):
    check_layer(layer, operands(device, dtype, adapters, tokens=(2, 19)), p)


@both_functions
@pytest.mark.parametrize("autocast", [BF16, HALF])
@pytest.mark.parametrize("dtype", [None, FLOAT])
@pytest.mark.parametrize("p", [0, 0.05, 1])
def test_float32_adapters_under_autocast(device, layer, autocast, dtype, p):
    check_layer(layer, operands(device, dtype or autocast, FLOAT), p, autocast=autocast)


@both_functions
@pytest.mark.parametrize("dtype", [BF16, FLOAT])
@pytest.mark.parametrize("rank", [1, 2, 8, 15, 18, 32, 34, 64, 65, 256])
def test_every_rank(device, layer, dtype, rank):
    check_layer(layer, operands(device, dtype, tokens=(150,), features=776, out=520, rank=rank))


@both_functions
@pytest.mark.parametrize("dtype", [BF16, FLOAT])
@pytest.mark.parametrize(
    ("tokens", "features", "out"),
    [
        *[((), 128, 128), ((1,), 1, 1), ((3,), 7, 130), ((33,), 129, 128), ((17,), 4104, 136)],
        *[((5003,), 128, 256), ((0,), 128, 8), ((4,), 0, 8), ((4,), 8, 0)],
    ],
)
def test_odd_sizes(device, layer, dtype, tokens, features, out):
    check_layer(layer, operands(device, dtype, None, tokens, features, out, rank=6))


@both_functions
def test_rank_zero_leaves_the_base(device, layer):
    check_layer(layer, operands(device, rank=0))


@both_functions
@pytest.mark.parametrize("dtype", [BF16, FLOAT])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layer, dtype, layout):
    check_layer(layer, [LAYOUTS[layout](t) for t in operands(device, dtype, tokens=(3, 11))])


@pytest.mark.parametrize("dtype", [BF16, FLOAT])
@pytest.mark.parametrize(
    "trained", [(0,), (1,), (2,), (3,), (4,), (0, 3), (0, 4), (3, 4), (0, 3, 4)]
)
def test_any_part_may_be_frozen(device, dtype, trained):
    check_layer(by_lora_linear, operands(device, dtype), trained=trained)


@pytest.mark.parametrize("shape", [(), (1, 5), (3, 1), (3, 5), (2, 3, 5)])
def test_the_base_broadcasts(device, shape):
    x, _, _, a, b = operands(device, tokens=(3,), features=8, out=5)
    base = random(shape, FLOAT, device)
    term = F.linear(F.linear(reference_dropout(x, 0.5, 1), a), b)
    torch.testing.assert_close(tm.lora_add(base, x, a, b, 2, 0.5, seed=1), base + 2 * term)


@pytest.mark.parametrize("dtype", [BF16, FLOAT])
def test_the_mask_is_dropouts(device, dtype):
    x = torch.ones(70, 256, dtype=dtype, device=device, requires_grad=True)
    a, b = (torch.ones(shape, dtype=dtype, device=device) for shape in [(2, 256), (128, 2)])
    y = tm.lora_add(x.new_zeros(()), x, a, b, p=0.5, seed=3)
    keep = reference_mask(x.shape, 0.5, 3)
    assert torch.equal(y[:, 0].cpu().long(), 4 * keep.sum(1))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0].cpu() != 0, keep)


@both_functions
@pytest.mark.parametrize("p", [0, 0.5])
def test_derivatives(device, layer, p):
    tensors = operands(device, DOUBLE, tokens=(2, 2), features=3, out=2, rank=2)
    check_derivatives(lambda *args: layer(*args, p), *(t.requires_grad_() for t in tensors))


def test_the_composed_backward_equals_the_fused_one(device):
    tensors = [t.requires_grad_() for t in operands(device, BF16, FLOAT)]
    with torch.autocast(device, BF16):
        y = by_lora_linear(*tensors, 0.3)
    grad = torch.randn_like(y)
    composed = torch.autograd.grad(y, tensors, grad, create_graph=True)
    for actual, fused in zip(composed, torch.autograd.grad(y, tensors, grad), strict=True):
        assert_near(actual, fused.double(), BF16)


def test_results_repeat_bit_for_bit(device):
    tensors = [t.requires_grad_() for t in operands(device, BF16, tokens=(3000,), features=1032)]
    runs = []
    for _ in range(2):
        y = by_lora_linear(*tensors, 0.1)
        runs.append([y, *torch.autograd.grad(y, tensors[3:], y)])
    for first, second in zip(*runs, strict=True):
        assert_same(first, second)


@pytest.mark.parametrize("autocast", [False, True])
def test_saves_only_the_narrow_product_and_the_seed(device, autocast):
    x, weight, bias, a, b = tensors = operands(device, BF16, FLOAT, tokens=(64,))
    for tensor in (x, a, b):
        tensor.requires_grad_()
    base, limit = F.linear(x, weight).detach(), 64 * 16 * (2 if autocast else 4) + 16
    with torch.autocast(device, BF16, enabled=autocast):
        assert saved_bytes(lambda: tm.lora_linear(*tensors, 2, 0.1), *tensors) <= limit
        assert saved_bytes(lambda: tm.lora_add(base, x, a, b, 2, 0.1), *tensors) <= limit
    assert bias.grad is None


def test_scaling_overflows_nothing_in_float16(device):
    x = torch.full((16, 128), 250.0, device=device)  # The narrow product is 32,000.
    weight, a, b = (torch.ones(shape, device=device) for shape in [(128, 128), (4, 128), (128, 4)])
    with torch.autocast(device, HALF):
        assert_same(tm.lora_linear(x, weight, None, a, b * 0, 16), F.linear(x, weight))


def test_a_float32_term_need_fit_float16_only_with_the_base(device):
    x, a = torch.ones(1, 1, dtype=HALF, device=device), torch.ones(1, 1, device=device)
    assert tm.lora_linear(x, x * -60000, None, a, a * 70000).tolist() == [[10000]]
    assert tm.lora_add(x.expand(2, 1) * -60000, x, a, a * 70000).tolist() == [[10000]] * 2


def test_a_nan_stays_in_its_row(device):
    tensors = operands(device, BF16)
    tensors[0][5, 9] = math.nan
    # With AMX, torch's own product also spoils the row before.
    expected = F.linear(*tensors[:3]).isnan().any(1)
    assert expected.nonzero().tolist() in ([[5]], [[4], [5]])
    assert_same(by_lora_linear(*tensors, 0.3).isnan().any(1), expected)


def test_nothing_is_drawn_in_evaluation_or_at_p_zero(device):
    tensors, state = operands(device), rng_state(device)
    evaluated = tm.lora_linear(*tensors, SCALING, 0.5, False)
    assert_same(evaluated, tm.lora_linear(*tensors, SCALING))
    assert_near(evaluated, formula(*(t.double() for t in tensors), 0), FLOAT)
    assert torch.equal(rng_state(device), state)


def test_an_inference_tensor_can_be_trained_on(device):
    x, weight, bias, a, b = operands(device)
    with torch.inference_mode():
        features = x.clone()
    grads = [
        torch.autograd.grad(by_lora_linear(each, weight, bias, a.requires_grad_(), b, 0.3).sum(), a)
        for each in (features, x)
    ]
    torch.testing.assert_close(*grads)


def test_the_base_is_left_unchanged(device):
    x, _, _, a, b = operands(device, BF16)
    base = leaf(37, 136, dtype=BF16, device=device) * 1
    before = base.clone()
    tm.lora_add(base, x, a, b)
    assert_same(base, before)


@both_functions
@pytest.mark.parametrize("trained", [(0, 3, 4), (3, 4), (4,), (0,), range(5)])
def test_flops_are_those_of_the_formula(device, layer, trained):
    tensors = [t.requires_grad_(k in trained) for k, t in enumerate(operands(device))]
    counts = []
    for function in (layer, formula):
        with FlopCounterMode(display=False) as counter:
            function(*tensors, 0.3).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[:, :5], r"input must have shape \[..., in\].*\[37, 5\]"),
        (0, torch.Tensor.double, "input must have the weight's dtype"),
        (1, torch.Tensor.t, r"weight must have shape \[out, in\]"),
        (1, lambda weight: weight.to("meta"), "weight must be on"),
        (2, lambda bias: bias[:3], r"bias of shape \[3\]"),
        (3, torch.Tensor.long, "lora_a must be float16"),
        (4, lambda b: b[:, :3], r"lora_b \[out, rank\]"),
        (4, torch.Tensor.double, "lora_b must have lora_a's dtype"),
    ],
)
def test_bad_input(device, place, change, message):
    tensors = operands(device)
    tensors[place] = change(tensors[place])
    with pytest.raises(RuntimeError, match=message):
        tm.lora_linear(*tensors)


def test_bad_options(device):
    x, weight, bias, a, b = operands(device)
    with pytest.raises(ValueError, match="p must lie between 0 and 1"):
        tm.lora_linear(x, weight, bias, a, b, p=1.5)
    with pytest.raises(TypeError, match="scaling must be a number"):
        tm.lora_linear(x, weight, bias, a, b, "2")
    with pytest.raises(RuntimeError, match=r"base of shape \[37, 264\]"):
        tm.lora_add(x, x, a, b)
