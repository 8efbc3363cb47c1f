"""enable() and override(): what is routed, and that nothing but speed changes."""

import concurrent.futures
import contextlib

import pytest
import torch
import torch.nn.functional as F
from programs import inputs, value_and_gradient
from routing import at_any_size, check_unchanged, enabled, routed_ops, traces_of
from support import ROOT, assert_same, operators_called, run_python
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchmask as tm

both_switches = pytest.mark.parametrize(
    "switch", [enabled, tm.override], ids=["enable", "override"]
)


def assigned(x, key, values):
    x = x * 1
    x[key] = values
    return x


def rows(i, x):
    return i[: len(x), None].expand_as(x)


# Each spelling, and the op whose route it takes.
SPELLINGS = [
    ("masked_select", lambda x, m, i: torch.masked_select(x, mask=m)),
    ("masked_select", lambda x, m, i: torch.ops.aten.masked_select(x, m[0])),
    ("masked_scatter", lambda x, m, i: torch.masked_scatter(x, m, source=x * 2)),
    ("masked_scatter_", lambda x, m, i: (x * 1).masked_scatter_(m, x * 2)),
    ("masked_fill", lambda x, m, i: x.masked_fill(m, value=2)),
    ("masked_fill_", lambda x, m, i: (x * 1).masked_fill_(m, x[0, 0])),
    ("nonzero", lambda x, m, i: x[torch.where(m)]),
    ("nonzero", lambda x, m, i: x[0, 0] * m.argwhere()),
    ("index", lambda x, m, i: x[m[:, 0], :]),
    ("index", lambda x, m, i: x[:, m[0]]),
    ("index", lambda x, m, i: x[:, :4][m[:, 0]]),
    ("index", lambda x, m, i: x[i - 3]),
    ("index", lambda x, m, i: x[..., i.view(3, 3)]),
    ("index_put_", lambda x, m, i: assigned(x, m, x[m] * 2)),
    ("index_put_", lambda x, m, i: assigned(x, m[:, 0], x[0])),
    ("index_put_", lambda x, m, i: x.index_put((i[:6],), x, accumulate=True)),
    ("take", lambda x, m, i: x.take(i)),
    ("index_select", lambda x, m, i: torch.index_select(x, dim=1, index=i)),
    ("gather", lambda x, m, i: x.gather(0, rows(i, x))),
    ("index_add", lambda x, m, i: x.index_add(0, i[:6], x, alpha=2)),
    ("scatter_add_", lambda x, m, i: torch.zeros_like(x).scatter_add_(0, rows(i, x), x)),
    ("scatter_reduce", lambda x, m, i: x.scatter_reduce(0, rows(i, x), x.cos(), "amax")),
    ("embedding", lambda x, m, i: F.embedding(i, x, padding_idx=1)),
]
every_spelling = pytest.mark.parametrize(
    ("op", "function"), SPELLINGS, ids=[f"{k}-{op}" for k, (op, _) in enumerate(SPELLINGS)]
)


@both_switches
@every_spelling
def test_every_spelling_is_routed(device, switch, op, function):
    args = inputs(device)
    expected = value_and_gradient(function, *args)
    with switch(), at_any_size():
        with routed_ops() as routed:
            assert_close(value_and_gradient(function, *args), expected)
        with routed_ops() as in_inference, torch.inference_mode():
            assert_close(function(*(arg.clone() for arg in args)), expected[0])
    assert op in routed & in_inference


@every_spelling
def test_transforms_and_higher_derivatives(device, op, function):
    x, *rest = inputs(device, dtype=torch.float64)

    def loss(x):
        return function(x, *rest).sin().sum()

    def forward_mode():
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x.clone().requires_grad_(), x.cos())
            return torch.autograd.forward_ad.unpack_dual(loss(dual))

    check_unchanged(lambda: torch.autograd.functional.hessian(loss, x), grads=1)
    check_unchanged(lambda: torch.func.vmap(torch.func.grad(loss))(torch.stack([x, -x])), grads=1)
    forward_mode()  # Its first use imports code that warns.
    check_unchanged(forward_mode)


@both_switches
@every_spelling
def test_tracers_and_modes_see_torchs_ops(device, switch, op, function):
    x, *rest = inputs(device)
    x.requires_grad_()
    with switch(), at_any_size():
        traced = traces_of(function, x, *rest)
        with operators_called() as called:
            function(x, *rest)
    assert not called
    for each in traced:
        assert "torchmask" not in each.code
        assert_close(each(x, *rest), function(x, *rest))


def test_a_block_inside_traced_code_leaves_no_trace(device):
    def function(x):
        with tm.override():
            return x.masked_fill(x > 0, 1)

    x = inputs(device)[0]
    assert not any("torchmask" in each.code for each in traces_of(function, x))
    assert_same(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.slow
def test_inductor(device):
    def function(x, m, i):
        return torch.zeros_like(x).index_add(0, i, F.embedding(i, x)).masked_scatter(m, x)

    args = inputs(device)
    with enabled(), at_any_size():
        result = value_and_gradient(torch.compile(function, fullgraph=True), *args)
    assert_close(result, value_and_gradient(function, *args))


@both_switches
def test_a_program_draws_the_numbers_that_it_draws_without_torchmask(device, switch):
    def draw():
        torch.manual_seed(1)
        x = torch.ones(8, 8, 8, 8, device=device)
        return F.dropout(x), F.dropout2d(x), F.alpha_dropout(x, 0.5, True), torch.rand_like(x)

    expected = draw()
    with switch(), at_any_size():
        assert_close(draw(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_the_dropout_switch(device):
    """It lasts as long as its process, so its tests get one of their own."""
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    chosen = "cuda" if device == "cuda" else "not cuda"
    process = run_python(code, "-q", "-m", chosen, ROOT / "tests/routes/with_dropout_routed.py")
    assert process.returncode == 0, process.stdout[-6000:]


def test_calls_from_backward_are_routed(device):
    x, _, index = inputs(device)
    bags = F.embedding_bag(index.view(3, 3), x.requires_grad_()) + x.index_select(0, index)[:3]
    with enabled(), at_any_size(), routed_ops() as routed:
        bags.sum().backward()
    assert {"embedding_bag_backward", "index_add_"} <= routed


@both_switches
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("switched", ["forward", "backward", "inside"])
def test_no_switching_spoils_a_checkpoint(device, switch, reentrant, switched):
    def during(part):
        return switch() if part == switched else contextlib.nullcontext()

    def block(x):
        with during("inside"):
            return F.dropout(x[x > 0].masked_fill(x < 0, 0)).square()

    x = torch.ones(512, device=device, requires_grad=True)
    with at_any_size():
        with during("forward"):
            y = checkpoint(block, x, use_reentrant=reentrant)
        with during("backward"):
            y.sum().backward()
    assert_same(x.grad, 2 * y)


@pytest.mark.parametrize(
    "function", [lambda h, m: h.masked_fill(m, 0), torch.masked_select, lambda h, m: h[m]]
)
def test_a_checkpoints_second_run_may_get_other_strides(device, function):
    x, mask = (
        torch.randn(512, 256, device=device, requires_grad=True),
        torch.rand(256, 512, device=device) > 0.5,
    )
    with enabled():
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
            y = checkpoint(lambda h: function(h, mask).sin(), x.t(), use_reentrant=False)
        y.sum().backward()
    assert_close(x.grad, torch.autograd.grad(function(x.t(), mask).sin().sum(), x)[0])


def test_a_sparse_gradient_stays_sparse(device):
    x, _, index = inputs(device)
    with enabled(), at_any_size():
        table = x.requires_grad_().index_add(0, index[:6], x.detach())
        assert torch.autograd.grad(F.embedding(index, table, sparse=True).sum(), x)[0].is_sparse


@both_switches
def test_a_transformer_encoder_keeps_its_fast_path(device, switch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=device)
    encoder, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 4, 8, device=device)
    padding = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]], dtype=torch.bool, device=device)
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        with switch(), at_any_size():
            assert_same(encoder(x, src_key_padding_mask=padding), expected)
    assert not expected[padding].any()


def test_bad_input_gets_torchs_exception_and_odd_input_its_warning(device):
    x, mask, index = inputs(device)
    many_dims = torch.randn([2] * 17, device=device).permute(*reversed(range(17)))
    calls = [
        lambda: x.masked_select(mask.byte()),
        lambda: x.masked_fill(mask.cpu(), 1),
        lambda: x.masked_fill(mask[:3], 1),
        lambda: x.half().masked_fill(mask, 1e9),
        lambda: x[:1].clone().expand(6, 8).masked_fill_(mask[0], 1),
        lambda: x.clone().requires_grad_().masked_fill_(mask, 1),
        lambda: (y := x.clone()).masked_scatter_(mask, y[1:].expand(2, 5, 8)[:0].double()),
        lambda: (y := x.clone()).index_add_(0, index[:5], y[1:]),
        lambda: x.index_select(0, index.short()),
        lambda: x.scatter_reduce(0, rows(index, x), x, "prod"),
        lambda: x.scatter_reduce(0, rows(index, x), x, "median"),
        lambda: assigned(x, mask, x[0, :1].repeat(99)),
        lambda: x[mask.byte()],
        lambda: x.to_sparse().index_select(0, index).to_dense(),
        lambda: torch.masked_select(x, mask, out=x.new_empty(1)),
        lambda: many_dims.masked_select(many_dims > 0),
        lambda: torch.dropout(x, 1.5, True),
        lambda: torch.feature_dropout(x[0], 0.5, True),
        lambda: torch.dropout_(x.clone().requires_grad_(), 0.5, True),
    ]
    if device == "cpu":
        calls += [
            lambda: x[index + 6],
            lambda: x.index_select(0, index - 6),
            lambda: x.masked_scatter(mask, x[0, :1]),
        ]
    for call in calls:
        check_unchanged(call)


def test_a_failure_of_torchmasks_is_not_hidden(device):
    x = torch.ones(2, 2**20, device=device)
    index = torch.zeros((), dtype=torch.long, device=device).expand(2**27)
    before = tm.route_counts()["index_select"]
    with enabled(), pytest.raises(RuntimeError, match="memory"):
        x.index_select(0, index)
    assert tm.route_counts()["index_select"] == before  # torch was not given the call.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_mean_gets_its_sum_and_its_count_from_one_hand(device, dtype):
    rows = 2**20 if device == "cuda" else 2**15
    ones, index = torch.ones(rows, 128, device=device, dtype=dtype), torch.arange(rows) // 4096
    index = index.to(device)

    def means():
        zeros, spread = ones.new_zeros(rows // 4096, 128), index[:, None].expand_as(ones)
        count = zeros[:, 0].scatter_add(0, index, ones[:, 0])[:, None]
        table = zeros.clone().requires_grad_()
        sums = zeros.scatter_add(0, spread, ones), zeros.index_add(0, index, ones)
        sums += torch.autograd.grad(table.index_select(0, index), table, ones)
        return [total / count for total in sums]

    expected = means()
    with enabled():
        assert_close(means(), expected, rtol=0, atol=0)


def test_the_gradient_of_indexing_repeats(device):
    x = torch.randn(1000, 64, device=device, requires_grad=True)
    ids, grad = torch.randint(1000, (65536,), device=device), torch.randn(65536, 64, device=device)
    with enabled(), routed_ops() as routed:
        first, *others = (torch.autograd.grad(x[ids], x, grad)[0] for _ in range(4))
    assert routed == {"index", "index_put_"}
    for other in others:
        assert_same(other, first)


def test_a_block_may_end_on_another_thread(device):
    x, mask, _ = inputs(device)

    def suspended():
        with tm.override():
            yield

    def is_routed(switch=contextlib.nullcontext):
        with switch(), routed_ops() as routed:
            x.masked_select(mask)
        return bool(routed)

    block = suspended()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, at_any_size():
        next(block)
        pool.submit(next, block, None).result()
        assert not is_routed()
        assert not pool.submit(is_routed).result()
        assert pool.submit(is_routed, tm.override).result()


def test_counts_and_switches(device):
    x, mask, index = inputs(device)

    def counted(call):
        before = tm.route_counts()
        call()
        changes = {
            name: (now[0] - before[name][0], now[1] - before[name][1])
            for name, now in tm.route_counts().items()
        }
        return {name: change for name, change in changes.items() if any(change)}

    def program():
        x.index_select(0, index)  # Too small to pay.
        x.new_ones(2**14).nonzero()

    expected = {"nonzero": (1, 0), "index_select": (0, 1)}
    assert counted(program) == {}
    with enabled(), enabled():
        assert counted(program) == expected
    assert counted(program) == {}
    with concurrent.futures.ThreadPoolExecutor(1) as pool, tm.override():
        with pytest.raises(IndexError), tm.override():
            x[mask[0]]
        assert counted(program) == expected
        assert counted(lambda: pool.submit(program).result()) == {}
    assert counted(program) == {}


@pytest.mark.slow
def test_enabling_is_silent(device):
    code = """
import sys, torch, torchmask as tm
tm.enable(dropout=True)
torch.dropout(torch.ones(99, device=sys.argv[1]), 0.5, True)
print(tm.route_counts()["dropout"])
"""
    process = run_python(code, device, PYTHONWARNINGS="error::UserWarning")
    assert (process.stdout, process.stderr) == ("(1, 0)\n", "")


def test_a_number_may_be_a_bool(device):
    x, mask, index = inputs(device)
    calls = [
        lambda: mask.masked_fill(x > 0, True),
        lambda: x.index_add(0, index[:6], x, alpha=True),
    ]
    expected = [call() for call in calls]
    with at_any_size(), tm.override():
        assert_close([call() for call in calls], expected)
