import numpy as np

import torchferry as ferry


def test_prefetch_reopens():
    loader = ferry.prefetch([{"x": np.ones(1), "id": "a"}] * 3, "meta")
    assert len(loader) == len(list(loader)) == 3
    assert all(batch["x"].is_meta and batch["id"] == "a" for batch in loader)
