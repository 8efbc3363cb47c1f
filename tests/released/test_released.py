"""What commit 5ae156f stored still opens, and calls that it accepted still bind.

record.py wrote the files in v1/ under that commit. They must never be written again.
"""

import json
import operator
from pathlib import Path

import pytest
import torch
from record import behaviour_of, parameters_of
from support import assert_same
from torch.testing import assert_close

import torchmask as tm

V1 = Path(__file__).parent / "v1"
SIGNATURES = json.loads((V1 / "signatures.json").read_text())


@pytest.mark.parametrize("name", ["modules", "patched", "patched_lora"])
def test_a_stored_model_gives_what_it_gave(name):
    stored = torch.load(V1 / f"{name}.pt", weights_only=False)
    model = stored["model"]
    assert any(type(module).__module__ == "torchmask.nn" for module in model.modules())
    assert_close(behaviour_of(model, stored["input"]), stored["behaviour"])
    assert tm.unpatch(model)
    assert model.eval()(stored["input"]).shape == stored["behaviour"][0].shape


def test_a_stored_packed_mask(device):
    stored = torch.load(V1 / "packed_mask.pt", map_location=device, weights_only=False)
    assert type(stored["packed"]) is tm.PackedMask
    assert_same(stored["packed"].unpack(), stored["mask"])
    assert stored["packed"].count == stored["mask"].sum()


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_binds(name):
    released, current = SIGNATURES[name], parameters_of(operator.attrgetter(name)(tm))
    positional = [parameter for parameter in released if parameter[1] != "KEYWORD_ONLY"]
    assert current[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in current] == []
    assert [added for added in current if added not in released and added[2] is None] == []
