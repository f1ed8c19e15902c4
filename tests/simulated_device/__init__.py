"""A simulated accelerator, "sim", on which a missing wait fails every time.

Kernels run at once on the CPU, but the device keeps track of what a real one would have been free
to reorder:

- Using memory that another stream may still be using raises an error that starts with "RACE".
  That includes a freed block that is reused without `record_stream`.
- A non-blocking download holds junk (77) until the host waits for it.
- Changing a pinned buffer during its upload raises "RACE" when the host next waits for it.

Races are tracked for whole allocations, so two streams may not write to parts of one tensor. There
are no sparse or strided nested tensors, graphs, Inductor backend or timed events.

Run a command with the device: `PYTHONPATH=tests python -m simulated_device COMMAND...`
"""

# torch loads this package while it is itself being imported, so these modules import torch late.
from .plugin import environment, register
from .settings import configured, host_waits

__all__ = ["configured", "environment", "host_waits", "register"]
