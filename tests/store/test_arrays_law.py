"""A result on disk is the one in memory, or the first batch with a cause is refused."""

import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from stored_results import VALUES, Tally, objects

import torchferry as ferry
from torchferry import Ragged, predict

ROWS = 7
FIELDS = [0, 2**60 + 1, 0.5, True, "", "é\n", None, [], [1, 2], [2**60 + 1, 0.5], [[1], []], ["a"]]
FIELDS += [torch.ones(0, 2), torch.ones(3, 2), torch.arange(2), {"x": 1}, ("a", 1), ["a", 1]]


def column(draw):
    """A function from row numbers to one leaf. Small pools make rows alike, or nearly."""
    kind = draw.choice(["array", "ragged", "values", "records", "records"])
    if kind == "array":
        return lambda rows: np.float32(rows)[:, None] / 3
    if kind == "ragged":
        cells = [np.ones((draw.randrange(3), draw.randint(1, 2))) for _ in range(ROWS)]
        return lambda rows: Ragged([cells[row] for row in rows])
    if kind == "values":
        cells = draw.choices(draw.sample(VALUES + FIELDS, draw.randint(1, 3)), k=ROWS)
    else:
        keys = draw.sample(["a", "b", "$", 1, 1.5, "1.5"], draw.randrange(3))
        pools = {key: draw.sample(FIELDS, draw.randint(1, 2)) for key in keys}
        cells = [{key: draw.choice(pool) for key, pool in pools.items()} for _ in range(ROWS)]
    return lambda rows: objects([cells[row] for row in rows])


def plain(value):
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, str | bytes) or not hasattr(value, "__len__"):
        return value
    return (tuple if isinstance(value, tuple) else list)(map(plain, value))


@pytest.mark.parametrize("seed", range(20))
def test_disk_equals_memory_at_any_batch_size_and_after_a_resume(tmp_path, seed):
    draw, out, data = random.Random(seed), tmp_path / "out", np.arange(ROWS)
    columns = {key: column(draw) for key in draw.sample(["a", "A", "a/b", 2, "2"], 3)}

    tally = Tally()

    def run(size, budget=10**9, data=data, **options):
        tally.reset(budget)

        def model(rows):
            tally.count(len(rows))
            return {key: make(rows.tolist()) for key, make in columns.items()}

        return plain(predict(model, data, batch_size=size, **options))

    expected = run(ROWS)
    for size in (1, 3, ROWS):
        with suppress(KeyboardInterrupt):
            before = draw.choice([data, data[::-1], data[2:]])
            run(size, draw.choice([3, 6, 9]), before, out=out, resume=True)
        assert run(draw.randint(1, 4), out=out, resume=True) == expected
        assert plain(ferry.load_predictions(out)) == expected


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "leaf",
    [
        lambda rows: objects([{"a": [{3} if row == 6 else 1]} for row in rows]),
        lambda rows: objects([object() if row == 6 else "a" for row in rows]),
        lambda rows: Ragged([[0.5 if row == 6 else 1] for row in rows]),
    ],
)
def test_a_refusal_comes_at_the_first_batch_that_shows_its_cause(tmp_path, leaf, size):
    seen, out = [], tmp_path / "out"

    def model(rows):
        seen.extend(rows.tolist())
        return leaf(rows.tolist())

    for _ in range(2):  # The resume starts at that very batch.
        with pytest.raises(TypeError, match=r"^output "):
            predict(model, np.arange(20), batch_size=size, out=out, resume=True)
        assert max(seen) == 6 + size - 1
