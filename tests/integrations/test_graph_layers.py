"""`patch` on torch-geometric's layers."""

import copy
import gc
import inspect
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch_geometric.nn as gnn
from support import assert_steady, calls_reported, run_python
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import to_torch_csr_tensor

import torchmask as tm
from bench.measure import peak_and_kept
from torchmask._integrations.geometric import sorts

pytestmark = [pytest.mark.filterwarnings("error:torchmask"), pytest.mark.usefixtures("any_size")]

NODES, WIDTH = 30, 12
METADATA = (["a", "b"], [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")])
# A class generates its `propagate` for its first layer. If that has an aggregation of a user's, no
# later one takes a sparse adjacency, so the order of the tests would matter.
gnn.SAGEConv(1, 1)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())


# A value for each required parameter of the constructors, and then what some layers need otherwise.
COMMON = dict.fromkeys(["in_channels", "out_channels", "channels"], WIDTH) | {
    **dict.fromkeys(["K", "num_layers", "num_relations", "num_types", "num_node_types"], 2),
    **dict.fromkeys(["num_edge_types", "filter_size", "kernel_size", "k"], 2),
    **dict.fromkeys(["dim", "edge_dim", "edge_type_emb_dim", "edge_attr_emb_dim"], 3),
    "alpha": 0.1,
    "first_aggr": True,
    "metadata": METADATA,
    "aggregators": ["mean", "max"],
    "scalers": ["identity"],
    "deg": torch.arange(9),
}
SPECIAL = {
    "GINConv": lambda: {"nn": mlp(WIDTH, WIDTH)},
    "GINEConv": lambda: {"nn": mlp(WIDTH, WIDTH), "edge_dim": 3},
    "EdgeConv": lambda: {"nn": mlp(2 * WIDTH, WIDTH)},
    "NNConv": lambda: {"nn": mlp(3, WIDTH * WIDTH)},
    "CGConv": lambda: {"dim": 3},
    "EGConv": lambda: {"num_heads": 2},
    "PDNConv": lambda: {"hidden_channels": 4},
    "SuperGATConv": lambda: {"heads": 2},
    "PointGNNConv": lambda: {
        "mlp_h": mlp(WIDTH, 3),
        "mlp_f": mlp(WIDTH + 3, WIDTH),
        "mlp_g": mlp(WIDTH, WIDTH),
    },
    **dict.fromkeys(["GATConv", "GATv2Conv", "TransformerConv"], lambda: {"heads": 2}),
    **dict.fromkeys(["HGTConv", "HANConv"], lambda: {"heads": 2}),
}
# These need optional packages, or take no edge_index of their own.
LEFT_OUT = {
    *("MessagePassing", "SplineConv", "GravNetConv", "DynamicEdgeConv", "PANConv", "FusedGATConv"),
    "MeshCNNConv",
}
LAYERS = sorted(
    {
        kind.__name__
        for kind in vars(gnn.conv).values()
        if inspect.isclass(kind) and issubclass(kind, gnn.MessagePassing)
    }
    - LEFT_OUT
)
FUSED = ["GCN", "SAGE", "GIN", "GINE", "Graph", "GAT", "GATv2", "Transformer", "LG", "Cheb", "SG"]
FUSED = [
    "APPNP",
    *(f"{n}Conv" for n in (*FUSED, "TAG", "FA", "GCN2", "GatedGraph", "AGNN", "HGT", "HAN")),
]


def required(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]


def layer_named(name, width=WIDTH, **options):
    kind, options = getattr(gnn, name), SPECIAL.get(name, dict)() | options
    common = {n: COMMON[n] for n in required(kind) if n not in options}
    return kind(**{n: width if v is WIDTH else v for n, v in common.items()} | options)


def graph(device, edges=200, width=WIDTH, dtype=torch.float64):
    """The last three nodes are isolated."""
    x = torch.randn(NODES, width, dtype=dtype, device=device, requires_grad=True)
    return x, torch.randint(NODES - 3, (2, edges), device=device)


def arguments_for(layer, x, edge_index):
    edges, name = edge_index.shape[1], type(layer).__name__
    inputs = {
        "x": x[:, None].expand(-1, 2, -1) if name == "DNAConv" else x,
        "x_0": x.cos(),
        "x_dict": {"a": x, "b": x.cos()},
        "edge_index_dict": dict.fromkeys(METADATA[1], edge_index),
        "edge_attr": torch.rand(edges, 3).to(x),
        "edge_type": torch.randint(2, (edges,)).to(x.device),
        "node_type": torch.randint(2, (NODES,)).to(x.device),
        **dict.fromkeys(["pos", "normal"], x[:, :3].sin()),
        **dict.fromkeys(["edge_index", "hyperedge_index", "pos_edge_index"], edge_index),
        "neg_edge_index": edge_index.flip(0),
    }
    optional = [n for n in ("edge_attr", "edge_type") if name in NEED[n]]
    optional += ["edge_attr"] if getattr(layer, "lin_edge", None) is not None else []
    return {n: inputs[n] for n in (*required(layer.forward), *optional)}


NEED = {
    "edge_attr": ["GINEConv", "NNConv", "GMMConv", "CGConv", "PDNConv", "HEATConv"],
    "edge_type": ["RGCNConv", "FastRGCNConv", "RGATConv"],
}


def with_and_without(layer, device="cpu", dtype=torch.float64):
    stock = layer.to(device, dtype)
    model = copy.deepcopy(stock)
    assert tm.patch(model)
    return model, stock


def derivatives(model, x, call):
    """The output, its gradients, and the gradients of their norm."""
    torch.manual_seed(1)
    outputs = [t for t in tree_leaves(call(model)) if t is not None and t.is_floating_point()]
    inputs = [x, *model.parameters()]
    options = {"allow_unused": True, "materialize_grads": True, "retain_graph": True}
    loss = sum(output.sin().sum() for output in outputs)
    first = torch.autograd.grad(loss, inputs, create_graph=True, **options)
    return (
        outputs,
        first,
        torch.autograd.grad(sum(g.square().sum() for g in first), inputs, **options),
    )


def compare(layer, x, call):
    model, stock = with_and_without(layer, x.device, x.dtype)
    assert_close(derivatives(model, x, call), derivatives(stock, x, call), equal_nan=True)


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_has_stocks_values_and_derivatives(device, name):
    layer, (x, edge_index) = layer_named(name).train(name != "SuperGATConv"), graph(device)
    arguments = arguments_for(layer, x, edge_index)
    compare(layer, x, lambda model: model(**arguments))


class Own(gnn.MessagePassing):
    def __init__(self, function, aggr="sum", **options):
        super().__init__(aggr, **options)
        self.function = function

    def forward(self, x, edge_index):
        h = x * 1
        return self.propagate(edge_index, x=h, nodes=h, weight=x[edge_index[0], :1].sigmoid() * 1)

    def message(self, x_i, x_j, nodes, weight):
        return self.function(x_i=x_i, x_j=x_j, nodes=nodes, weight=weight)


class Multiplies(gnn.MessagePassing):
    def forward(self, x, edge_index):
        scores = x[:, 0].sigmoid()
        return self.propagate(edge_index, x=x, norm=scores[edge_index[0]], gate=scores[:, None])

    def message(self, x_j, norm, gate_i):
        product = x_j if norm is None else norm.view(-1, 1) * x_j
        return product * gate_i[:, :]


class InheritsItsMessage(gnn.TransformerConv):
    pass


def test_a_users_product_has_stocks_values_and_derivatives(device):
    x, edge_index = graph(device)
    for aggr in ("sum", "mean", "max", "std"):
        compare(Multiplies(aggr), x, lambda model: model(x, edge_index))


def test_schnets_filters_fuse(device):
    layer = gnn.models.schnet.CFConv(WIDTH, WIDTH, WIDTH, mlp(3, WIDTH), cutoff=2)
    (x, edge_index), distances = graph(device), torch.rand(200, 3, device=device).double()
    with calls_reported() as counts:
        compare(layer, x, lambda model: model(x, edge_index, distances[:, 0], distances))
    assert counts == {"fused calls of graph layers": 1}


def attends(x_i, x_j, weight, **_):
    return ((x_i * x_j).sum(-1).tanh()[:, None] * weight) * x_j


@pytest.mark.parametrize("name", [*FUSED, "max", "own", "inherited"])
def test_no_tensor_of_edges_by_features(device, name):
    width, edges = 384, 20_000
    special = {
        "GINConv": lambda: gnn.GINConv(nn.Identity()),
        "max": lambda: layer_named("SAGEConv", width, aggr="max"),
        "GINEConv": lambda: gnn.GINEConv(nn.Identity()),
        "own": Multiplies,
        "inherited": lambda: InheritsItsMessage(width, width),
    }
    layer = special[name]() if name in special else layer_named(name, width)
    model, stock = with_and_without(layer, device, torch.float32)
    x, edge_index = graph(device, edges, width, torch.float32)
    arguments = arguments_for(layer, x, edge_index)
    if name == "GINEConv":
        arguments["edge_attr"] = torch.randn(edges, width, device=device)

    def peak(model):
        def step():
            sum(output.sum() for output in tree_leaves(model(**arguments))).backward(
                retain_graph=True
            )

        step()  # cuBLAS allocates its workspace at its first call.
        return peak_and_kept(step, device)[0]

    assert peak(model) < edges * x[0].nbytes < peak(stock)


def gelu_of_a_sum(x_i, x_j, **_):
    return nn.functional.gelu(x_j + x_i)


OTHERS = {
    "two aggregations": lambda width: layer_named("SAGEConv", width, aggr=["mean", "max"]),
    "a linear message": lambda width: Own(Applies(nn.Linear(width, width))),
    "a gelu": lambda _: Own(gelu_of_a_sum),
    "edge features": lambda width: layer_named("TransformerConv", width, heads=1, edge_dim=3),
}


class Applies(nn.Sequential):
    def forward(self, x_j, **_):
        return super().forward(x_j)


@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_training_reaches_a_steady_state(device, name):
    layer = OTHERS[name](WIDTH) if name in OTHERS else layer_named(name)
    model, _ = with_and_without(layer.train(name != "SuperGATConv"), device)

    def step():
        outputs = tree_leaves(model(**arguments_for(layer, *graph(device))))
        sum(output.sum() for output in outputs).backward()

    assert_steady(step, device)


@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_a_layer_that_does_not_fuse_holds_no_more_than_stock(device, name):
    layer = OTHERS[name](WIDTH) if name in OTHERS else layer_named(name)
    arguments = arguments_for(layer, *graph(device, 2000, dtype=torch.float32))

    def held(model):
        model.eval()(**arguments)  # cuBLAS allocates its workspace at its first call.
        return peak_and_kept(lambda: model(**arguments), device)[1]

    with calls_reported() as counts:
        ours, stock = map(held, with_and_without(layer, device, torch.float32))
    assert ours <= stock or "fused calls of graph layers" in counts


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class DoubledInPlace(Doubled):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


def scripted(source):
    return torch.jit.CompilationUnit(f"def f(x):\n    return {source}\n").f


def writes_through_a_view(x_j, **_):
    x_j.view(len(x_j), 2, -1)[:, 0].mul_(3)
    return x_j


def writes_to_the_nodes(x_j, nodes, weight, **_):
    product = x_j * weight
    nodes.mul_(2)
    return product


def writes_to_the_weight(x_j, weight, **_):
    own = weight.detach().clone()
    product = x_j.detach() * own
    own.zero_()
    return product + x_j


def writes_after_a_sum(x_i, x_j, **_):
    total = x_i + x_j
    x_j += 1
    return total * x_j


def looks_without_gradients_first(x_j, weight, **_):
    with torch.no_grad():
        scale, frozen = x_j.norm(), x_j * weight
    return x_j / scale + frozen


def writes_to_the_addend(x_i, x_j, **_):
    addend = x_i * 1
    total = x_j + addend
    addend.zero_()
    return total.relu()


def hooks_the_gradient(x_j, weight, **_):
    x_j.register_hook(lambda grad: grad * 3)
    return x_j * weight


def hooks_what_a_function_takes(x_j, **_):
    x_j.register_hook(lambda grad: grad * 3)
    return Doubled.apply(x_j) + x_j.mul_(2)


def takes_a_force(x_j, **_):
    energy = (Doubled.apply(x_j).sin() + scripted("x * x")(x_j) + x_j.cos()).sum()
    return torch.autograd.grad(energy, x_j, create_graph=True)[0]


def writes_through_a_scripted_view(x_j, **_):
    scripted("x.view(x.size(0), 2, -1)")(x_j)[:, 0].mul_(3)
    return x_j


MESSAGES = {
    **{
        f.__name__: f
        for f in (
            *(attends, writes_through_a_view, writes_to_the_nodes, writes_to_the_weight),
            *(writes_after_a_sum, looks_without_gradients_first, hooks_the_gradient),
            *(writes_to_the_addend, hooks_what_a_function_takes, takes_a_force),
            writes_through_a_scripted_view,
        )
    },
    "an addend": lambda x_i, x_j, **_: x_i.sin() + x_j,
    "a relu that is weighted": lambda x_i, x_j, weight, **_: weight * torch.relu(x_j + x_i.sin()),
    "a relu in place": lambda x_i, x_j, **_: nn.functional.relu(x_j + x_i.sin(), inplace=True),
    "a square": lambda x_j, **_: (x_j * x_j).sin(),
    "a weight from its own row": lambda x_i, x_j, **_: (x_j * (x_i * x_j).sum(1)[:, None]).sin(),
    "a weight for each element": lambda x_j, weight, **_: (
        x_j * (weight * torch.arange(WIDTH).to(weight))
    ),
    "a function": lambda x_j, weight, **_: Doubled.apply(x_j * weight),
    "a function after a write": lambda x_j, **_: Doubled.apply(x_j.mul_(3)) + Doubled.apply(x_j),
    "a function that writes": lambda x_j, **_: DoubledInPlace.apply(x_j) + x_j,
    "TorchScript": lambda x_j, weight, **_: scripted("x.sin()")(x_j * weight),
    "TorchScript that writes": lambda x_j, **_: scripted("x.mul_(2)")(x_j) + x_j,
    "torchmask's own op": lambda x_j, **_: tm.dropout(x_j, seed=1),
    "a checkpoint": lambda x_j, **_: checkpoint(torch.sin, x_j, use_reentrant=False),
    "a checkpoint of a sum": lambda x_i, x_j, **_: checkpoint(
        lambda a, b: (a + b).tanh() * b, x_i, x_j, use_reentrant=False
    ),
    "compiled code": lambda x_j, **_: torch.compile(lambda x: x.sin() * x, backend="eager")(x_j),
    "a look in inference mode": lambda x_j, **_: (
        x_j * torch.inference_mode()(lambda: float(x_j.max()))()
    ),
    "an assignment to its data": lambda x_j, **_: setattr(x_j, "data", x_j.data * 2) or x_j,
    "a whole graph": lambda x_j, **_: torch.compile(torch.sin, backend="eager", fullgraph=True)(
        x_j
    ),
    "a closure under vmap": lambda x_j, **_: torch.vmap(lambda k: x_j * k)(x_j[0]).sum(0),
    "a detach in place": lambda x_i, x_j, **_: x_j.detach_() * x_i,
    "a list": lambda x_j, **_: x_j * x_j.tolist()[0][0],
    "a concatenation": lambda x_i, x_j, **_: torch.cat([x_i, x_j - x_i], -1),
}


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "std"])
@pytest.mark.parametrize("message", MESSAGES)
def test_a_users_own_message(device, message, aggr):
    x, edge_index = graph(device)
    compare(Own(MESSAGES[message], aggr), x, lambda model: model(x, edge_index))


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_gathered_tensor_that_is_given_a_gradient(device, has_gradients):
    @torch.enable_grad()
    def message(x_j, **_):
        x_j.requires_grad_().retain_grad()
        (Doubled.apply(x_j).sin() + x_j.cos()).sum().backward()
        return x_j.grad

    x, edge_index = graph(device)
    with torch.set_grad_enabled(has_gradients):
        assert_close(*(m(x.detach(), edge_index) for m in with_and_without(Own(message), device)))


def test_a_users_code_gets_plain_tensors(device):
    seen = []

    class Updates(gnn.SimpleConv):
        def update(self, inputs, x_j):
            seen.append(type(x_j))
            return inputs

    class Lifts(gnn.SimpleConv):
        def _index_select(self, src, index):
            rows = super()._index_select(src, index)
            seen.append(type(rows))
            return rows

    class Attends(gnn.SuperGATConv):
        def get_attention(self, edge_index_i, x_i, x_j, num_nodes, return_logits=False):
            seen.append(type(x_j))
            return super().get_attention(edge_index_i, x_i, x_j, num_nodes, return_logits)

    own = Own(lambda x_j, **_: seen.append(type(x_j)) or x_j)
    for layer in (own, Updates(), Lifts(), Attends(WIDTH, WIDTH).eval()):
        with_and_without(layer, device)[0](*graph(device))
    assert seen == [torch.Tensor] * 4


def test_an_edge_update_that_returns_a_pair(device):
    class Pairs(gnn.MessagePassing):
        def forward(self, x, edge_index):
            products, sources = self.edge_updater(edge_index, x=x)
            products.mul_(2)
            return products - sources

        def edge_update(self, x_i, x_j):
            return x_i * x_j, x_j

    x, edge_index = graph(device)
    compare(Pairs(), x, lambda model: model(x, edge_index))


@pytest.mark.parametrize("weight", [300, 1e-4])
def test_two_float16_weights_whose_product_is_out_of_range(device, weight):
    class TwoWeights(gnn.MessagePassing):
        def forward(self, x, edge_index, w):
            return self.propagate(edge_index, x=x, w=w)

        def message(self, x_j, w):
            return x_j * w * w

    x, edge_index = graph(device)
    w = torch.full((edge_index.shape[1], 1), weight, dtype=torch.float16, device=device)
    ours, stock = (
        each((x / weight).half(), edge_index, w).float() / weight
        for each in with_and_without(TwoWeights(), device)
    )
    assert_close(ours, stock, rtol=0, atol=0.05)


def test_changes_to_the_library_after_patch_are_seen(device, monkeypatch):
    class Layer(gnn.GATConv):
        pass

    (model, stock), inputs = with_and_without(Layer(WIDTH, WIDTH), device), graph(device)
    results = [stock(*inputs)]
    for owner, name, function in [
        (gnn.conv.gat_conv, "softmax", lambda src, *_: src.sigmoid()),
        (gnn.aggr.Aggregation, "reduce", lambda self, x, *_, **__: x[-NODES:]),
        (Layer, "message", lambda self, x_j, alpha: x_j.sin()),
        (Layer, "aggregate", lambda self, inputs, **_: inputs[:NODES]),
    ]:
        monkeypatch.setattr(owner, name, function)
        results.append(stock(*inputs))
        assert not torch.allclose(*results[-2:])
        assert_close(model(*inputs), results[-1])


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_parametrised_layer_fuses_and_unpatches(device, patch_first):
    stock, inputs = layer_named("GATConv").to(device, torch.float64), graph(device)
    model = copy.deepcopy(stock)
    parametrise = lambda layer: parametrize.register_parametrization(layer, "att_src", nn.Tanh())  # noqa: E731
    parametrise(stock)
    for step in (tm.patch, parametrise) if patch_first else (parametrise, tm.patch):
        step(model)
    with calls_reported() as counts:
        assert_close(model(*inputs), stock(*inputs))
        assert tm.unpatch(model) == [""]
        assert_close(model(*inputs), stock(*inputs))
    assert counts == {"fused calls of graph layers": 2}
    assert type(parametrize.remove_parametrizations(model, "att_src")) is gnn.GATConv


def test_the_report_counts_what_calls_did(device):
    layers = nn.ModuleList([layer_named("SAGEConv"), layer_named("EdgeConv")])
    (fusing, other), inputs = with_and_without(layers, device)[0], graph(device)
    with calls_reported() as counts:
        fusing(*inputs), other(*inputs)
        torch.ops.torchmask._ignore_thresholds(False)
        fusing(*inputs), other(*inputs)
    assert counts == {
        "fused calls of graph layers": 1,
        "ran calls of graph layers with a faster gather and sum, but not fused": 1,
        "ran calls of graph layers as stock: their graph is too small": 2,
    }


class WritesToItsWeights(gnn.GATConv):
    def message(self, x_j, alpha):
        alpha *= torch.linspace(0, 2, len(alpha)).to(alpha)[:, None]
        return x_j * alpha.unsqueeze(-1)


class WritesThroughAView(gnn.aggr.SumAggregation):
    def forward(self, x, *args, **options):
        x.view(-1, 2, WIDTH // 2)[:, 0] *= 2
        return super().forward(x, *args, **options)


def test_a_users_part_of_a_stock_layer_may_write(device):
    x, edge_index = graph(device)
    for layer in (
        WritesToItsWeights(WIDTH, 9, 2),
        layer_named("SAGEConv", aggr=WritesThroughAView()),
    ):
        compare(layer, x, lambda model: model(x, edge_index))


@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
def test_a_hook_inside_a_stock_layer_may_hook_the_gradient(device, register):
    def hook(_, inputs, *output):
        inputs[0].register_hook(lambda grad: grad * 3)

    layer, (x, edge_index) = layer_named("GeneralConv"), graph(device)
    getattr(layer.lin_msg, register)(hook)
    compare(layer, x, lambda model: model(x, edge_index))


@pytest.mark.parametrize("kind", ["GINEConv", "GENConv"])
def test_nodes_and_edge_features_may_change_after_the_call(device, kind):
    x, edge_index = graph(device)

    def call(model):
        nodes, features = x * 1, x[edge_index[1]].sin()
        result = model(nodes, edge_index, features)
        nodes += result
        features.mul_(2)
        return nodes

    compare(gnn.GINEConv(nn.Tanh()) if kind == "GINEConv" else gnn.GENConv(WIDTH, WIDTH), x, call)


def test_a_patched_class_makes_layers_and_joins_no_registry():
    names = []

    class Registered(gnn.SimpleConv):
        def __init_subclass__(cls):
            names.append(cls.__name__)

    (model, stock), inputs = with_and_without(Registered()), graph("cpu")
    assert_close(type(model)()(*inputs), stock(*inputs))
    assert names == []


@pytest.mark.parametrize("explained", ["before patch", "after patch"])
def test_a_layer_that_was_explained_fuses_pickles_and_unpatches(explained):
    stock, inputs = layer_named("SAGEConv").double(), graph("cpu")
    model = copy.deepcopy(stock)
    if explained == "after patch":
        tm.patch(model)
    model.explain = True
    model.explain = False
    tm.patch(model)
    for each in (pickle.loads(pickle.dumps(model)), model):
        for fuses in (True, False):
            with mock.patch.object(sorts, "Groups", wraps=sorts.Groups) as sort:
                assert_close(each(*inputs), stock(*inputs))
            assert sort.called == fuses
            tm.unpatch(each)


def test_a_gathered_tensor_that_outlives_the_call(device):
    kept, (x, edge_index) = [], graph(device)
    model, _ = with_and_without(
        Own(lambda x_j, nodes, **_: kept.extend([x_j, nodes]) or x_j), device
    )
    model(x, edge_index)
    x_j, nodes = kept
    nodes.zero_()
    assert_close([x_j, pickle.loads(pickle.dumps(x_j))], [x[edge_index[0]]] * 2)


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "GATv2Conv", "TransformerConv"])
@pytest.mark.parametrize("edges", [0, 5, 200])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_bipartite_graphs_with_few_edges_or_none(device, name, edges, flow):
    x, edge_index = graph(device, edges)
    pair = lambda: (x, x[:-3].cos()) if flow == "source_to_target" else (x, x.cos())  # noqa: E731
    compare(layer_named(name, flow=flow), x, lambda model: model(pair(), edge_index))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_edge_features_attention_dropout_and_returned_weights(device, name, edge_dim):
    x, edge_index = graph(device)
    features = edge_dim and torch.randn(200, 3).to(x)
    layer = layer_named(name, edge_dim=edge_dim, dropout=0.3)
    compare(layer, x, lambda model: model(x, edge_index, features, return_attention_weights=True))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_autocast_checkpoints_and_inference(device, name):
    model, stock = with_and_without(layer_named(name), device, torch.float32)
    x, edge_index = graph(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        assert_close(model(x, edge_index), stock(x, edge_index), rtol=0.05, atol=0.1)
    with torch.inference_mode():
        assert_close(model(x * 1, edge_index * 1), stock(x, edge_index))
    for reentrant in (False, True):
        results = []
        for each in (model, stock):
            checkpoint(each, x, edge_index, use_reentrant=reentrant).square().sum().backward()
            results.append(x.grad)
            x.grad = None
        assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_the_input_may_change_before_the_backward_pass(device, aggr):
    x, edge_index = graph(device)

    def residual(model):
        h = x * 1
        return h.add_(model(h, edge_index))

    compare(gnn.SimpleConv(aggr), x, residual)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_mean_is_right_at_any_degree(device, dtype):
    model, _ = with_and_without(gnn.SimpleConv("mean"), device)
    x = torch.full((2, WIDTH), 3, dtype=dtype, device=device)
    edge_index = torch.zeros(2, 70_000, dtype=torch.long, device=device)
    assert model(x, edge_index)[:, 0].tolist() == [3, 0]


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("node", [-1, NODES])
@pytest.mark.parametrize("name", ["SAGEConv", "GENConv"])
def test_an_edge_to_a_missing_node(device, name, end, node):
    model, _ = with_and_without(layer_named(name, aggr="sum"), device)
    x, edge_index = graph(device)
    edge_index[end, 7] = node
    with pytest.raises(IndexError, match=f"'edge_index' names node {node}|index {node} is out"):
        model(x, edge_index)


def test_an_index_that_changes_in_secret(device):
    model, stock = with_and_without(layer_named("SAGEConv"), device)
    x, edge_index = graph(device)
    earlier = model(x, edge_index)  # Its graph keeps the sorts alive.
    edge_index.data[1] = edge_index.data[1] // 2
    assert_close(model(x, edge_index), stock(x, edge_index))
    assert not torch.allclose(earlier, stock(x, edge_index))


def test_layers_share_their_sorts_for_as_long_as_the_graph_lives(device):
    model, _ = with_and_without(gnn.GAT(WIDTH, WIDTH, 3, heads=2), device)
    made = []

    def sort(*args, **options):
        groups = tm.Groups(*args, **options)
        made.append(weakref.ref(groups._sort))
        return groups

    with mock.patch.object(sorts, "Groups", mock.Mock(wraps=tm.Groups, side_effect=sort)):
        result = model(*graph(device))
    assert [each() is not None for each in made] == [True, True]
    del result
    gc.collect()
    assert [each() for each in made] == [None, None]


def test_other_adjacencies_batches_hooks_and_transforms_run_as_stock(device):
    model, stock = with_and_without(layer_named("SAGEConv"), device)
    x, edge_index = graph(device)
    for call in (
        lambda m: m(x, to_torch_csr_tensor(edge_index, size=NODES).double()),
        lambda m: m(x, EdgeIndex(edge_index, sparse_size=(NODES, NODES)).sort_by("col")[0]),
        lambda m: m(torch.stack([x, x * 2]), edge_index),
        lambda m: torch.func.jvp(lambda x: m(x, edge_index), (x,), (x,)),
    ):
        assert_close(call(model), call(stock))
    seen = []
    model.register_message_forward_hook(lambda _, __, message: seen.append(type(message)))
    model(x, edge_index)
    assert seen == [torch.Tensor]


def test_an_explainer():
    (x, edge_index), masks = graph("cpu", dtype=torch.float32), []
    for model in with_and_without(gnn.GCN(WIDTH, WIDTH, 2, 1), dtype=torch.float32):
        torch.manual_seed(0)
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(
            model, GNNExplainer(epochs=3), "model", config, edge_mask_type="object"
        )
        masks.append(explainer(x.detach(), edge_index, index=0).edge_mask)
    assert_close(*masks)


def test_it_compiles_whole_scripts_and_becomes_heterogeneous():
    model, stock = with_and_without(gnn.GraphSAGE(WIDTH, WIDTH, 2))
    x, edge_index = graph("cpu")
    expected = stock(x, edge_index)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x, edge_index), expected)
    assert_close(torch.jit.script(model.convs[0])(x, edge_index), stock.convs[0](x, edge_index))
    heterogeneous = gnn.to_hetero(model, METADATA)
    inputs = {"a": x, "b": x}, dict.fromkeys(METADATA[1], edge_index)
    fused = heterogeneous(*inputs)
    assert tm.unpatch(heterogeneous)
    assert_close(fused, heterogeneous(*inputs))
    tm.patch(model)
    modules = list(model.modules())
    assert_close(torch.jit.script(model)(x, edge_index), expected)
    assert list(model.modules()) == modules
    assert tm.patch(model) == []
    with calls_reported() as counts:
        model(x, edge_index)
    assert counts == {"fused calls of graph layers": 2}


def test_it_pickles_and_unpatches(tmp_path):
    """In this flow, only the `propagate` that is generated for the class gives stock's values."""
    model, stock = with_and_without(layer_named("GATConv", flow="target_to_source"))
    x, edge_index = graph("cpu")
    torch.save((model, x, edge_index, stock(x, edge_index)), tmp_path / "saved")
    process = run_python(f"""
import torch, torchmask as tm
model, x, edge_index, expected = torch.load({str(tmp_path / "saved")!r}, weights_only=False)
with tm.override():
    torch.testing.assert_close(model(x, edge_index), expected)
assert tm.unpatch(model) == [""]
""")
    assert process.returncode == 0, process.stderr
    assert (tm.patch(model), tm.unpatch(model), type(model)) == ([], [""], gnn.GATConv)
