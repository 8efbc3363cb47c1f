from concurrent.futures import ThreadPoolExecutor

import programs
import pytest
import torch
from programs import value_and_gradient
from support import assert_same, assert_same_strides, leaf, operators_called, run_python
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchmask as tm
from torchmask._ops.edges import aggregate_relu


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", programs.ALL)
def test_one_graph_serves_every_size(device, name):
    compiled = torch.compile(programs.ALL[name], fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in [(6, "default"), (11, "fail_on_recompile")]:
        args = programs.inputs(device, rows)
        with torch.compiler.set_stance(stance):
            result = value_and_gradient(compiled, *args)
        assert_close(result, value_and_gradient(programs.ALL[name], *args))


@pytest.mark.slow
@pytest.mark.parametrize("group", ["STATIC", "DYNAMIC"])
def test_inductor(device, group):
    def everything(*args):
        return torch.stack(
            [program(*args).sin().sum() for program in getattr(programs, group).values()]
        )

    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    for rows in (6, 11):
        args = programs.inputs(device, rows, torch.float64)
        assert_close(value_and_gradient(compiled, *args), value_and_gradient(everything, *args))


@pytest.mark.parametrize("name", programs.DYNAMIC)
def test_graph_breaks_are_harmless(device, name):
    args = programs.inputs(device)
    compiled = torch.compile(programs.ALL[name], backend="aot_eager")
    assert_close(value_and_gradient(compiled, *args), value_and_gradient(programs.ALL[name], *args))


def test_packed_mask_crosses_into_and_out_of_a_graph(device):
    x, mask, _ = programs.inputs(device)
    make = torch.compile(lambda m: tm.PackedMask(m), fullgraph=True, backend="aot_eager")
    use = torch.compile(lambda x, m: tm.compress(x, m), fullgraph=True, backend="aot_eager")
    for each in (mask, ~mask):
        packed = make(each)
        for _ in range(2):
            assert_same(use(x, packed), x[each])


@pytest.mark.slow
def test_as_the_first_call_of_a_process(device):
    code = """
import sys, torch, torchmask as tm
x = torch.ones(4, device=sys.argv[1])
print(torch.compile(lambda x: tm.masked_select(x + 1, x > 0), fullgraph=True)(x).tolist())
"""
    process = run_python(code, device)
    assert process.stdout == "[2.0, 2.0, 2.0, 2.0]\n", process.stderr


@pytest.mark.slow
def test_loading_after_a_graph_break_is_not_traced(device):
    code = """
import sys, torch, torchmask as tm
from torch._dynamo.convert_frame import input_codes

def program(x):
    for _ in range(2):  # A break in a loop leaves this frame eager, and traces each that it calls.
        torch._dynamo.graph_break()
        tm.load_ops()
        x = tm.nonzero(x)
    return x

print(torch.compile(program, backend="eager")(torch.ones(2, device=sys.argv[1])).tolist())
traced = {code().co_name for code in input_codes.seen if code()}
print("program" in traced, sorted(traced & {"_load_cpu_library", "_load_cuda_library", "path_of"}))
"""
    process = run_python(code, device)
    assert process.stdout == "[[1, 0]]\nTrue []\n", process.stderr


def twice(x):
    return tm.dropout(x), tm.dropout(x)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_two_dropouts_get_two_masks_and_backward_sees_them(device, checkpointed):
    function = (lambda x: checkpoint(twice, x, use_reentrant=False)) if checkpointed else twice
    compiled, x = (
        torch.compile(function, fullgraph=True),
        torch.ones(512, device=device, requires_grad=True),
    )
    a, b = compiled(x)
    assert not torch.equal(a, b)
    assert not torch.equal(a, compiled(x)[0])
    assert_same(torch.autograd.grad((a + 4 * b).sum(), x)[0], a + 4 * b)


def test_a_memory_budget_breaks_the_graph_unless_the_seed_is_an_input(device):
    x = torch.ones(512, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        with pytest.raises(Exception, match="activation_memory_budget"):
            torch.compile(twice, fullgraph=True, backend="aot_eager")(x)
        for backend in ("aot_eager", "inductor"):
            torch.compiler.reset()
            a, b = torch.compile(twice, backend=backend)(x)
            assert not torch.equal(a, b)
            assert_same(torch.autograd.grad((a + 4 * b).sum(), x)[0], a + 4 * b)
        seeded = torch.compile(
            lambda x, s: tm.dropout(x, seed=s), fullgraph=True, backend="aot_eager"
        )
        y = seeded(x, torch.tensor(3, device=device))
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)


class Module(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x, mask, index):
        return self.program(x, mask, index)


@pytest.mark.parametrize("name", programs.ALL)
def test_export(device, name):
    auto = {0: torch.export.Dim.AUTO}
    exported = torch.export.export(
        Module(programs.ALL[name]), programs.inputs(device), dynamic_shapes=[auto] * 3
    )
    args = programs.inputs(device, 11)
    for program in (exported, exported.run_decompositions()):
        assert_close(program.module()(*args), programs.ALL[name](*args))


def pooled(x, target, source):
    groups = tm.Groups(target, x.size(0))
    return tm.aggregate(x, groups, "mean", index=source) + tm.index_add(
        x, 0, target, tm.take(x, source, 0)
    )


def graph(nodes, width, device):
    return torch.randn(nodes, width, device=device), *torch.randint(
        nodes, (2, 3 * nodes), device=device
    )


def test_export_with_sizes_that_have_no_bound(device):
    nodes, edges, width = map(torch.export.Dim, ["nodes", "edges", "width"])
    shapes = [{0: nodes, 1: width}, {0: edges}, {0: edges}]
    exported = torch.export.export(Module(pooled), graph(6, 5, device), dynamic_shapes=shapes)
    args = graph(11, 40, device)
    for program in (exported, exported.run_decompositions()):
        assert_close(program.module()(*args), pooled(*args))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "function", [pooled, lambda x, *_: tm.masked_select(x, x > 0, size=x.size(0))]
)
def test_a_jit_trace_refuses_a_size_that_it_fixed(device, function):
    traced, args = torch.jit.trace(function, graph(6, 5, device)), graph(6, 5, device)
    for _ in range(3):  # TorchScript optimises a graph once it has run.
        assert_close(traced(*args), function(*args))
    with pytest.raises(RuntimeError, match="traced with a size of 6, which is now 4"):
        traced(*graph(4, 5, device))


@pytest.mark.slow
def test_exported_dropout_draws_anew_in_another_process(tmp_path):
    torch.export.save(torch.export.export(tm.nn.Dropout(), (torch.ones(256),)), tmp_path / "a.pt2")
    code = """
import sys, torch, torchmask
torchmask.load_ops()
module = torch.export.load(sys.argv[1]).module()
a, b = module(torch.ones(256)), module(torch.ones(256))
print(a.unique().tolist(), torch.equal(a, b))
"""
    process = run_python(code, tmp_path / "a.pt2")
    assert process.stdout == "[0.0, 2.0] False\n", process.stderr


@pytest.mark.parametrize("name", programs.ALL)
def test_fake_tensors(device, name):
    args = programs.inputs(device)
    real = programs.ALL[name](*args)
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        fake = programs.ALL[name](*map(mode.from_tensor, args))
    assert (fake.dtype, fake.device, fake.dim()) == (real.dtype, real.device, real.dim())
    if name in programs.STATIC:
        assert fake.shape == real.shape
        assert_same_strides(fake, real)
    elif name == "select":
        assert isinstance(fake.shape[0], torch.SymInt)


@pytest.mark.parametrize("name", programs.STATIC)
def test_meta_tensors(name):
    args = programs.inputs("cpu")
    meta = value_and_gradient(programs.STATIC[name], *(arg.to("meta") for arg in args))
    for shadow, real in zip(meta, value_and_gradient(programs.STATIC[name], *args), strict=True):
        assert (shadow.is_meta, shadow.shape) == (True, real.shape)


@pytest.mark.slow
def test_opcheck_of_every_primitive(device):
    def gine(x, mask, index):  # Only `patch` calls this.
        return aggregate_relu(x, x.cos(), tm.Groups(index[:6], 6), index[1:7])

    with operators_called() as calls:
        for program in (gine, *programs.STATIC.values()):
            value_and_gradient(program, *programs.inputs(device))
    assert {op.__name__.removesuffix(".default") for op in calls} == set(
        tm._runtime.batching._RULES
    )

    def fresh(x):
        return leaf(*x.shape, dtype=x.dtype, device=x.device) if x.is_floating_point() else x

    for op, args in calls.items():
        inputs = torch.utils._pytree.tree_map_only(torch.Tensor, fresh, args)
        torch.library.opcheck(op, inputs)


def test_export_leaves_a_held_mask_usable(device):
    x, mask, _ = programs.inputs(device)

    class Select(torch.nn.Module):
        packed = tm.PackedMask(mask)

        def forward(self, x):
            return tm.masked_select(x, self.packed)

    exported = torch.export.export(Select(), (x,)).module()
    for module in (exported, Select()):
        assert_same(module(x), x[mask])


@pytest.mark.slow
def test_a_changing_seed_may_exceed_int64(device):
    x = torch.ones(512, device=device)
    compiled = torch.compile(lambda x, seed: tm.dropout(x, seed=seed), fullgraph=True)
    for seed in (1, 2, 2**63, 2**64 - 1, 2**64 + 5, -(2**63) - 1, 3):
        assert_same(compiled(x, seed), tm.dropout(x, seed=seed))


def test_code_that_another_release_compiled_is_not_reused():
    tags = []

    def backend(graph, _):
        tags.append(torch.compiler.config.cache_key_tag)
        return graph

    with ThreadPoolExecutor(1) as another_thread:
        compiled = torch.compile(lambda x: tm.dropout(x), backend=backend, fullgraph=True)
        another_thread.submit(compiled, torch.ones(4)).result()
    assert [tag.split()[-1] for tag in tags] == [f"torchmask-{tm.__version__}"]
