"""What torch_scatter's functions mean, in loops over single elements and torch's own reductions."""

import itertools

import torch


def _expanded(index, src, dim):
    if index.dim() == 1:
        index = index[(None,) * dim]
    return index[(..., *[None] * (src.dim() - index.dim()))].expand(src.shape)


def _groups(src, dim, size, belongs):
    """Yields each place of the result, with the positions of its members and their values."""
    shape = (*src.shape[:dim], size, *src.shape[dim + 1 :])
    for place in itertools.product(*map(range, shape)):
        line = (*place[:dim], slice(None), *place[dim + 1 :])
        positions = belongs(line, place).nonzero()[:, 0]
        yield place, positions, src[line][positions]


def _reduce(how, members, positions, old, rounding):
    """The value, and for an extreme its position or None. `old` is the element of `out`, if any."""
    count, terms = len(members), members if old is None else torch.cat([old[None], members])
    exact = terms if terms.is_floating_point() else terms.long()
    if how in ("sum", "add", "mul"):
        return (exact.prod() if how == "mul" else exact.sum()), None
    if how == "mean":
        mode = None if terms.is_floating_point() else rounding
        return exact.sum().div(max(count, 1), rounding_mode=mode), None
    if how == "std":
        squares = (members - members.mean()).square().sum() + (0 if old is None else old)
        return (squares / max(count - 1, 1)).sqrt() if squares != 0 else squares * 0, None
    if len(terms) == 0:
        return terms.sum(), None
    if how == "logsumexp":
        return terms.logsumexp(0), None
    first = int(terms.argmax() if how == "max" else terms.argmin())
    return terms[first], ([None] * (old is not None) + positions.tolist())[first]


def _reduce_all(how, src, dim, size, belongs, out, rounding):
    result = src.new_zeros(*src.shape[:dim], size, *src.shape[dim + 1 :]) + src[..., :0].sum().to(
        src
    )
    found = torch.full(result.shape, src.shape[dim])
    for place, positions, members in _groups(src, dim, size, belongs):
        old = None if out is None else out[place]
        result[place], position = _reduce(how, members, positions, old, rounding)
        found[place] = src.shape[dim] if position is None else position
    return (result, found) if how in ("min", "max") else result


def scatter(how, src, index, dim, out=None, dim_size=None, rounding="floor"):
    dim %= src.dim()
    index = _expanded(index, src, dim)
    size = dim_size if out is None else out.shape[dim]
    size = size if size is not None else int(index.max()) + 1 if index.numel() else 0

    def belongs(line, place):
        return index[line] == place[dim]

    if "softmax" not in how:
        return _reduce_all(how, src, dim, size, belongs, out, rounding)
    result = src * 0
    for place, positions, members in _groups(src, dim, size, belongs):
        result[(*place[:dim], positions, *place[dim + 1 :])] = getattr(members, how)(0)
    return result


def csr(how, src, indptr):
    dim = indptr.dim() - 1
    offsets, members = indptr.expand(*src.shape[:dim], -1), torch.arange(src.shape[dim])

    def belongs(_, place):
        begin, end = offsets[place[:dim]][place[dim] : place[dim] + 2]
        return (begin <= members) & (members < end)

    return _reduce_all(how, src, dim, indptr.shape[-1] - 1, belongs, None, "trunc")


def gather_coo(src, index):
    dim = index.dim() - 1
    shape = (*src.shape[:dim], index.shape[-1], *src.shape[dim + 1 :])
    return src.gather(dim, _expanded(index, src.new_empty(shape), dim))


def gather_csr(src, indptr, out=None):
    dim = indptr.dim() - 1
    shape = (*src.shape[:dim], int(indptr.max()), *src.shape[dim + 1 :])
    result = (src.new_zeros(shape) if out is None else out) + src[..., :0].sum().to(src)
    offsets = indptr.expand(*src.shape[:dim], -1)
    for *batch, g in itertools.product(*map(range, src.shape[: dim + 1])):
        result[(*batch, slice(*offsets[(*batch,)][g : g + 2]))] = src[(*batch, g)]
    return result
