"""Compiles one library in a folder that no other build uses."""

import json
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from torchmask._build import architectures, recipe, toolchain

# cpp_extension reads its settings from the environment and from globals, and will not build one
# name twice, so it gets a process of its own. It does not quote every path that it gives ninja and
# the linker, so those are reached through the build folder, which is the working one. It
# must not load what it built, since that folder may be mounted noexec.
_WORKER = """
import json, sys
from torch.utils import cpp_extension
cpp_extension._TORCH_PATH, cpp_extension.TORCH_LIB_PATH = sys.argv[2], "torch_lib"
cpp_extension._import_module_from_library = lambda *arguments: None
cpp_extension.load(**json.loads(sys.argv[1]), is_python_module=False, build_directory=".")
"""


def check_tools(library: recipe.Recipe, targets: tuple[str, ...]) -> None:
    toolchain.find_cxx()
    if library is recipe.CUDA:
        toolchain.find_toolkit(architectures.numbers(targets))


def compile_library(
    library: recipe.Recipe,
    targets: tuple[str, ...],
    folder: Path,
    torch_folder: Path = recipe.TORCH,
) -> Path:
    """For a wheel, `torch_folder` holds another release of torch, which need not be importable."""
    shutil.copytree(recipe.SOURCES, folder / "csrc")
    # Beyond one job a core, compilers only crowd each other out of memory.
    cores = len(os.sched_getaffinity(0))
    jobs = int(given) if (given := os.environ.get("MAX_JOBS", "")).isdigit() else cores
    if library is recipe.CUDA:
        return _with_nvcc(targets, folder, jobs or cores)
    return _with_cpp_extension(library, folder, torch_folder, cores, jobs)


def _with_nvcc(targets: tuple[str, ...], folder: Path, jobs: int) -> Path:
    """The runtime is linked in, so that the library needs only the GPU's driver."""
    toolkit = toolchain.find_toolkit(architectures.numbers(targets))
    flags = [*recipe.NVCC_FLAGS, recipe.abi_flag(), *architectures.nvcc_flags(targets)]
    nvcc = [*toolkit.stage(folder), *flags]
    sources = [p.relative_to(folder) for p in recipe.matching(folder / "csrc", recipe.CUDA.files)]
    objects = [path.with_suffix(".o") for path in sources]
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda s, o: _run([*nvcc, "-c", s, "-o", o], folder), sources, objects))
    libraries = [toolkit.find(*toolchain.STATIC_RUNTIME), "-ldl", "-lrt", "-pthread"]
    link = [toolchain.find_cxx(), "-shared", *recipe.LINK_FLAGS, *objects, *libraries]
    _run([*link, "-o", "cuda.so"], folder)
    return folder / "cuda.so"


def _with_cpp_extension(
    library: recipe.Recipe, folder: Path, torch_folder: Path, cores: int, jobs: int
) -> Path:
    # The environment that holds ninja may not be activated, or even be this interpreter's own.
    packages = metadata.distributions(name="ninja")  # There is none if apt or conda supplied it.
    ninja = [file.locate() for p in packages for file in p.files or () if file.name == "ninja"]
    environment = os.environ | {
        "PATH": os.pathsep.join([*map(os.path.dirname, ninja), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "MAX_JOBS": str(jobs),
    }
    if shutil.which("ninja", path=environment["PATH"]) is None:
        raise toolchain.BuildError("ninja was not found. Run: pip install ninja")
    (folder / "torch_lib").symlink_to(torch_folder / "lib")
    if not re.fullmatch(r"[\w./+-]*", cxx := os.environ.get("CXX", "")):
        # The folder is linked, since a compiler such as ccache goes by the name of its file.
        (folder / "cxx").symlink_to(Path(toolchain.find_cxx()).absolute().parent)
        environment["CXX"] = f"/proc/self/cwd/cxx/{Path(cxx).name}"
    sources = _join_units(library, folder, cores)
    arguments = {
        "name": f"torchmask_{library.name}",
        "sources": [f"/proc/self/cwd/{path.relative_to(folder)}" for path in sources],
        "extra_cflags": [*recipe.CXX_FLAGS, recipe.abi_flag()],
        "extra_ldflags": recipe.LINK_FLAGS,
    }
    _run([sys.executable, "-c", _WORKER, json.dumps(arguments), torch_folder], folder, environment)
    return folder / f"{arguments['name']}.so"


def _join_units(library: recipe.Recipe, folder: Path, cores: int) -> list[Path]:
    """The files to compile. The sources are in the folder already."""
    units = []
    for k in range(min(cores, len(library.units))):
        patterns = tuple(f"{unit}/*.cpp" for unit in library.units[k::cores])
        members = recipe.matching(folder / "csrc", patterns)
        path = folder / f"ops_{k}.cpp"
        path.write_text("".join(f'#include "{m.relative_to(folder)}"\n' for m in members))
        units.append(path)
    return units + recipe.matching(folder / "csrc", library.files)


def _run(command: list[Any], folder: Path, environment: dict[str, str] | None = None) -> None:
    process = toolchain.run(command, cwd=folder, env=environment)
    if process.returncode == 0:
        return
    with tempfile.NamedTemporaryFile("w", prefix="torchmask-", suffix=".log", delete=False) as log:
        log.write(process.stdout)
    summary = "\n".join(f"  {line}" for line in toolchain.errors_in(process.stdout))
    raise toolchain.BuildError(
        f"the compiler failed:\n{summary}\nIf it is too old for this torch, or too new for nvcc, "
        f"set CXX (and CC, for nvcc) to another. The whole log is {log.name}"
    )
