"""torchmask.torch_scatter beside a plain reference, and beside torch_scatter if it is installed."""

import inspect
import math
import random
import re

import pytest
import reference
import torch
from support import check_derivatives
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from torchmask import torch_scatter as ours

SEGMENTS = ["sum", "add", "mean", "min", "max"]
REALS_ONLY = ["scatter_std", "scatter_logsumexp", "scatter_softmax", "scatter_log_softmax"]
NAMED = ["scatter", "segment_coo", "segment_csr"]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
NAN, INF = math.nan, math.inf


def draw(name, seed, dtype, plain=False):
    """Random arguments, with many ties. `plain` keeps to where the original is right."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    dim, size = rng.randrange(len(shape)), rng.randint(1, 4)
    length = shape[dim] = rng.randint(int(plain or "gather" in name), 6)
    is_scatter, is_csr = name.startswith("scatter"), name.endswith("csr")

    def values(shape, low=-2):
        numbers = torch.randint(0 if dtype == torch.uint8 else low, 3, shape)
        return (numbers.where(numbers != 0, 1) if plain else numbers).to(dtype)

    # Any dim of the index may broadcast. The original's counts are wrong if `dim` does.
    sizes = [n if (plain and d == dim) or rng.random() < 0.7 else 1 for d, n in enumerate(shape)]
    sizes = shape[:] if plain and name.endswith("coo") else sizes
    if is_csr:
        index = torch.randint(length + 1, (*sizes[:dim], size + 1)).sort().values
        if plain:
            index[..., 0], index[..., -1] = 0, length
    elif is_scatter:
        sizes = sizes[: rng.randint(dim + 1 if plain else 0, len(shape))]
        index = torch.randint(size, [length] if len(sizes) == 1 or rng.random() < 0.3 else sizes)
    else:
        index = torch.randint(size, (*sizes[:dim], length)).sort().values
    reduced = (*shape[:dim], size, *shape[dim + 1 :])
    source, result = (reduced, shape) if "gather" in name else (shape, reduced)
    arguments = {"src": values(source), "indptr" if is_csr else "index": index}
    parameters = inspect.signature(getattr(ours, name)).parameters
    optional = {"dim_size": size, "out": values(result, low=1 if "std" in name else -2)}
    arguments |= {n: v for n, v in optional.items() if n in parameters and rng.random() < 0.4}
    if is_scatter:
        arguments["dim"] = rng.choice([dim, dim - len(shape)])
    if name in NAMED:
        arguments["reduce"] = rng.choice(SEGMENTS + ["mul"] * is_scatter)
    return arguments


def by_reference(
    name, src, index=None, indptr=None, dim=None, out=None, dim_size=None, reduce=None
):
    if "gather" in name:
        return (
            reference.gather_coo(src, index)
            if indptr is None
            else reference.gather_csr(src, indptr, out)
        )
    how = reduce or name.partition("_")[2].removesuffix("_coo").removesuffix("_csr")
    if indptr is not None:
        result = reference.csr(how, src, indptr)
    elif dim is None:
        result = reference.scatter(how, src, index, index.dim() - 1, out, dim_size, "trunc")
    else:
        result = reference.scatter(how, src, index, dim, out, dim_size)
    return tree_leaves(result)[0] if reduce else result


def outcome(function, arguments, device, dtype=None):
    """The results on the CPU, and the gradient of `src` if it can have one."""
    own = tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), arguments)
    own |= {name: own[name].to(dtype) for name in ("src", "out") if dtype and name in own}
    src = own["src"].requires_grad_(own["src"].is_floating_point())
    results = tree_leaves(function(**own))
    if src.requires_grad and results[0].numel() and src.numel():
        weights = (
            torch.arange(results[0].numel()).view(results[0].shape).remainder(3).to(results[0])
        )
        results += torch.autograd.grad(results[0], src, weights)
    return [each.detach().cpu() for each in results]


def cases(name, **options):
    dtypes = DTYPES[:4] if name in REALS_ONLY else DTYPES
    return ((seed, draw(name, seed, dtypes[seed % len(dtypes)], **options)) for seed in range(45))


def assert_agree(actual, expected, dtype, context):
    tolerance = max(1e-6, 4 * torch.finfo(dtype).eps) if dtype.is_floating_point else 0
    assert actual[0].dtype == dtype, context
    expected = [each.to(own.dtype) for own, each in zip(actual, expected, strict=True)]
    assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{context}\n{text}"
    )


@pytest.mark.parametrize("name", ours.__all__)
def test_random_calls_agree_with_the_reference(device, name):
    for context in cases(name):
        arguments, function = context[1], getattr(ours, name)
        dtype = arguments["src"].dtype
        wide = torch.float64 if dtype.is_floating_point else None
        expected = outcome(lambda **own: by_reference(name, **own), arguments, "cpu", wide)
        assert_agree(outcome(function, arguments, device), expected, dtype, context)
        with torch.no_grad():  # Some functions then leave out the positions.
            own = tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), arguments)
            result = tree_leaves(function(**own))[0]
        assert_agree([result.cpu()], expected[:1], dtype, context)
        assert result.is_contiguous()
        assert own.get("out", result) is result


@pytest.mark.parametrize("name", ours.__all__)
def test_random_calls_agree_with_the_original(device, name):
    theirs = getattr(pytest.importorskip("torch_scatter"), name)
    for context in cases(name, plain=True):
        arguments, dtype = context[1], context[1]["src"].dtype
        # The original mistakes the rows of `out` in these.
        if name == "scatter_logsumexp" or re.fullmatch("segment.*coo", name):
            arguments.pop("out", None)
        # On the CPU its ties go to the first. In 16 bits it rounds at each term.
        expected = outcome(
            theirs, arguments, "cpu", torch.float64 if dtype.is_floating_point else None
        )
        actual = outcome(getattr(ours, name), arguments, device)
        if name == "scatter_std":
            expected[1] = expected[1].nan_to_num(0)
        assert_agree(actual, expected, dtype, context)


def test_the_signatures_are_the_originals():
    theirs = pytest.importorskip("torch_scatter")

    def parameters(module, name):
        return [
            (p.name, p.default)
            for p in inspect.signature(getattr(module, name)).parameters.values()
        ]

    assert set(theirs.__all__) - set(ours.__all__) == {"torch_scatter", "__version__"}
    assert all(parameters(ours, name) == parameters(theirs, name) for name in ours.__all__)


def smooth_call(name, device):
    """A function of `src` alone, and an input with no ties."""
    is_gather = "gather" in name
    src = torch.randn(2, 3 if is_gather else 5, 2, dtype=torch.float64, device=device)
    index = torch.tensor([[0, 0, 2, 2, 2], [0, 0, 1, 1, 1]], device=device)
    if name.endswith("csr"):
        arguments = (torch.tensor([[0, 2, 2, 5], [1, 3, 4, 4]], device=device),)
    else:
        arguments = (index, 1) if name.startswith("scatter") else (index,)
    return lambda src: tree_leaves(getattr(ours, name)(src, *arguments))[0], src.requires_grad_()


@pytest.mark.parametrize("name", ours.__all__)
def test_derivatives_of_every_order(device, name):
    function, src = smooth_call(name, device)
    if name != "scatter_mul":
        return check_derivatives(function, src)
    assert torch.autograd.gradgradcheck(function, src, nondet_tol=1e-12)
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(function, (src,), (src,))


@pytest.mark.parametrize("name", ours.__all__)
def test_it_compiles_whole(device, name):
    torch.compiler.reset()
    function, src = smooth_call(name, device)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_close(*(outcome(each, {"src": src.detach()}, device) for each in (compiled, function)))


def test_a_transform_sees_the_gradient_of_a_maximum(device):
    src, index = torch.tensor([[1.0, 3, 3]], device=device), torch.tensor([0, 0, 0], device=device)
    batched = torch.vmap(lambda row: ours.scatter(row, index, dim_size=1, reduce="max"))
    assert torch.func.grad(lambda x: batched(x).sum())(src).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.parametrize("bad", [-1, 9])
@pytest.mark.parametrize("batched", [False, True])
def test_a_bad_index_raises_and_leaves_out_alone(device, name, bad, batched):
    src, out = torch.ones(2, 3, device=device), torch.full((2, 3), 7.0, device=device)
    index = torch.tensor(
        [[0, 1, 2, 3], [0, 1, 2, bad]] if "csr" in name else [[0, 1, 2], [0, 1, bad]]
    )
    if not batched:
        src, out, index = src[1], out[1], index[1]
    options = {"dim_size": 3} if "softmax" in name else {"out": out}
    with pytest.raises(RuntimeError, match=rf"index {bad} is out of range|offsets.* is {bad}"):
        getattr(ours, name)(src, index.to(device), **options)
    assert out.unique().tolist() == [7]


@pytest.mark.parametrize("name", NAMED)
def test_an_unknown_reduction(name):
    with pytest.raises(ValueError, match=r"reduce must be one of sum, add, mean, .* not 'amax'"):
        getattr(ours, name)(torch.ones(2), torch.tensor([0, 1]), reduce="amax")


def test_where_it_differs_from_the_original(device):
    def call(name, values, **options):
        src = torch.tensor(values, device=device)
        return getattr(ours, name)(src, torch.tensor([0, 0, 0, 2], device=device), **options)

    def assert_equal(actual, expected):
        assert_close(actual.cpu(), torch.tensor(expected, dtype=actual.dtype), equal_nan=True)

    values, positions = call("scatter_max", [1, NAN, NAN, -INF])
    assert_equal(values, [NAN, 0, -INF])
    assert_equal(positions, [1, 4, 3])
    assert_equal(call("scatter_logsumexp", [-INF, -INF, -INF, INF]), [-INF, 0, INF])
    assert_equal(call("scatter_logsumexp", [1, NAN, 2, 0]), [NAN, 0, 0])
    assert_equal(call("scatter_softmax", [1, NAN, 2, 0]), [NAN, NAN, NAN, 1])
    many = torch.full((600,), 100, device=device)
    for dtype in (torch.int8, torch.bfloat16):
        assert_equal(ours.scatter_mean(many.to(dtype), many * 0), [100])


def test_habits_of_the_originals_users(device):
    from torchmask.torch_scatter.utils import broadcast

    index = torch.tensor([0, 0, 1, 3], device=device)
    x = torch.randn(4, 2, device=device, requires_grad=True)
    assert torch.equal(broadcast(index, x, -2), index[:, None].expand(4, 2))
    ours.scatter_softmax(x, index, 0).mul_(2).sum().backward()
    assert_close(x.grad, torch.zeros_like(x))
    assert ours.scatter_sum(x, index, 0, dim_size=index.max() + 2).shape == (5, 2)
    assert ours.segment_sum_coo(x[:, :0], index).shape == (4, 0)
    assert ours.scatter_mul(x[:, :0], index, 0).shape == (4, 0)
    with pytest.raises(RuntimeError, match="index must have an integer dtype"):
        ours.scatter_sum(x, index.float(), 0)
