"""`patch(model, cuda_graphs=True)` gives the results of the same model without it."""

import copy
import gc
import pickle
import random
import warnings
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from packed_models import (
    BERT,
    DECODERS,
    ENCODERS,
    LANGUAGE,
    LLAMA,
    assert_same_cache,
    inputs_of,
    model_named,
)
from support import calls_reported
from tiny_models import LAYOUTS, assert_like_stock, loss_and_gradients, padded_batch, tiny_model
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchmask as tm
from torchmask._integrations.transformers import packing, replays
from torchmask._runtime import cuda_graphs

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("error:torchmask", "ignore:fan_in_fan_out"),
]


def with_lora(model, **options):
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def graphed_and_stock(model, **options):
    stock = copy.deepcopy(model)
    tm.patch(model, cuda_graphs=True, **options)
    return model, stock


def replayed(counts):
    return sum(n for line, n in counts.items() if line.startswith("replayed"))


def random_batch(rows, columns, shortest=2):
    ids = torch.randint(1, 100, (rows, columns), device="cuda")
    mask = torch.arange(columns).cuda() < torch.randint(shortest, columns + 1, (rows, 1)).cuda()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}


def step_until_replayed(model, batch, **options):
    """The first calls of a model meet new states. Returns the last one's results."""
    for _ in range(4):
        with calls_reported() as counts:
            result = loss_and_gradients(model, **batch, **options)
        if replayed(counts):
            return result
    raise AssertionError(counts)


def compare(model, stock, batch, tolerance=3e-4, **options):
    actual, output = step_until_replayed(model, batch, **options)
    expected, stock_output = loss_and_gradients(stock, **batch, **options)
    assert_like_stock(actual, expected, tolerance)
    return output, stock_output


@pytest.mark.parametrize("family", [f for f in ENCODERS + DECODERS if "Moe" not in f])
@pytest.mark.parametrize("autocast", [False, True])
def test_every_layout_is_replayed(family, autocast):
    model = model_named(LANGUAGE[family], "cuda", use_cache=not autocast)
    models = graphed_and_stock(model, share_prefixes=True, skip_ignored_labels=autocast)
    for layout in [*LAYOUTS, ["abcd", "efgh"], ["abc.", "....", "abde"]]:
        batch = padded_batch(layout, "cuda")
        with torch.autocast("cuda", torch.float16, enabled=autocast):
            outputs = compare(*models, batch, 0.05 if autocast else 3e-4)
        assert_same_cache(*outputs, batch["attention_mask"])


@pytest.mark.parametrize("name", ["BertModel", "LlamaModel"])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_inference_and_outputs_that_belong_to_the_caller(name, mode):
    model, stock = graphed_and_stock(model_named(name, "cuda").eval())
    batches = [inputs_of(random_batch(rows, 20)) for rows in (4, 4, 4, 4, 30, 4)]
    with mode(), calls_reported() as counts:
        outputs = [model(**batch, output_hidden_states=True) for batch in batches]
    assert replayed(counts) >= 4
    for batch, output in zip(batches, outputs, strict=True):
        expected, real = stock(**batch, output_hidden_states=True), batch["attention_mask"]
        assert list(output) == list(expected)
        assert_close(
            output.hidden_states[1][real], expected.hidden_states[1][real], rtol=1e-3, atol=1e-4
        )
        assert_close(
            output.get("pooler_output"), expected.get("pooler_output"), rtol=1e-3, atol=1e-4
        )
    compare(*graphed_and_stock(model_named(LLAMA, "cuda")), random_batch(4, 20))


def test_embeddings_for_input_get_their_gradient():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(model_named(LLAMA, "cuda"), config).train()
    compare(*graphed_and_stock(model), padded_batch("right", "cuda"))


def test_a_loss_that_reads_padding_still_raises():
    model, _ = graphed_and_stock(model_named(LLAMA, "cuda"))
    batch = padded_batch("right", "cuda")
    step_until_replayed(model, batch)
    with pytest.raises(RuntimeError, match="padded positions"):
        model(**inputs_of(batch)).logits.sum().backward()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_draws_the_masks_of_a_call_with_no_graph(reentrant, autocast):
    """A checkpoint draws them again in the backward graph, after another pass has drawn its own."""
    model = tiny_model(
        "Phi3ForCausalLM", "cuda", attention_dropout=0.3, resid_pdrop=0.3, pad_token_id=0
    )
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model, _ = graphed_and_stock(with_lora(model, lora_dropout=0.3))
    batches = [random_batch(4, 20), random_batch(9, 30)]

    def step(seed):
        torch.manual_seed(seed)
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            losses = torch.stack([model(**batch).loss for batch in (*batches, batches[0])])
        losses.sum().backward()
        return losses.detach(), {n: p.grad for n, p in model.named_parameters() if p.requires_grad}

    with mock.patch.object(replays, "_replay", return_value=replays.Quiet("it is a test")):
        expected = step(1)
    other = step(2)
    with calls_reported() as counts:
        actual = step(1)
    assert replayed(counts) == 3
    assert_like_stock(actual, expected, 0.02 if autocast else 1e-4)
    assert actual[0][0] != actual[0][2]
    assert not torch.equal(actual[0], other[0])


def first_layer(model):
    return next(m for m in model.modules() if isinstance(m, peft.tuners.lora.Linear))


def new_storage(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.1


def assign(model):
    state = {name: tensor * 0.9 for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


def another_adapter(model):
    torch.manual_seed(3)
    name = f"adapter_{len(model.peft_config)}"
    model.add_adapter(name, peft.LoraConfig(r=3, init_lora_weights=False))
    model.set_adapter(name)


def write_in_place(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.05)


def toggle(module, name):
    setattr(module, name, not getattr(module, name))


CHANGES = {
    **{f.__name__: f for f in (new_storage, assign, another_adapter, write_in_place)},
    "scaling": lambda model: first_layer(model).scale_layer(1.5),
    "unfreezing": lambda model: toggle(model.get_input_embeddings().weight, "requires_grad"),
    "an attribute": lambda model: setattr(model.model.model.layers[0].self_attn, "scaling", 0.9),
    "the config": lambda model: setattr(
        model.config, "num_hidden_layers", 3 - model.config.num_hidden_layers
    ),
    "a module": lambda model: setattr(model.model.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "a buffer": lambda model: setattr(
        model.model.model.rotary_emb, "inv_freq", model.model.model.rotary_emb.inv_freq / 2
    ),
    "a mode": lambda model: model.train(not model.training),
    "one layer's adapters": lambda model: toggle(first_layer(model), "_disable_adapters"),
    "checkpointing": lambda model: model.gradient_checkpointing_enable(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_is_seen(change):
    models, batch = graphed_and_stock(with_lora(model_named(LLAMA, "cuda"))), random_batch(4, 20)
    compare(*models, batch)
    for each in models:
        CHANGES[change](each)
    assert_like_stock(*(loss_and_gradients(each, **batch)[0] for each in models), 3e-4)
    compare(*models, batch)


def test_hooks_autocast_and_disabled_adapters_are_seen():
    (model, stock), batch = (
        graphed_and_stock(with_lora(model_named(LLAMA, "cuda"))),
        random_batch(4, 20),
    )
    compare(model, stock, batch)
    with torch.autocast("cuda", torch.bfloat16):
        assert step_until_replayed(model, batch)[1].logits.dtype == torch.bfloat16
    with model.disable_adapter(), stock.disable_adapter(), calls_reported() as counts:
        for _ in range(3):
            assert_close(model(**batch).loss, stock(**batch).loss)
    assert replayed(counts)
    for each in (model, stock):
        first_layer(each).lora_A.default.weight.register_hook(lambda grad: grad * 2)
    compare(model, stock, batch)
    for each in (model, stock):
        first_layer(each).register_forward_hook(lambda _, __, y: y * 2)
    with pytest.warns(UserWarning, match="a hook"):
        assert_close(model(**batch).loss, stock(**batch).loss)


def test_checkpointing_that_a_trainer_turns_off_and_on_finds_its_graphs_again():
    model, _ = graphed_and_stock(with_lora(model_named(LLAMA, "cuda")))
    batch = random_batch(4, 20)
    for _ in range(4):
        model.gradient_checkpointing_disable()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with calls_reported() as counts:
            loss_and_gradients(model, **batch)
    assert replayed(counts) == 1


def test_passes_that_wait_for_their_backward():
    model, stock = graphed_and_stock(model_named(BERT, "cuda"))
    batches = [random_batch(4, 20) for _ in range(6)]
    compare(model, stock, batches[0])

    def gradients(model):
        model.zero_grad()
        losses = []
        for batch in batches:
            losses.append(model(**batch).loss)
            with torch.no_grad():
                model(**batches[0])
        for k in (2, 0, 5, 3, 4):  # The second never has one.
            losses[k].backward()
        return torch.stack(losses).detach(), {n: p.grad for n, p in model.named_parameters()}

    expected = gradients(stock)
    for _ in range(2):
        with calls_reported() as counts:
            assert_like_stock(gradients(model), expected, 3e-4)
    assert replayed(counts) == 4 + 3


@pytest.mark.parametrize("misuse", ["second backward", "create_graph", "write", "move"])
def test_what_a_replay_cannot_do_raises(misuse):
    (model, stock), batch = graphed_and_stock(model_named(LLAMA, "cuda")), random_batch(4, 20)
    compare(model, stock, batch)
    loss, weight = model(**batch).loss, model.model.norm.weight
    if misuse == "second backward":
        loss.backward(retain_graph=True)
    elif misuse == "write":
        weight.detach().mul_(1)
    elif misuse == "move":
        weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match=r"torchmask|modified by an inplace"):
        torch.autograd.grad(loss, weight, create_graph=misuse == "create_graph")
    compare(model, stock, batch)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_whole_model_in_a_checkpoint(reentrant):
    warnings.filterwarnings("ignore", "torchmask.*a checkpoint around it")
    model, _ = graphed_and_stock(tiny_model(BERT, "cuda"))
    batch = random_batch(4, 20)
    x = torch.randn(4, 20, 32, device="cuda", requires_grad=True)
    del batch["input_ids"]

    def gradient(wrap):
        torch.manual_seed(1)
        x.grad = None
        wrap(lambda x: model(inputs_embeds=x, **batch).loss).backward()
        return x.grad

    for _ in range(3):
        expected = gradient(lambda loss: loss(x))
        assert_close(gradient(lambda loss: checkpoint(loss, x, use_reentrant=reentrant)), expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    choose = random.Random(seed).choice
    models = graphed_and_stock(with_lora(model_named(LLAMA, "cuda")), share_prefixes=True)
    waiting = []
    with calls_reported() as counts:
        for _ in range(80):
            action = choose(["call"] * 6 + ["backward"] * 5 + ["infer"] * 2 + ["change", "drop"])
            batch = random_batch(choose([2, 5]), choose([9, 30]))
            batch["input_ids"][:, : choose([0, 2])] = 7
            if action in ("call", "infer"):
                with torch.set_grad_enabled(action == "call"):
                    losses = [each(**batch).loss for each in models]
                assert_close(*losses, rtol=1e-4, atol=0)
                waiting += [losses] * (action == "call")
            elif action == "change":
                waiting, change = [], CHANGES[choose(list(CHANGES))]
                for each in models:
                    change(each)
            elif waiting:
                for loss in waiting.pop(choose(range(len(waiting))))[: 2 * (action == "backward")]:
                    loss.backward()
    assert replayed(counts) >= 5
    totals = [{n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in models]
    assert_like_stock(*((torch.ones(()), each) for each in totals), 1e-3)


def test_copies_and_pickles_hold_no_graphs_and_unpatch_frees_them():
    def pools():
        gc.collect()
        torch.cuda.empty_cache()
        return {tuple(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot()} - {(0, 0)}

    before = pools()
    (model, stock), batch = graphed_and_stock(model_named(LLAMA, "cuda")), random_batch(4, 20)
    compare(model, stock, batch)
    assert len(pools() - before) == 1
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for each in (clone, other := copy.deepcopy(stock)):
            write_in_place(each)
        compare(clone, other, batch)
        tm.unpatch(clone)
    compare(model, stock, batch)
    tm.unpatch(model)
    assert pools() <= before


def waits_for_the_host():
    torch.ones(1, device="cuda").item()


def runs_out_of_memory():
    torch.empty(1 << 50, device="cuda")


@pytest.mark.parametrize("failure", [waits_for_the_host, runs_out_of_memory])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_capture_that_fails_leaves_all_usable(failure, where, monkeypatch):
    owner, name = (packing, "run_packed") if where == "forward" else (cuda_graphs, "_run_backward")
    working = getattr(owner, name)

    def failing(*args):
        result = working(*args)
        return failure() if torch.cuda.is_current_stream_capturing() else result

    (model, stock), batch = graphed_and_stock(model_named(LLAMA, "cuda")), random_batch(4, 20)
    parameters, expected = list(model.parameters()), loss_and_gradients(stock, **batch)[0]
    with (
        monkeypatch.context() as patches,
        pytest.warns(UserWarning, match="capture failed") as caught,
    ):
        patches.setattr(owner, name, failing)
        for _ in range(4):
            assert_like_stock(loss_and_gradients(model, **batch)[0], expected, 3e-4)
    assert sum("torchmask" in str(each.message) for each in caught) == 1
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.rand(8, device="cuda").unique().numel() == 8
    compare(*graphed_and_stock(stock), batch)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("Qwen3MoeForCausalLM", {"experts_implementation": "eager"}, "capture failed"),
        ("BioGptForCausalLM", {}, "random numbers on the host"),
    ],
)
def test_a_model_that_cannot_be_captured(name, options, reason):
    model, stock = graphed_and_stock(model_named(name, "cuda", **options))
    batch = random_batch(4, 20)
    with pytest.warns(UserWarning, match=reason):
        for _ in range(3):
            assert_like_stock(*(loss_and_gradients(m, **batch)[0] for m in (model, stock)), 3e-4)


def test_the_collector_frees_no_graphs_during_a_capture():
    model, _ = graphed_and_stock(tiny_model("LlamaForCausalLM", "cuda"))
    batch, begin, was_enabled = random_batch(4, 20), torch.cuda.CUDAGraph.capture_begin, []

    def watched(*args, **kwargs):
        was_enabled.append(gc.isenabled())
        begin(*args, **kwargs)

    with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", watched):
        for _ in range(2):
            model(**batch).loss.backward()
    assert (was_enabled, gc.isenabled()) == ([False, False], True)


def test_a_state_that_never_settles_is_not_captured():
    model, _ = graphed_and_stock(model_named(LLAMA, "cuda").eval())
    batch = random_batch(2, 8)
    with (
        mock.patch.object(cuda_graphs, "capture") as capture,
        pytest.warns(UserWarning, match="change too often"),
        torch.no_grad(),
    ):
        for k in range(60):
            model.model.layers[0].self_attn.scaling = 1 / (k + 1)
            model(**batch)
    assert not capture.called


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp_with_accumulation(one_rank, finds_unused):
    model, stock = graphed_and_stock(model_named(BERT, "cuda"))
    ddp, reduced = (
        nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds_unused),
        [],
    )

    def hook(_, bucket):
        reduced.append(1)
        future = torch.futures.Future()
        future.set_result(bucket.buffer() * 2)
        return future

    ddp.register_comm_hook(None, hook)
    for _ in range(3):
        batches = [random_batch(4, 20), random_batch(4, 20)]
        model.zero_grad(), stock.zero_grad(), reduced.clear()
        with calls_reported() as counts:
            with ddp.no_sync():
                ddp(**batches[0]).loss.backward()
            assert not reduced
            ddp(**batches[1]).loss.backward()
        sum(2 * stock(**batch).loss for batch in batches).backward()
        gradients = [{n: p.grad for n, p in m.named_parameters()} for m in (model, stock)]
        assert_like_stock(*((torch.ones(()), each) for each in gradients), 3e-4)
    assert replayed(counts) == 2


def test_fsdp_runs_without_graphs(one_rank):
    model, stock = graphed_and_stock(model_named(LLAMA, "cuda"))
    for module in (*model.model.layers, model):
        fully_shard(module)
    batch = random_batch(4, 20)
    with pytest.warns(UserWarning, match="without a CUDA graph: its weights are sharded"):
        for _ in range(3):
            (loss := model(**batch).loss).backward()
    assert_close(loss, stock(**batch).loss)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_blocks(checkpointed):
    model = with_lora(model_named(LLAMA, "cuda"))
    if checkpointed:
        model.gradient_checkpointing_enable()
    model, stock = graphed_and_stock(model)
    torch.compiler.reset()
    for block in model.model.model.layers:
        block.compile()
    with torch.autocast("cuda", torch.float16):
        for columns in (20, 60):
            compare(model, stock, random_batch(4, columns), 0.05)


def test_qlora():
    pytest.importorskip("bitsandbytes")
    from bench.models import quantised

    base = quantised(model_named(LLAMA, "cuda", hidden_size=64).bfloat16())
    model = with_lora(base)
    model.gradient_checkpointing_enable()
    batch = random_batch(4, 20)
    with torch.autocast("cuda", torch.bfloat16):
        expected = copy.deepcopy(loss_and_gradients(model, **batch)[0])
        tm.patch(model, cuda_graphs=True)
        assert_like_stock(step_until_replayed(model, batch)[0], expected, 0.1)


@pytest.mark.slow
def test_memory_is_flat_over_batches_of_every_size():
    model, _ = graphed_and_stock(tiny_model(BERT, "cuda", hidden_size=256))
    choose, sizes = random.Random(0).randint, []
    with warnings.catch_warnings(), calls_reported() as counts:
        warnings.filterwarnings("ignore", ".*change too often")
        for _ in range(3):
            for _ in range(1000):
                with torch.autocast("cuda", torch.bfloat16):
                    model(**random_batch(choose(1, 32), choose(2, 64))).loss.backward()
            gc.collect()
            torch.cuda.empty_cache()
            sizes.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert replayed(counts) > 2500
    assert sizes[2][0] == sizes[1][0]
    assert sizes[2][1] <= 1.05 * sizes[1][1]


def test_a_capture_leaves_the_memory_of_a_users_own_graph():
    x, stream, graph = torch.randn(64, 4096).cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        expected = x @ x.T  # cuBLAS's scratch for this stream now lies outside the graph's pool.
    with torch.cuda.graph(graph, stream=stream):
        result = x @ x.T

    def in_use():
        segments = torch.cuda.memory_snapshot()
        return sum(s["allocated_size"] for s in segments if s["stream"] == stream.cuda_stream)

    before = in_use()
    compare(*graphed_and_stock(model_named(LLAMA, "cuda")), random_batch(4, 20))
    graph.replay()
    assert in_use() >= before > 2**20
    assert_close(result, expected)


def test_a_graph_keeps_its_scratch_when_torch_frees_that_of_cublas():
    (model, stock), batch = graphed_and_stock(model_named(LLAMA, "cuda")), random_batch(4, 20)
    compare(model, stock, batch)
    pool = cuda_graphs._shared(batch["input_ids"].device)._scratch_pool
    scratch = [(segment["address"], segment["total_size"]) for segment in pool.snapshot()]
    torch._C._cuda_clearCublasWorkspaces()  # As Inductor does.
    torch.cuda.empty_cache()
    assert scratch
    assert [(segment["address"], segment["total_size"]) for segment in pool.snapshot()] == scratch
    compare(model, stock, batch)
