"""Models that others wrote give the stock outputs and gradients, with every size routed."""

import pytest
import torch
from routing import at_any_size, enabled, routed_ops
from support import needs_geometric

import torchmask as tm


def compare(model, step, ops, switch=enabled):
    def outputs_and_gradients():
        model.zero_grad()
        output = step()
        output.square().sum().backward()
        return output, [p.grad for p in model.parameters()]

    expected = outputs_and_gradients()
    with switch(), at_any_size(), routed_ops() as routed:
        actual = outputs_and_gradients()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert ops <= routed


@needs_geometric
@pytest.mark.parametrize("switch", [enabled, tm.override], ids=["enable", "override"])
@pytest.mark.parametrize("sorted_edges", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "ops"),
    [
        ("GraphSAGE", {}, {"index_select", "scatter_add_"}),
        ("GraphSAGE", {"aggr": "max"}, {"index_select", "scatter_reduce_"}),
        ("GCN", {}, {"index_select", "scatter_add_", "index"}),
        ("GAT", {"heads": 4}, {"index_select", "scatter_add_", "scatter_reduce_"}),
        ("GIN", {}, {"index_select", "scatter_add_"}),
    ],
    ids=["sage", "sage-max", "gcn", "gat", "gin"],
)
def test_torch_geometric(device, switch, sorted_edges, name, options, ops, monkeypatch):
    for wrapped in ("index_select", "select"):  # Its import replaces these, for other tests too.
        monkeypatch.setattr(torch, wrapped, getattr(torch, wrapped))
    geometric = pytest.importorskip("torch_geometric")
    model = getattr(geometric.nn, name)(16, 32, 3, **options).to(device, torch.float64)
    x, edges = (
        torch.randn(60, 16, device=device).double(),
        torch.randint(60, (2, 500), device=device),
    )
    if sorted_edges:
        edges = geometric.EdgeIndex(edges, sparse_size=(60, 60)).sort_by("col").values
        ops = {"index_select"}
    compare(model, lambda: model(x, edges), ops, switch)


TEXT = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.mark.parametrize(
    ("name", "options", "ops"),
    [
        ("Bert", {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}, {"embedding"}),
        ("Llama", {}, {"embedding"}),
        (
            "Mixtral",
            {"num_local_experts": 4, "experts_implementation": "eager"},
            {"index", "index_add_", "nonzero"},
        ),
        ("Mixtral", {"num_local_experts": 4, "experts_implementation": "batched_mm"}, {"index"}),
    ],
    ids=["bert", "llama", "mixtral", "mixtral-batched"],
)
def test_transformers(device, name, options, ops):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(**TEXT, **options)
    model, ids = (
        transformers.AutoModel.from_config(config).to(device),
        torch.randint(99, (3, 11), device=device),
    )
    padding = torch.arange(11, device=device) < torch.tensor([[11], [7], [3]], device=device)
    compare(model, lambda: model(ids, attention_mask=padding).last_hidden_state[..., :8], ops)


def test_a_vision_language_model(device):
    transformers = pytest.importorskip("transformers")
    sizes = {
        key: value
        for key, value in TEXT.items()
        if key not in ("vocab_size", "num_key_value_heads")
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=98,
    )
    model = transformers.LlavaForConditionalGeneration(config).to(device)
    ids, images = torch.randint(98, (2, 9), device=device), torch.randn(2, 3, 8, 8, device=device)
    ids[:, 2:6] = 98
    compare(model, lambda: model(ids, images).logits, {"embedding", "masked_scatter"})
