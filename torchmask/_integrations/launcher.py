"""`python -m torchmask run`: a program, as Python would run it, under `enable()` and `patch`."""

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
from torchmask._integrations import discovery, tally
from torchmask._integrations.routes import enable

_OPTIONS_OF_PATCH = {
    "skip_padding": "transformers models run no padding",
    "share_prefixes": "nor the same prefix twice",
    "cuda_graphs": "and small batches are replayed as CUDA graphs",
    "skip_ignored_labels": "language models compute logits only where there are labels",
}


def run(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torchmask run",
        usage="%(prog)s [options] [-m] program [its arguments]",
        description="Runs a program under torchmask.enable(), then prints torchmask.report().",
        allow_abbrev=False,
    )
    parser.add_argument("--dropout", action="store_true", help="route dropout too")
    parser.add_argument("--patch", action="store_true", help="fuse LoRA and graph layers")
    for name, effect in _OPTIONS_OF_PATCH.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, action="store_true", help=f"{effect}; implies --patch")
    parser.add_argument("-m", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script, or with -m a module")
    # No option takes a value, so the first other word is the program, and the rest are its own.
    own = 1 + len(list(itertools.takewhile(lambda word: word.startswith("-"), words)))
    options = parser.parse_args(words[:own])
    if not options.m and not os.path.exists(options.program):
        parser.error(f"cannot open {options.program!r}: no such file")
    options.skip_padding |= options.share_prefixes or options.cuda_graphs
    chosen = frozenset(name for name in _OPTIONS_OF_PATCH if getattr(options, name))
    try:
        switch = _Switch(options.dropout, chosen if options.patch or chosen else None)
    except BuildError as error:
        sys.exit(str(error))

    # That is after the program's threads have ended.
    atexit.register(_report, os.getpid())
    # A Process carries this dict to its child, however that is started.
    multiprocessing.current_process()._config["torchmask"] = switch  # type: ignore[attr-defined]
    sys.argv = [options.program, *words[own:]]
    _run_as_main(options.program, options.m)


class _Switch:
    """It takes effect in the process that makes it, and in each that unpickles it."""

    def __init__(self, dropout: bool, options_of_patch: frozenset[str] | None) -> None:
        self._arguments = dropout, options_of_patch
        enable(dropout=dropout)
        discovery.start(options_of_patch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Switch, self._arguments


def _run_as_main(program: str, is_module: bool) -> None:
    """runpy's public functions would put `__main__` back while the program's threads still run."""
    # What a spawned process sends back names the program as `__mp_main__`.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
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
    if os.getpid() == process:  # A fork inherits its parent's exit handlers.
        print(tally.report(), file=sys.stderr)
