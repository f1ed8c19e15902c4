"""Logs of a run's numbers: to a function, to a CSV file, or to TensorBoard."""

import csv
import io
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry import rng
from torchferry._base.files import PathLike, atomic_write, sync
from torchferry._base.options import optional_integer, require
from torchferry._convert.arrays import Array, is_image
from torchferry._strategy import is_main
from torchferry._train.hooks import BuiltIn
from torchferry._train.means import numbers
from torchferry._train.state import State, run_of
from torchferry.plot import _pixels


class _Logger(BuiltIn):
    """Decides what is logged at each event, and gives that to a subclass's `_add`."""

    _has_stats = False
    _averaged: Sequence[str] = ()  # The steps' numbers whose means have been in `metrics`.

    def on_run_start(self, state: State) -> None:
        run_of(state).needs_optimizer_stats |= self._has_stats
        if not state.steps_done:  # This callback may have served before.
            self.load_state_dict({})

    def on_batch_end(self, state: State) -> None:
        is_due = self._every_steps and state.steps_done % self._every_steps == 0
        self._log(state, numbers(state.output) if is_due else None)

    def on_epoch_end(self, state: State) -> None:
        self._averaged = list(dict.fromkeys([*self._averaged, *run_of(state).means.sums]))
        means = _cells(state, _epoch_means(state))
        if self._every_steps:  # A name must never hold both means and single steps.
            means = {f"epoch_{k}" if k in self._averaged else k: v for k, v in means.items()}
        self._log(state, means)

    def on_run_end(self, state: State) -> None:
        has_means = run_of(state).is_mid_epoch and not self._every_steps
        self._log(state, _cells(state, _epoch_means(state)) if has_means else None)

    def _log(self, state: State, due: dict[str, float] | None) -> None:
        """Log what is `due`, and this step's evaluations even if nothing is."""
        values = self._evaluated(state)
        if due is not None:
            values = self._kept(state) | due | values
        if values or due is not None:
            self._add(state, values | (_optimizer_stats(state) if self._has_stats else {}))

    def _evaluated(self, state: State) -> dict[str, Any]:
        """Return what the evaluations of this step gave."""
        return _cells(state, _evaluated_now(state))

    def _kept(self, state: State) -> dict[str, float]:
        """Return what other callbacks keep in `metrics`."""
        timed = {*run_of(state).evaluations.steps, *_epoch_means(state), *self._averaged}
        return _cells(state, [name for name in state.metrics if name not in timed])

    def _add(self, state: State, values: dict[str, Any]) -> None:
        """Take in values of the current step. It may be called again at that step."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"averaged": self._averaged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averaged = state.get("averaged", ())


def _cells(state: State, names: Iterable[str]) -> dict[str, float]:
    """Return these metrics as floats. One with a value for each class gives `name_0` and so on."""
    metrics = {name: state.metrics.get(name) for name in names}
    by_class = {
        f"{name}_{index}": item
        for name, value in metrics.items()
        if type(value) is list
        for index, item in enumerate(value)
    }
    return numbers(metrics) | {k: v for k, v in numbers(by_class).items() if k not in metrics}


def _epoch_means(state: State) -> list[str]:
    """Return the names of the metrics that sum up an epoch's training batches."""
    return [*run_of(state).means.sums, *run_of(state).training_metrics]


def _evaluated_now(state: State) -> list[str]:
    """Return the names of the metrics that an evaluation has set at this step."""
    return [
        name for name, step in run_of(state).evaluations.steps.items() if step == state.steps_done
    ]


def _optimizer_stats(state: State) -> dict[str, float]:
    """Return the last step's `lr`, `lr_1` and so on and `grad_norm`, where those names are free."""
    step = run_of(state).last_step
    rates = {f"lr_{n}" if n else "lr": rate for n, rate in enumerate(step.learning_rates)}
    stats = numbers(rates | {"grad_norm": step.grad_norm})
    return {k: v for k, v in stats.items() if k not in state.metrics and k not in state.output}


class Log(_Logger):
    """Call `fn(values, step)` on rank 0, as `mlflow.log_metrics` and `wandb.log` are called.

    `values` holds floats that are new: each epoch's means and each evaluation, and with
    `every_steps` the step's own numbers, whose means then become `epoch_<name>`. With them come
    the last step's `lr` (and `lr_1` and so on for further groups) and, in `fit`, its `grad_norm`.

    >>> from torchferry import Recipe
    >>> _ = Recipe(lambda batch: {"n": batch}, [1, 2], callbacks=[Log(print)]).run(2)
    {'n': 1.5} 2
    {'n': 1.5} 4
    """

    _stage = "logs"
    _has_stats = True

    def __init__(
        self, fn: Callable[[dict[str, float], int], object], *, every_steps: int | None = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Log takes a function of (values, step), not a {type(fn).__name__}.")
        self._fn = fn
        self._every_steps = optional_integer("every_steps", every_steps)
        self._given: dict[str, tuple[int, float]] = {}  # The last step and value of each name.

    def _kept(self, state: State) -> dict[str, float]:
        """Return only those that have changed. Their `repr` is compared, so that NaN is NaN."""
        last = {name: repr(value) for name, (_, value) in self._given.items()}
        return {k: v for k, v in super()._kept(state).items() if last.get(str(k)) != repr(v)}

    def _add(self, state: State, values: dict[str, Any]) -> None:
        given = {name for name, (step, _) in self._given.items() if step == state.steps_done}
        new = {str(name): value for name, value in values.items() if str(name) not in given}
        if new and not run_of(state).strategy.rank:
            with rng.fork():  # A tracker may draw its ids from the global generators.
                self._fn(dict(new), state.steps_done)
            self._given |= {name: (state.steps_done, value) for name, value in new.items()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._given = dict(state.get("given", {}))


class _FileLogger(_Logger):
    """Writes one row a step, once no more can be added to it, however often the run is resumed."""

    _row: dict[str, Any] | None = None
    _count = 0  # Rows written.
    _last_step = 0  # That of the last row written.

    def __init__(self, every_steps: int | None, optimizer_stats: bool) -> None:
        self._every_steps = optional_integer("every_steps", every_steps)
        self._has_stats = optimizer_stats

    def on_run_start(self, state: State) -> None:
        super().on_run_start(state)
        run = run_of(state)
        if is_main():
            self._open(run.cleanup)
        run.cleanup.callback(self._flush)

    def on_batch_start(self, state: State) -> None:
        self._flush()

    def _add(self, state: State, values: dict[str, Any]) -> None:
        if values and state.steps_done > self._last_step:
            epoch = state.epoch + run_of(state).is_mid_epoch
            values = (self._row["values"] if self._row else {}) | values
            self._row = {"epoch": epoch, "step": state.steps_done, "values": values}

    def _flush(self) -> None:
        if self._row is not None:
            row = self._row
            self._row = None
            if is_main():
                self._write(row["epoch"], row["step"], row["values"])
            self._count += 1
            self._last_step = row["step"]

    def state_dict(self) -> dict[str, Any]:
        if self._count:
            self._sync()  # A checkpoint must not count rows that a crash could still lose.
        own = {"row": self._row, "count": self._count, "last_step": self._last_step}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._row = state.get("row")
        self._count = state.get("count", 0)
        self._last_step = state.get("last_step", 0)

    def _open(self, cleanup: ExitStack) -> None:
        """Start writing, and drop what was logged after the checkpoint."""
        raise NotImplementedError

    def _write(self, epoch: int, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def _sync(self) -> None:
        raise NotImplementedError


class CSVLogger(_FileLogger):
    """Log to a CSV file, with the columns `epoch`, `step` and one for each metric.

    With `every_steps` it logs the step's own numbers too, and their means become `epoch_<name>`.
    A name that a spreadsheet would take for a formula or a number is given a leading `'`.
    `optimizer_stats` adds `lr` and `grad_norm`, as `Log` gives them.
    """

    def __init__(
        self, path: PathLike, *, every_steps: int | None = None, optimizer_stats: bool = False
    ) -> None:
        super().__init__(every_steps, optimizer_stats)
        self.path = Path(path)
        self._header = ["epoch", "step"]

    def _open(self, cleanup: ExitStack) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        header, *rows = self._read()
        if header[:2] != ["epoch", "step"]:
            raise FileExistsError(f"{self.path} is not a log, and would be lost. Use another path.")
        kept = rows[: self._count]
        self._count = len(kept)
        # Columns are only ever added on the right, so those of the dropped rows are the last.
        width = max([2, *(index + 1 for row in kept for index, cell in enumerate(row) if cell)])
        self._rewrite(header[:width], [row[:width] for row in kept])

    def _read(self) -> list[list[str]]:
        if not self.path.exists():
            return [["epoch", "step"]]
        with self.path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            return list(csv.reader(file)) or [["epoch", "step"]]

    def _rewrite(self, header: list[str], rows: list[list[str]]) -> None:
        # Spreadsheets guess at other encodings without a byte-order mark, which ASCII can spare.
        encoding = "utf-8" if "".join(header).isascii() else "utf-8-sig"
        padded = [row + [""] * (len(header) - len(row)) for row in rows]
        with atomic_write(self.path) as draft:
            draft.write_text(_as_csv([header, *padded]), encoding, "backslashreplace", newline="")
        self._header = header

    def _write(self, epoch: int, step: int, values: dict[str, float]) -> None:
        row = {"epoch": epoch, "step": step, **{_column(k): v for k, v in values.items()}}
        if new := [name for name in row if name not in self._header]:
            self._rewrite(self._header + new, self._read()[1:])
        with self.path.open("a", newline="", encoding="utf-8") as file:
            file.write(_as_csv([[row.get(name, "") for name in self._header]]))

    def _sync(self) -> None:
        if self.path.exists():
            sync(self.path)


def _as_csv(rows: list[Any]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _column(name: Any) -> str:
    """Return the header of a metric's column, which a spreadsheet will read as text."""
    text = str(name)
    if text in ("epoch", "step"):
        return f"metric_{text}"
    is_word = (text[:1].isalpha() or text[:1] == "_") and text.lower() not in ("true", "false")
    # Where the list separator is a semicolon or a tab, what follows one starts a new cell.
    for separator in ";\t":
        text = text.replace(separator, f"{separator}'")
    return text if is_word else f"'{text}"


class TensorBoard(_FileLogger):
    """Log to TensorBoard event files in `folder`. Names and options are as in `CSVLogger`.

    It also shows the images, batches of images and figures that a `Call` returns.
    """

    def __init__(
        self, folder: PathLike, *, every_steps: int | None = None, optimizer_stats: bool = False
    ) -> None:
        super().__init__(every_steps, optimizer_stats)
        require("tensorboard", "tensorboard")
        self.folder = Path(folder)
        self._writer: Any = None

    def _open(self, cleanup: ExitStack) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(os.fspath(self.folder), purge_step=self._last_step + 1)
        cleanup.callback(setattr, self, "_writer", None)
        cleanup.callback(self._writer.close)

    def _evaluated(self, state: State) -> dict[str, Any]:
        values = super()._evaluated(state)
        held = self._row["values"] if self._row else {}
        for name in _evaluated_now(state) if is_main() else ():
            if name not in held and (images := _images(state.metrics.get(name))):
                values[name] = _as_bytes(images)
        return values

    def _write(self, epoch: int, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, float):
                self._writer.add_scalar(str(name), value, step)
            else:
                self._writer.add_images(str(name), value, step, dataformats="NHWC")

    def _sync(self) -> None:
        if self._writer is not None:
            self._writer.flush()


def _images(value: Any) -> list[Array]:
    """Return the pixels of an image, a batch of images or a figure. Other values have none."""
    figures = sys.modules.get("matplotlib.figure")
    if figures is not None and isinstance(value, figures.Figure):
        from PIL import Image  # matplotlib depends on it.

        value.savefig(buffer := io.BytesIO(), format="png")
        value = Image.open(buffer)
    if is_image(value):
        return [_pixels.read(value)]
    if not isinstance(value, Tensor | np.ndarray) or value.ndim not in (3, 4):
        return []
    try:
        return [_pixels.read(image) for image in (value if value.ndim == 4 else [value])]
    except (TypeError, ValueError):  # Not every array that a callback keeps is an image.
        return []


def _as_bytes(images: list[Array]) -> Tensor:
    """Return the images as uint8 of shape (images, height, width, 3)."""
    column = np.concatenate(images)  # One range of values serves all, so that they compare.
    if column.ndim == 2:
        column = np.stack([column] * 3, axis=-1)
    rgba = _pixels.colours(column, None, None)
    on_white = 1 - rgba[..., 3:] * (1 - rgba[..., :3])
    pixels = torch.from_numpy((255 * on_white).round().astype(np.uint8))
    return pixels.reshape(len(images), -1, *pixels.shape[1:])
