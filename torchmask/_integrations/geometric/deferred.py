"""A tensor that stands for an expression in gathered rows until something needs its values.

It is a real node of autograd's graph, and any use that is not fused goes through that node. So
writes, views, TorchScript and an `autograd.Function` all see one tensor and its gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from torchmask._integrations.geometric.expressions import Expression
from torchmask._ops.aggregate import aggregate

REALS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_ATTRIBUTES = vars(torch._C.TensorBase)
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "requires_grad")
_QUERIES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
_QUERIES |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_PRODUCTS = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_SUMS = {Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add}
_NEED_ITS_GRADIENT = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad}
_NEED_ITS_GRADIENT |= {_ATTRIBUTES["grad"].__get__}
_SET_REQUIRES_GRAD = {Tensor.requires_grad_, _ATTRIBUTES["requires_grad"].__set__}
# Autograd sets `_backward_hooks` in the middle of an in-place op. A plain view that was made at
# that moment would keep the `grad_fn` from before the op.
_ABOUT_THE_NODE = {*_NEED_ITS_GRADIENT, *_SET_REQUIRES_GRAD, _ATTRIBUTES["_backward_hooks"].__set__}


def is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not tensor.is_nested


def defer(expression: Expression, is_read_only: bool) -> Tensor:
    """Code that is known to write to no tensor may have deferred views, which alias nothing."""
    tensor = _Node.apply(expression, *expression.operands)
    tensor._is_read_only, tensor._mode = is_read_only, _autograd_mode()
    if not is_read_only:  # A user's C++ that reads its memory gets an error, not a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return cast(Tensor, tensor)


class _Mode(NamedTuple):
    has_gradients: bool
    is_inference: bool
    saving_hooks: Any  # A checkpoint's, whose second run could not fuse as its first did.


def _autograd_mode() -> _Mode:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return _Mode(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), hooks)


def resolve(tree: Any) -> Any:
    """With a plain tensor for each deferred one."""
    return tree_map_only(Deferred, Deferred.plain, tree)


class Deferred(Tensor):
    _expression: Expression
    _is_read_only: bool
    _mode: _Mode  # That in which it was made.
    _dense: Tensor | None = None
    _plain: Tensor | None = None
    _was_fused = False
    _spares_node = False  # Then `_plain` was computed from the operands, and is no view of this.

    def pending(self) -> Expression | None:
        """None once it has values, since they may have been written to."""
        is_pending = self._dense is None and _autograd_mode() == self._mode
        return self._expression if is_pending else None

    def _evaluated(self) -> Tensor:
        if self._dense is None:
            with torch.inference_mode(self._mode.is_inference), torch.no_grad():
                self._dense = self._expression.evaluate(*self._expression.operands).detach()
        return self._dense

    def plain(self) -> Tensor:
        """An ordinary tensor. If it may be written to, autograd knows it as a view of this one."""
        if not self._mode.has_gradients:
            return self._evaluated()
        if self._dense is None and self._is_read_only:
            # This spares the node, which has saved the operands, and would evaluate them again.
            with torch.inference_mode(False), torch.enable_grad():
                self._plain = self._expression.evaluate(*self._expression.operands)
            self._dense, self._spares_node = self._plain.detach(), True
        if self._plain is not None:
            return self._plain
        # A view holds its base from C++, so storing it here would make a cycle that gc cannot see.
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
            return cast(Tensor, torch.ops.aten.alias(self))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        deferred = [arg for arg in args if isinstance(arg, Deferred)]
        if deferred and all(each.pending() for each in deferred):
            if func in _QUERIES:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            result = _fuse(func, args, kwargs)
            if result is not None:
                for each in deferred:
                    each._was_fused = True
                is_tensor = isinstance(result, Tensor)
                return result if is_tensor else defer(result, deferred[0]._is_read_only)
        if func in _ABOUT_THE_NODE:
            return _on_the_node(func, args, kwargs)
        args, kwargs = resolve((args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, Deferred._evaluated, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.plain().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)


def _on_the_node(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function that is about a tensor's place in autograd's graph.

    TorchScript and an `autograd.Function` take the deferred tensor itself, and not its plain view.
    So only the former has the whole gradient.
    """

    def subject(tensor: Deferred) -> Tensor:
        if func in _NEED_ITS_GRADIENT and tensor._was_fused:
            raise RuntimeError(
                "torchmask has fused a use of this tensor of edges, so its own gradient is "
                "incomplete. Call register_hook or retain_grad before its first use, or unpatch "
                "this layer."
            )
        if tensor._spares_node:
            return tensor.plain()
        if func in _SET_REQUIRES_GRAD:
            tensor._mode, tensor._plain = tensor._mode._replace(has_gradients=True), None
        tensor._evaluated()  # No later use may be fused.
        return tensor

    place = 1 if func is torch.autograd.grad else 0
    subjects = tree_map_only(Deferred, subject, args[place])
    before, after, kwargs = resolve((args[:place], args[place + 1 :], kwargs))
    with torch._C.DisableTorchFunctionSubclass():
        return func(*before, subjects, *after, **kwargs)


def _fuse(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an operation as an expression or as a tensor, or None if it cannot be fused."""
    if (func in _PRODUCTS or func in _SUMS) and len(args) == 2 and not kwargs:
        first, other = args if isinstance(args[0], Deferred) else args[::-1]
        own = first._expression
        if isinstance(other, Deferred):
            return own.join("sum" if func in _SUMS else "product", other._expression)
        fits = is_plain(other) and other.dtype in REALS and other.device == own.operands[0].device
        return (own.times if func in _PRODUCTS else own.plus)(other) if fits else None
    if not isinstance(args[0], Deferred):
        return None
    own, options = args[0]._expression, (*args[1:], *kwargs.values())
    if func in (Tensor.relu, torch.relu, F.relu) and not any(options):  # It is not in place.
        return own.relu()
    if func is F.leaky_relu and len(args) == 1 and not kwargs["inplace"]:
        slope = kwargs["negative_slope"]
        return own.leaky_relu(slope) if isinstance(slope, int | float) else None
    if func in (Tensor.sum, torch.sum) and len(options) == 1 and set(kwargs) <= {"dim"}:
        is_last = type(options[0]) is int and options[0] in (-1, len(own.shape) - 1)
        return widened_by_autocast(own.sum_last_dim()) if is_last else None
    if func is Tensor.view and args[0]._is_read_only and all(type(n) is int for n in options):
        return own.view(torch.empty(own.shape, device="meta").view(options).shape)
    return None


def widened_by_autocast(tensor: Tensor | None) -> Any:
    """CUDA's autocast runs `sum` and `exp` in float32."""
    widens = tensor is not None and tensor.is_cuda and torch.is_autocast_enabled("cuda")
    return tensor.float() if tensor is not None and widens and tensor.itemsize == 2 else tensor


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expression: Expression, *operands: Tensor) -> Tensor:
        ctx.expression = dataclasses.replace(expression, operands=())
        ctx.nodes = operands[0].shape
        if expression.kind not in ("rows", "shifted"):
            ctx.save_for_backward(*operands)
        tensor = Tensor._make_wrapper_subclass(
            Deferred, expression.shape, dtype=expression.dtype, device=operands[0].device
        )
        tensor._expression = expression
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expression = ctx.expression
        if expression.kind in ("rows", "shifted"):
            of_nodes = aggregate(grad, expression.ends[0]).view(ctx.nodes)
            return (None, of_nodes, grad)[: len(ctx.needs_input_grad)]
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # With fresh views, no operand's gradient includes what flows through another.
            operands = [each.view_as(each) for each in ctx.saved_tensors]
            result = expression.evaluate(*operands)
        wanted = [each for each in operands if each.requires_grad]
        grads = iter(torch.autograd.grad(result, wanted, grad, create_graph=is_differentiated))
        return None, *(next(grads) if each.requires_grad else None for each in operands)
