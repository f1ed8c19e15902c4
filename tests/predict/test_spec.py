import numpy as np
import pytest
from awkward import CONTAINERS
from predicting import close, x

import torchferry as ferry
from torchferry import Ragged, predict


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_output_keeps_its_structure(name, size):
    make, read = CONTAINERS[name]
    result = predict(lambda rows: make(rows, None), x, batch_size=size)
    assert type(result) is type(make(0, 0))
    close(read(result)[0], x)
    assert read(result)[1] is None


def test_model_output(size):
    from transformers.modeling_outputs import SequenceClassifierOutput as Output

    result = predict(lambda v: Output(logits=v, hidden_states=(v, -v)), x, batch_size=size)
    close(result.logits, x)
    close(result["hidden_states"][1], -x)


@pytest.mark.parametrize("rows", [1, 2, 3, 5])
@pytest.mark.parametrize("width", [1, 3])
def test_a_squeezed_row_is_put_right(size, rows, width):
    result = predict(lambda v: v[:, :width].squeeze(), x[:rows], batch_size=size)
    close(result, x[:rows, 0] if width == 1 else x[:rows])


@pytest.mark.parametrize("shape", [(5, 3), (4, 2), (2, 2), (5, 5), (1, 3)])
@pytest.mark.parametrize("wrong", [lambda v: v.sum(0), lambda v: v.T, lambda v: v.mean()])
def test_an_output_that_is_not_rows(shape, size, wrong):
    data = np.ones(shape)
    with pytest.raises(ValueError, match=r"output\['bad'\] .*call="):
        next(ferry.predict_iter(lambda v: {"ok": v, "bad": wrong(v)}, data, batch_size=size))


def test_a_width_that_depends_on_the_batch_size_is_refused():
    with pytest.raises(ValueError, match="the batch size"):
        predict(lambda v: v @ v.T, x)


def test_a_width_that_changes_between_batches_suggests_ragged():
    with pytest.raises(ValueError, match="Ragged"):
        predict(lambda v: v, Ragged([[1], [1], [1, 2]]), batch_size=2)


def test_a_dtype_that_changes_between_batches_is_refused():
    with pytest.raises(TypeError, match=r"float64 in one batch and torch\.int64"):
        predict(lambda v: v if v[0] else v.long(), np.arange(4.0), batch_size=2)


def test_keys_that_change_between_batches_are_refused():
    with pytest.raises(ValueError, match="keys"):
        predict(lambda v: {int(v[0]): v}, np.arange(4), batch_size=2)


def test_an_arbitrary_object_is_refused():
    with pytest.raises(TypeError, match=r"output\[1\] is a object"):
        predict(lambda v: (v, object()), x)
