"""Fine-tune MiniLM on real text of uneven lengths, stock and then with its padding skipped.

The task is to tell which module of Python's library a docstring comes from. It needs transformers,
and downloads sentence-transformers/all-MiniLM-L6-v2.
"""

import argparse
import collections
import copy
import decimal
import inspect
import logging
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import torchmask as tm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = [argparse, collections, decimal, inspect, logging]


def docstrings() -> list[tuple[str, int]]:
    found = {}
    for label, module in enumerate(MODULES):
        classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass)]
        for owner in (module, *classes):
            for _, member in inspect.getmembers(owner, inspect.isfunction):
                found[inspect.getdoc(member)] = label
    return [(text, label) for text, label in found.items() if text]


def fine_tune(model: Any, batches: list[Any]) -> tuple[Tensor, float]:
    """The loss of each step, and the seconds that the steps after the first took."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses, ends = [], []
    for batch in batches:
        loss = model.train()(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    return torch.tensor(losses), ends[-1] - ends[0]


def main() -> None:
    device, rows = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 16)
    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(MODEL), docstrings()
    batches = []
    for picks in torch.randint(len(examples), (8, rows)).tolist():
        texts, labels = zip(*(examples[pick] for pick in picks), strict=True)
        batch = tokenizer(
            list(texts), padding=True, truncation=True, max_length=128, return_tensors="pt"
        )
        batch["labels"] = torch.tensor(labels)
        batches.append(batch.to(device))
    real = torch.cat([batch["attention_mask"].flatten() for batch in batches]).float().mean()

    # Dropout is off only so that the two runs can be compared step by step.
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(MODULES), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    ).to(device)
    model = copy.deepcopy(stock)
    tm.patch(model, skip_padding=True)

    (stock_losses, stock_seconds), (losses, seconds) = (
        fine_tune(m, batches) for m in (stock, model)
    )
    torch.testing.assert_close(losses, stock_losses, rtol=0.01, atol=0)
    print(f"{1 - real:.0%} of the positions are padding.")
    print(f"Stock took {stock_seconds:.2f} s, and the patched model {seconds:.2f} s.")
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}: agrees with torch")


if __name__ == "__main__":
    main()
