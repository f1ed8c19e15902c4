"""Key paths to leaves, and errors that report them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class Attribute(str):
    """A key that is spelt `.name` and not `['name']`."""

    __slots__ = ()


class Path(tuple[Hashable, ...]):
    """The keys that lead to a leaf. As text it reads like the code that gets there."""

    __slots__ = ()

    def __str__(self) -> str:
        return "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in self)


class LeafError(Exception):
    """An internal error about one leaf, raised by code that does not know the leaf's path.

    The traversal adds keys as it unwinds, so a path is built only once something has failed.
    `at` then makes the built-in exception that the user sees.
    """

    def __init__(self, kind: type[Exception], message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.parents: list[tuple[object, Hashable]] = []

    def add_parent(self, container: object, key: Hashable) -> None:
        self.parents.insert(0, (container, key))

    def at(self, name: str) -> Exception:
        return self.kind(f"{name}{Path(key for _, key in self.parents)} {self.message}")


class TooDeep(LeafError):
    """The error for nesting beyond the depth limit, which is also how a cycle is detected."""

    def __init__(self, limit: int) -> None:
        super().__init__(ValueError, f"is nested more than {limit} levels deep. Flatten it.")

    def at(self, name: str) -> Exception:
        seen = set()
        for depth, (container, _) in enumerate(self.parents):
            if id(container) in seen:
                path = Path(key for _, key in self.parents[:depth])
                return ValueError(
                    f"{name}{path} refers back to a container that holds it. Remove the cycle."
                )
            seen.add(id(container))
        return ValueError(f"{name}{Path(key for _, key in self.parents[:3])}... {self.message}")


@contextmanager
def located(name: str) -> Iterator[None]:
    """Turn a `LeafError` into a built-in error about `name`."""
    try:
        yield
    except LeafError as error:
        raise error.at(name) from None
