"""A workload with a target, and how it is run."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import torch

from bench import measure
from bench.workloads import Workload

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Target:
    kind: Literal["floor", "peer"]  # At most `ratio` times the floor, or that many times as fast.
    ratio: float

    def __str__(self) -> str:
        return f"<= {self.ratio:g}x floor" if self.kind == "floor" else f">= {self.ratio:g}x peer"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], Workload]
    target: Target | None
    peers: tuple[str, ...] | None = None  # All of the workload's by default.
    back_to_back: bool = False
    threads: int | None = None


def run(case: Case, device: str, skipped_peers: list[str]) -> Row:
    all_threads = torch.get_num_threads()
    torch.manual_seed(0)
    workload = case.make()
    workload.verify()
    peers = {
        name: call
        for name, call in workload.peers.items()
        if name in (case.peers or workload.peers) and name not in skipped_peers
    }
    floor = workload.floor_bytes / measure.copy_bandwidth(device)
    torch.set_num_threads(case.threads or all_threads)
    calls = {"ours": workload.ours, **peers}
    times = measure.median_times(calls, device, back_to_back=case.back_to_back)
    torch.set_num_threads(all_threads)

    ours = times.pop("ours")
    speedup = min(times.values()) / ours
    met = None
    if case.target and case.target.kind == "floor":
        met = ours <= case.target.ratio * floor and speedup >= 0.97
    elif case.target:
        met = speedup >= case.target.ratio
    return {
        "name": case.name,
        "ours_us": round(ours, 1),
        "peers_us": {name: round(time, 1) for name, time in times.items()},
        "floor_us": round(floor, 1),
        "over_floor": round(ours / floor, 3),
        "speedup": round(speedup, 3),
        "scratch_bytes": measure.scratch_bytes(workload.ours, device),
        # On the CPU, torch's count of memory would miss NumPy's.
        **({"peak_bytes": _peaks_on_gpu(calls)} if device == "cuda" else {}),
        "target": str(case.target) if case.target else None,
        "met": met,
    }


def _peaks_on_gpu(calls: dict[str, measure.Call]) -> dict[str, int]:
    return {name: measure.peak_and_kept(call, "cuda")[0] for name, call in calls.items()}


def describe(row: Row) -> str:
    peers = " ".join(f"{name} {time:.0f}" for name, time in row["peers_us"].items())
    return (
        f"{row['ours_us']:8.1f} us  floor {row['floor_us']:6.0f} ({row['over_floor']:5.2f}x)  "
        f"{row['speedup']:5.2f}x best of [{peers}]  scratch {row['scratch_bytes'] / 2**20:.1f} MiB"
    )
