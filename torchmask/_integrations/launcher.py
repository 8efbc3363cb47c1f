"""`python -m torchmask run`: a program, as Python would run it, under `enable()`."""

import argparse
import atexit
import builtins
import itertools
import multiprocessing
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from torchmask._build.toolchain import BuildError
from torchmask._integrations.routes import enable, route_counts


def run(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torchmask run",
        usage="%(prog)s [--dropout] [-m] program [its arguments]",
        description="Runs a program under torchmask.enable(), then prints what was routed.",
        allow_abbrev=False,
    )
    parser.add_argument("--dropout", action="store_true", help="route dropout too")
    parser.add_argument("-m", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script, or with -m a module")
    # No option takes a value, so the first other word is the program, and the rest are its own.
    own = 1 + len(list(itertools.takewhile(lambda word: word.startswith("-"), words)))
    options = parser.parse_args(words[:own])
    if not options.m and not os.path.exists(options.program):
        parser.error(f"cannot open {options.program!r}: no such file")
    try:
        switch = _Switch(options.dropout)
    except BuildError as error:
        sys.exit(str(error))

    atexit.register(_report, os.getpid())  # That is after the program's threads have ended.
    # A Process carries this dict to its child, however that is started.
    multiprocessing.current_process()._config["torchmask"] = switch  # type: ignore[attr-defined]
    sys.argv = [options.program, *words[own:]]
    _run_as_main(options.program, options.m)


class _Switch:
    """Enables the routes in the process that makes it, and in each that unpickles it."""

    def __init__(self, dropout: bool) -> None:
        self._dropout = dropout
        enable(dropout=dropout)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Switch, (self._dropout,)


def _run_as_main(program: str, is_module: bool) -> None:
    """runpy's public functions would put `__main__` back while the program's threads still run."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    path, run_module = os.path.abspath(program), runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        run_module(program)
    elif pkgutil.get_importer(path):  # A folder or an archive.
        sys.path[0] = path
        run_module("__main__", alter_argv=False)
    else:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.path.dirname(os.path.realpath(path))
        main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _report(process: int) -> None:
    if os.getpid() != process:  # A fork inherits its parent's exit handlers.
        return
    used = {name: counts for name, counts in route_counts().items() if any(counts)}
    lines = [f"{'torchmask, in this process:':28} {'routed':>12} {'left to torch':>14}"]
    lines += [f"  {name:26} {routed:12,} {left:14,}" for name, (routed, left) in used.items()]
    print(
        "\n".join(lines) if used else "torchmask: this process called no op with a route",
        file=sys.stderr,
    )
