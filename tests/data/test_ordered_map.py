import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from torchferry._data.ordered_map import lookahead, ordered_map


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
        for staged in ordered_map(stage, source(), ThreadPoolExecutor(2), depth):
            assert len(read) - len(seen) == min(depth + 1, 20 - len(seen))
            seen.append(set(np.unique(staged)))
    assert seen == [{number} for number in range(20)]
    assert set(read) == {threading.current_thread()}
    assert threads.isdisjoint(read)
    assert not any(thread.is_alive() for thread in threads)


def test_lookahead_lags_by_the_depth_and_keeps_what_came_before_ctrl_c():
    finished = []

    def source():
        for number in range(5):
            yield number
            assert finished == list(range(max(number - 1, 0)))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for number in lookahead(source(), 2):
            finished.append(number)
    assert finished == list(range(5))
