"""Models under Liger's kernels, and under flash-linear-attention's. Both need a GPU.

Each runs in a process of its own, since those packages change transformers' modules for good.
"""

import importlib.util

import pytest
from support import ROOT, run_python

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

START = f"""
import sys, warnings
sys.path[:0] = [{str(ROOT / "tests")!r}, {str(ROOT / "tests/integrations")!r}]
import torch, torchmask as tm
from packed_models import *
warnings.filterwarnings("error", "torchmask")
tm.load_ops()
torch.ops.torchmask._ignore_thresholds(True)
"""

LIGER = """
from liger_kernel.transformers import apply_liger_kernel_to_llama

stock, batch = model_named(LLAMA, "cuda"), padded_batch("prefixes", "cuda")
expected = loss_and_gradients(stock, **batch)[0]
if sys.argv[1] == "class":
    apply_liger_kernel_to_llama()
model = model_named(LLAMA, "cuda")
model.load_state_dict(stock.state_dict())
if sys.argv[1] == "instance":
    apply_liger_kernel_to_llama(model=model)
tm.patch(model, share_prefixes=True, skip_ignored_labels=True)
if sys.argv[1] == "instance, after patch":
    apply_liger_kernel_to_llama(model=model)
with tokens_run() as counts, torch.profiler.profile(record_shapes=True) as profile:
    actual, output = loss_and_gradients(model, **batch, return_token_accuracy=True)
assert_like_stock(actual, expected, 1e-3)
called = {event.name: event.input_shapes for event in profile.events()}
labelled = int((batch["labels"] != -100).sum())
assert called["LigerFusedLinearCrossEntropyFunction"][0] == [labelled + 1, 32], called
assert "LigerRMSNormFunction" in called and "LigerRopeFunction" in called
assert (counts, output.logits) == ([DISTINCT["prefixes"]], None)
tm.patch(model, cuda_graphs=True)
for _ in range(3):
    assert_like_stock(loss_and_gradients(model, **batch)[0], expected, 1e-3)
assert "replayed" in tm.report(), tm.report()
"""

FLA = """
from triton.runtime.autotuner import Autotuner

prune = Autotuner.prune_configs  # Tuning every kernel would take many minutes.
Autotuner.prune_configs = lambda self, arguments: prune(self, arguments)[:1]
models = with_and_without(model_named("Qwen3_5ForCausalLM", "cuda"))
with torch.autocast("cuda", torch.bfloat16), torch.profiler.profile() as profile:
    for layout in ("prefixes", "holes", "left"):
        assert compare(*models, padded_batch(layout, "cuda"), 0.15)[0]
assert any("GatedDeltaRule" in event.name for event in profile.events())
"""


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"it needs {package}")


@needs("liger_kernel")
@pytest.mark.parametrize("applied_to", ["class", "instance", "instance, after patch"])
def test_liger(applied_to):
    process = run_python(START + LIGER, applied_to)
    assert process.returncode == 0, process.stderr


@needs("fla")
def test_flash_linear_attention():
    process = run_python(START + FLA)
    assert process.returncode == 0, process.stderr
