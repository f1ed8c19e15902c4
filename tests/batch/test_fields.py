import pickle
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from awkward import Frozen, Pair

from torchferry import Field, prepare_batch

t = torch.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    ("prepare", "batch", "expected"),
    [
        (prepare_batch("b", "a"), {"a": "A", "b": "B"}, ("B", "A")),
        (prepare_batch("b"), Frozen("A", "B"), "B"),
        (prepare_batch("b", 0), Pair("A", "B"), ("B", "A")),
        (prepare_batch(-1), "AB", "B"),
        (prepare_batch(Field()), {"a": "A"}, {"a": "A"}),
        (prepare_batch(1, Field(slice(2, None))), ["A", "B", "C", "D"], ("B", "C", "D")),
        (prepare_batch(0, Field(slice(1, None))), ["A"], ("A",)),
        (prepare_batch(("a", "b"), "a"), SimpleNamespace(a="A", b="B"), (("A", "B"), "A")),
        (prepare_batch(x=0, y={"z": 1}), ["A", "B"], {"x": "A", "y": {"z": "B"}}),
        (prepare_batch(Field(0, "data", then=str.lower)), [{"data": "A"}], "a"),
        (prepare_batch(Field("a", dtype="int64", default=None)), defaultdict(list), None),
    ],
)
def test_prepare_batch_layouts(prepare, batch, expected):
    assert pickle.loads(pickle.dumps(prepare))(batch) == expected


def test_prepare_batch_casts_and_moves():
    prepare = prepare_batch(
        0, Field(1, then=torch.flatten, dtype="int64"), Field(slice(2, None), move=False)
    )
    x, y, rest = prepare([t.numpy(), t, t], device="meta", non_blocking=True)
    assert (x.is_meta, y.is_meta, y.dtype, y.shape) == (True, True, torch.int64, (6,))
    assert rest is t


def test_missing_fields():
    with pytest.raises(KeyError, match=r"batch\[0\] is a dict with keys \['a'\], which has no 'b'"):
        prepare_batch(Field(0, "b"))([{"a": 1}])
    with pytest.raises(IndexError, match="tuple of 1 items"):
        prepare_batch(0, 1)((t,))
    with pytest.raises(TypeError, match="by position or by name"):
        prepare_batch(0, y=1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # ignite uses it on import.
def test_prepare_batch_in_an_ignite_trainer():
    from ignite.engine import create_supervised_trainer

    model = torch.nn.Linear(2, 1)
    batches = [{"x": t / 5, "y": t[:, :1].double() / 5}] * 100
    prepare = prepare_batch("x", Field("y", dtype="float32"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    trainer = create_supervised_trainer(
        model, optimizer, torch.nn.MSELoss(), "cpu", prepare_batch=prepare
    )
    assert trainer.run(batches, max_epochs=3).output < 1e-2
