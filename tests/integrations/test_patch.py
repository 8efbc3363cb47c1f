"""`patch` and `unpatch` on torch's dropout modules."""

import copy
import functools

import pytest
import torch
from accelerate import hooks
from support import assert_same, operators_called, saved_bytes
from torch import nn
from torch.testing import assert_close

import torchmask as tm

NAMES = [name for name in tm.nn.__all__ if hasattr(nn, name)]

pytestmark = pytest.mark.filterwarnings("error:torchmask")


class OwnDropout(nn.Dropout):
    pass


def test_patch_and_unpatch(device):
    modules = [getattr(nn, name)(0.3) for name in NAMES]
    model = nn.Sequential(*modules, OwnDropout(), nn.Linear(4, 4)).to(device)
    calls, state = [], model.state_dict()
    model[1].register_forward_hook(lambda *_: calls.append(1))
    model[2].eval()
    names = [str(k) for k in range(6)]

    assert tm.patch(model) == names
    assert tm.patch(model) == []
    assert [type(module) for module in model[:6]] == [getattr(tm.nn, n) for n in NAMES]
    assert [module.training for module in model[:3]] == [True, True, False]
    assert_close(model.state_dict(), state)
    assert (
        saved_bytes(lambda: model[:6](torch.ones(9, 9, 4, device=device, requires_grad=True))) <= 40
    )
    assert calls == [1]

    assert tm.unpatch(model) == names
    assert tm.unpatch(model) == []
    assert [type(module) for module in model[:6]] == [getattr(nn, n) for n in NAMES]


def test_the_root_is_patched_and_shared_dims_are_not_unpatched():
    assert tm.patch(nn.Dropout()) == [""]
    assert tm.unpatch(tm.nn.Dropout(shared_dims=(0,))) == []


def test_a_traced_model_still_follows_train_and_eval():
    model, x = nn.Sequential(nn.Dropout()), torch.ones(64)
    tm.patch(model)
    traced = torch.fx.symbolic_trace(model)
    assert traced(x).unique().tolist() == [0, 2]
    assert_same(traced.eval()(x), x)
    assert torch.fx.symbolic_trace(tm.nn.Dropout())(x).unique().tolist() == [0, 2]


def test_finding_nothing_to_change_is_said():
    with pytest.warns(UserWarning, match="call it after get_peft_model") as caught:
        assert tm.patch(nn.Linear(4, 4)) == []
    assert caught[0].filename == __file__


def runs_on_torchmask(dropout):
    with operators_called() as called:
        assert dropout(torch.ones(64)).unique().tolist() == [0, 2]
    return bool(called)


@pytest.mark.parametrize("hook_first", [False, True])
@pytest.mark.parametrize("hook_removed", [False, True])
def test_accelerate_may_wrap_forward_before_or_after(hook_first, hook_removed):
    def wrap(module):
        hooks.add_hook_to_module(module, hooks.ModelHook())
        if hook_removed:
            hooks.remove_hook_from_module(module)

    dropout = nn.Dropout()
    for step in (wrap, tm.patch) if hook_first else (tm.patch, wrap):
        step(dropout)
    assert runs_on_torchmask(dropout)
    assert runs_on_torchmask(copy.deepcopy(dropout))
    assert tm.unpatch(dropout) == [""]
    assert not runs_on_torchmask(dropout)


@pytest.mark.parametrize("function", [tm.patch, tm.unpatch])
def test_a_forward_inside_an_unknown_wrapper_is_left_with_a_warning(function):
    model = nn.Sequential(nn.Dropout() if function is tm.patch else tm.nn.Dropout())
    model[0].forward = functools.partial(model[0].forward)
    with pytest.warns(UserWarning, match="such as '0': its forward was replaced"):
        assert function(model) == []
    assert runs_on_torchmask(model) == (function is tm.unpatch)
