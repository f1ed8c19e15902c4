import enum
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
from awkward import Pair
from resuming import crash

import torchferry as ferry
from torchferry.callbacks import Checkpoint


class Colour(enum.Enum):
    RED = 1


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def hold(folder, holder):
    ferry.Recipe(
        lambda batch: None, [0], parts={"held": holder}, callbacks=[Checkpoint(folder)]
    ).run(1)
    return holder.value


@pytest.mark.parametrize(
    "value",
    [
        np.float32(1.5),
        np.array([[1, 2]], "u2"),
        np.empty((0, 2)),
        Path("a/b"),
        Colour.RED,
        Pair(1, b""),
        defaultdict(list, a=[1]),
        deque([1], 3),
        Counter({3: 1}),
        {(1, 2): {3}},
        range(3),
    ],
    ids=repr,
)
def test_state_that_plain_torch_could_not_load(tmp_path, value):
    hold(tmp_path, Holder(value))
    assert repr(hold(tmp_path, Holder())) == repr(value)


def test_state_that_cannot_be_saved_fails_at_the_start(tmp_path):
    with pytest.raises(TypeError, match=r"parts\['held'\]\['value'\] is a object"):
        ferry.Recipe(
            crash, [0], parts={"held": Holder(object())}, callbacks=[Checkpoint(tmp_path)]
        ).run(1)
