"""Counts what the calls of patched modules have done in this process."""

from collections import Counter

import torch

from torchmask._integrations.routes import route_counts

# The positions of the batches that packed models were "given", and how many they "skipped".
positions: Counter[str] = Counter()
# Lines of the report that count nothing, in the order of their first use.
notes: dict[str, None] = {}
# A key is the words of a line of the report, before and after its count.
_calls: Counter[tuple[str, str]] = Counter()


def count(verb: str, rest: str) -> None:
    if not torch.compiler.is_compiling():  # Compiled code would guard on the count.
        _calls[verb, rest] += 1


def count_stock(subject: str, reason: str) -> None:
    count("ran", f"of {subject} as stock: {reason}")


def report() -> str:
    """What torchmask has done in this process, as `python -m torchmask run` prints it.

    It counts the calls that were routed, fused or replayed, the positions that were skipped, and
    the calls that ran as stock, with their reasons. Calls inside compiled code are not counted.
    """
    is_loaded = hasattr(torch.ops.torchmask, "_route_counts")  # A report must not start a build.
    routes = [
        f"  {name:26} {routed:12,} {left:14,}"
        for name, (routed, left) in (route_counts() if is_loaded else {}).items()
        if routed or left
    ]
    header = f"{'torchmask, in this process:':28} {'routed':>12} {'left to torch':>14}"
    lines = []
    if given := positions["given"]:
        skipped = positions["skipped"]
        lines += [f"skipped {skipped / given:.0%} of {given:,} positions ({skipped:,} tokens)"]
    lines += [f"{verb} {n:,} call{'s' * (n > 1)} {rest}" for (verb, rest), n in _calls.items()]
    if not (routes or lines):
        lines = ["this process called no op with a route"]
    table = [header, *routes] if routes else []
    return "\n".join([*table, *(f"torchmask: {line}" for line in (*lines, *notes))])
