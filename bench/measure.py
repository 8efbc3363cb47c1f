"""Clocks and memory gauges for either device."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Call = Callable[[], Any]

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces each start and stop.


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


@functools.cache
def _cache_flusher() -> Tensor:
    return torch.zeros(64 << 20, device="cuda")


def _once_on_gpu(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _cache_flusher().sum()  # Writing would leave dirty lines, for the call to pay for.
    torch.cuda._sleep(1_000_000)  # Lets the host run ahead, as it does in a model.
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def wall_clock(call: Call, device: str, calls: int = 1) -> float:
    """Microseconds a call, over this many made back to back."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / calls * 1e6


def median_times(
    calls: Mapping[str, Call], device: str, *, back_to_back: bool = False, rounds: int = 15
) -> dict[str, float]:
    """Microseconds for each call: the median of rounds in which they take turns."""
    clocks: dict[str, Callable[[], float]] = {}
    for name, call in calls.items():
        call()
        if back_to_back:
            batch = max(1, min(200, int(3000 / wall_clock(call, device))))
            clocks[name] = functools.partial(wall_clock, call, device, batch)
        elif device == "cuda":
            clocks[name] = functools.partial(_once_on_gpu, call)
        else:
            clocks[name] = functools.partial(wall_clock, call, device)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, clock in clocks.items():
            samples[name].append(clock())
        # More rounds would not rescue a contestant that is this far behind.
        best = min(min(times) for times in samples.values())
        clocks = {
            n: c for n, c in clocks.items() if len(samples[n]) < 3 or min(samples[n]) < 10 * best
        }
    return {name: statistics.median(times) for name, times in samples.items()}


def kernel_time_and_launches(call: Call) -> tuple[float, int]:
    """Microseconds in the GPU's kernels and copies, and their number."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    times = [e.duration_ns() for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
    return sum(times) / 1e3, len(times)


@functools.cache
def copy_bandwidth(device: str) -> float:
    """Bytes read and written a microsecond, by a copy far larger than any cache."""
    source = torch.rand(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_times({"copy": lambda: target.copy_(source)}, device)["copy"]


def peak_and_kept(call: Call, device: str) -> tuple[int, int]:
    """Bytes allocated at a call's height, and bytes that its result still holds."""
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        result = call()
        stats = torch.cuda.memory_stats()
        del result
        return (
            stats["requested_bytes.all.peak"] - before,
            stats["requested_bytes.all.current"] - before,
        )
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    del result
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    peak = held = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak, held


def scratch_bytes(call: Call, device: str) -> int:
    peak, kept = peak_and_kept(call, device)
    return peak - kept


def saved_bytes(call: Call, *besides: Any) -> int:
    """What autograd keeps of a call, other than the storages of these tensors."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    for tensor in pytree.tree_leaves(besides):
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())
