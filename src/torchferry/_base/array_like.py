"""The type of an argument that `np.asarray` reads.

NumPy's own `ArrayLike` leaves out PIL images and sequences such as `Chunks`.
"""

from typing import Any, Protocol, TypeAlias

import numpy.typing as npt


class Indexable(Protocol):
    """Anything with a length that can be indexed."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class _HasArrayInterface(Protocol):
    @property
    def __array_interface__(self) -> object: ...


ArrayLike: TypeAlias = npt.ArrayLike | Indexable | _HasArrayInterface
