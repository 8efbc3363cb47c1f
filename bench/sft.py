"""A script for TRL's SFTTrainer that knows nothing of torchmask. It prints its figures as JSON.

The task is to write a function of Python's library, given its docstring.
"""

import argparse
import ast
import json
import resource
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl


def functions(count: int) -> list[dict[str, str]]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                del node.body[0]
                found.append({"prompt": f"{docstring}\n", "completion": ast.unparse(node)})
        if len(found) >= count:
            break
    return found[:count]


def tokenizer_for(examples: list[dict[str, str]], size: int) -> Any:
    pieces = tokenizers.ByteLevelBPETokenizer()
    texts = (text for example in examples for text in example.values())
    pieces.train_from_iterator(
        texts, size, show_progress=False, special_tokens=["<pad>", "<s>", "</s>"]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def main(config: Path, device: str, sampling: str, examples: int, batch: int, folder: str) -> None:
    data, on_gpu = functions(examples), device == "cuda"
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(config),
            dtype=torch.bfloat16 if on_gpu else torch.float32,
        )
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=batch,
            learning_rate=2e-4,
            train_sampling_strategy=sampling,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            disable_tqdm=True,
        ),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer_for(data, model.config.vocab_size),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    metrics = trainer.train().metrics
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = {
        "training_seconds": round(metrics["train_runtime"], 1),
        "loss": round(metrics["train_loss"], 3),
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else resident,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the folder of a causal model's config.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--sampling", choices=["random", "group_by_length"], required=True)
    parser.add_argument("--examples", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), folder=folder)
