"""A score for each edge of a graph, and its softmax. With `aggregate`, they make attention."""

from torch import Tensor

from torchmask._ops.groups import Groups, check_groups, split_groups, split_index
from torchmask._runtime.dispatch import call
from torchmask._runtime.tracing import traceable

Index = Tensor | Groups


@traceable
def edge_dot(
    left: Tensor, right: Tensor, left_index: Index, right_index: Index, *, check: bool = True
) -> Tensor:
    """`(left[left_index] * right[right_index]).sum(-1)`, with neither gathered tensor made."""
    return call("edge_dot", left, right, *split_index(left_index), *split_index(right_index), check)


@traceable
def segment_softmax(scores: Tensor, groups: Groups) -> Tensor:
    """`torch.softmax` along dim 0 over the members of each group. A member of no group gets 0."""
    check_groups("segment_softmax", groups)
    return call("segment_softmax", scores, *split_groups(groups))


def additive_scores(
    left: Tensor, right: Tensor, left_index: Index, right_index: Index, vector: Tensor, slope: float
) -> Tensor:
    """GATv2's `(vector * leaky_relu(left[left_index] + right[right_index], slope)).sum(-1)`."""
    ends = (*split_index(left_index), *split_index(right_index))
    return call("edge_dot", left, right, *ends, True, vector, slope)


def aggregate_relu(values: Tensor, addends: Tensor, groups: Groups, index: Index) -> Tensor:
    """GINE's `aggregate(relu(values[index] + addends), groups)`."""
    return call("aggregate_relu", values, addends, *split_groups(groups), True, *split_index(index))
