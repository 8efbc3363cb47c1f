"""Finds a library in the wheel, or else in the cache, or else builds it there.

A library is named by its key. Its file appears whole or not at all, and never changes.
"""

import ctypes
import functools
import glob
import os
import re
import sys
import tempfile
import uuid
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torchmask._build import architectures, recipe, toolchain

_OWN_FILE = re.compile(r"(cpu|cuda)-[0-9a-f]{20}(-(sm|compute)_\w+)*\.(so|lock|\w{32}\.partial)")


def folder() -> Path:
    # cpp_extension's default, spelt out because importing that module takes longer than a load.
    if chosen := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(chosen, "torchmask")
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, "torch_extensions", "torchmask")


def files() -> list[Path]:
    return [path for path in _matching("*") if _OWN_FILE.fullmatch(path.name)]


def _matching(pattern: str, root: Path | None = None) -> list[Path]:
    """Unlike pathlib's, this finds nothing in a folder that the user may not enter."""
    root = root or folder()
    return [root / name for name in sorted(glob.glob(pattern, root_dir=root))]


def path_of(library: recipe.Recipe, targets: tuple[str, ...] = ()) -> Path:
    return folder() / f"{'-'.join([library.name, library.key(), *targets])}.so"


def _shipped(library: recipe.Recipe) -> dict[tuple[str, ...], Path]:
    """The wheel's whole builds of a library that suit this torch, by their targets."""
    paths = (
        _matching(f"{library.name}-{library.portable_key()}*.so", recipe.SHIPPED)
        if recipe.SHIPPED.is_dir()
        else []
    )
    return {_targets_of(path): path for path in paths if _is_whole(path)}


def _targets_of(path: Path) -> tuple[str, ...]:
    return tuple(path.stem.split("-")[2:])


def find(library: recipe.Recipe, targets: tuple[str, ...] = ()) -> Path | None:
    """The file that a load would use, unless it must be built first."""
    path = path_of(library, targets)
    return _shipped(library).get(targets) or (path if _is_whole(path) else None)


def cuda_targets_for(gpus: set[int]) -> tuple[str, ...]:
    """Those of the CUDA library, at hand or still to be built, that best serves these GPUs."""
    toolchain.check_not_rocm()
    gpus, shipped = architectures.supported_among(gpus), list(_shipped(recipe.CUDA))
    for targets in shipped:
        if architectures.cover(architectures.machine_code(targets), gpus):
            return targets
    cached = map(_targets_of, _matching(f"{path_of(recipe.CUDA).stem}-*.so"))
    usable = [targets for targets in (*shipped, *cached) if architectures.cover(targets, gpus)]
    if not usable:
        return architectures.to_build_for(gpus)
    nearness = functools.partial(architectures.nearness, gpus=gpus)
    best = max(usable, key=nearness)
    if architectures.cover(architectures.machine_code(best), gpus):
        return best

    # PTX for an older GPU runs, but without the newer one's instructions.
    from torchmask._build import compiler

    try:
        fresh = architectures.to_build_for(gpus)
        if nearness(fresh) <= nearness(best):
            return best
        compiler.check_tools(recipe.CUDA, fresh)
    except toolchain.BuildError as error:
        warnings.warn(
            f"torchmask is using the PTX of its library for {', '.join(best)}, which may be slower "
            f"than a build for this GPU. It cannot make one: {error.args[0]}",
            stacklevel=2,
        )
        return best
    return fresh


def load(library: recipe.Recipe, targets: tuple[str, ...] = ()) -> ctypes.CDLL:
    with provide(library, targets) as path:
        if not os.statvfs(path).f_flag & os.ST_NOEXEC:
            return ctypes.CDLL(str(path))
        # Containers often forbid running files from their writable folders. The descriptor stays
        # open, since the loader would take another library with its number for this one.
        copy = Path(f"/proc/self/fd/{os.memfd_create(path.name)}")
        copy.write_bytes(path.read_bytes())
        return ctypes.CDLL(str(copy))


@contextmanager
def provide(library: recipe.Recipe, targets: tuple[str, ...] = ()) -> Iterator[Path]:
    """The library's file, built if need be. From a read-only cache it may be a temporary one."""
    if found := find(library, targets):
        yield found
        return
    path = path_of(library, targets)
    toolchain.check_system()
    import fcntl  # Windows lacks it, and must get as far as the check above.

    from torchmask._build import compiler

    compiler.check_tools(library, targets)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The kernel frees this lock when its holder dies. It only spares work: builds that
            # overlap are still safe.
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
            writable = True
        except OSError:
            writable = os.access(path.parent, os.W_OK)
        if not _is_whole(path):
            kept = "cached in" if writable else "not kept, for want of write access to"
            print(
                f"torchmask: compiling its {library.name.upper()} library ({kept} {path.parent})",
                file=sys.stderr,
                flush=True,
            )
            private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="torchmask-")))
            built = compiler.compile_library(library, targets, private)
            path = publish(built, path) if writable else built
        yield path


def _checksum(content: bytes | memoryview) -> bytes:
    """It follows a cached library, where the loader does not look."""
    return b"crc32:%08x" % zlib.crc32(content)


def _is_whole(path: Path) -> bool:
    """Loading a library that a full disk or a broken copy has cut short kills the process."""
    if not os.access(path, os.R_OK):
        return False
    stored, length = memoryview(path.read_bytes()), len(_checksum(b""))
    return stored[-length:] == _checksum(stored[:-length])


def publish(built: Path, path: Path) -> Path:
    partial, content = path.with_suffix(f".{uuid.uuid4().hex}.partial"), built.read_bytes()
    with partial.open("wb") as file:
        file.write(content + _checksum(content))
        file.flush()
        os.fsync(file.fileno())
    return partial.replace(path)
