"""Pieces of what users read in errors, logs and titles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Spelling = Callable[[str, object], str]


def as_keyword(name: str, value: object) -> str:
    if isinstance(value, dict):  # Of types.
        return f"{name}={{{', '.join(f'{key!r}: {kind.__name__}' for key, kind in value.items())}}}"
    return f"{name}=" if value is ... else f"{name}={value!r}"


_spellings: list[Spelling] = [as_keyword]


def option(name: str, value: object = ...) -> str:
    """An option that a message advises, as its reader would write it: a keyword, or a flag.

    >>> option("resume", False), option("prepare")
    ('resume=False', 'prepare=')
    """
    return _spellings[-1](name, value)


@contextmanager
def spelling_options(spelling: Spelling) -> Iterator[None]:
    """Have `option` use this function, on all threads."""
    _spellings.append(spelling)
    try:
        yield
    finally:
        _spellings.pop()


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which Python 3.10 lacks."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters, which could forge a log line or steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
