"""Put image and video features in the places of their tokens, as vision-language models do.

Both go in with one call, and whole rows move: no mask of the embeddings' full shape is made.
"""

import torch
from torch import Tensor

import torchmask as tm

IMAGE, VIDEO = 1000, 1001


def with_torchmask(ids: Tensor, text: Tensor, images: Tensor, videos: Tensor) -> Tensor:
    return tm.unmask([ids == IMAGE, ids == VIDEO], [images, videos], default=text)


def with_torch(ids: Tensor, text: Tensor, images: Tensor, videos: Tensor) -> Tensor:
    merged = text.masked_scatter((ids == IMAGE)[..., None].expand_as(text), images)
    return merged.masked_scatter((ids == VIDEO)[..., None].expand_as(text), videos)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(1000, (2, 512), device=device)
    ids[0, 10:74] = ids[1, 300:364] = IMAGE
    ids[1, 20:276] = VIDEO
    features = [
        torch.randn(*rows, 256, device=device, requires_grad=True)
        for rows in (ids.shape, (128,), (256,))
    ]

    results = []
    for merge in (with_torchmask, with_torch):
        merged = merge(ids, *features)
        results.append((merged, torch.autograd.grad(merged.square().sum(), features)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    print("128 image and 256 video features merged: agrees with torch")


if __name__ == "__main__":
    main()
