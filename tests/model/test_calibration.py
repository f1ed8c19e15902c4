import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from awkward import Spy
from predicting import close, x
from torch import nn

import torchferry as ferry
from torchferry import predict


def test_probes_draw_no_random_numbers():
    torch.manual_seed(1)
    wanted = torch.rand(5)
    torch.manual_seed(1)
    close(predict(lambda v: torch.rand(len(v)), x), wanted)


def test_automatic_size_follows_memory():
    def chosen(width):
        spy = Spy(nn.Sequential(nn.Linear(1, width), nn.Linear(width, 1)))
        predict(spy, np.ones((5000, 1)))
        assert spy.sizes[0] == 2
        return max(spy.sizes)

    assert chosen(2**10) == pytest.approx(2**23 / 2**12, rel=0.05)
    assert chosen(2**14) == pytest.approx(2**23 / 2**16, rel=0.05)
    opaque = Spy(lambda rows: rows.numpy() * 2)
    predict(opaque, np.ones((200, 1)))
    assert max(opaque.sizes) == 64


def test_probes_on_two_threads_leave_the_compiler_on():
    graphs = []
    compiled = torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first(rows):
        first_in.set()
        assert second_in.wait(30)
        return rows

    def second(rows):
        second_in.set()
        assert first_out.wait(30)
        return rows

    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(ferry.predict, first, np.ones(5))
        assert first_in.wait(30)
        late = pool.submit(ferry.predict, second, np.ones(5))
        early.result()
        first_out.set()
        late.result()
    compiled(torch.ones(1))
    assert len(graphs) == 1


def test_a_gpu_batch_is_bounded_in_rows_and_in_output():
    from torchferry._model.sizing import gpu_sizer, measure

    def size(model, rows):
        data = ferry.Batches(rows)._rows
        return gpu_sizer(measure(data, data.take, model, [model]), free=80 * 2**30)()

    assert size(nn.Linear(2, 2), torch.ones(9, 2)) == 65_535
    assert size(nn.Embedding(9, 1024), torch.ones(9, 64).long()) * 64 * 1024 * 4 == 256 * 2**20


def test_attention_over_long_rows_stays_within_the_ceiling():
    scores = []

    def attend(x):
        scores.append(4 * len(x) * x.shape[1] ** 2)
        return ((x @ x.mT).softmax(-1) @ x).sum(1) if x.shape[1] < 10 else x.sum(1)

    rows = [np.ones((length, 8), np.float32) for length in [4] * 200 + [2000] * 96]
    assert ferry.predict(attend, ferry.Ragged(rows)).shape == (296, 8)
    assert 2 * max(scores) <= 2**30


def test_a_model_with_large_weights_and_activations_gets_several_rows():
    layers = [nn.Conv2d(1, 16, 1), *(nn.Tanh() for _ in range(12)), nn.AdaptiveAvgPool2d(1)]
    spy = Spy(nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2**20), nn.AdaptiveAvgPool1d(1)))
    predict(spy, np.ones((12, 1, 224, 224)))
    assert spy.sizes[-1] in (2, 3, 4)


def test_generation_is_measured_once_and_gets_large_batches_of_any_lengths():
    layer, sizes = nn.Linear(512, 512), []

    def generate(texts):
        sizes.append(len(texts))
        state = torch.ones(len(texts), 512)
        for _ in range(200):
            state = layer(state).tanh()
        return state

    predict(generate, ["x" * length for length in range(1, 101)])
    assert sizes == [2, 2, 1, 100]
