"""Moves several small tensors between the host and a device at the price of one."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_host(tensors: dict[str, Tensor]) -> dict[str, NDArray[Any]]:
    """This is the one host sync of a call."""
    *first, last = tensors.values()
    copies = [t.to(last.device).to("cpu", non_blocking=last.is_cuda) for t in first] + [last.cpu()]
    return {name: copy.numpy() for name, copy in zip(tensors, copies, strict=True)}


def to_device(arrays: list[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """CUDA reads pageable memory before an asynchronous upload returns, so this need not wait."""
    joined = torch.from_numpy(np.concatenate(arrays)).to(device, non_blocking=device.type == "cuda")
    # As views, they would have compiled code guard on the length of the whole.
    return [part.data for part in joined.split([len(array) for array in arrays])]
