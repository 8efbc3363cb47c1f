"""`enable(dropout=True)`. Nothing undoes that, so test_enable.py runs this file in its own process.

What needs the switch off is recorded by the fixture, before it throws the switch.
"""

import concurrent.futures
import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from routing import outcome, routed_ops, traces_of
from support import assert_same, assert_same_strides, operators_called, saved_bytes
from test_opinfo import DROPOUTS, infos, run
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import torchmask as tm

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def traced_dropouts(device):
    class Module(torch.nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5, True)

    x, graphs = torch.ones(64, device=device, requires_grad=True), []

    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    for function in (Module(), torch.func.grad(lambda x: F.dropout(x).sum())):
        torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=keep))(x)
    return [
        *graphs,
        torch.fx.symbolic_trace(Module()).code,
        torch.export.export(Module(), (x,)).run_decompositions().graph_module.code,
        *(each.code for each in traces_of(lambda x: Module()(x), x)),
    ]


def outcomes_of_samples(device):
    torch.manual_seed(0)
    for name in DROPOUTS:
        for info in infos(f"nn.functional.{name}"):
            for sample in info.sample_inputs(device, torch.float32, requires_grad=True):
                is_certain = (
                    sample.kwargs.get("p") in (0, 1) or sample.kwargs.get("training") is False
                )
                for each in (sample, sample.noncontiguous()):
                    call = functools.partial(run, info.op, each, derive=False)
                    yield call, is_certain, outcome(call)


@pytest.fixture(scope="module", autouse=True)
def before():
    x = torch.ones(64, requires_grad=True)
    recorded = {
        "checkpoint": checkpoint(F.dropout, x, use_reentrant=True),
        "traces": {device: traced_dropouts(device) for device in DEVICES},
        "samples": {device: list(outcomes_of_samples(device)) for device in DEVICES},
    }
    tm.enable(dropout=True)
    return recorded


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", [*DROPOUTS, "dropout1d"])
def test_dropouts_get_torchmasks_masks(device, inplace, name):
    x = torch.randn((9, 8, 7) if name == "dropout1d" else (9, 8, 7, 2), device=device)
    torch.manual_seed(1)
    result = getattr(F, name)(x.clone(), 0.3, True, inplace)
    torch.manual_seed(1)
    assert_same(result, getattr(tm, name)(x, 0.3, True))


def test_only_the_masks_differ(device, before):
    for call, is_certain, ((expected, *_), expected_warnings) in before["samples"][device]:
        (actual, *_), warnings = outcome(call)
        assert (actual.shape, actual.dtype, warnings) == (
            expected.shape,
            expected.dtype,
            expected_warnings,
        )
        assert_same_strides(actual, expected)
        assert not is_certain or torch.equal(actual, expected)


def test_the_mask_is_the_same_in_every_mode_thread_and_transform(device):
    x = torch.ones(256, device=device)

    def drop(mode=contextlib.nullcontext):
        torch.manual_seed(1)
        with mode():
            return F.dropout(x.clone().requires_grad_()).detach()

    torch.manual_seed(1)
    expected = tm.dropout(x)
    for switch in (tm.disable, tm.enable):
        switch()
        hooks = torch.autograd.graph.save_on_cpu
        for mode in (torch.no_grad, torch.inference_mode, hooks, operators_called, tm.override):
            assert_same(drop(mode), expected)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(drop).result(), expected)
    for transformed in (
        torch.func.grad(lambda x: F.dropout(x).sum()),
        torch.func.grad(lambda x: F.dropout(x * 1, inplace=True).sum()),
        lambda x: torch.func.jvp(F.dropout, (x,), (x,))[1],
        lambda x: torch.vmap(F.dropout, randomness="same")(x.expand(2, -1))[1],
        torch.func.functionalize(F.dropout),
    ):
        torch.manual_seed(1)
        assert_same(transformed(x), expected)


def test_vmap_keeps_its_rules(device):
    x = torch.ones(2, 256, device=device)
    first, second = torch.vmap(lambda _: F.dropout(x[0]), randomness="different")(x)
    assert not torch.equal(first, second)
    assert_same(torch.vmap(lambda x: F.dropout(x, training=False))(x), x)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(F.dropout)(x)


def test_tracers_and_compilers_keep_torchs_dropout(device, before):
    assert traced_dropouts(device) == before["traces"][device]


def test_torchs_own_functions_are_routed_and_save_no_mask(device):
    x = torch.randn(256, 8, device=device, requires_grad=True)
    with routed_ops() as routed:
        torch.nn.MultiheadAttention(8, 2, dropout=0.5, device=device)(x, x, x)
    assert "dropout" in routed
    assert saved_bytes(lambda: F.dropout(x)) <= 16


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["plain", "nested", "in a thread"])
def test_disable_does_not_spoil_a_checkpoint(device, reentrant, how):
    def block(x):
        y = F.dropout(x).square()
        tm.disable()
        return y

    x = torch.ones(512, device=device, requires_grad=True)
    again = functools.partial(checkpoint, use_reentrant=reentrant)
    tm.enable()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        y = {
            "plain": lambda: again(block, x),
            "nested": lambda: again(lambda x: again(block, x * 1), x),
            "in a thread": lambda: pool.submit(again, block, x).result(),
        }[how]()
    y.sum().backward()
    assert_same(x.grad, 2 * y)


def test_a_cached_loss_gets_the_same_mask(device):
    x, masks = torch.ones(256, device=device, requires_grad=True), []

    def drop(*_):
        torch.manual_seed(1)
        masks.append(F.dropout(x))

    with tm.override(), torch.no_grad():
        drop()
    loss = x.sum()
    loss.register_hook(drop)
    loss.backward()
    assert_same(*masks)


def test_a_checkpoint_that_is_older_than_the_switch_is_refused(before):
    with pytest.raises(RuntimeError, match="built before enable"):
        before["checkpoint"].sum().backward()


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout"])
def test_compiled_autograd_cannot_give_a_checkpoint_another_mask(device, name):
    x = torch.ones(512, device=device, requires_grad=True)
    y = checkpoint(lambda x: getattr(F, name)(x, 0.5, True).square(), x, use_reentrant=True)
    torch.compiler.reset()
    compiler = functools.partial(torch.compile, backend="aot_eager")
    with (
        pytest.raises(RuntimeError, match="compiled autograd"),
        torch._dynamo.compiled_autograd._enable(compiler),
    ):
        y.sum().backward()
