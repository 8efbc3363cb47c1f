"""The rewrites that spare transformers' models work: padding, repeated prefixes, ignored labels.

A *body* is a stack of blocks with no task, such as `LlamaModel`. A *head model* holds a body and
computes a loss, as `LlamaForCausalLM` does. In a multimodal model the body is the text model, and a
*trunk* holds that and the image encoder. Importing this package does not import transformers.

    models.py      the class of a patched model, whose forward hands each call to calls.py
    calls.py       the one way that a call goes: judge the model, judge the call, plan, run
    reasons.py     every reason to run as stock
    verdicts.py    the verdict on a model, which lasts while snapshot.py sees no change in it
    known_code.py  which modules, hooks and functions treat each token on its own
    verified.py    the classes that the tests have shown to work
    readers.py     the code that reads a model's outputs, and the check that it reads no padding
    plan.py        which tokens run, worked out on the host
    tokens.py      that plan on the device
    packing.py     a body on those tokens, laid end to end
    attention.py   attention over such tokens, by flash attention where it can be
    rows.py        the same tokens as rows again, for other attention and for mixers.py
    caches.py      the cache that such a call returns
    replays.py     such a call as a CUDA graph, with its sizes rounded up by buckets.py
    labels.py      an output head on the labelled positions
"""
