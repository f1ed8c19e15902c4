import threading

import numpy as np
import pytest

from torchferry._data.ordered_map import Behind, ahead


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetching_is_ordered_and_bounded(depth):
    read, threads = [], set()

    def source():
        for number in range(20):
            read.append(threading.current_thread())
            yield np.full(3, number)
        raise KeyError("the loader's own")

    def stage(array):
        threads.add(threading.current_thread())
        return array.copy()

    seen = []
    with pytest.raises(KeyError, match="own"):
        for _, staged in ahead(source(), stage, depth):
            assert len(read) - len(seen) == min(depth + 1, 20 - len(seen))
            seen.append(set(np.unique(staged.result())))
    assert seen == [{number} for number in range(20)]
    assert set(read) == {threading.current_thread()}
    assert threads.isdisjoint(read)
    assert not any(thread.is_alive() for thread in threads)


def test_the_download_queue_lags_by_the_depth():
    finished = []
    behind = Behind(finished.append, 2)
    for number in range(5):
        behind.add(number)
        assert finished == list(range(max(number - 1, 0)))
    behind.drain()
    assert finished == list(range(5))
