"""Fine-tune a causal model on Python's built-in help with LoRA, and save the best adapter.

Stop it and run it again, and it goes on from its last checkpoint, which is a few megabytes.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchferry as ferry
from torchferry.callbacks import Checkpoint, EarlyStopping

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="of GPT-2's family")
parser.add_argument("--out", default="runs/lora")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--texts", type=int, default=200)
parser.add_argument("--max-length", type=int, default=64, help="in tokens")
args = parser.parse_args()

paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
texts = [text for text in dict.fromkeys(paragraphs) if len(text.split()) >= 15][: args.texts]
train, valid = texts[: -len(texts) // 10], texts[-len(texts) // 10 :]

ferry.rng.seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora).train()


def tokenize(texts):
    tokens = tokenizer(
        texts, padding=True, truncation=True, max_length=args.max_length, return_tensors="pt"
    )
    return {**tokens, "labels": tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)}


state = ferry.fit(
    model,
    train,
    prepare=tokenize,
    loss="model",
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3),
    epochs=args.epochs,
    batch_size=16,
    micro_batch_size="auto",
    valid=valid,
    callbacks=[EarlyStopping(patience=2), Checkpoint(args.out, trainable_only=True)],
)
model.save_pretrained(f"{args.out}/adapter")
print("Validation loss by epoch:", *(f"{row['valid_loss']:.3f}" for row in state.history))
