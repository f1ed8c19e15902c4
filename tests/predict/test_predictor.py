import pickle
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from awkward import Spy
from predicting import close, expected, x

import torchferry as ferry


@ferry.Predictor(batch_size=2)
def scaled(rows, scale=1):
    """Scale the rows."""
    return rows * scale


def test_predictor_as_a_decorator():
    class Owner:
        factor = 3

        @ferry.Predictor
        def triple(self, rows):
            return rows * self.factor

    close(scaled(x, scale=2), 2 * x)
    close(scaled(rows=x), x)
    close(Owner().triple(x), 3 * x)
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    assert scaled.__doc__ == "Scale the rows."


def test_predictor_keeps_its_plan_and_follows_the_model(net):
    spy = Spy(net)
    predictor = ferry.Predictor(spy)
    for rows in (5, 5, 1, 3, 0):
        close(predictor(x[:rows]), expected(net)[:rows])
    assert spy.sizes == [2, 1, 5, 5, 1, 3, 2]
    close(pickle.loads(pickle.dumps(predictor))(x), expected(net))
    wanted = expected(net)
    net.double()
    close(predictor(x), wanted)
    assert net.training


def test_a_reused_predictor_is_as_careful_as_the_first_call():
    data, buffer = x.copy(), torch.empty(5, dtype=torch.float64)
    predictor = ferry.Predictor(lambda v: buffer[: len(v)].copy_(v.mul_(2)[:, 0]).squeeze())
    results = [predictor(data[:rows]) for rows in (5, 4, 1)] + [predictor(-data)]
    for result, wanted in zip(results, (x[:, 0], x[:4, 0], x[:1, 0], -x[:, 0]), strict=True):
        close(result, 2 * wanted)
    close(data, x)


def test_threads_may_share_a_predictor_of_a_training_model(net):
    predictor = ferry.Predictor(net)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(predictor, [x] * 200):
            close(result, expected(net))
    assert net.training


def test_a_predictor_reads_each_argument_as_one_input():
    scaled = ferry.Predictor(lambda a, b, by=1: (a - b) * by)
    assert scaled((5, 7, 9), [1, 2, 3]).tolist() == [4, 5, 6]
    assert scaled([5, 7, 9], [1, 2, 3], by=[1, 0, 2]).tolist() == [4, 0, 12]
    with pytest.raises(TypeError, match="no rows"):
        scaled(5, 1)


def test_a_predictor_notices_other_categories():
    predictor = ferry.Predictor(torch.neg)
    for _ in range(2):
        predictor(pd.Series(["a", "b"], dtype="category"))
    with pytest.raises(ValueError, match="than in the first call"):
        predictor(pd.Series(["b", "c"], dtype="category"))
