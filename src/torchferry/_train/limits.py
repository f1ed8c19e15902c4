"""`Limits`: where a run ends, and how many steps and epochs that makes."""

import math
from typing import NamedTuple

from torchferry._data.epochs import Epochs


class Totals(NamedTuple):
    """What `steps_done` and `epoch` will be if nothing stops the run. `None` is unknown."""

    steps: int | None
    epochs: int | None


class Limits(NamedTuple):
    """The first that is reached ends the run. One that was not given is infinite."""

    epochs: float = math.inf
    steps: float = math.inf

    @classmethod
    def checked(cls, epochs: int | None, steps: int | None, data: Epochs) -> "Limits":
        traits = data.source.traits
        if steps is None and traits.is_endless:
            raise ValueError("A cycle never ends an epoch, so give steps=.")
        if steps is None and epochs and epochs > 1 and traits.is_iterator:
            raise ValueError(
                f"The data is an iterator, which will be spent after 1 of {epochs} epochs. "
                "Pass something that can be opened again, such as a DataLoader, or give steps=."
            )
        return cls(math.inf if epochs is None else epochs, math.inf if steps is None else steps)

    def totals(self, data: Epochs, epoch: int, steps_done: int) -> Totals:
        """Counted from where the run is, since earlier epochs may have had another length."""
        if data.source.traits.is_endless:
            return Totals(int(self.steps), epoch)
        if not data.length:
            return Totals(
                int(self.steps) if self.epochs == math.inf else None,
                int(self.epochs) if self.steps == math.inf else None,
            )
        per_epoch = math.ceil(data.length / data.accumulate)
        left = math.ceil(max(data.length - data.place.position, 0) / data.accumulate)
        epoch_start = steps_done + left - per_epoch
        steps = int(min(self.steps, epoch_start + (self.epochs - epoch) * per_epoch))
        return Totals(steps, epoch + (steps - epoch_start) // per_epoch)
