"""The CUDA paths. Slow kernels and large copies give a missing wait the time to show."""

import numpy as np
import pytest
import torch
from jobs import augmented_loader, columns, train
from torch import nn

import torchferry as ferry

pytestmark = pytest.mark.gpu

WIDE = 2**22  # 16 MB a row of float32.


def keep_busy():
    square = torch.ones(4096, 4096, device="cuda")
    for _ in range(5):
        square = square @ square * 0


def numbered(count):
    """One buffer, overwritten for each batch."""
    buffer = torch.empty(4, WIDE, pin_memory=True)
    for number in range(count):
        yield buffer.fill_(number)


def test_results_on_the_host_are_complete():
    keep_busy()
    result = ferry.to_device(torch.ones(WIDE, device="cuda"), "cpu", non_blocking=True)
    assert result.sum().item() == WIDE


@pytest.mark.parametrize("is_busy", [False, True])
def test_prefetch_is_not_read_early_and_reuses_no_live_buffer(is_busy):
    # Idle, the consumer would overtake a copy. Busy, a later copy would overtake the consumer.
    extremes = []
    for batch in ferry.prefetch(numbered(20), "cuda"):
        if is_busy:
            keep_busy()
        extremes.append(torch.stack(torch.aminmax(batch)))
    assert torch.stack(extremes).tolist() == [[number, number] for number in range(20)]


@pytest.mark.parametrize("is_busy", [False, True])
def test_predict_waits_for_downloads_from_a_reused_output_buffer(is_busy):
    buffer = torch.empty(4, WIDE, device="cuda")

    def model(rows):
        if is_busy:
            keep_busy()
        return buffer[: len(rows)].copy_(rows)

    result = ferry.predict(model, numbered(12), device="cuda")
    wanted = np.repeat(np.arange(12), 4)
    np.testing.assert_array_equal(result.min(1), wanted)
    np.testing.assert_array_equal(result.max(1), wanted)


@pytest.mark.parametrize(("dtype", "wire"), [("uint8", torch.uint8), ("float64", torch.float32)])
def test_the_narrowest_dtype_travels(dtype, wire):
    from torchferry._batches.cuda import CudaLink

    device = torch.device("cuda", 0)
    sent = CudaLink(device)._send(ferry.to_tensor(np.ones(4, dtype)), torch.float32)
    assert (sent.tensor.dtype, sent.tensor.is_cuda) == (wire, True)


def test_batches_in_flight_are_bounded():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ferry.predict(lambda rows: rows[:, :1], numbered(50), device="cuda")
    assert torch.cuda.max_memory_allocated() - before < 8 * 4 * WIDE * 4


def test_out_of_memory_backs_off():
    row = torch.cuda.mem_get_info()[0] // 5

    def model(rows):
        torch.empty(len(rows) * row, dtype=torch.uint8, device="cuda")
        return rows

    assert ferry.predict(model, np.arange(64), batch_size=32, device="cuda").tolist() == [
        *range(64)
    ]


def test_predict_matches_the_cpu():
    model, x = nn.Linear(8, 3), np.random.default_rng(0).normal(size=(100_000, 8))
    wanted = ferry.predict(model, x)
    np.testing.assert_allclose(
        ferry.predict(model, x, device="cuda", batch_size=999), wanted, atol=1e-4
    )
    assert model.weight.is_cuda


@pytest.mark.parametrize("autocast", [None, "float16", "bfloat16"])
def test_fit_resumes_at_the_right_batch_despite_reading_ahead(tmp_path, autocast):
    options = {"device": "cuda", "autocast": autocast, "valid": columns()}
    wanted, _ = train(tmp_path / "whole", epochs=3, **options)
    train(tmp_path / "parts", steps=7, **options)
    torch.testing.assert_close(
        train(tmp_path / "parts", epochs=3, **options)[0].state_dict(), wanted.state_dict()
    )


@pytest.mark.parametrize("autocast", [None, "float16"])
def test_fit_waits_for_the_device_once_an_update(autocast):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.1)
    options = {"batch_size": 2, "accumulate": 2, "clip_norm": 1, "autocast": autocast}
    try:
        with pytest.warns(UserWarning) as caught:
            torch.cuda.set_sync_debug_mode("warn")
            ferry.fit(
                model,
                columns(40),
                loss=nn.CrossEntropyLoss(),
                optimizer=optimizer,
                epochs=1,
                **options,
            )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 10


@pytest.mark.parametrize("workers", [0, 2])
def test_fit_resumes_exactly_with_random_augmentation(tmp_path, workers):
    options = {"make_data": lambda: augmented_loader(workers), "device": "cuda"}
    wanted, _ = train(tmp_path / "whole", steps=8, **options)
    train(tmp_path / "parts", steps=2, **options)
    found, _ = train(tmp_path / "parts", steps=8, **options)
    torch.testing.assert_close(found.state_dict(), wanted.state_dict())


def test_a_reused_buffer_on_the_device_is_not_overtaken():
    buffer = torch.empty(1, device="cuda")
    batches = ferry.prefetch((buffer.fill_(number) for number in range(5)), "cuda")
    assert [batch.item() for batch in batches] == [*range(5)]


def test_results_before_a_loaders_error_are_yielded():
    def failing():
        yield from torch.ones(6, 2)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(ferry.predict_iter(torch.neg, failing(), device="cuda"))
    assert len(results) == 6
