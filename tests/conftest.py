import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchmask

pytest.register_assert_rewrite("support")
# No test may fail because its machine is busy.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")
# Inductor would probe each instruction set in a subprocess, which takes minutes on a busy host.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# The processes that tests launch get startup/sitecustomize.py from here. Those whose path is made
# from `sys.path` get it from `pythonpath` in pyproject.toml.
_paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ["PYTHONPATH"] = os.pathsep.join(_paths)
# Importing torch-geometric needs TorchScript, which the latest torch lacks.
collect_ignore = [] if hasattr(torch.jit, "script") else ["integrations/test_graph_layers.py"]


def pytest_addoption(parser):
    parser.addoption("--wheel", help="a wheel of `make wheel`, for tests/install/test_wheel.py")


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that need a GPU or a wheel, where there is none."""
    at_hand = {"cuda": torch.cuda.is_available(), "wheel": config.getoption("wheel")}
    missing = [name for name, is_there in at_hand.items() if not is_there]
    items[:] = [item for item in items if not any(map(item.get_closest_marker, missing))]


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk every test and every imported library.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def simd():
    """The instruction sets of this processor. Using one lasts until the test ends."""
    torchmask.load_ops()
    names = torch.ops.torchmask._supported_simd()
    yield names
    torch.ops.torchmask._use_simd(names[-1])


@pytest.fixture
def accelerator():
    """In bfloat16 on the CPU. accelerate keeps those settings for the whole process."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def any_size():
    """Lifts the sizes below which routes and `patch` leave a call as it is."""
    torchmask.load_ops()
    torch.ops.torchmask._ignore_thresholds(True)
    yield
    torch.ops.torchmask._ignore_thresholds(False)
