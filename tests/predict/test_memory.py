import gc
import weakref

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from predicting import close, x

import torchferry as ferry
from torchferry import Ragged, predict


def test_buffers_and_inputs_that_the_model_writes_into(size):
    buffer, data = torch.empty(5, 3), x.astype("f4")

    def model(rows):
        return buffer[: len(rows)].copy_(rows.mul_(2))

    for source in (data, torch.from_numpy(data), iter([data[:2], data[2:]])):
        close(predict(model, source, batch_size=size), 2 * x)
    close(np.concatenate(list(ferry.predict_iter(model, data, batch_size=size))), 2 * x)
    close(data, x)


def test_a_large_tensor_behind_a_view_is_freed():
    alive = []

    def model(rows):
        assert sum(ref() is not None for ref in alive) == 0
        hidden = rows[:, None].repeat(1, 100, 1)
        alive.append(weakref.ref(hidden.untyped_storage()))
        return hidden[:, 0]

    gc.disable()
    try:
        close(predict(model, x, batch_size=2), x)
    finally:
        gc.enable()


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=30), min_size=1, max_size=20),
    st.sampled_from([None, 3]),
)
def test_ragged_in_and_out(rows, size):
    def model(values, mask):
        kept = [row[flags] for row, flags in zip(values, mask, strict=True)]
        return values.sum(1), Ragged.from_padded(values, mask), [{"n": row} for row in kept]

    ragged = Ragged(rows)
    sums, same, records = predict(model, (ragged, ragged.mask()), batch_size=size)
    assert sums.tolist() == [sum(row) for row in rows]
    assert same.tolist() == [record["n"].tolist() for record in records] == rows
