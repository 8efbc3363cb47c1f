"""Builds a wheel that needs no compiler. `make wheel` runs this, with the tools that it needs."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from torchmask._build import architectures, cache, compiler, recipe

_PLATFORM = "manylinux_2_28_x86_64"


def _add(
    package: Path, library: recipe.Recipe, targets: tuple[str, ...], torch_folder: Path
) -> None:
    name = "-".join([library.name, library.portable_key(torch_folder), *targets])
    print(f"Compiling {name}", flush=True)
    with tempfile.TemporaryDirectory(prefix="torchmask-") as folder:
        built = compiler.compile_library(library, targets, Path(folder), torch_folder)
        subprocess.run(["strip", "--strip-unneeded", built], check=True)
        cache.publish(built, package / f"{name}.so")


def _module(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torchmask._build.wheel", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write the wheel to")
    parser.add_argument("torches", type=Path, nargs="+", help="a torch package of each release")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="torchmask-") as name:
        folder = Path(name)
        _module("build", "--no-isolation", "--outdir", folder / "sources", recipe.SOURCES.parent)
        _module("wheel", "unpack", "--dest", folder, *folder.glob("sources/*.whl"))
        (unpacked,) = folder.glob("torchmask-*")
        package = unpacked / "torchmask" / recipe.SHIPPED.name
        package.mkdir()
        for torch_folder in options.torches:
            _add(package, recipe.CPU, (), torch_folder.resolve())
        _add(package, recipe.CUDA, architectures.to_build(), recipe.TORCH)
        _module("wheel", "pack", "--dest-dir", folder, unpacked)
        # auditwheel gives the wheel its tag, unless a library needs a later system than that names.
        torchs_own = ("--exclude", "libc10.so", "--exclude", "libtorch*.so")
        tag = ("--plat", _PLATFORM, "--only-plat")
        _module(
            "auditwheel",
            "repair",
            *torchs_own,
            *tag,
            "--wheel-dir",
            options.out,
            *folder.glob("*.whl"),
        )


if __name__ == "__main__":
    main()
