"""The operators on DTensors.

Dropout works on each shard where it lies, at the shard's place in the random stream, and the ops
that fuse it with others are taken apart. The rest work on replicas.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils import _pytree as pytree

from torchmask._runtime.loading import find_operator
from torchmask._runtime.seeds import draw_seed


def call(name: str, *args: Any) -> Tensor:
    if name.endswith("_"):
        target: Tensor = args[0]
        if not isinstance(target, DTensor):
            raise RuntimeError(f"{name}: input must be a DTensor when another argument is one")
        # A copy, since the op may save its input, and a replica shares the target's memory.
        return target.copy_(call(name[:-1], target.clone(), *args[1:]))
    if name in _ON_SHARDS:
        return _ON_SHARDS[name](*args)
    return _on_replicas(name, args)


def _call_locally(name: str, *args: Any) -> Tensor:
    if name == "limit_norms":  # It exists only in place, and `call` has made a copy for it.
        find_operator("limit_norms_")(*args)
        return args[0]  # type: ignore[no-any-return]
    result: Tensor = find_operator(name)(*args)
    return result


def _on_replicas(name: str, args: tuple[Any, ...]) -> Tensor:
    """Plain tensors among the arguments count as replicated."""
    meshes = [leaf.device_mesh for leaf in pytree.tree_leaves(args) if isinstance(leaf, DTensor)]
    if any(mesh != meshes[0] for mesh in meshes):
        raise RuntimeError(f"{name}: DTensor arguments must share one device mesh")
    result = _call_locally(name, *pytree.tree_map_only(DTensor, lambda t: t.full_tensor(), args))
    replicated = functools.partial(
        DTensor.from_local,
        device_mesh=meshes[0],
        placements=[Replicate()] * meshes[0].ndim,
        run_check=False,
    )
    return cast(Tensor, pytree.tree_map(replicated, result))


def _dropout(
    input: Tensor,
    p: float,
    shared_dims: tuple[int, ...] = (),
    alpha: bool = False,
    seed: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    if isinstance(seed, DTensor):
        seed = seed.full_tensor()
    if not isinstance(input, DTensor):
        return _call_locally("dropout", input, p, shared_dims, alpha, seed, generator)
    mesh = input.device_mesh
    if seed is None:
        seed, generator = _shared_seed(mesh, generator), None

    # A plain Shard is a box of the whole. Partial sums and strided shards are not.
    boxes = [place if type(place) is Shard else Replicate() for place in input.placements]
    local = input.redistribute(mesh, boxes).to_local()
    origin, sizes = [0] * input.dim(), list(input.shape)
    for mesh_dim, place in enumerate(boxes):
        if isinstance(place, Shard):
            chunk = -(-sizes[place.dim] // mesh.size(mesh_dim))
            start = min(chunk * mesh.get_local_rank(mesh_dim), sizes[place.dim])
            origin[place.dim] += start
            sizes[place.dim] = min(chunk, sizes[place.dim] - start)

    result = _call_locally(
        "dropout", local, p, shared_dims, alpha, seed, generator, input.shape, origin
    )
    dropped = DTensor.from_local(result, mesh, boxes, shape=input.shape, stride=input.stride())
    return dropped.redistribute(
        mesh, [Replicate() if q.is_partial() else q for q in input.placements]
    )


def _dropout_add(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    p: float,
    seed: Tensor | None,
    generator: Generator | None,
    shared_dims: tuple[int, ...],
) -> Tensor:
    dtype = torch.result_type(input, residual)
    if bias is not None:
        dtype = torch.promote_types(dtype, torch.result_type(input, bias))
    input = input.to(torch.promote_types(dtype, torch.float32))
    dropped = _dropout(
        input if bias is None else input + bias, p, shared_dims, False, seed, generator
    )
    return (residual + dropped).to(dtype)


def _dropout_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    p: float,
    autocast: torch.dtype | None,
    seed: Tensor | None,
    generator: Generator | None,
) -> Tensor:
    input = input.to(weight.dtype)
    return F.linear(_dropout(input, p, (), False, seed, generator) if p else input, weight, bias)


def _lora_add(
    base: Tensor, input: Tensor, a: Tensor, b: Tensor, scaling: float, *options: Any
) -> Tensor:
    return (base + F.linear(_dropout_linear(input, a, None, *options), b) * scaling).to(base.dtype)


def _lora_linear(input: Tensor, weight: Tensor, bias: Tensor | None, *adapter: Any) -> Tensor:
    return _lora_add(F.linear(input, weight, bias), input, *adapter)


_ON_SHARDS: dict[str, Callable[..., Tensor]] = {
    "dropout": _dropout,
    "dropout_add": _dropout_add,
    "dropout_linear": _dropout_linear,
    "lora_add": _lora_add,
    "lora_linear": _lora_linear,
}


def _shared_seed(mesh: DeviceMesh, generator: Generator | None) -> Tensor:
    """Every rank draws, so that generators that agree go on agreeing, and all use the first's."""
    device = mesh.device_type if generator is None else generator.device
    seed = draw_seed(device, generator).to(mesh.device_type)
    for mesh_dim in range(mesh.ndim):
        seed = collectives.wait_tensor(collectives.broadcast(seed, 0, (mesh, mesh_dim)))
    return seed
