"""The one definition of a row.

An array has one row for each step along its first axis, and a list has one for each item. A tuple
or a mapping holds fields, each of which has all the rows. A list that is the whole batch stands for
a tuple, as a DataLoader's `[x, y]` does, and `as_fields` makes it one before anything is counted.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset, IterableDataset

from torchferry._base.messages import add_note
from torchferry._base.options import check_callable, check_integer
from torchferry._base.pickling import public_call
from torchferry._batch.chunks import Chunks
from torchferry._batch.ragged import Ragged
from torchferry._convert import frames
from torchferry._convert.arrays import is_array_like
from torchferry._convert.values import is_records, is_text, is_tree, is_values
from torchferry.tree import _spec
from torchferry.tree._walk import apply


class Rows(Dataset[Any]):
    """Says that each item is one row, whatever it is: a pair, a dict, a waveform, a path or `None`.

    `prepare` gets the plain list of a batch's rows. Without `prepare` they are stacked, as by
    `stack`. As a model's output, `Rows(values)` is one Python value a row, returned as a list.

    >>> import torchferry as ferry
    >>> ferry.predict(lambda n: 2 * n, Rows(iter(["a", "abc"]), load=len)).tolist()
    [2, 6]

    Args:
        items: A sequence, a Dataset of any kind, or any iterable.
        load: Turns an item into its row, for instance a path into a waveform.
        length: Gives an item's length, by which `predict` sorts. Text has one by default.
        workers: Threads that run `load` ahead of the model. Training runs it on the calling
            thread instead, in order, since it may draw random numbers.
    """

    def __init__(
        self,
        items: Iterable[Any] | Dataset[Any],
        *,
        load: Callable[[Any], Any] | None = None,
        length: Callable[[Any], int] | None = None,
        workers: int = 0,
    ) -> None:
        check_callable(load=load, length=length)
        if frames.is_tabular(items):  # pandas would index by label.
            table = frames.wrap(items)
            items = table.rows(named=True) if frames.is_frame(table) else table.to_list()
        cls = type(items)
        self._is_indexed = (
            hasattr(cls, "__getitem__")
            and hasattr(cls, "__len__")
            and not isinstance(items, IterableDataset)
        )
        if isinstance(items, str | bytes | Mapping | set | frozenset) or not (
            self._is_indexed or isinstance(items, Iterable)
        ):
            raise TypeError(
                f"Rows takes a sequence, a Dataset or an iterable of rows, not a {cls.__name__}. "
                "Put the rows in a list."
            )
        self._items: Any = items
        self._load = load
        self._length = length
        self._workers = check_integer("workers", workers, least=0)

    def __len__(self) -> int:
        if not self._is_indexed:
            raise TypeError("Rows over an iterable has no length.")
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        if not self._is_indexed:
            raise TypeError("Rows over an iterable cannot be indexed. Put the rows in a list.")
        item = self._items[index]
        return self._run(self._load, self._run(self._decode, item, index, item), index, item)

    def __iter__(self) -> Iterator[Any]:
        if self._is_indexed:
            return map(self.__getitem__, range(len(self)))
        return (self._run(self._load, item, row, item) for row, item in enumerate(self._items))

    def __repr__(self) -> str:
        return f"Rows({len(self)} rows)" if self._is_indexed else f"Rows({self._items!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is not Rows:
            return super().__reduce_ex__(protocol)
        options = {"load": self._load, "length": self._length, "workers": self._workers}
        return public_call("Rows", self._items, **options)

    # What a subclass does to an item before `load`. It must draw no random numbers, so that it can
    # run on the workers in training too.
    _decode: Any = None
    _classes: dict[str, int] | None = None  # What the labels that it adds stand for.
    _stacking_fix: str | None = None  # What to do about rows of different shapes.

    def _content(self, item: Any) -> Any:
        """What a subclass that decodes hashes in place of an item's row."""
        raise NotImplementedError

    def _options(self) -> dict[str, object]:
        """The options that are part of a job's identity."""
        return {"load": self._load}

    @staticmethod
    def _run(fn: Callable[[Any], Any] | None, value: Any, row: int, item: Any) -> Any:
        try:
            return value if fn is None else fn(value)
        except Exception as error:
            add_note(error, f"This came from loading row {row}: {item!r:.200}")
            raise


def rows_in(leaf: Any) -> int | None:
    """The number of rows in one leaf, if it has rows."""
    if isinstance(leaf, Tensor):
        return leaf.size(0) if leaf.ndim else None
    if type(leaf) in (list, tuple, range) or isinstance(leaf, Ragged | Chunks | Rows):
        return len(leaf)
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    if frames.is_tabular(leaf):
        return len(leaf)
    if is_array_like(leaf):
        return int(leaf.shape[0]) if leaf.shape else None
    graphs = getattr(leaf, "num_graphs", None)
    return graphs if isinstance(graphs, int) else None


def count_rows(batch: Any, has_target: bool = False) -> int | None:
    """The rows of a batch: those of its first leaf that has rows.

    With `has_target`, an array of targets comes first, since it has a row for each sample even
    where the inputs are graphs or have time as their first axis.
    """
    if has_target:
        pair = batch if type(batch) is tuple else split_labels(batch)
        target = pair[1] if type(pair) is tuple and len(pair) == 2 else None
        if isinstance(target, (Tensor, np.ndarray)) and target.ndim:
            return target.shape[0]
    first = batch[0] if type(batch) is tuple and batch else batch
    if type(first) is Tensor and first.ndim:
        return first.shape[0]
    for leaf in _spec.split(batch, is_leaf, "batch")[0]:
        if (rows := rows_in(leaf)) is not None:
            return rows
    return None


def size_of_batch(batch: Any, has_target: bool = False) -> int | None:
    """Count the rows of a batch as a user gives it. Raise if a list in it looks like fields."""
    batch = batch if is_records(batch) else as_fields(batch, collated=False)
    rows = count_rows(batch, has_target)
    first = batch[0] if type(batch) is tuple and batch else batch
    if type(first) is Tensor:
        return rows
    leaves = _spec.split(batch, is_leaf, "batch")[0]
    beside = next((rows_in(leaf) for leaf in leaves if _has_axes(leaf)), rows)
    for leaf in leaves if beside != rows else ():
        if type(leaf) is list and leaf and all(_has_axes(x) and rows_in(x) == beside for x in leaf):
            raise ValueError(
                f"A list of {len(leaf)} arrays in the batch counts as {len(leaf)} rows, but the "
                f"array beside it has {beside}. If they are fields, such as views of the same "
                "rows, put them in a tuple. Otherwise put an array with an entry a row first."
            )
    return rows


def split_labels(batch: Any) -> Any:
    """A mapping with "labels" as `(the rest, labels)`. Any other batch passes."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    return batch


def is_leaf(part: Any) -> bool:
    """Whether a container inside a batch holds rows rather than fields."""
    return type(part) is list or is_values(part)


def is_column(part: Any) -> bool:
    """Whether a container can only be rows: of values, or of objects such as paths."""
    if is_values(part):
        return True
    return type(part) is list and not any(is_tree(item) or _has_axes(item) for item in part)


def is_joined_list(part: Any) -> bool:
    """Whether a container grows longer when batches are joined, as values and records do."""
    return is_values(part) or is_records(part)


def _has_axes(item: Any) -> bool:
    return (is_array_like(item) and bool(item.shape)) or isinstance(item, Ragged)


def as_fields(batch: Any, *, collated: bool) -> Any:
    """Make a tuple of a list that is a loader's whole batch, or that default collation made."""
    if collated:
        return apply(_as_tuple, batch, is_leaf)
    return tuple(batch) if type(batch) is list and not is_column(batch) else batch


def _as_tuple(part: Any) -> Any:
    if is_text(part):
        return list(part)
    if type(part) is not list or is_values(part):
        return part
    return tuple(as_fields(item, collated=True) for item in part)
