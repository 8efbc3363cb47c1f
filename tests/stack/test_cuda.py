"""Waits, graphs, streams, devices and device assertions."""

import contextlib
import warnings
from functools import partial

import programs
import pytest
import torch
from programs import value_and_gradient
from support import assert_same, leaf, random, random_mask, run_python
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import torchmask as tm

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def on_wait(action):
    torch.cuda.set_sync_debug_mode(action)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def waits_in(call, capfd):
    """torch warns through Python from its own functions, and on stderr from other operators."""
    capfd.readouterr()
    with warnings.catch_warnings(record=True) as caught, on_wait("warn"):
        warnings.simplefilter("always")
        call()
    said = [capfd.readouterr().err, *(str(warning.message) for warning in caught)]
    return "".join(said).count("called a synchronizing")


def capture(call):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.parametrize("name", programs.ALL)
def test_cuda_agrees_with_the_cpu_and_backward_never_waits(name):
    args = programs.inputs("cpu")
    x, *rest = (arg.cuda() for arg in args)
    with on_wait("error" if name in programs.STATIC else "default"):
        y = programs.ALL[name](x.requires_grad_(), *rest)
    with on_wait("error"):
        y.sin().sum().backward()
    expected = value_and_gradient(programs.ALL[name], *args)
    assert_close((y, x.grad), expected, check_device=False, rtol=1e-4, atol=1e-4)


def test_what_waits_and_how_often(capfd):
    x, mask, index = programs.inputs("cuda")
    values, packed = x[mask], tm.PackedMask(mask)
    rest, cpu_mask, cpu_index = x[~mask], mask.cpu(), index.cpu()

    def reuse():
        for each in (packed, packed.reshape(x.shape)):
            tm.masked_select(x, each), tm.nonzero(each), each.indices()
            tm.masked_scatter(x, each, values), tm.masked_put(x, each, values)

    for call, waits in [
        (lambda: tm.masked_select(x, mask), 1),
        (lambda: tm.masked_scatter(x, mask, values), 1),
        (lambda: tm.unmask([mask, ~mask], [values, rest]), 1),
        (lambda: tm.take(x, index), 1),
        (lambda: tm.masked_put(x, mask, values), 1),
        (lambda: tm.index_add_(x.clone(), 0, index[:6], x), 1),
        (lambda: tm.scatter_reduce(x, 0, index[:6, None].expand_as(x), x, "amax"), 1),
        (lambda: tm.aggregate(x, tm.Groups(index[:6], 6)), 1),
        (lambda: tm.embedding_bag(index[None], x), 1),
        (lambda: tm.masked_put(x, tm.PackedMask(mask), x[0, 0]), 0),
        (lambda: repr(packed), 0),
        (reuse, 1),
        (lambda: tm.dropout(x), 0),
        (lambda: tm.dropout_add(x, torch.tensor(1.0), bias=torch.tensor(2.0)), 0),
        (lambda: tm.dropout_mask((4,), 0.5, seed=torch.tensor(1), device="cuda"), 0),
        (lambda: tm.masked_scatter(x, tm.PackedMask(mask), x), 0),
        (lambda: tm.masked_fill(x, cpu_mask, torch.tensor(1.0)), 0),
        (lambda: tm.take(x, cpu_index, mode="clip"), 0),
        (lambda: tm.embedding(index, x, 0, 1.0, check=False), 0),
    ]:
        assert waits_in(call, capfd) == waits


@pytest.mark.parametrize("name", programs.STATIC)
def test_forward_and_backward_in_a_graph(name):
    static = programs.inputs("cuda")
    graph, result = capture(lambda: value_and_gradient(programs.STATIC[name], *static))
    for _ in range(2):
        fresh = programs.inputs("cuda")
        torch._foreach_copy_(static, fresh)
        graph.replay()
        assert_close(result, value_and_gradient(programs.STATIC[name], *fresh))


def test_checks_do_not_wait_during_capture():
    x, mask, index = programs.inputs("cuda")
    values, packed = x[mask] * 2, tm.PackedMask(mask)
    graph, result = capture(lambda: tm.take(tm.masked_scatter(x, packed, values), index, 0))
    graph.replay()
    assert_same(result, torch.where(mask, x * 2, x)[index])
    for data in (x, TwoTensor(x, x + 1)):
        with pytest.raises(RuntimeError, match="pass size="):
            capture(partial(tm.masked_select, data, mask))
    with pytest.raises(RuntimeError, match="pass size="):
        capture(lambda: tm.compress(x, tm.PackedMask(mask)))


def test_a_captured_mask_has_the_count_of_its_last_replay():
    x, mask, _ = programs.inputs("cuda")
    graph, packed = capture(lambda: tm.PackedMask(mask))
    for density in (0.8, 0.2):
        mask.copy_(random_mask(mask.shape, density))
        graph.replay()
        assert_same(tm.masked_select(x, packed), x[mask])


def test_a_cpu_generator_is_not_frozen_into_a_graph():
    x = torch.ones(8, device="cuda")
    with pytest.raises(RuntimeError, match="every replay would repeat one mask"):
        capture(lambda: tm.dropout(x, generator=torch.Generator()))


def dropout_and_gradient(function, x):
    y = function(x)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


def test_each_replay_draws_a_mask_that_its_backward_matches():
    x = torch.ones(512, device="cuda", requires_grad=True)
    graph, (y, grad) = capture(lambda: dropout_and_gradient(tm.dropout, x))
    masks = []
    for _ in range(3):
        graph.replay()
        assert_same(grad, y)
        masks.append(y.clone())
    assert len(torch.stack(masks).unique(dim=0)) == 3


@pytest.mark.slow
def test_reduce_overhead():
    x, index = torch.ones(512, device="cuda", requires_grad=True), torch.arange(512, device="cuda")

    def function(x):
        return tm.take(tm.masked_fill(tm.dropout(x), index == 0, 0), index)

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled, masks = torch.compile(function, mode="reduce-overhead", fullgraph=True), []
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        y, grad = dropout_and_gradient(compiled, x)
        assert_same(grad, y)
        masks.append(y.clone())
    assert len(torch.stack(masks).unique(dim=0)) == 5
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("name", programs.ALL)
def test_runs_on_the_current_stream(name):
    args = programs.inputs("cuda")
    expected = value_and_gradient(programs.ALL[name], *args)
    late = [torch.zeros_like(arg) for arg in args]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # Work on any other stream would now read zeros.
        torch._foreach_copy_(late, args)
        assert_close(value_and_gradient(programs.ALL[name], *late), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    args = programs.inputs("cpu")
    for program in programs.ALL.values():
        result = program(*(arg.to("cuda:1") for arg in args))
        assert result.device == torch.device("cuda:1")
        assert_close(result.cpu(), program(*args))


def test_a_gpu_mask_or_index_with_cpu_data_is_refused():
    x, mask, index = programs.inputs("cuda")
    with pytest.raises(RuntimeError, match="it is on cuda:0"):
        tm.masked_select(x.cpu(), mask)
    with pytest.raises(RuntimeError, match="index must be on cpu"):
        tm.take(x.cpu(), index)


def test_a_fill_value_on_the_gpu_is_cast_there():
    x = torch.zeros(2, dtype=torch.float16, device="cuda")
    assert tm.masked_fill(x, x == 0, torch.tensor(-1e9, device="cuda")).isneginf().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "tm.take(x, x.long() * 4, check=False)",
        "tm.masked_scatter(x, x > 0, x[:2], check=False)",
        "tm.unmask([x < 0], [x[:0]], check=False)",
        "tm.PackedMask(x).count_before([5])",
        "tm.index_add_(x, 0, x.long() * 4, x * 2, check=False)",
        "tm.Groups(x.long() * 4, 4, check=False)",
        "tm.Groups.from_offsets(x.long(), 4, check=False)",
    ],
)
def test_unchecked_errors_end_in_a_device_assertion(call):
    process = run_python(
        f"import torch, torchmask as tm; x = torch.ones(4).cuda(); {call}; torch.cuda.synchronize()"
    )
    assert "device-side assert" in process.stderr
    assert "torchmask: " in process.stderr


def test_a_good_call_after_running_out_of_memory():
    x, mask = leaf(4, device="cuda"), random_mask((4,), 0.5, "cuda")
    huge = x[:1].expand(2**38)
    for call in (lambda: tm.dropout(huge), lambda: tm.masked_fill(huge, mask[0], 0)):
        with pytest.raises(torch.OutOfMemoryError):
            call()
    assert_same(tm.masked_select(x, mask), x[mask])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fused_linear_never_stores_the_dropped_tensor(dtype):
    x, weight = random((8192, 1024), torch.bfloat16, "cuda"), random((64, 1024), dtype, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tm.dropout_linear(x, weight)
    assert torch.cuda.max_memory_allocated() - before < x.nbytes / 2


def test_picking_a_few_windows_of_a_signal_needs_little_scratch():
    windows = random((2**22,), torch.uint8, "cuda").unfold(0, 256, 1)
    mask = torch.arange(len(windows), device="cuda") % 100_000 == 5
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    picked = tm.compress(windows, mask)
    assert torch.cuda.max_memory_allocated() - before < len(windows) / 2
    assert_same(picked, windows[5::100_000])


@pytest.mark.slow
def test_a_cuda_library_of_other_sources_is_refused():
    code = """
import ctypes, torch, torchmask
from torchmask._runtime import loading
table = (ctypes.c_uint64 * 4)(1)
entry = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: ctypes.addressof(table))
loading._load_cuda_library = lambda: (ctypes.cast(entry, ctypes.c_void_p).value, 0)
torchmask.dropout(torch.ones(4).cuda())
"""
    assert "CUDA library was built from other sources" in run_python(code).stderr
