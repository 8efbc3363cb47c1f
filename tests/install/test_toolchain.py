"""Finding compilers, choosing GPU architectures, and the command line."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import run_python
from torch.utils import cpp_extension

from torchmask._build import architectures, cache, compiler, recipe, toolchain

PIP_COMMAND = 'pip install "cuda-toolkit[cccl,crt,nvcc,nvvm]==13.0.*"'


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    cache.folder().mkdir()


@pytest.fixture
def cuda_13(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def only_fake_toolkits(cuda_13, tmp_path, monkeypatch):
    """Hides this machine's toolkits. An nvcc in `system` is on PATH, and `site` is on sys.path."""
    monkeypatch.setenv("PATH", str(tmp_path / "system" / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(toolchain, "_DEFAULT_HOME", tmp_path / "default")


def make_toolkit(home, version, architectures="sm_75 sm_90", error=None):
    for folder in ("bin", "include", "lib"):
        (home / folder).mkdir(parents=True)
    (home / "lib" / "libcudart_static.a").touch()
    (home / "include" / "cuda_runtime.h").touch()
    (home / "bin" / "nvcc").write_text(f"""#!/bin/sh
case "$1" in
--version) echo 'release {version}, V{version}.1';;
--list-gpu-code) echo {architectures};;
*) {f"echo '{error}' >&2; exit 1" if error else ":"};;
esac
""")
    (home / "bin" / "nvcc").chmod(0o755)
    return home


def make_pypi_toolkit(site, versions, error=None):
    parts = ("nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-runtime", "nvidia-nvvm")
    for name, version in (dict.fromkeys(parts, "13.0.88") | versions).items():
        if version:
            info = site / f"{name.replace('-', '_')}-{version}.dist-info"
            info.mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return make_toolkit(site / "nvidia" / "cu13", "13.0", error=error)


def refusal(*architectures):
    with pytest.raises(toolchain.BuildError) as caught:
        toolchain.find_toolkit(architectures)
    return str(caught.value)


@pytest.mark.parametrize("cxx", ["missing++", "env c++", "it's", ""])
def test_a_cxx_that_names_no_program(monkeypatch, cxx):
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(RuntimeError, match=re.escape(f"{cxx!r} was not found. Install g++")):
        toolchain.find_cxx()


def test_a_cxx_whose_path_has_a_space(tmp_path, monkeypatch):
    cxx = tmp_path / "my c++"
    cxx.touch(mode=0o755)
    monkeypatch.setenv("CXX", str(cxx))
    assert toolchain.find_cxx() == str(cxx)


def test_a_missing_nvcc(cuda_13, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "no usable nvcc" in refusal()
    assert refusal().endswith(PIP_COMMAND)


@pytest.mark.parametrize(
    ("release", "nvcc"), [("13.0", "11.8"), ("13.0", "12.4"), ("12.8", "13.0")]
)
def test_an_nvcc_that_is_too_old_or_later_than_torchs(
    cuda_13, tmp_path, monkeypatch, release, nvcc
):
    monkeypatch.setattr(torch.version, "cuda", release)
    monkeypatch.setenv("CUDA_HOME", str(make_toolkit(tmp_path / "other", nvcc)))
    assert re.search(rf"need nvcc 12\.6 to {release[:2]}\.x, but .* is {nvcc}", refusal())


@pytest.mark.parametrize("release", ["13.0", None])
def test_an_earlier_nvcc_serves_any_torch(cuda_13, tmp_path, monkeypatch, release):
    monkeypatch.setattr(torch.version, "cuda", release)
    monkeypatch.setenv("CUDA_HOME", str(make_toolkit(tmp_path / "earlier", "12.8")))
    assert toolchain.find_toolkit().version == "12.8"
    (tmp_path / "earlier" / "lib" / "libcudart_static.a").unlink()
    assert "has no libcudart_static.a" in refusal()


def test_the_cuda_library_outlives_an_upgrade_of_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    before = cache.path_of(recipe.CUDA)
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    monkeypatch.setattr(torch.version, "git_version", "another")
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    assert cache.path_of(recipe.CUDA) == before
    # That machine's driver may not run a library that nvcc 13 built.
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert cache.path_of(recipe.CUDA) != before


def test_nvcc_from_pypi_is_found(cuda_13, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    home = make_toolkit(tmp_path / "nvidia" / "cu13", "13.2")
    assert (toolchain.find_toolkit().home, toolchain.find_toolkit().version) == (home, "13.2")


def test_nvcc_from_pypi_finds_the_runtime_in_torchs_environment(cuda_13, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path / "inner"), str(tmp_path / "outer")])
    inner, outer = (make_toolkit(Path(entry, "nvidia", "cu13"), "13.0") for entry in sys.path)
    (inner / "include" / "cuda_runtime.h").unlink()
    (outer / "bin" / "nvcc").unlink()
    toolkit = toolchain.find_toolkit()
    assert (toolkit.home, toolkit.find("include/cuda_runtime.h").parents[1]) == (inner, outer)


@pytest.mark.parametrize(
    ("part", "version"),
    [("nvidia-cuda-crt", "13.4.92"), ("nvidia-nvvm", "13.4.92"), ("nvidia-cuda-cccl", None)],
)
def test_packages_that_break_nvcc_are_named(only_fake_toolkits, tmp_path, part, version):
    make_pypi_toolkit(tmp_path / "site", {part: version}, error="error: obscure")
    assert f"is 13.0, and does not work with {part} {version or 'missing'}. " in refusal()
    assert refusal().endswith(PIP_COMMAND)


def test_a_broken_toolkit_gives_way_to_one_that_works(only_fake_toolkits, tmp_path):
    make_pypi_toolkit(tmp_path / "site", {"nvidia-cuda-crt": "13.4.92"}, error="error: obscure")
    working = make_toolkit(tmp_path / "system", "13.1")
    assert toolchain.find_toolkit().home == working


def test_mixed_packages_that_work_are_used(only_fake_toolkits, tmp_path):
    home = make_pypi_toolkit(tmp_path / "site", {"nvidia-cuda-crt": "13.1.80"})
    assert toolchain.find_toolkit().home == home


def test_each_toolkit_that_was_tried_is_in_the_message(only_fake_toolkits, tmp_path):
    pypi = make_pypi_toolkit(tmp_path / "site", {}, error="#error unsupported GNU version")
    system = make_toolkit(tmp_path / "system", "12.4")
    assert f"{pypi} cannot compile a small kernel (#error unsupported GNU version)" in refusal()
    assert f"{system} is 12.4" in refusal()


@pytest.mark.slow
def test_a_real_nvcc_builds_a_library_from_an_awkward_path(tmp_path, monkeypatch):
    try:
        installed = toolchain.find_toolkit()
    except toolchain.BuildError as error:
        pytest.skip(str(error))
    site = tmp_path / "with spaces & $igns"
    home = site / "nvidia" / f"cu{installed.version.split('.')[0]}"
    home.parent.mkdir(parents=True)
    home.symlink_to(installed.home)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("CUDA_HOME", str(home))
    assert toolchain.find_toolkit([75, 90]).home == home
    (site / "csrc/kernels/cuda").mkdir(parents=True)
    (site / "csrc/kernels/cuda/a.cu").write_text(
        'extern "C" [[gnu::visibility("default")]] int version() {'
        "  int v = 0; cudaRuntimeGetVersion(&v); return v; }"
    )
    monkeypatch.setattr(recipe, "SOURCES", site / "csrc")
    assert cache.load(recipe.CUDA, ("sm_75",)).version() // 1000 == int(installed.version[:2])
    monkeypatch.setenv("CC", str(tmp_path / "missing-cc"))
    assert re.search(r"cannot compile a small kernel .* set CC|does not work with", refusal())


@pytest.mark.parametrize("release", ["12.6", "12.8"])
def test_cuda_12_is_sent_to_conda_forge(only_fake_toolkits, tmp_path, monkeypatch, release):
    monkeypatch.setattr(torch.version, "cuda", release)
    assert refusal().endswith(f"conda install -c conda-forge cuda-nvcc={release}")
    assert "pip" not in refusal()
    # conda keeps the headers apart from nvcc.
    home = make_toolkit(tmp_path / "system", release)
    (home / "targets" / "x86_64-linux").mkdir(parents=True)
    (home / "include").rename(home / "targets" / "x86_64-linux" / "include")
    assert toolchain.find_toolkit().home == home


@pytest.mark.parametrize("release", ["12.6", "12.8"])
def test_an_nvcc_older_than_the_gpu(only_fake_toolkits, tmp_path, monkeypatch, release):
    monkeypatch.setattr(torch.version, "cuda", release)
    make_toolkit(tmp_path / "system", "12.6")
    assert "12.8 or later for sm_120" in refusal(90, 120)
    assert "is 12.6, which cannot compile for sm_120" in refusal(90, 120)
    assert refusal(90, 120).endswith("cuda-nvcc=12.8")
    later = make_toolkit(tmp_path / "default", "12.8", "sm_90 sm_120")
    assert toolchain.find_toolkit([90, 120]).home == later


def test_a_build_checks_nvcc_against_its_targets(cuda_13, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setenv("CUDA_HOME", str(make_toolkit(tmp_path / "old", "12.6")))
    with (
        pytest.raises(toolchain.BuildError, match=r"12\.8 or later for sm_120"),
        cache.provide(recipe.CUDA, ("compute_120", "sm_120a")),
    ):
        pass


def test_a_gpu_that_no_nvcc_of_torchs_version_knows(only_fake_toolkits, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "sm_110 needs nvcc 13.0 or later, but torch is built for CUDA 12.8" in refusal(110, 120)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_cuda_tensor_without_nvcc_is_an_error(tmp_path, monkeypatch):
    name = cache.path_of(recipe.CPU).name
    monkeypatch.undo()
    with cache.provide(recipe.CPU) as built:
        (tmp_path / "torchmask" / name).symlink_to(built)
    code = "import torch, torchmask; torchmask.dropout(torch.ones(4).cuda())"
    process = run_python(code, TORCH_EXTENSIONS_DIR=tmp_path, CUDA_HOME=tmp_path)
    assert f"CUDA_HOME is {tmp_path}, which has no usable nvcc" in process.stderr


@pytest.fixture
def show_gpus(cuda_13, tmp_path, monkeypatch):
    """Makes torch see GPUs of these capabilities, and returns the targets chosen for them."""
    monkeypatch.setenv("CUDA_HOME", str(make_toolkit(tmp_path / "toolkit", "13.0")))
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120"])

    def show(*gpus):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: divmod(gpus[i], 10))
        return cache.cuda_targets_for(architectures.of_visible_gpus())

    return show


def put_in_cache(*targets):
    cache.path_of(recipe.CUDA, targets).touch()
    return targets


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [([86], ("sm_80", "sm_90")), ([80, 90], ("sm_80", "sm_90")), ([103], ("sm_100",))],
)
def test_the_nearest_cached_machine_code_is_reused(show_gpus, gpus, expected):
    for targets in [("sm_80", "sm_90"), ("compute_75",), ("compute_86",), ("sm_100",)]:
        put_in_cache(*targets)
    assert show_gpus(*gpus) == expected


def test_the_wheels_library_comes_before_the_cache_if_it_has_machine_code(
    show_gpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(recipe, "SHIPPED", tmp_path)
    shipped = tmp_path / f"cuda-{recipe.CUDA.portable_key()}-compute_80-sm_80.so"
    shipped.write_bytes(cache._checksum(b""))
    cached = put_in_cache("sm_86", "sm_90")
    assert cache.find(recipe.CUDA, show_gpus(86)) == shipped
    assert show_gpus(90) == cached
    shipped.write_bytes(b"damaged")
    assert show_gpus(86) == cached


def test_another_gpus_ptx_does_not_prevent_a_native_build(show_gpus):
    t4 = put_in_cache(*show_gpus(75))
    assert set(t4) == {"compute_75", "sm_75"}
    assert set(show_gpus(90)) == {"compute_90", "sm_90"}
    assert set(show_gpus(75, 90)) == {"compute_90", "sm_75", "sm_90"}
    assert show_gpus(75) == t4


def test_cached_ptx_serves_with_a_warning_where_nothing_can_be_built(show_gpus, monkeypatch):
    t4 = put_in_cache("compute_75", "sm_75")
    monkeypatch.setenv("CUDA_HOME", "missing")
    with pytest.warns(UserWarning, match="PTX of its library for compute_75.*no usable nvcc"):
        assert show_gpus(90) == t4


@pytest.mark.filterwarnings("error:torchmask")
@pytest.mark.parametrize(("arch_list", "gpu"), [("7.5+PTX", 90), ("12.0+PTX", 130), ("", 130)])
def test_cached_ptx_serves_if_a_build_would_be_no_better(show_gpus, monkeypatch, arch_list, gpu):
    cached = put_in_cache("compute_120", "compute_75", "sm_120", "sm_75")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    monkeypatch.setenv("CUDA_HOME", "missing")
    assert show_gpus(gpu) == cached


@pytest.mark.parametrize("gpus", [(61, 90), (90, 70), (70, 120)])
def test_a_gpu_that_is_too_old_does_not_stop_a_good_one(show_gpus, gpus):
    assert architectures.machine_code(show_gpus(*gpus)) == [f"sm_{max(gpus)}"]
    cached = put_in_cache("sm_120", "sm_90")
    assert show_gpus(*gpus) == cached


def test_gpus_that_are_all_too_old(show_gpus):
    put_in_cache("sm_90")
    with pytest.raises(RuntimeError, match=r"7\.5 or later is needed, not 6\.1 7\.0"):
        show_gpus(70, 61)


def test_an_arch_list_that_torch_cannot_read(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_90")
    with pytest.raises(toolchain.BuildError, match=r"sm_90.*Set TORCH_CUDA_ARCH_LIST"):
        architectures.to_build()


def test_the_arch_list_is_honoured(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0 8.0;9.0+PTX")
    assert set(architectures.to_build()) == {"sm_80", "sm_90", "compute_90"}
    with pytest.raises(RuntimeError, match=r"to cover 7\.5"):
        cache.cuda_targets_for({75})


@pytest.mark.slow
def test_the_operators_compile_as_one_file_as_they_do_on_one_core(tmp_path):
    (tmp_path / "csrc").symlink_to(recipe.SOURCES)
    unit = compiler._join_units(recipe.CPU, tmp_path, cores=1)[0]
    headers = (f"-isystem{path}" for path in cpp_extension.include_paths())
    process = toolchain.run(
        [
            toolchain.find_cxx(),
            "-std=c++20",
            "-fsyntax-only",
            recipe.abi_flag(),
            *headers,
            str(unit),
        ]
    )
    assert process.returncode == 0, process.stdout


def command(*args, **environment):
    code = "import runpy; runpy.run_module('torchmask', run_name='__main__')"
    return run_python(code, *args, python=sys.executable, **environment)


@pytest.mark.slow
def test_info_build_and_clean():
    own, stale = cache.path_of(recipe.CPU), cache.folder() / f"cuda-{'0' * 20}-sm_90.so"
    foreign = [cache.folder() / "notes.so", cache.folder().parent / own.name]
    for path in (own, stale, *foreign):
        path.write_bytes(cache._checksum(b""))  # An empty library, but a whole one.
    info = command("info", CXX="missing").stdout
    assert f"{own.name}, 0.0 MiB, current" in info
    assert f"{stale.name}, 0.0 MiB, for another" in info
    assert "'missing' was not found" in info
    assert command("build", "--only", "cpu").stdout == f"{own}\n"

    assert command("clean").stdout.startswith("Removed 2 files")
    assert [path for path in (own, stale, *foreign) if path.exists()] == foreign
    failed = command("build", CXX="missing")
    assert failed.returncode == 1
    assert len(failed.stderr.splitlines()) == 1


def test_machine_code_runs_where_torch_says_that_it_does():
    gpus = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121]
    runs = {
        code: [gpu for gpu in gpus if architectures.cover([f"sm_{code}"], {gpu})] for code in gpus
    }
    assert [runs[code] for code in (80, 86, 87, 89)] == [[80, 86, 89], [86, 89], [87], [89]]
    if table := getattr(torch.cuda, "DEVICE_REQUIREMENT", None):
        assert runs == {code: [gpu for gpu in gpus if gpu in table[code]] for code in gpus}
