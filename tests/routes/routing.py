"""What the tests of the routes share."""

import contextlib
import warnings

import torch
from support import assert_same_strides
from torch.fx.experimental.proxy_tensor import make_fx

import torchmask as tm


@contextlib.contextmanager
def enabled():
    tm.enable()
    try:
        yield
    finally:
        tm.disable()


@contextlib.contextmanager
def at_any_size():
    tm.load_ops()
    torch.ops.torchmask._ignore_thresholds(True)
    try:
        yield
    finally:
        torch.ops.torchmask._ignore_thresholds(False)


@contextlib.contextmanager
def routed_ops():
    """Yields a set that, after the block, holds the names of the ops that ran torchmask."""
    before, names = tm.route_counts(), set()
    yield names
    names.update(name for name, counts in tm.route_counts().items() if counts[0] > before[name][0])


def outcome(call):
    """All that a program can see of a call: its tensors or its exception, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.set_warn_always(True)
        try:
            result = torch.utils._pytree.tree_leaves(call())
        except Exception as error:
            result = type(error), str(error).splitlines()[0]
        finally:
            torch.set_warn_always(False)
    return result, [warning.category for warning in caught]


def check_unchanged(call, grads=0, **tolerance):
    """Of the tensors that `call` returns, the last `grads` may have any strides."""
    expected, expected_warnings = outcome(call)
    with enabled(), at_any_size():
        actual, actual_warnings = outcome(call)
    assert actual_warnings == expected_warnings
    if isinstance(expected, tuple) or isinstance(actual, tuple):
        assert actual == expected
        return
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    for own, theirs in list(zip(actual, expected, strict=True))[: len(actual) - grads]:
        if torch.is_tensor(own) and own.layout == torch.strided and own.numel():
            assert_same_strides(own, theirs)
            assert own.requires_grad == theirs.requires_grad


def traces_of(function, *args):
    traced = [make_fx(function)(*args)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
        traced.append(torch.jit.trace(function, args, check_trace=False))
    return traced
