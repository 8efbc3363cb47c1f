"""The first call of a process."""

import pytest
from support import run_python

import torchmask as tm

pytestmark = pytest.mark.slow


def test_a_worker_that_is_forked_while_another_thread_loads():
    tm.load_ops()
    code = """
import threading, time, torch, torchmask as tm
from torchmask._build import cache

loading, load = threading.Event(), cache.load
def slowly(library):
    loading.set()
    time.sleep(1)
    return load(library)
cache.load = slowly

threading.Thread(target=tm.load_ops).start()
assert loading.wait(60)
batches = torch.utils.data.DataLoader(
    [torch.tensor([0, 5])], None, collate_fn=tm.nonzero, num_workers=1, timeout=60,
    multiprocessing_context="fork",
)
print(next(iter(batches)).item())
"""
    process = run_python(code)
    assert process.stdout == "1\n", process.stderr


def test_eager_use_needs_none_of_the_compilers_private_names():
    code = """
import sys, torch
for name in ("torch._C._dynamo", "torch._C._dynamo.eval_frame"):
    sys.modules[name] = None
del torch._C._dynamo, torch._C._TorchDispatchModeKey
import torchmask as tm
print(tm.dropout(torch.ones(2), seed=42).tolist())
"""
    process = run_python(code)
    assert process.stdout == "[2.0, 2.0]\n", process.stderr
