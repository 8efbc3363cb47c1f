"""Gathering elements and rows by index."""

from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmask._ops.arguments import Value, deliver, split_value
from torchmask._ops.groups import Groups, split_groups
from torchmask._runtime.dispatch import bare_operator, call
from torchmask._runtime.tracing import public, record_call, traceable
from torchmask._runtime.type_checks import check_tensor

Mode = Literal["raise", "clip", "wrap", "fill"]


@public
def take(
    input: Tensor,
    index: Tensor | Groups,
    dim: int | None = None,
    *,
    mode: Mode = "raise",
    fill_value: Value = 0,
    check: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The slices of `input` along `dim` that `index` names; its shape takes that dim's place.

    With `dim=None` the input is taken as flat. On an axis of length n, an index outside `[0, n)`
    is, by `mode`: counted from the end or an IndexError ("raise"), clamped ("clip"), reduced modulo
    n ("wrap"), or given `fill_value` ("fill"). A sparse CSR input gives its rows as CSR.

    With a `Groups` for an index, a member of no group reads zeros, and backward reuses the sort.
    """
    # The commonest call goes straight to the operator, ahead even of the look for FX's proxies.
    is_ordinary = type(input) is Tensor is type(index) and input.layout is torch.strided
    if (
        is_ordinary
        and dim is None
        and mode == "raise"
        and out is None
        and not is_dynamo_compiling()
    ):
        return bare_operator("take")(input, index, check)
    options = {"mode": mode, "fill_value": fill_value, "check": check, "out": out}
    if (proxy := record_call(take, (input, index, dim), options)) is not None:
        return proxy
    check_tensor("take", "input", input)
    if isinstance(index, Groups):
        if mode != "fill" and input.layout != torch.sparse_csr:
            return deliver("take", call("take_groups", input, *split_groups(index), dim), out)
        index, mode = index._ids, "fill"
    if input.layout == torch.sparse_csr:
        if mode == "fill" and fill_value != 0:
            raise RuntimeError(f"take: fill_value must be 0 for a sparse input, not {fill_value}")
        return _take_csr("take", input, index, dim, mode, check, out)
    fill = split_value("take", "fill_value", fill_value) if mode == "fill" else ()
    return deliver("take", call("take", input, index, check, dim, mode, *fill), out)


@traceable
def index_select(
    input: Tensor, dim: int, index: Tensor, *, check: bool = True, out: Tensor | None = None
) -> Tensor:
    """The slices of `input` along `dim` that the vector `index` names, each in `[0, n)`."""
    check_tensor("index_select", "input", input)
    if input.layout == torch.sparse_csr:
        return _take_csr("index_select", input, index, dim, "raise", check, out)
    return deliver("index_select", call("index_select", input, dim, index, check), out)


@traceable
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    mode: Mode = "raise",
    check: bool = True,
) -> Tensor:
    """`F.embedding`, with `take`'s modes and a deterministic gradient that is summed in float32.

    Under "fill", an id outside `[0, n)` gives zeros.
    """
    padding = check_table("embedding", weight, padding_idx, RuntimeError)
    if max_norm is not None:
        rows = call("rows_named", input, weight, weight.shape[0], mode, check, "embedding")
        call("limit_norms_", weight.detach(), rows, max_norm, norm_type)
        check = False  # The ids have passed.
    return call("embedding", input, weight, mode, check, padding, scale_grad_by_freq, sparse)


def check_table(
    function: str, weight: Tensor, padding_idx: int | None, error: type[Exception]
) -> int | None:
    """Returns the row that pads, if any. The types of the exceptions are torch's."""
    check_tensor(function, "weight", weight)
    if weight.dim() != 2:
        raise error(f"{function}: weight must have 2 dims, but has shape {tuple(weight.shape)}")
    if padding_idx is None:
        return None
    length = weight.shape[0]
    if not -length <= padding_idx < length:
        raise (AssertionError if function == "embedding" else RuntimeError)(
            f"{function}: padding_idx must lie in [{-length}, {length}), but is {padding_idx}"
        )
    return padding_idx + length if padding_idx < 0 else padding_idx


def _take_csr(
    function: str,
    input: Tensor,
    index: Tensor,
    dim: int | None,
    mode: Mode,
    check: bool,
    out: Tensor | None,
) -> Tensor:
    check_tensor(function, "index", index)
    offsets, columns, values = input.crow_indices(), input.col_indices(), input.values()
    if dim not in (0, -input.dim()) or index.dim() != 1 or offsets.dim() != 1 or out is not None:
        raise RuntimeError(
            f"{function}: a sparse CSR input needs dim=0, a 1-D index, no batch dims and no out=, "
            f"but got dim={dim}, an index of shape {tuple(index.shape)} and an input of shape "
            f"{tuple(input.shape)}"
        )
    rows = call("rows_named", index, values, input.shape[0], mode, check, function)
    starts = take(offsets[:-1], rows, mode="fill").long()
    lengths = take(offsets[1:], rows, mode="fill") - starts
    ends = lengths.cumsum(0)
    total = int(ends[-1]) if len(ends) else 0
    entries = torch.repeat_interleave(starts + lengths - ends, lengths, output_size=total)
    entries += torch.arange(total, device=entries.device)
    index_dtype = offsets.dtype if total <= torch.iinfo(offsets.dtype).max else torch.int64
    return torch.sparse_csr_tensor(
        torch.nn.functional.pad(ends, (1, 0)).to(index_dtype),
        take(columns, entries, mode="fill").to(index_dtype),
        take(values, entries, 0, mode="fill"),
        (len(rows), *input.shape[1:]),
        check_invariants=False,
    )
