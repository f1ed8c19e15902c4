import numpy as np
import torch

import torchferry as ferry
from torchferry import predict


def test_text_is_sorted_in_windows_and_cut_by_elements():
    lengths = np.random.default_rng(0).integers(1, 2000, 9000)
    shapes = []

    def model(ids):
        shapes.append(ids.shape)
        return (ids[:, :, None] * torch.ones(16))[:, :, 0].sum(1)

    def tokenize(texts):
        counts = torch.tensor([len(text) for text in texts])
        return torch.arange(counts.max()) < counts[:, None]

    parts = list(ferry.predict_iter(model, ["a" * n for n in lengths], prepare=tokenize))
    assert [len(part) for part in parts] == [4096, 4096, 808]
    np.testing.assert_array_equal(np.concatenate(parts), lengths)
    elements = [rows * width for rows, width in shapes]
    assert sum(elements) < 1.1 * lengths.sum()
    assert max(elements) * 16 * 4 < 1.2 * 2**23


def test_an_expensive_model_sorts_text_by_its_prepared_size():
    words = np.random.default_rng(0).integers(8, 40, 300)
    texts = [("w " * count).ljust(100 + row) for row, count in enumerate(words)]
    padded = []

    def tokenize(batch):
        counts = torch.tensor([len(text.split()) for text in batch])
        return torch.arange(counts.max()) < counts[:, None]

    def model(mask):
        padded.append(mask.numel())
        return (mask[:, :, None] * torch.ones(2**15))[:, :, 0].sum(1)

    texts[0] = "w"
    assert predict(model, texts, prepare=tokenize).tolist() == [1, *words[1:]]
    assert sum(padded) < 1.05 * words.sum()
