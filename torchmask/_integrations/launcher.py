"""`python -m torchmask run`: a program, as Python would run it, under `enable()`."""

import argparse
import atexit
import os
import runpy
import sys

from torchmask._build.toolchain import BuildError
from torchmask._integrations.routes import enable, route_counts


def run(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torchmask run",
        usage="%(prog)s [-m] program [its arguments]",
        description="Runs a program under torchmask.enable(), then prints what was routed.",
    )
    parser.add_argument("-m", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script, or with -m a module")
    own = 2 if words[:1] == ["-m"] else 1
    options = parser.parse_args(words[:own])
    if not options.m and not os.path.exists(options.program):
        parser.error(f"cannot open {options.program!r}: no such file")
    try:
        enable()
    except BuildError as error:
        sys.exit(str(error))

    atexit.register(_report, os.getpid())  # That is after the program's threads have ended.
    sys.argv = [options.program, *words[own:]]
    if options.m:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.path.dirname(os.path.realpath(options.program))
        runpy.run_path(options.program, run_name="__main__")


def _report(process: int) -> None:
    if os.getpid() != process:  # A fork inherits its parent's exit handlers.
        return
    used = {name: counts for name, counts in route_counts().items() if any(counts)}
    lines = [f"{'torchmask: calls of':28} {'routed':>12} {'left to torch':>14}"]
    lines += [f"  {name:26} {routed:12,} {left:14,}" for name, (routed, left) in used.items()]
    print("\n".join(lines) if used else "torchmask: no op with a route was called", file=sys.stderr)
