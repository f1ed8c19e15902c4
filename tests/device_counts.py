"""Count waits, host copies and reserved memory on an accelerator. As a script, it prints them."""

import threading
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import simulated_device
import torch
from jobs import Augmented, columns
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry

CAN_COUNT_WAITS = ("sim", "cuda")


def waits_in(fn):
    """How often `fn` makes the host wait for a whole stream."""
    if torch.accelerator.current_accelerator().type == "sim":
        before = simulated_device.host_waits()
        fn()
        return simulated_device.host_waits() - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fn()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def predict_waits(device, **options):
    model, rows = nn.Linear(4, 3).to(device), np.ones((80, 4))
    return waits_in(lambda: ferry.predict(model, rows, batch_size=2, **options))


TRAINING_DATA = {
    "columns": lambda device: {"data": columns(40)},
    "prepare": lambda device: {"data": columns(40), "prepare": lambda b: (b[0] + 1, b[1])},
    "a DataLoader": lambda device: {"data": DataLoader(Augmented(40), 2, shuffle=True)},
    "a TensorDataset": lambda device: {"data": DataLoader(TensorDataset(*columns(40)), 2)},
    "data on the device": lambda device: {"data": ferry.to_device(columns(40), device)},
    "Batches(device=)": lambda device: {"data": ferry.Batches(columns(40), 2, device=device)},
}


def fit_waits_a_step(device, data, **options):
    """The difference between a long run and a short one, which leaves out the set-up."""

    def run(steps):
        model = nn.Linear(4, 3).to(device)
        given = {"batch_size": 2, "steps": steps, **TRAINING_DATA[data](device), **options}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loss = nn.CrossEntropyLoss()
        return waits_in(lambda: ferry.fit(model, loss=loss, optimizer=optimizer, **given))

    run(1)
    return (run(9) - run(1)) / 8


class _HostTensors(TorchFunctionMode):
    """Notes each new host tensor of a certain number of elements."""

    def __init__(self, elements, made):
        super().__init__()
        self.elements, self.made = elements, made

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cpu and result.numel() == self.elements:
            given = [t for t in ferry.tree.leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
            if all(t.untyped_storage() is not result.untyped_storage() for t in given):
                self.made.append(result.dtype)
        return result


def host_copies(run, batch):
    """The host buffers of the size of `batch` that `run` makes, in NumPy or in torch."""
    made = []

    def watched(thread, run=threading.Thread.run):
        with _HostTensors(batch.size, made):
            run(thread)

    run()
    tracemalloc.start()
    try:
        with _HostTensors(batch.size, made), mock.patch.object(threading.Thread, "run", watched):
            run()
        return len(made) + tracemalloc.get_traced_memory()[1] // batch.nbytes
    finally:
        tracemalloc.stop()


def reserved_after_each_call(device, calls=16):
    model, rows = nn.Linear(2**16, 2).to(device), np.ones((32, 2**16), np.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    reserved = []
    torch.accelerator.empty_cache()
    for _ in range(calls):
        ferry.predict(model, rows, batch_size=8)
        data = (rows, rows[:, :2])
        ferry.fit(model, data, loss=nn.MSELoss(), optimizer=optimizer, epochs=2, batch_size=8)
        torch.accelerator.synchronize()
        reserved.append(torch.accelerator.memory_reserved())
    return reserved


def main():
    device = ferry.default_device()
    print(f"\n### Counts on {device.type}\n\n| | count |\n|---|---|")
    if device.type in CAN_COUNT_WAITS:
        print(f"| waits in `predict`, 40 batches | {predict_waits(device)} |")
        for data in TRAINING_DATA:
            print(f"| waits in a `fit` step, {data} | {fit_waits_a_step(device, data):g} |")
    rows, options = np.ones((8, 2**17), np.float32), {"device": device, "batch_size": 8}
    copies = host_copies(lambda: ferry.predict(lambda x: x[:, :1], rows, **options), rows)
    print(f"| host copies of a batch | {copies} |")
    first, *_, last = (size / 2**20 for size in reserved_after_each_call(device))
    print(f"| reserved MiB after 1 call, and after 16 | {first:.0f}, {last:.0f} |")


if __name__ == "__main__":
    main()
