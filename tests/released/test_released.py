"""What each release stored still opens, and calls that it accepted still bind.

record.py wrote v1/ under commit 5ae156f, v2/ under 0.2.0, v3/ under 0.3.0 and v4/ under 0.4.0.
Those files must never be written again.
"""

import json
import operator
import pickle
from pathlib import Path

import pytest
import torch
from record import behaviour_of, parameters_of
from support import assert_same, needs_geometric
from torch.testing import assert_close

import torchmask as tm
from torchmask._integrations import tally

HERE = Path(__file__).parent
VERSIONS = ["v1", "v2", "v3", "v4"]
SIGNATURES = {v: json.loads((HERE / v / "signatures.json").read_text()) for v in VERSIONS}
MODELS = [
    *(f"{v}/{name}" for v in VERSIONS for name in ("modules", "patched", "patched_lora")),
    *(f"{v}/patched_{bits}bit_lora" for v in VERSIONS[1:] for bits in (4, 8)),
]


def load(name, device="cpu"):
    if name.endswith(("language_model", "packed_model", "replayed_model")):
        pytest.importorskip("kernels", reason="transformers' own pickles name it")
    return torch.load(HERE / f"{name}.pt", map_location=device, weights_only=False)


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_gives_what_it_gave(name):
    stored = load(name)
    model = stored["model"]
    assert b"torchmask.nn" in pickle.dumps(model)
    assert_close(behaviour_of(model, stored["input"]), stored["behaviour"])
    assert tm.unpatch(model)
    assert model.eval()(stored["input"]).shape == stored["behaviour"][0].shape


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_stored_language_model_still_skips_ignored_labels(version):
    stored = load(f"{version}/language_model")
    output = stored["model"](**stored["batch"])
    assert output.logits is None
    assert_close(output.loss, stored["loss"])
    assert tm.unpatch(stored["model"]) == [""]


@pytest.mark.parametrize("name", ["v3/packed_model", "v4/packed_model", "v4/replayed_model"])
def test_a_stored_model_still_runs_each_token_once(any_size, name):
    stored, skipped = load(name), tally.positions["skipped"]
    assert_close(stored["model"](**stored["batch"]).loss, stored["loss"])
    # Two are padding and two are shared, and a packed call runs one token besides the batch's.
    assert tally.positions["skipped"] - skipped == 3
    assert tm.unpatch(stored["model"]) == ["", "model"]


@needs_geometric
@pytest.mark.parametrize("version", VERSIONS[2:])
def test_a_stored_graph_layer(any_size, version):
    stored = load(f"{version}/graph_layer")
    assert_close(stored["layer"](*stored["graph"]), stored["output"])
    assert tm.unpatch(stored["layer"]) == [""]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_packed_mask(device, version):
    stored = load(f"{version}/packed_mask", device)
    assert type(stored["packed"]) is tm.PackedMask
    assert_same(stored["packed"].unpack(), stored["mask"])
    assert stored["packed"].count == stored["mask"].sum()


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_stored_groups(device, version):
    for stored in load(f"{version}/groups", device):
        groups, ids = stored["groups"], stored["ids"]
        assert_same(groups.ids, ids)
        counts = ids[ids >= 0].bincount(minlength=stored["size"])
        assert_same(tm.aggregate(torch.ones_like(ids), groups), counts)


@pytest.mark.parametrize(("version", "name"), [(v, n) for v in VERSIONS for n in SIGNATURES[v]])
def test_a_released_call_still_binds(version, name):
    released, current = SIGNATURES[version][name], parameters_of(operator.attrgetter(name)(tm))
    positional = [parameter for parameter in released if parameter[1] != "KEYWORD_ONLY"]
    assert current[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in current] == []
    assert [added for added in current if added not in released and added[2] is None] == []
