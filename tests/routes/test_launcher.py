"""python -m torchmask run"""

import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

PROGRAM = """
import atexit, multiprocessing, os, pickle, sys
import torch, torchmask
import neighbour

class Sample:
    pass

def drop():
    torch.nn.functional.dropout(torch.ones(4))
    return torchmask.route_counts()["dropout"][0]

if __name__ == "__main__":
    atexit.register(lambda: print(pickle.loads(pickle.dumps(drop)) is drop))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert type(pool.apply_async(Sample).get(120)) is Sample
        print(sys.argv[1:], neighbour.NAME, os.path.isabs(__file__), drop(), pool.apply(drop))
    sys.exit(7)
"""


def run(*words, cwd):
    command = [sys.executable, "-m", "torchmask", "run", *words]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("as_module", [False, True])
def test_runs_a_program_as_python_would(tmp_path, as_module):
    folder = tmp_path / "a folder"
    folder.mkdir()
    (folder / "train.py").write_text(PROGRAM)
    (folder / "neighbour.py").write_text("NAME = 'found'")
    words = ["-h", "--", "-m", "two words; $HOME"]
    start = ["--dropout", *(["-m", "train"] if as_module else ["a folder/train.py"])]
    process = run(*start, *words, cwd=folder if as_module else tmp_path)
    assert (process.returncode, process.stdout) == (7, f"{words} found True 1 1\nTrue\n"), (
        process.stderr
    )
    assert process.stderr.splitlines()[-1].split() == ["dropout", "1", "0"]


def test_dropout_is_routed_only_on_request(tmp_path):
    (tmp_path / "drop.py").write_text("import torch; torch.dropout(torch.ones(4), 0.5, True)")
    assert run("drop.py", "--dropout", cwd=tmp_path).stderr.split()[-3:] == ["dropout", "0", "1"]


def test_runs_a_folder(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text("import sys; print(__name__, sys.argv)")
    assert run("app", "1", cwd=tmp_path).stdout == "__main__ ['app', '1']\n"


def test_failures(tmp_path):
    (tmp_path / "fails.py").write_text("raise KeyError('its own')")
    process = run("fails.py", cwd=tmp_path)
    assert process.returncode == 1
    assert process.stderr.endswith(
        "KeyError: 'its own'\ntorchmask: this process called no op with a route\n"
    )
    process = run("missing.py", cwd=tmp_path)
    assert process.returncode == 2
    assert "cannot open 'missing.py'" in process.stderr
    process = run("--drop", "fails.py", cwd=tmp_path)
    assert process.returncode == 2
    assert "unrecognized arguments: --drop" in process.stderr
