import jobs
import numpy as np
import pytest
from stored_results import PROBED, Failing

from torchferry import predict
from torchferry._store.log import intact_parts


def stored_rows(folder):
    return sum(part.about["rows"] for log in folder.glob("*/parts/*") for part in intact_parts(log))


def test_a_second_run_is_refused_until_the_first_is_killed(tmp_path):
    out, data = tmp_path / "y.npy", np.arange(1000.0)
    process = jobs.start(jobs.predict_slowly, out)
    try:
        jobs.wait_for(lambda: stored_rows(tmp_path) > PROBED, process)
        with pytest.raises(RuntimeError, match="Another run"):
            predict(Failing(), data, out=out)
    finally:
        process.kill()
        process.join()
    model = Failing()
    np.testing.assert_array_equal(
        predict(model, data, out=out, resume="force", batch_size=50), 2 * data
    )
    assert model.seen < 1000
