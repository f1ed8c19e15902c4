"""`finetune`."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from torchferry import read, rng
from torchferry._base.files import PathLike
from torchferry._base.messages import counted
from torchferry._base.options import optional_integer
from torchferry._batch.rows import Rows
from torchferry._finetune.folder import Folder
from torchferry._finetune.labels import Example, check_classes, read_examples, split
from torchferry._finetune.network import Network, is_for_images
from torchferry._finetune.report import Report
from torchferry._model.identity import identity_of
from torchferry._predict.api import predict
from torchferry._progress import announce
from torchferry._strategy import choose_strategy
from torchferry._train.fit import fit
from torchferry.callbacks import Checkpoint, EarlyStopping, Schedule
from torchferry.tasks import Classify

_TEXT_RATE, _IMAGE_RATE = 1e-4, 2e-5
_ROWS_TO_SEE, _LEAST_EPOCHS, _MOST_EPOCHS = 12_000, 2, 4
_CHECKPOINT_STEPS = 250


def finetune(
    model: PathLike,
    data: Any,
    *,
    inputs: str | Sequence[str] | None = None,
    label: str | None = None,
    out: PathLike,
    valid: Any = 0.1,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Classify:
    """Train a classifier of texts, pairs of texts or images. The same call resumes a killed one.

    Args:
        model: A Hugging Face name or folder.
        data: A table or its path, or a folder with a subfolder of images for each class.
        inputs: One or two columns of text, or one of images. By default, all but the label.
        label: The column of class names, by default `label`.
        out: Becomes a Hugging Face folder with the best epoch's weights and `report.html`.
        valid: The share of each class to hold out, or data like `data`.
        epochs: By default 4, and down to 2 for many rows.
        lr: The highest learning rate, by default 1e-4, and 2e-5 for images.
        batch_size: By default 16, and 32 from 2,000 rows on.
        overwrite: Replace the model or the unfinished work of another run.
    """
    name = os.fspath(model)
    epochs = optional_integer("epochs", epochs)
    batch_size = optional_integer("batch_size", batch_size)
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr must be above 0, not {lr!r}.")
    if valid is None or (isinstance(valid, int | float) and not 0 < valid < 1):
        raise ValueError(f"valid must be a fraction between 0 and 1, or data, not {valid!r}.")
    on_rank_zero = choose_strategy(is_patient=True).on_rank_zero
    with Folder(out, overwrite) as folder, rng.fork():
        rng.seed(seed)
        on_rank_zero(folder.check)
        takes_images = is_for_images(name)
        columns = [inputs] if isinstance(inputs, str) else list(inputs or ())
        reading = {key: value for key, value in getattr(data, "_how", {}).items() if value}
        table, train = read_examples(data, columns, label, takes_images)
        left_out = len(table) - len(train)
        if isinstance(valid, float):
            train, held_out = split(train, valid, seed)
        else:
            table, held_out = read_examples(valid, columns, label, takes_images)
            left_out += len(table) - len(held_out)
        classes = check_classes(train, held_out)
        epochs = epochs or default_epochs(len(train))
        batch_size = batch_size or (16 if len(train) < 2000 else 32)
        lr = lr or (_IMAGE_RATE if takes_images else _TEXT_RATE)
        settings: Any = {"epochs": epochs, "lr": lr, "batch_size": batch_size}
        network = Network(name, classes, takes_images)
        rows = [[(example.key, example.label) for example in side] for side in (train, held_out)]
        job = {"the model": network.model.state_dict(), "the rows": [rows, reading], "seed": seed}
        if on_rank_zero(lambda: folder.begin(identity_of(job | settings))):
            plan = f"Training on {len(train):,} rows of {len(classes):,} classes"
            plan += f", and validating on {len(held_out):,}."
            if left_out:
                plan += f" Left out {counted(left_out, 'row')} without a label or an input."
            announce(plan, None)
            network.fit_head(train, reading)
            sides = [network.data(side, reading) for side in (train, held_out)]
            _fit(network, sides, folder, **settings)
            on_rank_zero(_save, network, folder, table, held_out, label or "label", reading)
        else:
            announce(f"{out} is up to date.", None)
    return Classify(folder.out)


def default_epochs(rows: int) -> int:
    return min(max(_ROWS_TO_SEE // rows, _LEAST_EPOCHS), _MOST_EPOCHS)


def _fit(
    network: Network, sides: list[Any], folder: Folder, epochs: int, lr: float, batch_size: int
) -> None:
    model, head = network.model, list(network.head.parameters())
    body = [w for w in model.parameters() if w.requires_grad and all(w is not own for own in head)]
    # The size of the head's weights follows that of the features, which differs between models.
    head_rate = 100 * lr * float(head[0].detach().std())
    groups: Any = [{"params": body}, {"params": head, "lr": head_rate}]
    optimizer = torch.optim.AdamW(groups, lr, fused=True)

    def up_and_down(steps: int) -> LambdaLR:
        up = steps // 10 + 1
        return LambdaLR(optimizer, lambda n: min((n + 1) / up, (steps - n) / (steps - up + 1)))

    saving: Any = {"every_steps": _CHECKPOINT_STEPS, "trainable_only": True}
    fit(
        model,
        sides[0],
        valid=sides[1],
        prepare=lambda batch: (network.collate(batch[0]), batch[1]),
        call=network.logits,
        loss=nn.functional.cross_entropy,
        metrics={"accuracy": _accuracy, "brier": _brier},
        optimizer=optimizer,
        epochs=epochs,
        batch_size=batch_size,
        micro_batch_size="auto",
        clip_norm=1.0,
        callbacks=[
            Schedule(up_and_down),
            EarlyStopping("valid_brier", mode="min", patience=3),
            Checkpoint(folder.checkpoints, resume="force", **saving),  # `folder` checked the job.
        ],
    )


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) == labels).double().mean())


def _brier(logits: Tensor, labels: Tensor) -> float:
    """Return the probabilities' squared error. Unlike the loss, no wrong label can dominate it."""
    errors = logits.softmax(1) - nn.functional.one_hot(labels, logits.shape[1])
    return float(errors.square().sum(1).mean())


def _save(
    network: Network, folder: Folder, table: Any, valid: list[Example], label: str, reading: Any
) -> None:
    """Write the folder, with a report on what the model that is saved there predicts."""
    network.save(folder.draft)
    inputs: Any = [example.input for example in valid]
    inputs = Rows(inputs) if isinstance(inputs[0], tuple) else read.images(inputs, **reading)
    found = predict(Classify(folder.draft), inputs, device="auto")
    rows = [example.row for example in valid]
    report = Report(table.take(rows), label, found["label"], found["score"], rows)
    report.save_html(folder.draft / "report.html")
    folder.publish()
    announce(f"On the validation rows: {report.headline()}", None)
