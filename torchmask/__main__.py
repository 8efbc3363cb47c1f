"""python -m torchmask: run a program under enable(), or manage the compiled libraries."""

import argparse
import os
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import torchmask
from torchmask._build import architectures, cache, recipe, toolchain
from torchmask._integrations import launcher


def _info(_: argparse.Namespace) -> None:
    def found(find: Callable[[], str]) -> str:
        try:
            return find()
        except toolchain.BuildError as error:
            return f"unusable: {error.args[0]}"

    def nvcc() -> str:
        toolkit = toolchain.find_toolkit()
        return f"{toolkit.version} in {toolkit.home}"

    def cuda_library() -> str:
        return _origin(cache.find(recipe.CUDA, cache.cuda_targets_for(visible)))

    gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    print(f"torchmask  {torchmask.__version__}")
    print(f"torch      {torch.__version__}, Python {platform.python_version()}")
    print(f"C++        {found(toolchain.find_cxx)}")
    print(f"nvcc       {found(nvcc)}")
    print(f"GPUs       {', '.join(gpus) or 'none visible'}")
    print(f"CPU        {_origin(cache.find(recipe.CPU))}")
    if visible := architectures.of_visible_gpus():
        print(f"CUDA       {found(cuda_library)}")
    print(f"cache      {cache.folder()}")
    current = tuple(cache.path_of(library).stem for library in (recipe.CPU, recipe.CUDA))
    for path in cache.files():
        if path.suffix == ".so":
            use = "current" if path.name.startswith(current) else "for another version or platform"
            print(f"           {path.name}, {path.stat().st_size / 2**20:.1f} MiB, {use}")


def _origin(library: Path | None) -> str:
    if library is None:
        return "library to be compiled by its first call"
    return f"library from the {'wheel' if library.parent == recipe.SHIPPED else 'cache'}: {library}"


def _build(options: argparse.Namespace) -> None:
    toolchain.check_system()
    wants_cuda = torch.version.cuda and (
        torch.cuda.is_available() or os.environ.get("TORCH_CUDA_ARCH_LIST")
    )
    names = [options.only] if options.only else ["cpu", "cuda"] if wants_cuda else ["cpu"]
    with ThreadPoolExecutor() as pool:  # Neither library alone keeps many cores busy.
        for path in pool.map(_build_one, names):
            print(path)


def _build_one(name: str) -> Path:
    library, targets = recipe.CPU, tuple[str, ...]()
    if name == "cuda":
        library, gpus = recipe.CUDA, architectures.of_visible_gpus()
        is_chosen = os.environ.get("TORCH_CUDA_ARCH_LIST") or not gpus
        targets = architectures.to_build() if is_chosen else cache.cuda_targets_for(gpus)
    with cache.provide(library, targets) as path:
        if path.parent not in (cache.folder(), recipe.SHIPPED):
            raise toolchain.BuildError(
                f"{cache.folder()} cannot be written. Set TORCH_EXTENSIONS_DIR to one that can."
            )
        return path


def _clean(_: argparse.Namespace) -> None:
    paths = cache.files()
    for path in paths:
        path.unlink(missing_ok=True)
    print(f"Removed {len(paths)} files from {cache.folder()}")


def _main() -> None:
    # What follows `run` is the program's own, and must reach it as it was typed.
    if sys.argv[1:2] == ["run"]:
        return launcher.run(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="python -m torchmask", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("run", help="run a script, or -m a module, with no edit to it")
    commands.add_parser("info", help="show the toolchain, and the libraries in use").set_defaults(
        run=_info
    )
    build = commands.add_parser(
        "build",
        help="compile now: the CPU library, and the CUDA one if a GPU is visible or "
        "TORCH_CUDA_ARCH_LIST is set",
    )
    build.add_argument("--only", choices=["cpu", "cuda"], help="compile just this library")
    build.set_defaults(run=_build)
    commands.add_parser("clean", help="remove torchmask's cached files").set_defaults(run=_clean)
    options = parser.parse_args()
    try:
        options.run(options)
    except (toolchain.BuildError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
