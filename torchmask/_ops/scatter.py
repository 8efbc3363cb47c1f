"""Writing and reducing by an index, and `gather`, which reads by the same kind as the scatters.

Sums are kept in float32 or better and rounded once. A bad index raises before anything is written.
"""

from torch import Tensor

from torchmask._ops.aggregate import Reduce
from torchmask._ops.arguments import as_number
from torchmask._runtime.dispatch import call_indexed
from torchmask._runtime.tracing import traceable


@traceable
def gather(input: Tensor, dim: int, index: Tensor, *, check: bool = True) -> Tensor:
    """`torch.gather`. An index that is expanded along trailing dims moves whole rows."""
    return call_indexed("gather", input, dim, index, check)


@traceable
def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: complex = 1,
    check: bool = True,
) -> Tensor:
    """`input`, with `alpha` times slice `j` of `source` added to slice `index[j]`, along `dim`."""
    return call_indexed(
        "index_add", input, dim, index, source, as_number("index_add", "alpha", alpha), check
    )


@traceable
def index_add_(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: complex = 1,
    check: bool = True,
) -> Tensor:
    """`index_add` in place."""
    call_indexed(
        "index_add_", input, dim, index, source, as_number("index_add", "alpha", alpha), check
    )
    return input


@traceable
def index_copy(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, check: bool = True
) -> Tensor:
    """`input`, with slice `j` of `source` at `index[j]` along `dim`. The last of several wins."""
    return call_indexed("index_copy", input, dim, index, source, check)


@traceable
def index_copy_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, check: bool = True
) -> Tensor:
    """`index_copy` in place."""
    call_indexed("index_copy_", input, dim, index, source, check)
    return input


@traceable
def scatter_add(
    input: Tensor, dim: int, index: Tensor, src: Tensor, *, check: bool = True
) -> Tensor:
    """`torch.scatter_add`. An index that is expanded along trailing dims moves whole rows."""
    return call_indexed("scatter_add", input, dim, index, src, check)


@traceable
def scatter_add_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, *, check: bool = True
) -> Tensor:
    """`scatter_add` in place."""
    call_indexed("scatter_add_", input, dim, index, src, check)
    return input


@traceable
def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: Reduce,
    *,
    include_self: bool = True,
    check: bool = True,
) -> Tensor:
    """`torch.scatter_reduce`, without "prod". NaN wins "amax" and "amin", and ties share evenly."""
    return call_indexed("scatter_reduce", input, dim, index, src, reduce, include_self, check)


@traceable
def scatter_reduce_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: Reduce,
    *,
    include_self: bool = True,
    check: bool = True,
) -> Tensor:
    """`scatter_reduce` in place."""
    call_indexed("scatter_reduce_", input, dim, index, src, reduce, include_self, check)
    return input
