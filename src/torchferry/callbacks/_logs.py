"""Write a run's numbers to a file, each step once, however often the run is resumed."""

import csv
import io
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._base.extras import require
from torchferry._base.files import PathLike, atomic_write, sync
from torchferry._base.options import optional_integer
from torchferry._convert.arrays import Array, is_image
from torchferry._strategy.group import is_main
from torchferry._train.hooks import BuiltIn
from torchferry._train.means import numbers
from torchferry._train.state import State, run_of
from torchferry.callbacks._log import (
    cells,
    epoch_means,
    evaluated_now,
    optimizer_stats,
    with_epoch_prefix,
)
from torchferry.plot import _pixels


class _Logger(BuiltIn):
    """Gathers one row a step. It is written once no more can be added to it."""

    _has_stats = False
    _row: dict[str, Any] | None = None
    _count = 0  # Rows written.
    _last_step = 0  # That of the last row written.

    def __init__(self, every_steps: int | None, optimizer_stats: bool) -> None:
        self._every_steps = optional_integer("every_steps", every_steps)
        self._has_stats = optimizer_stats

    def on_run_start(self, state: State) -> None:
        run = run_of(state)
        run.needs_optimizer_stats |= self._has_stats
        if not state.steps_done:
            self.load_state_dict({"row": None, "count": 0, "last_step": 0})
        if is_main():
            self._open(run.cleanup)
        run.cleanup.callback(self._flush)

    def on_batch_start(self, state: State) -> None:
        self._flush()

    def on_batch_end(self, state: State) -> None:
        values = {}
        if self._every_steps and state.steps_done % self._every_steps == 0:
            stale = {*run_of(state).evaluations.steps, *run_of(state).training_metrics}
            values = cells(state, [name for name in state.metrics if name not in stale])
            values |= numbers(state.output)
            values |= cells(state, evaluated_now(state)) | self._stats(state)
        self._add(state, state.epoch + 1, values)

    def on_epoch_end(self, state: State) -> None:
        evaluated = run_of(state).evaluations.steps
        values = cells(state, [name for name in state.metrics if name not in evaluated])
        if self._every_steps:
            values = with_epoch_prefix(values, state)
        values |= cells(state, evaluated_now(state)) | self._stats(state)
        self._add(state, state.epoch, values)

    def on_run_end(self, state: State) -> None:
        is_mid_epoch = run_of(state).is_mid_epoch
        means = epoch_means(state) if is_mid_epoch and not self._every_steps else []
        self._add(state, state.epoch + is_mid_epoch, cells(state, means))

    def _add(self, state: State, epoch: int, values: dict[str, Any]) -> None:
        """Add these values, and any new evaluation, to the row of this step."""
        values = values | cells(state, evaluated_now(state))
        if values and state.steps_done > self._last_step:
            values = (self._row["values"] if self._row else {}) | values | self._stats(state)
            self._row = {"epoch": epoch, "step": state.steps_done, "values": values}

    def _stats(self, state: State) -> dict[str, float]:
        return optimizer_stats(state) if self._has_stats else {}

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
        return {"row": self._row, "count": self._count, "last_step": self._last_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._row = state["row"]
        self._count = state["count"]
        self._last_step = state["last_step"]

    def _open(self, cleanup: ExitStack) -> None:
        """Start writing, and drop what was logged after the checkpoint."""
        raise NotImplementedError

    def _write(self, epoch: int, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def _sync(self) -> None:
        raise NotImplementedError


class CSVLogger(_Logger):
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


class TensorBoard(_Logger):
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

    def _add(self, state: State, epoch: int, values: dict[str, Any]) -> None:
        held = self._row["values"] if self._row else {}
        for name in evaluated_now(state) if is_main() else ():
            if name not in held and (images := _images(state.metrics.get(name))):
                values[name] = _as_bytes(images)
        super()._add(state, epoch, values)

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
