"""`Rows`, which says that each item of a sequence or an iterable is one row."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

from torch.utils.data import Dataset, IterableDataset

from torchferry._base.messages import add_note
from torchferry._base.options import check_callable, check_integer
from torchferry._base.pickling import public_call
from torchferry._convert import frames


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
