"""The build cache, driven by real compilers over a one-function library."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support import ROOT, make_venv, run_python

from torchmask._build import cache, recipe

pytestmark = pytest.mark.slow

LOAD = """
import pathlib, sys
from torchmask._build import cache, recipe
recipe.SOURCES = pathlib.Path(sys.argv[1])
print(cache.load(recipe.Recipe("cpu", ("*.cpp",), (), ())).answer())
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    awkward = tmp_path / "with spaces & $igns"
    (awkward / "temporary").mkdir(parents=True)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(awkward / "cache"))
    return write_source(awkward / "sources", "42")


def write_source(folder, answer):
    folder.mkdir(exist_ok=True)
    (folder / "a.cpp").write_text(
        f'extern "C" [[gnu::visibility("default")]] int answer() {{ return {answer}; }}'
    )
    return folder


def start(sources, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", LOAD, sources],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_builds_once_and_again_when_a_source_changes(sources):
    cold = run_python(LOAD, sources, TMPDIR=sources.parent / "temporary")
    assert cold.stdout == "42\n", cold.stderr
    assert cold.stderr == f"torchmask: compiling its CPU library (cached in {cache.folder()})\n"
    warm = run_python(LOAD, sources, PATH="", CXX="missing")
    assert (warm.stdout, warm.stderr) == ("42\n", "")
    assert run_python(LOAD, write_source(sources, "43")).stdout == "43\n"


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "9.9.9"),
        (torch.version, "git_version", "another"),
        (recipe, "CXX_FLAGS", ["-O0"]),
        (recipe.platform, "machine", lambda: "riscv64"),
        (recipe.platform, "libc_ver", lambda: ("musl", "1")),
    ],
    ids=["torch", "torch build", "flags", "processor", "libc"],
)
def test_another_build_gets_another_file(monkeypatch, owner, name, value):
    before = cache.path_of(recipe.CPU)
    monkeypatch.setattr(owner, name, value)
    assert cache.path_of(recipe.CPU) != before


def test_every_source_is_in_a_key():
    patterns = [
        pattern
        for library in (recipe.CPU, recipe.CUDA)
        for pattern in (*library.files, *library.headers, *(f"{unit}/*" for unit in library.units))
    ]
    everything = {path for path in recipe.SOURCES.rglob("*") if path.is_file()}
    assert set(recipe.matching(recipe.SOURCES, patterns)) == everything


def test_recovers_from_a_killed_build(sources, tmp_path):
    stalling, started = tmp_path / "c++", tmp_path / "started"
    stalling.write_text(
        f'#!/bin/sh\ncase "$*" in *a.cpp*) touch "{started}"; sleep 600;; esac\nexec c++ "$@"\n'
    )
    stalling.chmod(0o755)
    victim = start(sources, CXX=str(stalling), TMPDIR=str(tmp_path))
    while not started.exists():
        assert victim.poll() is None, victim.stderr.read()
        time.sleep(0.1)
    for process in (victim, *psutil.Process(victim.pid).children(recursive=True)):
        process.kill()
    assert victim.wait() == -signal.SIGKILL
    assert run_python(LOAD, sources).stdout == "42\n"


def test_a_damaged_library_is_built_again(sources):
    assert run_python(LOAD, sources).stdout == "42\n"
    (library,) = cache.folder().glob("*.so")
    whole = library.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"", bytes(64) + whole[64:]):
        library.write_bytes(damaged)
        process = run_python(LOAD, sources)
        assert (process.stdout, "compiling" in process.stderr) == ("42\n", True)


def test_a_user_with_no_home(sources):
    homeless = "import pwd; pwd.getpwuid = {}.__getitem__\n"
    process = run_python(homeless + LOAD, sources, HOME=None, XDG_CACHE_HOME=None)
    assert process.stdout == "42\n", process.stderr


def test_a_ninja_that_pip_did_not_install(sources, tmp_path):
    import ninja

    not_from_pip = "from importlib import metadata; metadata.distributions = lambda **_: []\n"
    (tmp_path / "ninja").symlink_to(os.path.join(ninja.BIN_DIR, "ninja"))
    process = run_python(not_from_pip + LOAD, sources, PATH=f"{tmp_path}:{os.defpath}")
    assert process.stdout == "42\n", process.stderr


def test_folders_that_are_mounted_noexec(sources, tmp_path):
    script = 'mount -t tmpfs -o noexec none "$TMPDIR" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    (tmp_path / "noexec").mkdir()
    environment = os.environ | dict.fromkeys(
        ["TMPDIR", "TORCH_EXTENSIONS_DIR"], str(tmp_path / "noexec")
    )
    run = functools.partial(
        subprocess.run, cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if run([*private, "true"]).returncode != 0:
        pytest.skip("this user cannot mount a folder")
    process = run([*private, sys.executable, "-c", LOAD, sources])
    assert process.stdout == "42\n", process.stderr


def test_eight_ranks_on_a_cold_cache(sources):
    outputs = [rank.communicate() for rank in [start(sources) for _ in range(8)]]
    assert [stdout for stdout, _ in outputs] == ["42\n"] * 8, outputs
    assert sum("compiling" in stderr for _, stderr in outputs) == 1


def test_a_venv_that_is_not_activated(sources, tmp_path):
    (tmp_path / "ninja").symlink_to("/bin/false")  # Hides any that the system has.
    path = os.pathsep.join([str(tmp_path), os.defpath])
    process = run_python(LOAD, sources, python=make_venv(tmp_path / "my venv"), PATH=path)
    assert process.stdout == "42\n", process.stderr


def test_a_failed_build_says_why_each_time(sources, tmp_path):
    retry = f"for _ in range(2):\n try: exec({LOAD!r})\n except RuntimeError as e: print(e)"
    process = run_python(retry, write_source(sources, "undeclared"), TMPDIR=tmp_path)
    assert process.stdout.count("was not declared") + process.stdout.count("undeclared id") == 2
    assert len(process.stdout.splitlines()) < 12
    assert not list(cache.folder().glob("*.so"))


def test_a_cache_that_cannot_be_written(sources):
    # Permissions do not stop root, but a file in the folder's place does.
    cache.folder().parent.write_text("")
    process = run_python(LOAD, sources)
    assert process.stdout == "42\n", process.stderr
    assert "not kept" in process.stderr


def test_a_cache_that_may_not_be_entered(sources):
    cache.folder().mkdir(parents=True)
    cache.folder().parent.chmod(0)
    # Permissions do not stop root until it gives up these two capabilities.
    limited = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    code = LOAD + "print(cache.files())"
    process = subprocess.run(
        [*limited, sys.executable, "-c", code, sources], cwd=ROOT, capture_output=True, text=True
    )
    cache.folder().parent.chmod(0o700)
    assert process.stdout == "42\n[]\n", process.stderr
    assert "not kept" in process.stderr


def test_a_compiler_with_a_space_in_its_path(sources):
    (sources.parent / "c++").symlink_to(shutil.which("c++"))
    process = run_python(LOAD, sources, CXX=sources.parent / "c++")
    assert process.stdout == "42\n", process.stderr


def test_a_warm_start_writes_nothing_and_needs_no_tools(device):
    code = """
import sys, torch
writes = []
sys.addaudithook(lambda event, args: event in ("subprocess.Popen", "os.mkdir", "fcntl.flock")
    and writes.append(args))
import torchmask
print(torchmask.nonzero(torch.ones(1, device=sys.argv[1])).item(), writes,
      [name for name in ("ninja", "torch.utils.cpp_extension") if name in sys.modules])
"""
    assert run_python(code, device).returncode == 0
    process = run_python(code, device, PATH="", CXX="missing", CUDA_HOME="missing")
    assert (process.stdout, process.stderr) == ("0 [] []\n", "")


def test_import_compiles_nothing(sources):
    assert run_python("import torchmask, torchmask.nn", CXX="missing").returncode == 0
    assert not cache.folder().parent.exists()
