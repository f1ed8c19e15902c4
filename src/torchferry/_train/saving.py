"""`torch.save` for a checkpoint, whose logs may hold a great many numbers."""

import io
import pickle
from types import SimpleNamespace
from typing import IO, Any

import torch

from torchferry._train.storable import encode

LOGS = ("history", "evaluations")  # The entries that grow with the run. They arrive unencoded.
_PROTOCOL = 2  # The one that `torch.load(weights_only=True)` reads.


def save(checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    """torch calls into Python for each number that it pickles, so the logs go around it."""
    rest, entries = dict(checkpoint), b""
    for name in LOGS:
        log = rest.pop(name, [])
        try:
            entries += _opcodes(name) + _opcodes(log) + pickle.SETITEM
        except TypeError:  # A callback has put more than plain values there.
            rest[name] = encode(log, name)

    class Pickler(pickle.Pickler):
        def __init__(self, buffer: IO[bytes], protocol: int) -> None:
            super().__init__(buffer, protocol)
            self._buffer = buffer

        def dump(self, value: object) -> None:
            super().dump(value)
            self._buffer.seek(-len(pickle.STOP), io.SEEK_END)
            self._buffer.write(entries + pickle.STOP)

    module = SimpleNamespace(__name__="pickle", Pickler=Pickler)
    torch.save(rest, file, pickle_module=module, pickle_protocol=_PROTOCOL)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        raise TypeError  # It is asked about all but numbers, text, lists, tuples and dicts.


def _opcodes(value: object) -> bytes:
    """What builds `value` in the middle of another pickle: no header, no memo and no stop."""
    buffer = io.BytesIO()
    pickler = _PlainPickler(buffer, _PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()[2:-1]
