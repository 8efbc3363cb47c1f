"""Kernels for dropout, masks, LoRA, gathers and scatters, which `patch` brings to whole models.

Importing this compiles nothing. The first call on a device builds that device's library.
"""

from torchmask import nn
from torchmask._integrations.patch import patch, unpatch
from torchmask._integrations.routes import disable, enable, override, route_counts
from torchmask._integrations.tally import report
from torchmask._ops.aggregate import aggregate, embedding_bag
from torchmask._ops.dropout import (
    alpha_dropout,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    dropout_add,
    dropout_mask,
    feature_alpha_dropout,
)
from torchmask._ops.edges import edge_dot, segment_softmax
from torchmask._ops.groups import Groups
from torchmask._ops.lora import dropout_linear, lora_add, lora_linear
from torchmask._ops.masks import (
    argwhere,
    compress,
    decompress,
    masked_copy,
    masked_copy_,
    masked_fill,
    masked_fill_,
    masked_put,
    masked_put_,
    masked_scatter,
    masked_scatter_,
    masked_select,
    nonzero,
    nonzero_static,
    unmask,
)
from torchmask._ops.packed_mask import PackedMask
from torchmask._ops.scatter import (
    gather,
    index_add,
    index_add_,
    index_copy,
    index_copy_,
    scatter_add,
    scatter_add_,
    scatter_reduce,
    scatter_reduce_,
)
from torchmask._ops.take import embedding, index_select, take
from torchmask._runtime.loading import load_ops
from torchmask._version import __version__ as __version__

__all__ = [
    "Groups",
    "PackedMask",
    "aggregate",
    "alpha_dropout",
    "argwhere",
    "compress",
    "decompress",
    "disable",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add",
    "dropout_linear",
    "dropout_mask",
    "edge_dot",
    "embedding",
    "embedding_bag",
    "enable",
    "feature_alpha_dropout",
    "gather",
    "index_add",
    "index_add_",
    "index_copy",
    "index_copy_",
    "index_select",
    "load_ops",
    "lora_add",
    "lora_linear",
    "masked_copy",
    "masked_copy_",
    "masked_fill",
    "masked_fill_",
    "masked_put",
    "masked_put_",
    "masked_scatter",
    "masked_scatter_",
    "masked_select",
    "nn",
    "nonzero",
    "nonzero_static",
    "override",
    "patch",
    "report",
    "route_counts",
    "scatter_add",
    "scatter_add_",
    "scatter_reduce",
    "scatter_reduce_",
    "segment_softmax",
    "take",
    "unmask",
    "unpatch",
]
