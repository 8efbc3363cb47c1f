"""The modules that `torchmask.nn` exports."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.fx
from torch import Tensor

from torchmask._ops.dropout import (
    alpha_dropout,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    feature_alpha_dropout,
)
from torchmask._ops.randomness import check_p
from torchmask._runtime.type_checks import check_tensor

_PUBLIC_MODULE = "torchmask.nn"


class _Module:
    def _drop(self, input: Tensor) -> Tensor:
        """`patch` also calls this on torch's module of the same name."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        # symbolic_trace enters any module that is not torch's, and would fix `training` and `p`.
        if isinstance(input, torch.fx.Proxy) and type(self).__module__ == _PUBLIC_MODULE:
            tracer: Any = input.tracer
            if tracer.root is not self:
                return cast(
                    Tensor, tracer.create_proxy("call_method", "forward", (self, input), {})
                )
        return self._drop(input)

    def __prepare_scriptable__(self) -> Any:
        """0.3.0 stored a patched dropout with this class, which TorchScript cannot compile."""
        if not getattr(self, "shared_dims", None) and vars(self).pop("_torchmask_was_stock", False):
            self.__class__ = type(self).__bases__[-1]
        return self


class Dropout(_Module, torch.nn.Dropout):
    """`torch.nn.Dropout`, which can share one decision along `shared_dims`."""

    shared_dims: tuple[int, ...] = ()  # A stored module that was torch's has none of its own.

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, shared_dims: Sequence[int] = ()
    ) -> None:
        super().__init__(p, inplace)
        self.shared_dims = tuple(shared_dims)

    def _drop(self, input: Tensor) -> Tensor:
        shared_dims = self.shared_dims if isinstance(self, Dropout) else ()
        if getattr(input, "is_nested", False) is True and not shared_dims:
            return Dropout._drop_nested(self, input) if self.training and self.p else input
        return dropout(input, self.p, self.training, self.inplace, shared_dims=shared_dims)

    def _drop_nested(self, input: Any) -> Tensor:
        """torch's module takes nested tensors, so a patched model may be given them."""
        if input.layout is torch.jagged:
            dropped = torch.nested.nested_tensor_from_jagged(
                dropout(input.values(), self.p),
                input.offsets(),
                input.lengths(),
                input._ragged_idx,
                input._maybe_min_seqlen,
                input._maybe_max_seqlen,
            )
        else:
            dropped = torch.nested.as_nested_tensor([dropout(t, self.p) for t in input.unbind()])
        return cast(Tensor, input.copy_(dropped) if self.inplace else dropped)

    def extra_repr(self) -> str:
        shared = f", shared_dims={self.shared_dims}" if self.shared_dims else ""
        return super().extra_repr() + shared


class Dropout1d(_Module, torch.nn.Dropout1d):
    def _drop(self, input: Tensor) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Module, torch.nn.Dropout2d):
    def _drop(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(_Module, torch.nn.Dropout3d):
    def _drop(self, input: Tensor) -> Tensor:
        return dropout3d(input, self.p, self.training, self.inplace)


# torch's two alpha modules ignore `inplace`, so a model that sets it still expects a new tensor.


class AlphaDropout(_Module, torch.nn.AlphaDropout):
    def _drop(self, input: Tensor) -> Tensor:
        return alpha_dropout(input, self.p, self.training)


class FeatureAlphaDropout(_Module, torch.nn.FeatureAlphaDropout):
    def _drop(self, input: Tensor) -> Tensor:
        return feature_alpha_dropout(input, self.p, self.training)


class DropPath(_Module, torch.nn.Module):
    """Stochastic depth: drops each sample, along dim 0, as a whole, and scales the others."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        check_p("DropPath", p)
        self.p = p

    def _drop(self, input: Tensor) -> Tensor:
        check_tensor("DropPath", "input", input)
        return dropout(input, self.p, self.training, shared_dims=tuple(range(1, input.dim())))

    def extra_repr(self) -> str:
        return f"p={self.p}"


# Pickles name the public module.
for _class in _Module.__subclasses__():
    _class.__module__ = _PUBLIC_MODULE
