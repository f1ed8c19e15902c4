"""Fine-tuning MiniLM on texts of mixed lengths, against a padded loop and the Trainer."""

import contextlib
import copy
import io
import tempfile

import datasets
import torch
from embedding import NAME, paragraphs
from harness import OURS, race, report
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_pt_utils import get_length_grouped_indices

import torchferry as ferry

BATCH, RATE = 32, 5e-5
GROUPED = "Trainer, grouped by length (other batches)"


def main():
    texts = paragraphs(6 * BATCH)
    labels = torch.tensor(['"' in text for text in texts]).long()
    tokenizer = AutoTokenizer.from_pretrained(NAME, model_max_length=256)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    pretrained = AutoModelForSequenceClassification.from_pretrained(NAME, **no_dropout).train()

    def tokenize(batch):
        inputs = tokenizer(batch[0], padding=True, truncation=True, return_tensors="pt")
        return {**inputs, "labels": batch[1]}

    def start():
        """Trainer's own optimizer, and its clipping below."""
        model = copy.deepcopy(pretrained)
        return model, torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)

    def ours():
        model, optimizer = start()
        order = {"epochs": 1, "batch_size": BATCH, "shuffle": False, "progress": False}
        options = {"loss": "model", "prepare": tokenize, "clip_norm": 1.0, **order}
        ferry.fit(model, (texts, labels), optimizer=optimizer, micro_batch_size="auto", **options)
        return model

    def padded_loop():
        model, optimizer = start()
        for first in range(0, len(texts), BATCH):
            rows = slice(first, first + BATCH)
            optimizer.zero_grad()
            model(**tokenize((texts[rows], labels[rows]))).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model

    tokens = datasets.Dataset.from_dict({**tokenizer(texts, truncation=True), "labels": labels})

    # Left to itself, Trainer does not group so few rows. This is how it groups a large dataset.
    lengths = [len(ids) for ids in tokens["input_ids"]]
    grouped = tokens.select(get_length_grouped_indices(lengths, BATCH, mega_batch_mult=50))

    def trainer(rows):
        model = copy.deepcopy(pretrained)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            arguments = TrainingArguments(
                folder,
                per_device_train_batch_size=BATCH,
                num_train_epochs=1,
                learning_rate=RATE,
                lr_scheduler_type="constant",
                train_sampling_strategy="sequential",
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                use_cpu=True,
            )
            Trainer(model, arguments, DataCollatorWithPadding(tokenizer), rows).train()
        return model if rows is tokens else None

    def agree(model, other):
        """Adam makes a whole step of a gradient that is only rounding, so norms are compared."""
        if other is not None:
            first, *moved = (
                torch.nn.utils.parameters_to_vector(net.parameters())
                for net in (pretrained, model, other)
            )
            assert (moved[0] - moved[1]).norm() < 0.01 * (moved[1] - first).norm()

    rivals = {
        OURS: ours,
        "padded hand loop": padded_loop,
        "Trainer": lambda: trainer(tokens),
        GROUPED: lambda: trainer(grouped),
    }
    times = race(rivals, agree=agree, rounds=3)
    title = f"Fine-tuning MiniLM on {len(texts)} paragraphs, in batches of {BATCH}"
    report(title, times, {"padded hand loop": 0.45, "Trainer": 0.45})


if __name__ == "__main__":
    main()
