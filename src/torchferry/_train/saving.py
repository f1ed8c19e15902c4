"""`torch.save` for a checkpoint, whose history may hold a great many numbers."""

import io
import pickle
from types import SimpleNamespace
from typing import IO, Any

import torch

from torchferry._train.storable import encode

_PROTOCOL = 2  # The one that `torch.load(weights_only=True)` reads.


def save(checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    """torch calls into Python for each number that it pickles, so a history goes around it."""
    rest = dict(checkpoint)
    history = rest.pop("history", [])
    try:
        entry = _opcodes("history") + _opcodes(history) + pickle.SETITEM
    except TypeError:  # A callback has put more than plain values there.
        return torch.save({**rest, "history": encode(history, "history")}, file)

    class Pickler(pickle.Pickler):
        def __init__(self, buffer: IO[bytes], protocol: int) -> None:
            super().__init__(buffer, protocol)
            self._buffer = buffer

        def dump(self, value: object) -> None:
            super().dump(value)
            self._buffer.seek(-len(pickle.STOP), io.SEEK_END)
            self._buffer.write(entry + pickle.STOP)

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
