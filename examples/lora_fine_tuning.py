"""Fine-tune a small Llama with LoRA, on answers whose prompts have no labels.

It needs peft and transformers. The model is random, so that nothing is downloaded: for a real one,
use `AutoModelForCausalLM.from_pretrained`.
"""

import copy

import peft
import torch
import transformers
from torch import Tensor

import torchmask as tm


def fine_tune(model: torch.nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    losses = []
    model.train()
    for _ in range(20):
        loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    llama = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, target_modules="all-linear")
    stock = peft.get_peft_model(transformers.LlamaForCausalLM(llama), lora).to(device)

    tokens = torch.randint(1000, (8, 32), device=device)
    labels = tokens.clone()
    labels[:, :24] = -100  # The prompt.

    model = copy.deepcopy(stock)
    tm.patch(model, skip_ignored_labels=True)
    losses = fine_tune(model, tokens, labels)

    # The two runs draw different dropout masks, so their losses are close and not equal.
    torch.testing.assert_close(losses, fine_tune(stock, tokens, labels), rtol=0.01, atol=0)
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}: agrees with torch")


if __name__ == "__main__":
    main()
