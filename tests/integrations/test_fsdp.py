"""`patch` before and after FSDP2, which subclasses the modules that it shards and hooks them."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from tiny_models import labelled_batch, loss_and_gradients, tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.testing import assert_close

import torchmask as tm
from torchmask._integrations.peft import lora as peft_lora

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:torchmask")]


@pytest.fixture
def mesh(device, tmp_path, monkeypatch):
    """One rank is enough for FSDP2 to install its classes, hooks and DTensors."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


# What is sharded besides the whole model, by the ends of the modules' names.
UNITS = {
    "blocks": ("layers.0", "layers.1", "lm_head"),
    "LoRA layers": ("q_proj", "q_proj.base_layer"),
    "adapters": ("lora_A.default", "lora_B.default"),
}


@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_sharded_model(device, mesh, units, patch_first, monkeypatch):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("LlamaForCausalLM", device), config).base_model.model
    stock, batch = copy.deepcopy(model), labelled_batch(device)
    expected, _ = loss_and_gradients(stock, **batch)
    fused, fused_forward = [], peft_lora._fused_forward
    monkeypatch.setattr(
        peft_lora, "_fused_forward", lambda *a: fused.append(1) or fused_forward(*a)
    )

    def shard():
        for name, module in reversed(list(model.named_modules())):
            if name == "" or name.endswith(UNITS[units]):
                fully_shard(module, mesh=mesh)

    def run():
        (loss, gradients), output = loss_and_gradients(model, **batch)
        assert_close((loss, {name: g.full_tensor() for name, g in gradients.items()}), expected)
        return output

    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "torchmask")
        if not patch_first:
            shard()
        changed = tm.patch(model, skip_ignored_labels=True)
        if patch_first:
            shard()
        assert run().logits is None
    said = [str(w.message) for w in caught if str(w.message).startswith("torchmask")]
    assert (len(fused), len(said)) == ((0, 1) if units == "adapters" else (2, 0))

    assert tm.unpatch(model) == changed
    assert isinstance(model, FSDPModule)
    assert not any(isinstance(module, peft_lora.FusedLora) for module in model.modules())
    assert type(run().logits) is torch.Tensor
