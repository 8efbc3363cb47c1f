import os

import pytest
import torch

import torchmask

pytest.register_assert_rewrite("support")
# Inductor would probe each instruction set in a subprocess, which takes minutes on a busy host.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# Importing torch-geometric needs TorchScript, which the latest torch lacks.
collect_ignore = [] if hasattr(torch.jit, "script") else ["integrations/test_graph_layers.py"]


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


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
