"""Runs a language model's output head only on the positions that have a label.

Hooks on the head compress its input, and hand the model a stand-in for the full logits. The
stand-in follows the operations that lead to a cross-entropy: reshapes, slices of positions and
elementwise arithmetic. The labels carry a copy on the host through their own reshapes and shifts,
so the host can check, with no further sync, that the loss counts exactly the computed rows.

Any other use of the stand-in computes the full logits after all. So the loss is the stock one
whatever the model's code does, and nothing here knows one model from another.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import EllipsisType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from torchmask._ops.masks import compress

_Function = Callable[..., Any]

_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}
_COPIES = {Tensor.to, Tensor.float, Tensor.long, Tensor.contiguous, Tensor.clone}
_ARITHMETIC = {
    *(Tensor.add, Tensor.sub, Tensor.mul, Tensor.div, Tensor.tanh, torch.tanh),
    *(Tensor.__add__, Tensor.__sub__, Tensor.__mul__, Tensor.__truediv__, Tensor.__rmul__),
}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten}


class HeadCall:
    """The output head's part in one forward pass.

    With `shift`, position i is expected to predict label i + 1. A wrong expectation is caught at
    the cross-entropy, and `on_fallback` is told why the full logits were needed.
    """

    def __init__(
        self,
        head: Module,
        labels: Tensor,
        shift: bool,
        ignore_index: int,
        on_fallback: Callable[[str], None],
    ) -> None:
        def targets_of(labels: Tensor) -> Tensor:
            return F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift else labels

        on_host = labels.to("cpu", copy=True)  # The only host sync.
        host_targets, targets = targets_of(on_host), targets_of(labels)
        self._host_mask, self._mask = host_targets != ignore_index, targets != ignore_index
        self._host_targets = host_targets[self._host_mask]
        self._targets = compress(targets, self._mask, size=len(self._host_targets))
        # An inference tensor has no version counter, by which a write to the labels is noticed.
        self.labels = _Labels.of(labels.clone() if labels.is_inference() else labels, on_host)

        self._head, self._on_fallback = head, on_fallback
        self._thread = threading.get_ident()  # DataParallel's replicas share their hooks.
        self._grad_enabled = torch.is_grad_enabled()
        self._hidden: Tensor | None = None
        self._has_loss = False
        # Each step makes a tensor from an earlier one, the first from the head's input.
        self._steps: list[tuple[int, _Function]] = []
        self._full: list[Tensor] | None = None

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        """Within this, the head takes the labelled positions and returns a stand-in."""
        with (
            self._head.register_forward_pre_hook(self._compress_input, prepend=True),
            self._head.register_forward_hook(self._wrap_output),
        ):
            yield
        if not self._has_loss:
            self._fall_back("its loss is not a cross-entropy of its output head's result")

    def resolve(self, value: Any) -> Any:
        """What the caller gets for one of the model's results."""
        if not isinstance(value, _Logits):
            return value
        return None if self._full is None else self._full[value.step]

    @torch.compiler.disable
    def _compress_input(self, _: Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if self._full is not None or threading.get_ident() != self._thread:
            return None
        hidden = args[0] if len(args) == 1 else None
        if self._hidden is not None:
            self._fall_back("it calls its output head more than once")
        elif type(hidden) is not Tensor or hidden.shape[:-1] != self._mask.shape:
            self._fall_back("its output head is not given one row for each label")
        elif torch.is_grad_enabled() != self._grad_enabled:
            self._fall_back("it calls its output head in another grad mode")
        else:
            self._hidden = hidden
            return (compress(hidden, self._mask.to(hidden.device), size=len(self._targets)),)
        return None

    @torch.compiler.disable
    def _wrap_output(self, head: Module, _: Any, rows: Tensor) -> Tensor | None:
        if self._full is not None or threading.get_ident() != self._thread:
            return None
        row_of = self._host_mask.flatten().cumsum(0).view(self._host_mask.shape) - 1
        return self._record(0, head, rows, row_of.masked_fill(~self._host_mask, -1))

    def _record(self, source: int, function: _Function, rows: Tensor, row_of: Tensor) -> "_Logits":
        """A stand-in for `function` of the tensor that step `source` made."""
        device = rows.device.type
        grad_enabled = torch.is_grad_enabled()
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def replay(tensor: Tensor) -> Any:
            with torch.set_grad_enabled(grad_enabled), torch.autocast(device, *autocast):
                return function(tensor)

        self._steps.append((source, replay))
        return _Logits(self, len(self._steps), rows, row_of)

    def _fall_back(self, reason: str) -> list[Tensor]:
        """Compute every stand-in in full. All at once, so that views and copies stay what they are
        under the in-place operations that may follow."""
        if self._full is None:
            self._full = [] if self._hidden is None else [self._hidden]
            for source, replay in self._steps:
                self._full.append(replay(self._full[source]))
            self._on_fallback(reason)
        return self._full

    def apply(self, function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a torch function that has a stand-in among its arguments."""
        if self._full is None and args and isinstance(args[0], _Logits):
            result = self._apply_to_rows(function, args[0], args[1:], kwargs)
            if result is not None:
                return result
        if function is F.cross_entropy:
            full = self._fall_back(
                "its loss pairs or reduces logits and labels in a way of its own"
            )
        else:
            name = getattr(function, "__name__", function)
            full = self._fall_back(f"its call of {name} may read logits that have no label")
        args, kwargs = tree_map_only(_Logits, lambda logits: full[logits.step], (args, kwargs))
        return function(*args, **kwargs)

    def _apply_to_rows(
        self, function: _Function, logits: "_Logits", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The result, if the labelled rows are enough to give it, and otherwise None."""

        def on(tensor: Tensor) -> Any:
            return function(tensor, *args, **kwargs)

        rows, row_of = logits.rows, logits.row_of
        shape = (*row_of.shape, rows.shape[-1])
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return on(logits)
        if function is F.cross_entropy:
            return self._cross_entropy(logits, *args, **kwargs)
        if function in _COPIES or function in _ARITHMETIC:
            if all(map(_is_same_for_each_row, (*args, *kwargs.values()))) and "out" not in kwargs:
                return self._record(logits.step, on, on(rows), row_of)
        elif function in _RESHAPES:
            reshaped = on(torch.empty(shape, dtype=rows.dtype, device="meta"))
            if reshaped.shape[-1:] == shape[-1:] and reshaped.dtype == rows.dtype:
                return self._record(logits.step, on, rows, row_of.reshape(reshaped.shape[:-1]))
        elif function is Tensor.__getitem__ and _is_slicing(args[0]):
            sliced = on(row_of.unsqueeze(-1).expand(shape))
            if sliced.shape[-1] == shape[-1]:
                return self._record(logits.step, on, rows, sliced[..., 0])
        return None

    def _cross_entropy(self, logits: "_Logits", target: Tensor, **options: Any) -> Tensor | None:
        on_host = _Labels.host_copy(target)
        if on_host is None or on_host.dim() != 1 or on_host.shape != logits.row_of.shape:
            return None
        if options["reduction"] == "none" or options["reduce"] is not None:
            return None
        counted = on_host != options["ignore_index"]
        each_row_once = torch.arange(len(self._targets), device="cpu")
        if not (
            torch.equal(logits.row_of[counted], each_row_once)
            and torch.equal(on_host[counted], self._host_targets)
        ):
            return None
        self._has_loss = True
        targets = self._targets.to(logits.rows.device, on_host.dtype)
        return F.cross_entropy(logits.rows, targets, **options)


class _Logits(Tensor):
    """Has the shape of the full logits, and holds only the rows of the labelled positions."""

    call: HeadCall
    step: int
    rows: Tensor
    row_of: Tensor  # On the host: each position's index in `rows`, or -1.

    @staticmethod
    def __new__(cls: Any, call: HeadCall, step: int, rows: Tensor, row_of: Tensor) -> "_Logits":
        self: _Logits = Tensor._make_wrapper_subclass(
            cls,
            (*row_of.shape, rows.shape[-1]),
            dtype=rows.dtype,
            device=rows.device,
            requires_grad=rows.requires_grad,
        )
        self.call, self.step, self.rows, self.row_of = call, step, rows, row_of
        if rows.requires_grad:
            # Only a custom autograd.Function can send a gradient here, which would be lost.
            with torch._C.DisableTorchFunctionSubclass():
                self.register_hook(_refuse)
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found: list[_Logits] = []
        tree_map_only(_Logits, found.append, (args, kwargs))
        return found[0].call.apply(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:  # type: ignore[override]
        _refuse()


class _Labels(Tensor):
    """Labels that keep a copy on the host for as long as they are only rearranged."""

    _on_host: Tensor
    _version_copied: int

    @staticmethod
    def of(labels: Tensor, on_host: Tensor) -> "_Labels":
        self = labels.as_subclass(_Labels)
        self._on_host, self._version_copied = on_host, labels._version
        return self

    @staticmethod
    def host_copy(tensor: Any) -> Tensor | None:
        is_current = isinstance(tensor, _Labels) and tensor._version == tensor._version_copied
        return tensor._on_host if is_current else None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _Logits in types:
            return NotImplemented
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            on_host = cls.host_copy(args[0]) if args else None
            if on_host is None:
                return result
            if function in _COPIES:
                return cls.of(result, on_host.to(result.dtype))
            is_slicing = function is Tensor.__getitem__ and _is_slicing(args[1])
            if is_slicing or function is F.pad:
                return cls.of(result, function(on_host, *args[1:], **kwargs))
            if function in _RESHAPES and result.dtype == on_host.dtype:
                return cls.of(result, on_host.reshape(result.shape))
            return result


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "torchmask.patch: the model hands its logits to a custom autograd function or kernel, "
        "which skip_ignored_labels cannot follow. Patch the model without that option."
    )


def _is_same_for_each_row(operand: Any) -> bool:
    """Whether this is no tensor, a scalar, or one value for each token of the vocabulary."""
    if not isinstance(operand, Tensor):
        return True
    return not isinstance(operand, _Logits) and operand.shape[:-1] in ((), (1,))


def _is_slicing(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(part, slice | EllipsisType) for part in parts)
