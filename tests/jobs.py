"""Work that tests run in processes of their own, in order to kill or starve them."""

import contextlib
import multiprocessing
import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

import torchferry as ferry
from torchferry.callbacks import Checkpoint, CSVLogger, Schedule

# A server that has imported torch starts a new process in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])


def start(job, *args, **kwargs):
    process = CONTEXT.Process(target=job, args=args, kwargs=kwargs)
    process.start()
    return process


def finish(job, *args, **kwargs):
    process = start(job, *args, **kwargs)
    process.join(120)
    process.kill()
    return process.exitcode


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.0005)


def columns(rows=20):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self, rows=20):
        self.x, self.y = columns(rows)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + float(np.random.rand())
        return self.x[index] + 0.1 * noise, self.y[index]


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Dropout(0.3), nn.ReLU(), nn.Linear(width, 3))


def train(folder, make_data=columns, *, every_steps=None, callbacks=(), width=8, seed=0, **options):
    """A whole script: seed, build, and fit with a schedule, a log and checkpoints."""
    ferry.rng.seed(seed)
    model = network(width)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), every="step")
    saving = [
        Checkpoint(folder, every_steps=every_steps, resume=options.pop("resume", True)),
        CSVLogger(Path(folder, "log.csv"), every_steps=options.pop("log_steps", 1)),
    ]
    state = ferry.fit(
        model,
        make_data(),
        loss=cross_entropy,
        optimizer=optimizer,
        callbacks=[schedule, *saving, *callbacks],
        **{"batch_size": 4, "device": "cpu", **options},
    )
    return model, state


class At:
    """Does something once a step has finished."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_batch_end(self, state):
        if state.steps_done == self.step:
            self.action(state)


def augmented_loader(workers=0):
    return DataLoader(Augmented(), 4, shuffle=True, num_workers=workers)


class Heartbeat:
    def __init__(self, folder):
        self.path = Path(folder, "running")

    def on_run_start(self, state):
        self.path.touch()


def train_to_be_killed(folder, epochs):
    torch.set_num_threads(1)
    options = {"every_steps": 1, "callbacks": [Heartbeat(folder)], "valid": columns(), "width": 512}
    model, _ = train(folder, augmented_loader, epochs=epochs, **options)
    torch.save(model.state_dict(), Path(folder, "final.pt"))


def train_until_signal(folder, number, moment):
    """`moment` says where the signal finds the run. It goes to the loader's workers too."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def send(state=None):
        os.killpg(0, number)

    def workers_first(state):
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):  # torch may have noticed first.
                os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        time.sleep(0.2)
        if moment == "fetch":  # The signal itself comes only once the next fetch has failed.
            signal.signal(signal.SIGALRM, lambda *_: send())
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            send()

    def evaluating(batch):
        send()
        return batch

    callbacks = {"step": [At(3, send)], "evaluation": []}.get(
        moment, [At(3, workers_first), At(5, send)]
    )
    options = {"valid_prepare": evaluating} if moment == "evaluation" else {}
    train(
        folder,
        lambda: augmented_loader(2),
        epochs=3,
        callbacks=callbacks,
        valid=columns(),
        **options,
    )


def be_refused(folder):
    with pytest.raises(RuntimeError, match="Another run"):
        train(folder, epochs=1)


def train_sharded(folder):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    for model in (
        FullyShardedDataParallel(network(), device_id=torch.device("cpu")),
        nn.Sequential(fully_shard(network(), mesh=mesh)),
    ):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with pytest.raises(TypeError, match="sharded with FSDP"):
            ferry.fit(model, columns(), loss=cross_entropy, optimizer=optimizer, epochs=1)
        with pytest.raises(TypeError, match="sharded with FSDP"):
            ferry.Recipe(print, [0], parts={"model": model})


def limit_file_size(size):
    """From here on a write beyond `size` bytes fails, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def train_until_the_disk_is_full(folder):
    try:
        train(folder, epochs=3, callbacks=[At(7, lambda state: limit_file_size(4000))])
    except OSError:
        os._exit(28)


def predict_until_the_disk_is_full(out):
    def slow(rows):
        time.sleep(0.003 * len(rows))
        return 2 * rows

    limit_file_size(4096 + 8 * 550)
    try:
        ferry.predict(slow, np.arange(1000.0), batch_size=100, out=out)
    except OSError:
        os._exit(28)


def predict_slowly(out):
    def slow(rows):
        time.sleep(0.05)
        return 2 * rows

    ferry.predict(slow, np.arange(1000.0), batch_size=1, out=out, resume=True)
