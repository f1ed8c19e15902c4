"""A loader over columns that takes each batch with one indexing operation."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchferry._base.options import optional_number, whole_number
from torchferry._batch.index import Index, part
from torchferry._convert.devices import Device, as_device, copies_async
from torchferry._convert.move import to_device
from torchferry._data.columns import Rows
from torchferry._data.open import open_rows


class Batches:
    """Batches of tensors from columns in memory, on disk or on the device, or from a Dataset.

    Each pass is the next `epoch`, and its order depends on `seed` and `epoch` alone. A shuffling
    loader with no seed draws one from torch.

    >>> [y.tolist() for x, y in Batches((np.zeros((3, 8)), [0, 1, 2]), 2)]
    [[0, 1], [2]]
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = 64,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        device: Device = None,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size)
        self.shuffle, self.drop_last = bool(shuffle), drop_last
        self._device = as_device(device)
        rows = open_rows(data)
        if rows is None:
            raise TypeError(
                f"Batches needs rows that it can index, but data is a {type(data).__name__}. "
                "A loader gives batches already: use it as it is."
            )
        self._rows: Rows = rows
        seed = optional_number("seed", seed, least=0)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if shuffle else 0
        self.seed, self.epoch = seed, 0

    def __len__(self) -> int:
        whole, rest = divmod(self._rows.rows, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        return self._ferry_iter(0)

    def state_dict(self) -> dict[str, int]:
        """The seed and the number of the next pass."""
        return {"seed": self.seed, "epoch": self.epoch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.seed, self.epoch = state["seed"], state["epoch"]

    def _ferry_iter(self, skip: int, pin: bool = False) -> Iterator[Any]:
        """The next pass, without its first `skip` batches, which are not read."""
        return (self._read(index, pin) for index in self._indices(skip))

    def _indices(self, skip: int) -> Iterator[Index]:
        order: Index = slice(0, self._rows.rows)
        if self.shuffle:
            # NumPy promises that RandomState's stream, unlike Generator's, will never change.
            key = [*divmod(self.seed % 2**64, 2**32), self.epoch]
            order = np.random.RandomState(key).permutation(self._rows.rows).astype(np.int64)
        self.epoch += 1
        size = self.batch_size
        return (part(order, batch * size, (batch + 1) * size) for batch in range(skip, len(self)))

    def _read(self, index: Index, pin: bool = False) -> Any:
        if self._device is None:
            return self._rows.take(index, pin)
        batch = self._rows.take(index, pin=copies_async(self._device))
        return to_device(batch, self._device, non_blocking=copies_async(self._device))
