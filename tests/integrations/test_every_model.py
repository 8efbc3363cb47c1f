"""Each language model and classifier of transformers gives stock's numbers, or is declined aloud.

This is what the lists in `verified.py` rest on. To serve another class, add it and run this.
"""

import copy
import warnings

import pytest
import torch
from packed_models import assert_same_cache
from tiny_models import (
    LAYOUTS,
    assert_like_stock,
    classifiers,
    exact_model,
    labelled_batch,
    language_models,
    loss_and_gradients,
    multimodal_models,
    padded_batch,
    tokens_run,
)

import torchmask as tm
from torchmask._integrations.transformers import mixers, verified

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("any_size")]

NAN_IN_STOCK = "Gemma3n"  # On a tiny config.


def stock_and_patched(name, device, batch_for, **options):
    """Also says whether `patch` declined the model."""
    try:
        stock = exact_model(name, device)
        if getattr(stock.config.get_text_config(), "pad_token_id", 0) is None:
            stock.config.get_text_config().pad_token_id = 0
        loss_and_gradients(copy.deepcopy(stock), **batch_for(stock))
    except Exception as error:
        assert name not in verified.LANGUAGE_HEADS, error
        pytest.skip(f"the stock model does not train on a tiny config: {error!r:.100}")
    model = copy.deepcopy(stock)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tm.patch(model, **options)
    said = [str(w.message) for w in caught if "torchmask.patch" in str(w.message)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tm.patch(stock)  # Both then draw the same masks, in any dropout that has no setting.
    return stock, model, bool(said)


@pytest.mark.parametrize("name", language_models() + multimodal_models())
def test_skipping_ignored_labels(name):
    batch = labelled_batch()
    stock, model, declined = stock_and_patched(
        name, "cpu", lambda _: batch, skip_ignored_labels=True
    )
    assert declined == (name not in verified.LANGUAGE_HEADS)
    others = [{"shift_labels": batch["labels"].flip(1)}, {"num_items_in_batch": torch.tensor(7)}]
    for options in [{}] if declined else [{}, *others]:
        try:
            expected = loss_and_gradients(stock, **batch, **options)[0]
        except TypeError:
            continue
        actual, output = loss_and_gradients(model, **batch, **options)
        assert_like_stock(actual, expected, equal_nan=name.startswith(NAN_IN_STOCK))
        assert (output.logits is not None) == declined


def batch_for(model, layout="right"):
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    batch, name = padded_batch(layout, model.device, pad), type(model).__name__
    if "Sequence" in name:
        batch["labels"] = torch.arange(len(batch["labels"]), device=model.device) % 2
    elif "Token" in name:
        batch["labels"] = batch["labels"].where(batch["labels"] < 0, batch["labels"] % 2)
    return batch


@pytest.mark.parametrize("name", language_models() + classifiers() + multimodal_models())
def test_skipping_padding_and_sharing_prefixes(name):
    stock, model, declined = stock_and_patched(name, "cpu", batch_for, share_prefixes=True)
    in_buckets = verified.is_among(body := verified.body_of(model), verified.IN_BUCKETS)
    if verified.is_among(body, verified.HYBRIDS):
        assert any(map(mixers.is_mixer, body.modules()))
    for layout in ["prefixes"] if declined else LAYOUTS:
        batch = batch_for(stock, layout)
        with tokens_run() as counts:
            actual, output = loss_and_gradients(model, **batch)
        expected, stock_output = loss_and_gradients(stock, **batch)
        assert_like_stock(actual, expected, equal_nan=name.startswith(NAN_IN_STOCK))
        real = batch["attention_mask"].bool()
        if output.logits.shape[:2] == real.shape:
            torch.testing.assert_close(
                output.logits[real], stock_output.logits[real], rtol=1e-3, atol=1e-4
            )
        assert output.logits.isfinite().all() or not stock_output.logits.isfinite().all()
        if real[:, 0].all() and not (in_buckets and layout == "holes"):
            assert bool(counts) != declined
    if not (declined or in_buckets):
        for each in (model, stock):
            each.config.get_text_config().use_cache = True
        batch = batch_for(stock, "prefixes")
        with tokens_run() as counts, torch.no_grad():
            outputs = [each.eval()(**batch) for each in (model, stock)]
        assert counts
        assert list(outputs[0]) == list(outputs[1])
        assert_same_cache(*outputs, batch["attention_mask"])


@pytest.mark.cuda
@pytest.mark.parametrize("name", language_models())
def test_flash_attention_stands_in_for_stocks(name):
    with torch.device("meta"):
        try:
            body = type(exact_model(name, "meta").base_model).__name__
        except Exception:
            body = None
    if body not in verified.BODIES - verified.IN_BUCKETS - {
        "XmodModel"
    }:  # Stock X-MOD fails under autocast.
        pytest.skip("not served")
    stock, model, declined = stock_and_patched(name, "cuda", batch_for, share_prefixes=True)
    for layout in [] if declined else ["right", "holes", "prefixes"]:
        batch = batch_for(stock, layout)
        real = batch["attention_mask"].bool()
        with torch.no_grad():
            exact = stock(**batch).logits[real]
            with torch.autocast("cuda", torch.float16):
                errors = [(m(**batch).logits[real] - exact).abs().median() for m in (model, stock)]
        assert errors[0] <= 3 * errors[1]
