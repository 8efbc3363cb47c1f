"""What torchmask says on the platforms that it does not support. Each is imitated on Linux."""

import pytest
import torch
from support import run_python

from torchmask._build import architectures, cache, recipe, toolchain

OTHER_SYSTEM = """
import os, platform, runpy, sys, torch
system = sys.argv.pop(1)
platform.system = lambda: system
del os.sched_getaffinity
if system == "Windows":
    sys.modules["fcntl"] = None
    del os.register_at_fork
import torchmask
print("imported")
"""

ROCM = """
import runpy, torch
torch.version.hip, torch.version.cuda = "7.0", None
torch.cuda.is_available = lambda: True
"""

COMMAND = "runpy.run_module('torchmask', run_name='__main__')"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    cache.folder().mkdir()


@pytest.mark.slow
@pytest.mark.parametrize(("system", "name"), [("Windows", "Windows"), ("Darwin", "macOS")])
def test_another_system_can_import_and_is_told_the_limit(system, name):
    message = f"torchmask cannot build its kernels: only Linux is supported, not {name}.\n"
    call = run_python(OTHER_SYSTEM + "torchmask.dropout(torch.ones(4))", system)
    assert call.stdout == "imported\n", call.stderr
    assert call.stderr.endswith(message)
    build = run_python(OTHER_SYSTEM + COMMAND, system, "build", "--only", "cuda")
    assert (build.returncode, build.stderr) == (1, message)


@pytest.mark.parametrize("arch_list", ["", "9.0"])
def test_an_amd_gpu_is_told_the_limit(monkeypatch, arch_list):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx942"])
    cache.path_of(recipe.CUDA, ("sm_90",)).touch()  # By the numbers, this would serve that GPU.
    with pytest.raises(toolchain.BuildError, match=r"only NVIDIA's GPUs .* built for ROCm\.$"):
        cache.cuda_targets_for(architectures.of_visible_gpus())


@pytest.mark.slow
def test_on_rocm_the_build_command_serves_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    library = cache.path_of(recipe.CPU)
    library.write_bytes(cache._checksum(b""))  # An empty library, but a whole one.
    default = run_python(ROCM + COMMAND, "build")
    assert (default.returncode, default.stdout) == (0, f"{library}\n"), default.stderr
    cuda = run_python(ROCM + COMMAND, "build", "--only", "cuda")
    assert cuda.returncode == 1
    assert cuda.stderr.endswith("this torch is built for ROCm.\n")
