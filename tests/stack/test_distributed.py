"""Real processes, on gloo over loopback."""

import copy
import datetime
import os
import sys

import programs
import pytest
import torch
import torch.distributed as dist
from programs import value_and_gradient
from support import ROOT, assert_same, run_in_processes
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchmask as tm

pytestmark = pytest.mark.slow


def _rank_main(rank, ranks, store, device, checks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    backend = "gloo" if device == "cpu" else "nccl"
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(minutes=3), ranks, rank)
    for check in checks:
        torch.manual_seed(0)
        check(device)
    dist.barrier()
    dist.destroy_process_group()


def run_on_ranks(ranks, tmp_path, device, *checks):
    tm.load_ops()
    if device == "cuda":  # NCCL takes one GPU a rank.
        ranks = min(ranks, torch.cuda.device_count())
    run_in_processes(_rank_main, ranks, ranks, tmp_path / "store", device, checks)


def line(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def with_seed(function, *args):
    torch.manual_seed(3)
    return value_and_gradient(function, *args)


def whole(tensors):
    return tuple(tensor.full_tensor() for tensor in tensors)


def dropout_equals_the_unsharded_one(device):
    size = dist.get_world_size()
    grid = init_device_mesh(device, (2, size // 2) if size > 1 else (1, 1))
    shardings = [(line(device), [place]) for place in (Shard(0), Shard(1), Shard(2), Replicate())]
    shardings += [
        (grid, [Shard(0), Shard(2)]),
        (grid, [Shard(1), Shard(1)]),
        (grid, [Replicate(), Shard(2)]),
    ]
    functions = [
        lambda x: tm.dropout(tm.dropout(x)),
        lambda x: tm.dropout(x.transpose(0, 2), shared_dims=(1,)),
        lambda x: tm.dropout(x * 1, inplace=True),
        lambda x: tm.feature_alpha_dropout(x, 0.3, True),
        lambda x: tm.dropout_add(x, x * x),
        lambda x: checkpoint(lambda x: tm.dropout(x).sin(), x, use_reentrant=False),
    ]
    x = torch.randn(3, 7, 16, device=device)  # Over four ranks: empty, uneven and even shards.
    for mesh, placements in shardings:
        sharded = distribute_tensor(x, mesh, placements)
        for function in functions:
            assert_close(whole(with_seed(function, sharded)), with_seed(function, x))
        with CommDebugMode() as traffic:
            result = tm.dropout(sharded, seed=1)
        assert traffic.get_total_counts() == 0
        assert list(result.placements) == placements

    partial = DTensor.from_local(x, line(device), [Partial()])
    assert_close(
        tm.alpha_dropout(partial, 0.5, True, seed=1).full_tensor(),
        tm.alpha_dropout(x * size, 0.5, True, seed=1),
    )


def dropout_compiles(device):
    x = torch.randn(8, 8, device=device)
    compiled = torch.compile(lambda x: tm.dropout(x), fullgraph=True, backend="aot_eager")
    sharded = distribute_tensor(x, line(device), [Shard(1)])
    assert_close(whole(with_seed(compiled, sharded)), with_seed(tm.dropout, x))


def replicas_agree_whatever_their_generators_hold(device):
    size, x = dist.get_world_size(), torch.ones(8, 64, device=device)
    grid = init_device_mesh(device, (2, size // 2) if size > 1 else (1, 1))
    for placements in ([Replicate(), Replicate()], [Shard(1), Replicate()]):
        replicated = distribute_tensor(x, grid, placements)
        tm.dropout(replicated)
        torch.manual_seed(0)
        expected = tm.dropout(x)
        torch.manual_seed(0)
        torch.rand(dist.get_rank(), device=device)
        assert_same(tm.dropout(replicated).full_tensor(), expected)


def other_ops_are_right(device):
    args = programs.inputs(device, 8, torch.float64)
    sharded = [distribute_tensor(arg, line(device), [Shard(0)]) for arg in args]
    # These three mix plain tensors with DTensors, or write to a shard's view, in torch's own ops.
    for name in sorted(programs.ALL.keys() - {"dropout_mask", "in_place", "nonzero_tuple"}):
        program = programs.ALL[name]
        assert_close(
            whole(value_and_gradient(program, *sharded)), value_and_gradient(program, *args)
        )
    tm.masked_fill_(sharded[0], args[1], 2)
    assert_same(sharded[0].full_tensor(), args[0].masked_fill(args[1], 2))


def test_dtensor(device, tmp_path):
    checks = (
        replicas_agree_whatever_their_generators_hold,
        dropout_equals_the_unsharded_one,
        dropout_compiles,
        other_ops_are_right,
    )
    run_on_ranks(4, tmp_path, device, *checks)


def test_dtensor_on_one_rank_whose_shard_is_the_whole(tmp_path):
    run_on_ranks(1, tmp_path, "cpu", other_ops_are_right)


def data_parallel_training(device):
    nn, size = torch.nn, dist.get_world_size()
    model = nn.Sequential(nn.Linear(8, 32), tm.nn.Dropout(0.2), nn.ReLU(), nn.Linear(32, 1)).to(
        device
    )
    batches = torch.randn(size, 16, 8, device=device)

    def train(model, ranks):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step in range(5):
            for rank in ranks:
                torch.manual_seed(step * size + rank)
                ((model(batches[rank]) - 1).square().mean() / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]

    alone = train(copy.deepcopy(model), range(size))
    assert not torch.equal(alone[0], model[0].weight)
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    for parallel in (ddp, fully_shard(model, mesh=line(device))):
        assert_close(train(parallel, [dist.get_rank()]), alone)


def test_ddp_and_fsdp_train_as_one_process_does(device, tmp_path):
    run_on_ranks(2, tmp_path, device, data_parallel_training)


def only_one_rank_packs(device):
    sys.path.append(str(ROOT / "tests/integrations"))
    from tiny_models import exact_model, padded_batch, tokens_run

    tm.load_ops()
    torch.ops.torchmask._ignore_thresholds(True)
    stock, size = exact_model("LlamaForCausalLM", device), dist.get_world_size()
    batches = [padded_batch(rows, device) for rows in ("prompts", ["abcd", "efgh"])]
    ddp, sharded = copy.deepcopy(stock), copy.deepcopy(stock)
    for model in (ddp, sharded):
        model.gradient_checkpointing_enable()
        tm.patch(model, share_prefixes=True, skip_ignored_labels=True)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=line(device))
    for batch in batches[:size]:
        (stock(**batch).loss / size).backward()
    for model in (torch.nn.parallel.DistributedDataParallel(ddp), sharded):
        with tokens_run() as counts:
            model(**batches[dist.get_rank()]).loss.backward()
        assert bool(counts) == (dist.get_rank() == 0)
        gradients = [
            p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for p in model.parameters()
        ]
        assert_close(gradients, [p.grad for p in stock.parameters()], rtol=1e-4, atol=1e-5)


def only_one_rank_could_pack_a_sharded_pooler(device):
    sys.path.append(str(ROOT / "tests/integrations"))
    from tiny_models import exact_model, padded_batch

    tm.load_ops()
    torch.ops.torchmask._ignore_thresholds(True)
    stock = exact_model("BertModel", device)
    model = copy.deepcopy(stock)
    tm.patch(model, skip_padding=True)
    for module in (model.pooler.dense, model):
        fully_shard(module, mesh=line(device))
    batch = padded_batch([["abcd", "e..."], ["abcd", "efgh"]][dist.get_rank()], device)
    pooled = [each(batch["input_ids"], batch["attention_mask"])[1] for each in (model, stock)]
    pooled[0].sum().backward()
    assert_close(*pooled)


def test_fsdp_on_a_part_of_the_pooler(device, tmp_path):
    run_on_ranks(2, tmp_path, device, only_one_rank_could_pack_a_sharded_pooler)


def test_ddp_and_fsdp_where_only_one_rank_packs(device, tmp_path):
    run_on_ranks(2, tmp_path, device, only_one_rank_packs)
