"""Compiles one library in a folder that no other build uses."""

import json
import os
import re
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from torchmask._build import architectures, recipe, toolchain

# cpp_extension reads its settings from the environment and from globals, and will not build one
# name twice, so it gets a process of its own. It does not quote every path that it gives ninja,
# the linker and nvcc, so those are reached through the build folder, which is the working one. It
# must not load what it built, since that folder may be mounted noexec.
_WORKER = """
import json, sys
from torch.utils import cpp_extension
cpp_extension.TORCH_LIB_PATH = "torch_lib"
cpp_extension._import_module_from_library = lambda *arguments: None
cpp_extension.load(**json.loads(sys.argv[1]), is_python_module=False, build_directory=".")
"""


def check_tools(library: recipe.Recipe, targets: tuple[str, ...]) -> None:
    toolchain.find_cxx()
    if library is recipe.CUDA:
        toolchain.find_toolkit(architectures.numbers(targets))


def compile_library(library: recipe.Recipe, targets: tuple[str, ...], folder: Path) -> Path:
    # The environment that holds ninja may not be activated, or even be this interpreter's own.
    packages = metadata.distributions(name="ninja")  # There is none if apt or conda supplied it.
    ninja = [file.locate() for p in packages for file in p.files or () if file.name == "ninja"]
    environment = os.environ | {
        "PATH": os.pathsep.join([*map(os.path.dirname, ninja), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    if shutil.which("ninja", path=environment["PATH"]) is None:
        raise toolchain.BuildError("ninja was not found. Run: pip install ninja")
    # Beyond one job a core, compilers only crowd each other out of memory.
    cores = len(os.sched_getaffinity(0))
    environment.setdefault("MAX_JOBS", str(cores))
    (folder / "torch_lib").symlink_to(Path(torch.__file__).parent / "lib")
    for variable in ("CXX", "CC"):
        # The folder is linked, since a compiler such as ccache goes by the name of its file.
        if not re.fullmatch(r"[\w./+-]*", os.environ.get(variable, "")) and os.path.isfile(
            os.environ[variable]
        ):
            program = Path(os.environ[variable]).absolute()
            (folder / variable).symlink_to(program.parent)
            environment[variable] = f"/proc/self/cwd/{variable}/{program.name}"
    arguments = {
        "name": f"torchmask_{library.name}",
        "sources": [
            f"/proc/self/cwd/{path.relative_to(folder)}"
            for path in _stage_sources(library, folder, cores)
        ],
        "extra_cflags": [*recipe.CXX_FLAGS, "-Icuda_runtime"],
        "extra_cuda_cflags": [
            *recipe.NVCC_FLAGS,
            "-Icuda_runtime",
            *architectures.nvcc_flags(targets),
        ],
        "extra_ldflags": [*recipe.LINK_FLAGS, "-L."],
    }
    if library is recipe.CUDA:
        toolkit = toolchain.find_toolkit(architectures.numbers(targets))
        environment["CUDA_HOME"] = toolkit.stage(folder)

    command = [sys.executable, "-c", _WORKER, json.dumps(arguments)]
    worker = toolchain.run(command, cwd=folder, env=environment)
    if worker.returncode != 0:
        raise _failure(worker.stdout)
    return folder / f"{arguments['name']}.so"


def _stage_sources(library: recipe.Recipe, folder: Path, cores: int) -> list[Path]:
    sources = Path(shutil.copytree(recipe.SOURCES, folder / "csrc"))
    units = []
    for k in range(min(cores, len(library.units))):
        members = recipe.matching(
            sources, tuple(f"{unit}/*.cpp" for unit in library.units[k::cores])
        )
        path = folder / f"ops_{k}.cpp"
        path.write_text("".join(f'#include "{m.relative_to(folder)}"\n' for m in members))
        units.append(path)
    return units + recipe.matching(sources, library.files)


def _failure(output: str) -> toolchain.BuildError:
    with tempfile.NamedTemporaryFile("w", prefix="torchmask-", suffix=".log", delete=False) as log:
        log.write(output)
    summary = "\n".join(f"  {line}" for line in toolchain.errors_in(output))
    return toolchain.BuildError(
        f"the compiler failed:\n{summary}\nIf it is too old for this torch, or too new for nvcc, "
        f"set CXX (and CC, for nvcc) to another. The whole log is {log.name}"
    )
