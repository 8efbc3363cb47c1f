"""Inputs, references and measures that the tests share."""

import contextlib
import gc
import math
import os
import re
import subprocess
import sys
import time
import venv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchmask

ROOT = Path(__file__).resolve().parents[1]

needs_geometric = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="importing torch-geometric needs TorchScript"
)

REALS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ONE_OF_EACH_SIZE = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
ALL_DTYPES = [
    *REALS,
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
]

# On both sides of a vector, a word, a tile and a group of tiles.
BOUNDARY_SIZES = [
    1,
    7,
    8,
    9,
    31,
    33,
    63,
    64,
    65,
    255,
    257,
    1023,
    1024,
    1025,
    4097,
    32768,
    32769,
    70001,
]


def random(shape, dtype=torch.float32, device="cpu"):
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, dtype=wide).to(dtype).to(device)
    return torch.randint(0, 2 if dtype == torch.bool else 127, shape).to(dtype).to(device)


def leaf(*shape, device, dtype=torch.float64):
    return random(shape, dtype, device).requires_grad_()


def random_mask(shape, density=0.5, device="cpu"):
    return (torch.rand(shape) < density).to(device)


def bits(text, device="cpu"):
    return torch.tensor([c in "T1" for c in text], device=device)


def _misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _permuted(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def _every_other(x):
    return x.new_empty(*x.shape, 2)[..., 0].copy_(x)


def _padded_rows(x):
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 3)[..., 2:-1].copy_(x) if x.dim() else x.clone()


# The same values, laid out in memory in another way.
LAYOUTS = {
    "contiguous": torch.clone,
    "misaligned": _misaligned,
    "permuted": _permuted,
    "every_other": _every_other,
    "padded_rows": _padded_rows,
}


def on_host(x):
    """A copy. torch's own `copy_` from a GPU loses the sign of a strided view that is negated."""
    return x.detach().resolve_conj().resolve_neg().to("cpu", copy=True)


def raw(x):
    return torch.empty(x.shape, dtype=x.dtype).copy_(on_host(x)).flatten().view(torch.uint8)


def assert_same(actual, expected):
    """The same dtype, shape and bits."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.numel() and not torch.equal(raw(actual), raw(expected)):
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
        raise AssertionError("equal values, but different bits")


def assert_same_strides(actual, expected):
    for size, own, other in zip(actual.shape, actual.stride(), expected.stride(), strict=True):
        assert size <= 1 or own == other, (actual.stride(), expected.stride())


def assert_near(actual, exact, dtype):
    """To within a few roundings, in `dtype`, of the largest element."""
    tolerance = dict(zip(REALS, [2e-3, 1.5e-2, 3e-6, 1e-13], strict=True))[dtype]
    assert actual.shape == exact.shape
    if exact.numel():
        assert (actual.double() - exact).abs().max() <= tolerance * exact.abs().max()


def check_derivatives(function, *inputs):
    """Against finite differences: first and second order, in reverse and forward mode."""
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, nondet_tol=1e-12)


def saved_bytes(function, *besides):
    """What autograd keeps of a call, other than the storages of these tensors."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = function()
    assert result.requires_grad
    for tensor in besides:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storages.values())


def rng_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


@contextlib.contextmanager
def deterministic():
    """Also fills fresh tensors with NaN or their greatest value, which shows unwritten outputs."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_python(code, *args, python=sys.executable, cwd=ROOT, **environment):
    command = [python, "-c", code, *map(str, args)]
    environment = {k: str(v) for k, v in (os.environ | environment).items() if v is not None}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def run_in_processes(function, count, *args):
    """Each gets its index and then `args`. They are forked from a server that has done the slow
    imports, except on a machine with a GPU, since CUDA does not survive a fork."""
    slow_imports = ["torch.distributed.fsdp", "peft", "transformers.trainer", "trl.trainer.utils"]
    torch.multiprocessing.set_forkserver_preload(slow_imports)
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    torch.multiprocessing.start_processes(function, args, count, start_method=method)


def make_venv(folder):
    """A new environment that also sees this one's packages. Returns its Python."""
    venv.create(folder)
    (site_packages,) = folder.glob("lib/*/site-packages")
    outer = (entry for entry in sys.path if entry.endswith("-packages"))
    (site_packages / "outer.pth").write_text("\n".join(outer))
    return folder / "bin" / "python"


def _philox(blocks, page, seed):
    low = np.uint64(0xFFFFFFFF)
    x = [blocks & low, blocks >> np.uint64(32), np.full_like(blocks, page), np.zeros_like(blocks)]
    keys = [seed % 2**32, seed % 2**64 >> 32]
    for _ in range(10):
        p0, p1 = x[0] * np.uint64(0xD2511F53), x[2] * np.uint64(0xCD9E8D57)
        x = [
            p1 >> np.uint64(32) ^ x[1] ^ np.uint64(keys[0]),
            p1 & low,
            p0 >> np.uint64(32) ^ x[3] ^ np.uint64(keys[1]),
            p0 & low,
        ]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return np.stack(x)


def reference_draws(seed, first, count):
    """The stream as docs/randomness.md defines it, written apart from the kernels."""
    blocks, lanes = np.divmod(np.arange(first, first + count, dtype=np.uint64), np.uint64(8))

    def half(page):
        words = _philox(blocks, page, seed)[lanes // np.uint64(2), np.arange(count)]
        return words >> lanes % np.uint64(2) * np.uint64(16) & np.uint64(0xFFFF)

    return (half(0) << np.uint64(16) | half(1)).astype(np.int64)


def reference_mask(shape, p, seed, shared_dims=()):
    shared = {d % len(shape) for d in shared_dims}
    compact = [1 if d in shared else size for d, size in enumerate(shape)]
    keep = reference_draws(seed, 0, math.prod(compact)) >= math.floor(p * 2**32)
    return torch.from_numpy(keep).reshape(compact).expand(shape)


def reference_dropout(x, p, seed, shared_dims=()):
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = torch.tensor(1 / (1 - p) if p < 1 else 0, dtype=wide)
    factor = reference_mask(x.shape, p, seed, shared_dims) * scale
    return (x.to(wide) * factor.to(x.device)).to(x.dtype)


@contextlib.contextmanager
def operators_called():
    """Yields a dict of the primitives that run, with the arguments of their first calls."""
    calls = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "torchmask":
                calls.setdefault(func, args)
            return func(*args, **kwargs or {})

    with Watch():
        yield calls


@contextlib.contextmanager
def calls_reported():
    """Yields a dict that gets, at the end, the calls that each line of the report has gained."""

    def read():
        lines = re.findall(r"torchmask: (\w+) ([\d,]+) calls? (.*)", torchmask.report())
        return Counter({f"{verb} calls {rest}": int(n.replace(",", "")) for verb, n, rest in lines})

    gained, before = {}, read()
    yield gained
    gained.update(read() - before)


def assert_steady(step, device, warm_up=2):
    """After its warm-up, more steps leave no more tensors, and no more of the device's memory."""
    from bench.measure import peak_and_kept

    def steps():
        gc.collect()
        step(), step()
        gc.collect()

    def tensors():
        # A GPU's autograd thread needs the GIL to let go of a backward pass that has returned.
        time.sleep(0.1 if device == "cuda" else 0)
        return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())

    gc.freeze()  # Each collection would otherwise visit all that the imports have made.
    try:
        for _ in range(warm_up):
            step()
        gc.collect()
        before, once = tensors(), peak_and_kept(steps, device)[1]
        # The CPU's profiler misses the release of what is older than it, such as the last step's.
        twice = peak_and_kept(lambda: (steps(), steps()), device)[1]
        assert (tensors() - before, twice) == (0, once if device == "cpu" else 0)
    finally:
        gc.unfreeze()
