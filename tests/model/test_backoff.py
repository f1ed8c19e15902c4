import numpy as np
import pytest
import torch
from predicting import close, x
from torch.utils.data import DataLoader

from torchferry import predict


def limited(rows_that_fit):
    def model(rows):
        if len(rows) > rows_that_fit:
            torch.empty(2**60, dtype=torch.uint8)
        return rows.mul_(2)

    return model


@pytest.mark.parametrize(
    "message",
    [
        "Invalid buffer size: 14.40 GB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 9 GB)",
    ],
)
def test_each_back_ends_words_for_out_of_memory(message):
    def model(rows):
        if len(rows) > 2:
            raise RuntimeError(message)
        return rows

    assert predict(model, np.arange(8), batch_size=8).tolist() == [*range(8)]


@pytest.mark.parametrize("threads", [1, 2])
def test_out_of_memory_halves_the_batch(size, threads):
    for data in (x, DataLoader(list(x), 4)):
        close(predict(limited(1), data, batch_size=size, threads=threads), 2 * x)
    with pytest.raises(RuntimeError, match="allocate"):
        predict(limited(0), x, batch_size=size, threads=threads)
