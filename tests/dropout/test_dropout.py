import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import (
    BOUNDARY_SIZES,
    LAYOUTS,
    REALS,
    assert_same,
    assert_same_strides,
    check_derivatives,
    leaf,
    random,
    reference_dropout,
    reference_mask,
    rng_state,
    saved_bytes,
)

import torchmask as tm

VARIANTS = [
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
]


@pytest.mark.parametrize("dtype", REALS)
def test_values_at_every_boundary(device, dtype):
    for n in BOUNDARY_SIZES:
        x = random((n,), dtype, device)
        assert_same(tm.dropout(x, 0.3, seed=n), reference_dropout(x, 0.3, n))


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shared", [(), (0,), (1,), (2,), (1, 2)])
def test_mask_ignores_memory_order(device, dtype, layout, shared):
    x = LAYOUTS[layout](random((8, 19, 35), dtype, device))
    expected = reference_dropout(x, 0.3, 1, shared)
    result = tm.dropout(x, 0.3, shared_dims=shared, seed=1)
    assert_same(result, expected)
    assert_same_strides(result, F.dropout(x, 0.3))
    assert tm.dropout(x, 0.3, inplace=True, shared_dims=shared, seed=1) is x
    assert_same(x, expected)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    "shape",
    [
        (2, 16, 8, 8),
        (3, 24, 7, 7),
        (2, 3, 9, 5),
        (2, 10, 1, 3),
        (3, 3, 61, 47),
        (2, 250, 9, 7),
        (2, 513, 5, 5),
    ],
)
def test_channels_last(device, dtype, shape):
    x = random(shape, dtype, device).contiguous(memory_format=torch.channels_last)
    for view in (x, x[..., ::2]):
        assert_same(tm.dropout(view, seed=3), reference_dropout(view, 0.5, 3))
        assert_same(tm.dropout2d(view, seed=3), reference_dropout(view, 0.5, 3, (2, 3)))
    assert_same_strides(tm.dropout(x), x)


@pytest.mark.parametrize("dtype", REALS)
def test_dropped_non_numbers_give_nan(device, dtype):
    x = torch.tensor([math.nan, math.inf, -math.inf, -0.0] * 8, dtype=dtype, device=device)
    for p in (0.5, 1.0):
        result, expected = tm.dropout(x, p, seed=0), reference_dropout(x, p, 0)
        torch.testing.assert_close(result, expected, equal_nan=True, rtol=0, atol=0)
        assert result[3::4].signbit().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_rounds_once(device, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)
    x = x[x.isfinite()]
    assert_same(tm.dropout(x, 0.03, seed=0), reference_dropout(x, 0.03, 0))


def test_expanded_zero_dim_and_negated_inputs(device):
    base = random((5, 1), torch.complex64, device)
    for x in (base.real.expand(5, 9), base.real[0, 0], base.conj().imag):
        assert_same(tm.dropout(x, seed=42), reference_dropout(x, 0.5, 42))
    negated = base.conj().imag
    expected = reference_dropout(negated, 0.5, 42)
    assert_same(tm.dropout(negated, inplace=True, seed=42), expected)


@pytest.mark.parametrize(
    ("name", "dims", "shared"),
    [
        ("dropout1d", 2, (1,)),
        ("dropout1d", 3, (2,)),
        ("dropout2d", 2, ()),
        ("dropout2d", 3, (2,)),
        ("dropout2d", 4, (2, 3)),
        ("dropout3d", 4, (1, 2, 3)),
        ("dropout3d", 5, (2, 3, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:dropout2d")
def test_channel_dropouts_share_what_torch_shares(device, name, dims, shared):
    x = random((9, 8, 3, 4, 5)[:dims], device=device)
    assert_same(getattr(tm, name)(x, seed=2), reference_dropout(x, 0.5, 2, shared))
    dropped = getattr(F, name)(x) == 0
    for d in range(dims):
        assert bool((dropped == dropped.narrow(d, 0, 1)).all()) == (d in shared)


@pytest.mark.parametrize(
    ("name", "shared"), [("alpha_dropout", ()), ("feature_alpha_dropout", (2,))]
)
@pytest.mark.parametrize("p", [0.2, 1.0])
def test_alpha_dropouts_apply_torchs_two_maps(device, name, shared, p):
    probe = torch.tensor([0.0, 1.0], dtype=torch.float64).repeat(1, 500, 1)
    outputs = F.feature_alpha_dropout(probe, p, True)[0]
    slopes = outputs[:, 1] - outputs[:, 0]
    kept, dropped = outputs[slopes.argmax()], outputs[slopes.argmin(), 0]
    x = random((6, 7, 8), torch.float64)
    expected = torch.where(
        reference_mask(x.shape, p, 4, shared), kept[0] + x * slopes.max(), dropped
    )
    result = getattr(tm, name)(x.to(device), p, True, seed=4)
    torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("inplace", [False, True])
def test_derivatives(device, name, inplace):
    function = getattr(tm, name)
    check_derivatives(
        lambda x: function(x * 1, 0.4, True, inplace, seed=1), leaf(3, 2, 2, device=device)
    )


def test_backward_uses_forwards_mask_on_any_gradient(device):
    x = leaf(13, 11, device=device)
    y = tm.dropout(x, 0.5)
    for grad in (random((11, 13), x.dtype, device).T, x.new_full((), 3).expand(13, 11)):
        (result,) = torch.autograd.grad(y, x, grad, retain_graph=True)
        torch.testing.assert_close(result, grad * (y != 0) * 2)


def test_in_place_on_a_view_keeps_the_bases_gradient(device):
    x = leaf(4, 33, device=device)
    y = x * 1
    tm.dropout(y[1], inplace=True, seed=0)
    y.sum().backward()
    expected = torch.ones_like(x)
    expected[1] = reference_dropout(expected[1], 0.5, 0)
    assert_same(x.grad, expected)


def test_in_place_obeys_autograd(device):
    x = leaf(8, device=device)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        tm.dropout(x, inplace=True)
    assert_same(x, before)
    y = x.exp()
    tm.dropout(y, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_changing_a_seed_tensor_before_backward_is_caught(device):
    seed = torch.tensor([1], device=device)
    y = tm.dropout(leaf(8, device=device), seed=seed)
    seed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("inplace", [False, True])
def test_saves_only_a_seed(device, name, inplace):
    x = leaf(20, 30, 40, device=device) * 1
    assert 0 < saved_bytes(lambda: getattr(tm, name)(x, 0.5, True, inplace)) <= 16


@pytest.mark.parametrize("name", VARIANTS)
def test_identity_returns_the_input_and_draws_nothing(device, name):
    function, x = getattr(tm, name), torch.ones(2, 3, 4, device=device)
    empty, state = x[:0], rng_state(device)
    assert function(x, 0.5, False) is x
    assert function(x, 0.0, True) is x
    assert function(empty, 0.5, True) is empty
    function(x, 0.5, True, seed=1)
    assert torch.equal(rng_state(device), state)


def test_torchs_generators_govern_the_seed(device):
    x = torch.ones(256, device=device)
    torch.manual_seed(9)
    with torch.random.fork_rng():
        first = tm.dropout(x)
    assert_same(tm.dropout(x), first)
    second = tm.dropout(x)
    assert not torch.equal(second, first)

    torch.manual_seed(9)
    for expected in (first, second):  # What a traced call does.
        seed = torch.randint(-(2**63), 2**63 - 1, (), device=device)
        assert_same(tm.dropout(x, seed=seed), expected)

    state = rng_state(device)
    assert_same(tm.dropout(x, generator=torch.Generator(device).manual_seed(9)), first)
    on_cpu = tm.dropout(x.cpu(), generator=torch.Generator().manual_seed(9))
    assert_same(tm.dropout(x, generator=torch.Generator().manual_seed(9)), on_cpu)
    assert torch.equal(rng_state(device), state)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("p", [-0.1, 1.1, math.nan])
@pytest.mark.parametrize("training", [False, True])
def test_bad_p(name, p, training):
    with pytest.raises(ValueError, match=f"{name}: p must lie between 0 and 1"):
        getattr(tm, name)(torch.ones(2, 2), p, training)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tm.dropout(x, seed=1, generator=torch.Generator()), ValueError, "not both"),
        (lambda x: tm.dropout(x, seed=1.5), TypeError, "seed must be an int"),
        (lambda x: tm.dropout(x, seed=torch.ones(2).long()), ValueError, "one int64"),
        (lambda x: tm.dropout(x, seed=torch.ones(1)), ValueError, "one int64"),
        (lambda x: tm.dropout(x.long()), RuntimeError, "has dtype Long"),
        (lambda x: tm.dropout(x.to_sparse()), RuntimeError, "dense"),
        (lambda x: tm.dropout([1.0]), TypeError, "input must be a tensor"),
        (lambda x: tm.dropout(x, inplace=True, shared_dims=(1,)), IndexError, "shared_dims"),
        (lambda x: tm.dropout(x, shared_dims=0), TypeError, "shared_dims"),
        (lambda x: tm.dropout(x.expand(2, 4), inplace=True), RuntimeError, "share one memory"),
        (lambda x: tm.dropout1d(x), RuntimeError, "2 or 3 dims"),
        (lambda x: tm.dropout2d(x), RuntimeError, "no channel dim"),
        (lambda x: tm.dropout_mask((-1,), 0.5, seed=0), RuntimeError, "negative"),
        (lambda x: tm.dropout(x, shared_dims=None), TypeError, "shared_dims must be a tuple"),
        (lambda x: tm.dropout(x, generator=3), TypeError, "must be a torch.Generator"),
    ],
)
def test_bad_input_changes_nothing(device, call, error, message):
    x, state = torch.ones(4, device=device), rng_state(device)
    with pytest.raises(error, match=message):
        call(x)
    assert (x == 1).all()
    assert torch.equal(rng_state(device), state)


@pytest.mark.parametrize(
    ("name", "function"),
    list(zip(sorted(set(tm.nn.__all__) - {"DropPath"}), sorted(VARIANTS), strict=True)),
)
def test_modules(device, name, function):
    module = pickle.loads(pickle.dumps(getattr(tm.nn, name)(0.9)))
    assert isinstance(module, getattr(torch.nn, name))
    assert type(module).__module__ == "torchmask.nn"
    assert not module.state_dict()
    x = random((4, 5, 6), device=device)
    module.p = 0.25
    for callee in (module, torch.fx.symbolic_trace(torch.nn.Sequential(module))):
        torch.manual_seed(1)
        expected = getattr(tm, function)(x, 0.25, True)
        torch.manual_seed(1)
        assert_same(callee(x), expected)
    assert module.eval()(x) is x


def test_module_with_shared_dims_in_place(device):
    module, x = tm.nn.Dropout(0.5, True, shared_dims=[1]), torch.ones(64, 5, device=device)
    assert module(x) is x
    assert (x == x[:, :1]).all()
    assert x.unique().tolist() == [0, 2]
    assert repr(module) == "Dropout(p=0.5, inplace=True, shared_dims=(1,))"
