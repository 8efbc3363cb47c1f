"""Captures a function of tensors and its backward pass as two CUDA graphs, and replays them.

A graph owns no memory. Its inputs, outputs, saved tensors and gradients all lie in the pool of a
*lane*, where the lane's other graphs use the same bytes. So a pass holds its lane from its forward
replay to its backward one, and all that it hands out is a copy.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

# It takes the inputs, and returns any tree of tensors and constants.
Function = Callable[..., Any]


class Lane:
    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes = device, 0
        self.graphs: dict[Any, Graph] = {}
        self.pool = torch.cuda.graph_pool_handle()
        self.holder: Callable[[], Any] = lambda: None  # A weak reference to the pass that waits.


class _Shared:
    """What all graphs on a device share: the stream that captures them, and its cuBLAS scratch."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._lock = device, threading.RLock()
        self.side_stream = torch.cuda.Stream(device)  # A pool gives its blocks to just one stream.
        self._last_stream, self._scratch_pool = self.side_stream, torch.cuda.MemPool()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The work inside runs after that of the last turn, on whichever stream that was."""
        with self._lock:
            if (current := torch.cuda.current_stream(self.device)) != self._last_stream:
                current.wait_stream(self._last_stream)
                self._last_stream = current
            yield

    def make_scratch(self) -> None:
        """torch may free cuBLAS's scratch at any time, though a graph has its address. So it is
        made in a pool that lasts, and that holds nothing else."""
        x, result = torch.zeros(2, 16, 16, dtype=torch.float16, device=self.device)
        with torch.cuda.use_mem_pool(self._scratch_pool, self.device):
            torch.mm(x, x, out=result)
            torch.addmm(x[0], x, x, out=result)  # cuBLASLt may have scratch of its own.


_shared = functools.cache(_Shared)


class Graph:
    def __init__(self) -> None:
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.inputs: list[Tensor] = []
        self.outputs: list[Any] = []  # The leaves of the function's result.
        self.output_gradients: dict[int, Tensor] = {}  # By the place of their output.
        self.gradients: dict[int, Tensor] = {}  # By the place of their tensor among the sources.
        self.structure: Any = None


def warm_up(
    function: Function, inputs: Sequence[Tensor], owners: Sequence[Any], device: Any
) -> int:
    """Runs once all that libraries do on first use, which a capture forbids. Returns its bytes."""
    torch.cuda.empty_cache()
    with _as_in_a_capture(owners, device), torch.random.fork_rng([device]):
        before, state = torch.cuda.memory_reserved(device), torch.get_rng_state()
        copies = [each.detach().to(device).requires_grad_(each.requires_grad) for each in inputs]
        outputs = list(filter(_has_gradient, pytree.tree_leaves(function(*copies))))
        if not torch.equal(state, torch.get_rng_state()):
            raise RuntimeError("it draws random numbers on the host, which a replay would repeat")
        _run_backward(outputs, list(map(torch.zeros_like, outputs)))
    return torch.cuda.memory_reserved(device) - before


def capture(
    function: Function,
    inputs: Sequence[Tensor],
    owners: Sequence[Any],
    tensors: Sequence[Tensor],
    lane: Lane,
    size: int,
) -> Graph:
    """`owners` hold `tensors`, which the function reads. `size` is an estimate of its bytes."""
    graph, device = Graph(), lane.device
    torch.cuda.empty_cache()
    with _as_in_a_capture(owners, device) as stand_ins:
        before = torch.cuda.memory_reserved(device)
        with _capturing(graph.forward, lane):
            # Any graph can divide one large block, but none can use a smaller graph's small ones.
            torch.empty(max(size - lane.bytes, 0), dtype=torch.uint8, device=device)
            copies = [torch.empty_like(each, device=device) for each in inputs]
            leaves = [
                c.requires_grad_(i.requires_grad) for c, i in zip(copies, inputs, strict=True)
            ]
            outputs, graph.structure = pytree.tree_flatten(function(*leaves))
        wanted = {k: each for k, each in enumerate(outputs) if _has_gradient(each)}
        if wanted:
            with _capturing(graph.backward, lane):
                given = {k: torch.empty_like(each) for k, each in wanted.items()}
                _run_backward(list(wanted.values()), list(given.values()))
                # A checkpoint draws its masks again, and then rewinds the generator. A graph that
                # ends where it began would not be told the generator's state at a replay.
                torch.rand((), device=device)
            graph.output_gradients = _unowned(given)
        leaves += [stand_ins.pop(each, None) for each in tensors]
        graph.gradients = _unowned({k: t.grad for k, t in enumerate(leaves) if _got_gradient(t)})
        graph.inputs, graph.outputs = _unowned((copies, outputs))
    lane.bytes += torch.cuda.memory_reserved(device) - before
    return graph


def replay(graph: Graph, lane: Lane, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
    """The lane must be free."""
    run = _Pass(graph, lane, tensors)
    with _shared(lane.device).turn():
        for place, given in zip(graph.inputs, inputs, strict=True):
            place.copy_(given.detach(), non_blocking=True)
        graph.forward.replay()
        if graph.gradients:
            sources = (*inputs, *tensors)
            outputs = _Replayed.apply(run, *(sources[k] for k in graph.gradients))
            lane.holder = weakref.ref(run)
        else:
            outputs = _copies_of(graph.outputs)
    return pytree.tree_unflatten(outputs, graph.structure)


class _Pass:
    def __init__(self, graph: Graph, lane: Lane, tensors: Sequence[Tensor]) -> None:
        self.graph, self.lane, self.tensors = graph, lane, tensors
        self.generator = torch.cuda.default_generators[lane.device.index]
        self.random_state = self.generator.get_state()
        self.addresses: list[int] = []


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Pass, *sources: Tensor) -> tuple[Any, ...]:
        ctx.run, run.addresses = run, addresses_of(run.tensors)
        ctx.save_for_backward(*sources)  # Autograd then refuses weights that were changed in place.
        ctx.set_materialize_grads(False)
        outputs = _copies_of(run.graph.outputs)
        others = (each for k, each in enumerate(outputs) if k not in run.graph.output_gradients)
        ctx.mark_non_differentiable(*filter(torch.is_tensor, others))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        run, graph, lane = ctx.run, ctx.run.graph, ctx.run.lane
        if lane.holder() is not run or torch.is_grad_enabled():
            raise RuntimeError(
                "torchmask: a call that was replayed as a CUDA graph has one backward pass, with "
                "no create_graph. Add up the losses first, or patch the model without cuda_graphs."
            )
        if ctx.saved_tensors and addresses_of(run.tensors) != run.addresses:
            raise RuntimeError("torchmask: the model's weights moved before this backward pass")
        with _shared(lane.device).turn(), torch.random.fork_rng([lane.device]):
            if unused := [t for k, t in graph.output_gradients.items() if gradients[k] is None]:
                torch._foreach_zero_(unused)
            for k, place in graph.output_gradients.items():
                if (gradient := gradients[k]) is not None:
                    place.copy_(gradient)
            run.generator.set_state(run.random_state)  # A checkpoint needs the forward's masks.
            graph.backward.replay()
            results = _copies_of(list(graph.gradients.values()))
        lane.holder, run.tensors = lambda: None, ()
        return None, *results


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    with torch._C.DisableTorchFunctionSubclass():  # bitsandbytes' weights would go through Python.
        return list(map(Tensor.data_ptr, tensors))


def _copies_of(values: list[Any]) -> list[Any]:
    copies = iter(torch._foreach_mul(list(filter(torch.is_tensor, values)), 1))  # One launch.
    return [next(copies) if torch.is_tensor(each) else each for each in values]


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _got_gradient(leaf: Tensor | None) -> bool:
    return leaf is not None and leaf.grad is not None


def _run_backward(outputs: list[Tensor], gradients: list[Tensor]) -> None:
    """`autograd.grad` would not pass through a reentrant checkpoint."""
    with torch.autocast("cuda", enabled=False):
        if outputs:
            torch.autograd.backward(outputs, gradients)


def _unowned(tree: Any) -> Any:
    """Tensors at the same addresses, which leave that memory free for the pool's next graph."""

    def alias(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        place = storage.data_ptr(), tensor.device, storage.nbytes()
        borrowed = torch._C._construct_storage_from_data_pointer(*place)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.detach().new_empty(0).set_(borrowed, *layout)

    return pytree.tree_map_only(Tensor, alias, tree)


@contextlib.contextmanager
def _as_in_a_capture(owners: Sequence[Any], device: Any) -> Iterator[dict[Any, Any]]:
    """Yields a fresh leaf for each trained parameter, which stands in its place meanwhile.

    The parameters themselves have hooks, and accumulators that belong to another stream.
    """
    has_gradients, dtype = torch.is_grad_enabled(), torch.get_autocast_dtype("cuda")
    tables: Any = [
        each._parameters for each in owners if has_gradients and isinstance(each, nn.Module)
    ]
    places = [(table, name, p) for table in tables for name, p in table.items() if _has_gradient(p)]
    stand_ins = {p: nn.Parameter(p.detach()) for _, _, p in places}
    shared, current = _shared(device), torch.cuda.current_stream(device)
    shared.side_stream.wait_stream(current)
    resume_collection = gc.enable if gc.isenabled() else gc.disable
    try:
        gc.disable()  # To free another model's graphs would spoil the capture.
        for table, name, parameter in places:
            table[name] = stand_ins[parameter]
        # A weight that autocast had cached would be cast once, and never again at a replay.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            torch.autocast("cuda", dtype, torch.is_autocast_enabled("cuda"), cache_enabled=False),
            # Autograd's own thread would have another handle of cuBLAS, with other scratch.
            torch.autograd.set_multithreading_enabled(False),
            torch.cuda.stream(shared.side_stream),
            shared.turn(),
        ):
            shared.make_scratch()
            yield stand_ins
    finally:
        resume_collection()
        for table, name, parameter in places:
            table[name] = parameter
        current.wait_stream(shared.side_stream)


@contextlib.contextmanager
def _capturing(graph: Any, lane: Lane) -> Iterator[None]:
    """Other threads may go on using CUDA, as a loader does to pin its batches."""
    graph.capture_begin(lane.pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch leaves its allocator and generator capturing. A good capture ends the latter.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(lane.device.index, lane.pool)
                torch._C._cuda_releasePool(lane.device.index, lane.pool)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                torch.zeros(1, device=lane.device)
            raise
