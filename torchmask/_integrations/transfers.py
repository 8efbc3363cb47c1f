"""Moves small tensors between the host and a device, with as little waiting as can be."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_host(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """It waits for the device once."""
    *first, last = (t.detach().float() if t.is_floating_point() else t for t in tensors)
    copies = [t.to(last.device).to("cpu", non_blocking=last.is_cuda) for t in first] + [last.cpu()]
    return [copy.numpy() for copy in copies]


def start_to_host(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Returns a function that waits for the copy, and not for work that is enqueued after it."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
    done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def finish() -> NDArray[Any]:
        if done is not None:
            done.synchronize()
        return copy.numpy()

    return finish


def to_device(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """End to end. CUDA reads pageable memory before the upload returns, so this need not wait."""
    return torch.from_numpy(np.concatenate(arrays)).to(device, non_blocking=device.type == "cuda")


def parts_of(joined: Tensor, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
    # As views, they would have compiled code guard on the length of the whole.
    return [part.data for part in joined.split([len(array) for array in arrays])]
