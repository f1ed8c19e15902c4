"""Fine-tune a Hugging Face classifier from dict batches, with warm-up and F1.

It learns whether a paragraph of Python's built-in help is about statements or special methods.
"""

import argparse
from pydoc_data.topics import topics

import torch
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
)

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--max-length", type=int, default=64, help="in tokens")
args = parser.parse_args()


def paragraphs(topic):
    return [" ".join(p.split()) for p in topics[topic].split("\n\n") if len(p.split()) >= 15]


statements, methods = paragraphs("compound"), paragraphs("specialnames")
texts, labels = statements + methods, [0] * len(statements) + [1] * len(methods)
texts, valid_texts, labels, valid_labels = train_test_split(
    texts, labels, test_size=0.2, stratify=labels, random_state=0
)

ferry.rng.seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def warm_up(total_steps):
    return get_linear_schedule_with_warmup(optimizer, total_steps // 10, total_steps)


def tokenize(batch):
    tokens = tokenizer(batch["text"], padding=True, truncation=True, max_length=args.max_length)
    return {**tokens, "labels": batch["labels"]}


state = ferry.fit(
    model,
    {"text": texts, "labels": labels},
    prepare=tokenize,
    loss="model",
    optimizer=optimizer,
    steps=args.steps,
    batch_size=16,
    micro_batch_size="auto",
    clip_norm=1.0,
    valid={"text": valid_texts, "labels": valid_labels},
    metrics={"f1": lambda logits, labels: f1_score(labels, logits.argmax(1))},
    callbacks=[ferry.callbacks.Schedule(warm_up)],
)
print(f"F1 on {len(valid_texts)} held-out paragraphs: {state.metrics['valid_f1']:.3f}")
