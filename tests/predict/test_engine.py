import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from predicting import close, expected, x

from torchferry import predict


def test_threads_overlap_and_restore_settings(net):
    before, meeting = torch.get_num_threads(), threading.Barrier(2, timeout=30)

    def model(rows):
        if threading.current_thread() is not threading.main_thread():
            assert (torch.is_grad_enabled(), torch.get_num_threads()) == (
                False,
                max(before // 2, 1),
            )
            meeting.wait()
        return net(rows)

    close(predict(model, x, batch_size=1, threads=2), expected(net))
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == before
