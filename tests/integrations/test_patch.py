"""`patch` and `unpatch` on torch's dropout modules."""

import copy
import functools
import pickle
import types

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
    assert [type(module) for module in model[:6]] == [getattr(nn, n) for n in NAMES]
    assert [module.training for module in model[:3]] == [True, True, False]
    assert_close(model.state_dict(), state)
    assert (
        saved_bytes(lambda: model[:6](torch.ones(9, 9, 4, device=device, requires_grad=True))) <= 40
    )
    assert calls == [1]

    assert tm.unpatch(model) == names
    assert tm.unpatch(model) == []
    assert [vars(module).keys() for module in model[:6]] == [vars(nn.Dropout()).keys()] * 6


@pytest.mark.parametrize("name", NAMES)
def test_a_patched_dropout_draws_the_mask_of_torchmasks_module(device, name):
    module, x = getattr(nn, name)(0.3), torch.randn(4, 5, 6, 7, device=device)
    x = x[0] if name == "Dropout1d" else x
    tm.patch(module)
    stored = pickle.dumps(module)
    assert b"torchmask._" not in stored
    for each in (module, copy.copy(module), copy.deepcopy(module), pickle.loads(stored)):
        torch.manual_seed(1)
        expected = getattr(tm.nn, name)(0.3)(x)
        torch.manual_seed(1)
        assert_same(each(x), expected)
        assert_same(each.eval()(x), x)
        module.train()


def test_monte_carlo_dropout_finds_its_modules_by_type(device):
    model = nn.Sequential(nn.Dropout()).eval()
    tm.patch(model)
    model.apply(lambda m: m.train() if type(m) is nn.Dropout else None)
    assert model(torch.ones(64, device=device)).unique().tolist() == [0, 2]


def test_a_dropout_follows_a_new_class_or_a_new_forward(device, monkeypatch):
    class Always(nn.Dropout):
        def forward(self, x):
            return nn.functional.dropout(x, self.p)

    first, second = model = nn.Sequential(nn.Dropout(), nn.Dropout()).eval()
    tm.patch(model)
    first.__class__ = Always
    assert first(torch.ones(64, device=device)).unique().tolist() == [0, 2]
    monkeypatch.setattr(nn.Dropout, "forward", Always.forward)
    assert second(torch.ones(64, device=device)).unique().tolist() == [0, 2]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_model_that_is_scripted_stays_patched():
    model = nn.Sequential(nn.Dropout())
    tm.patch(model)
    assert torch.jit.script(model)(torch.ones(64)).unique().tolist() == [0, 2]
    assert runs_on_torchmask(model)


def test_compiled_code_draws_the_same_mask(device):
    model, x = nn.Sequential(nn.Dropout()), torch.ones(64, device=device)
    tm.patch(model)
    results = []
    for each in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        results.append(each(x))
    assert_same(*results)


@pytest.mark.parametrize("function", [tm.patch, tm.unpatch])
def test_what_is_not_a_module_gets_told_what_to_pass(function):
    with pytest.raises(TypeError, match=r"not a SimpleNamespace\. Pass its \.model"):
        function(types.SimpleNamespace(model=nn.Dropout(), tokenizer=None))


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
