"""Progress reporting: a bar on a terminal or in a notebook, and plain lines in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from torchferry._base.messages import printable

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1
_FIRST_LINE_SECONDS = 10.0
_MAX_INTERVAL_SECONDS = 300.0


class Progress:
    """A counter of finished work, with its display. tqdm is imported on first draw.

    `details` is called for metrics, such as the loss, only when the display is redrawn.
    """

    def __init__(
        self,
        total: int | None = None,
        *,
        show: bool | None = None,
        label: str = "",
        unit: str = "it",
        done: int = 0,
        details: Callable[[], Mapping[str, float]] = dict,
    ) -> None:
        if show is not None and not isinstance(show, bool):
            raise TypeError(f"progress must be True, False or None, not {show!r}.")
        self.total = total
        self.label = label
        self.unit = unit
        self.details = details
        self.done = done
        self._initial = done
        self._forced = show is True
        self._silent = _is_silent(show)
        self._bar: tqdm[NoReturn] | None = None
        self._logged: int | None = None
        self._start = time.monotonic()
        self._due = self._start + (0 if show else _QUIET_SECONDS)

    def __enter__(self) -> "Progress":
        if not self._silent:
            _active.append(self)
            if self._forced:
                self._show()
        return self

    def __exit__(self, *error: object) -> None:
        if self._silent:
            return
        _active.remove(self)
        if self._bar is not None:
            self._draw()
            self._bar.close()
        elif self._logged not in (None, self.done):
            self._log()

    def advance(self, count: int = 1) -> None:
        self.done += count
        if not self._silent and time.monotonic() >= self._due:
            self._show()

    def begin(self, label: str) -> None:
        """Set the label, and redraw a bar at once: the next count may be a long way off."""
        self.label = label
        if not self._silent and _has_display():
            self._draw()

    def skip(self, count: int) -> None:
        """Count work that an earlier run did, and leave it out of the rate."""
        self.done += count
        self._initial += count

    def _show(self) -> None:
        now = time.monotonic()
        elapsed = now - self._start
        if _has_display():
            self._draw()
            self._due = now + _REDRAW_SECONDS
        elif self._forced or elapsed >= _FIRST_LINE_SECONDS:
            self._log()
            # The interval doubles, so that a short run logs early and a long one logs little.
            self._due = now + min(max(elapsed, _FIRST_LINE_SECONDS), _MAX_INTERVAL_SECONDS)
        else:
            self._due = self._start + _FIRST_LINE_SECONDS

    def _draw(self) -> None:
        if self._bar is None:
            outer = _active[: _active.index(self)] if self in _active else []
            if outer:
                outer[-1]._draw()  # tqdm stacks bars in the order in which they open.
            self._bar = self._open_bar(leave=not outer)
        self._bar.n = self.done
        self._bar.initial = self._initial
        self._bar.total = self.total
        self._bar.set_description_str(printable(self.label), refresh=False)
        self._bar.set_postfix_str(self._postfix())

    def _open_bar(self, *, leave: bool) -> "tqdm[NoReturn]":
        bar = _bar_class()(
            total=self.total,
            initial=self._initial,
            unit=self.unit,
            leave=leave,
            dynamic_ncols=True,
            smoothing=0,
        )
        bar.start_t -= time.monotonic() - self._start  # The work began before the bar did.
        return bar

    def _log(self) -> None:
        from tqdm import tqdm

        counts = (
            "{n_fmt}/{total_fmt} [{elapsed}<{remaining}" if self.total else "{n_fmt} [{elapsed}"
        )
        line = tqdm.format_meter(
            self.done,
            self.total or 0,
            time.monotonic() - self._start,
            unit=self.unit,
            initial=self._initial,
            bar_format=counts + ", {rate_fmt}{postfix}]",
            postfix=self._postfix(),
        )
        print(f"{printable(self.label)}: {line}" if self.label else line, file=sys.stderr)
        self._logged = self.done

    def _postfix(self) -> str:
        return printable(", ".join(f"{key}={value:.4g}" for key, value in self.details().items()))


_active: list[Progress] = []


def announce(text: str, show: bool | None) -> None:
    """Write one line where progress would be shown."""
    if not _is_silent(show):
        print(printable(text), file=sys.stderr)


def _has_display() -> bool:
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def _is_silent(show: bool | None) -> bool:
    return show is False or os.environ.get("RANK", "0") != "0"


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _bar_class() -> "type[tqdm[Any]]":
    from importlib.util import find_spec

    if _in_notebook() and find_spec("ipywidgets"):
        from tqdm.notebook import tqdm_notebook

        return tqdm_notebook
    from tqdm import tqdm

    return tqdm


def progress_bar(
    iterable: Iterable[T],
    *,
    total: int | None = None,
    label: str = "",
    progress: bool | None = None,
) -> Iterator[T]:
    """Yield the items while showing progress on standard error. Bars nest.

    A terminal or notebook gets a bar once the loop has taken a second, and a log gets a plain
    line now and then. `progress=True` shows it from the start and `False` never does.

    >>> sum(progress_bar(range(5), label="adding"))
    10
    """
    display = Progress(length_of(iterable) if total is None else total, show=progress, label=label)

    def items() -> Iterator[T]:
        with display:
            for item in iterable:
                yield item
                display.advance()

    return items()


def length_of(iterable: object) -> int | None:
    """Return the length, or `None` where there is none."""
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # A DataLoader over a stream has a `__len__` that raises.
        return None
