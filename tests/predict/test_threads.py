"""`threads=` changes no result, and asks thread safety of the model and `prepare` only."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import torchferry as ferry


def slowly(rows):
    time.sleep(0.001)
    return rows


@pytest.mark.parametrize("reuser", ["stream", "prepare"])
def test_a_reused_buffer_is_not_overtaken(reuser):
    buffer = torch.empty(4)
    options = {"prepare": lambda rows: buffer.fill_(rows[0])} if reuser == "prepare" else {}
    stream = (buffer.fill_(n) if reuser == "stream" else torch.full((4,), n) for n in range(20))
    found = ferry.predict(slowly, stream, threads=2, **options)
    np.testing.assert_array_equal(found, np.arange(20).repeat(4))


def test_a_dataset_is_read_on_the_calling_thread_even_after_running_out_of_memory():
    readers = set()

    class Numbers:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            readers.add(threading.current_thread())
            return index

    def model(rows):
        if len(rows) > 2 and rows[0] > 7:
            raise torch.OutOfMemoryError
        return slowly(rows)

    assert ferry.predict(model, Numbers(), batch_size=4, threads=2).tolist() == [*range(40)]
    assert readers == {threading.current_thread()}


def test_an_outer_autocast_reaches_every_batch():
    layer, x = nn.Linear(4, 4), torch.rand(40, 4)
    with torch.autocast("cpu"):
        wanted = layer(x).float().detach()
        found = ferry.predict(lambda x: layer(x).float(), x, batch_size=4, threads=2, tensors=True)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_nothing_is_computed_between_the_results_of_predict_iter():
    class Net(nn.Dropout):
        def forward(self, x):
            return super().forward(slowly(x))

    model = Net()
    for part in ferry.predict_iter(model, np.ones((100, 4)), batch_size=5, threads=2):
        assert model.training and (part == 1).all()
        model.train()


def test_predict_iter_gives_the_results_from_before_an_error():
    def failing():
        yield from torch.ones(7, 2)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(ferry.predict_iter(torch.neg, failing(), threads=2))
    assert len(results) == 7


def test_two_models_that_share_an_encoder():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    class Head(nn.Module):
        def __init__(self, encoder, entered, awaited):
            super().__init__()
            self.encoder, self.entered, self.awaited = encoder, entered, awaited

        def forward(self, x):
            self.entered.set()
            self.awaited.wait(10)
            return self.encoder(x)

    encoder, x = nn.Dropout(), np.ones((1, 100))
    first, second = Head(encoder, first_in, second_in), Head(encoder, second_in, first_out)
    with ThreadPoolExecutor(1) as other:
        other.submit(ferry.predict, first, x).add_done_callback(lambda _: first_out.set())
        first_in.wait(10)
        assert (ferry.predict(second, x) == 1).all()
    assert first.training and second.training and encoder.training


@pytest.mark.parametrize("job", ["predict", "evaluate", "out"])
def test_another_thread_never_rewinds_the_main_threads_generators(job, tmp_path):
    called, drawn, draws = threading.Semaphore(0), threading.Semaphore(0), []

    def model(rows):
        called.release()
        drawn.acquire(timeout=10)
        return rows

    x = torch.ones(6)
    jobs = {
        "predict": lambda: ferry.predict(model, x),
        "evaluate": lambda: ferry.evaluate(model, (x, x), loss=nn.MSELoss()),
        "out": lambda: ferry.predict(model, x, batch_size=3, out=tmp_path / "y.npy"),
    }
    with ThreadPoolExecutor(1) as other:
        running = other.submit(jobs[job])
        while not running.done():
            if called.acquire(timeout=0.01):
                draws.append(random.random())
                drawn.release()
        running.result()
    draws.append(random.random())
    assert len(set(draws)) == len(draws) > 2
