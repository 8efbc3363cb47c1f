"""A script for TRL's SFTTrainer that knows nothing of torchmask. It prints its figures as JSON.

The task is to write a function of Python's library, given its docstring.
"""

import argparse
import ast
import json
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


def main(config: Path, folder: str) -> None:
    data = functions(640)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(config), dtype=torch.bfloat16
        )
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=4,
            learning_rate=2e-4,
            bf16=True,
            disable_tqdm=True,
        ),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer_for(data, model.config.vocab_size),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    metrics = trainer.train().metrics
    figures = {
        "seconds": round(metrics["train_runtime"], 1),
        "loss": round(metrics["train_loss"], 3),
        "reserved_bytes": torch.cuda.max_memory_reserved(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the folder of a causal model's config.json")
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), folder=folder)
