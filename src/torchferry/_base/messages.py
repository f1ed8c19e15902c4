"""Pieces of what users read in errors, logs and titles."""


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which Python 3.10 lacks."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters, which could forge a log line or steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
