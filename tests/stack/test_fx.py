"""`symbolic_trace` records each public function as one call."""

import pickle

import programs
import pytest
import torch
from support import assert_same

import torchmask as tm

TRACED = {
    name: program
    for name, program in programs.ALL.items()
    if name
    not in (
        "packed_queries",
        "one_mask_for_all",
        "unmask_rows",
        "message_passing",
        "pooling",
        "attention",
    )
}


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_program_gives_the_same_result(device, name):
    traced, args = torch.fx.symbolic_trace(TRACED[name]), programs.inputs(device)
    assert_same(traced(*args), TRACED[name](*args))


def test_the_graph_names_the_public_function_and_draws_anew():
    traced = torch.fx.symbolic_trace(lambda x: tm.dropout(input=x))
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [
        tm.dropout
    ]
    assert b"torchmask._" not in pickle.dumps(traced)
    assert not torch.equal(traced(torch.ones(256)), traced(torch.ones(256)))
