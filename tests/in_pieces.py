"""A tagger of texts of mixed lengths, which can be made to run out of memory."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import torchferry as ferry


def texts(count=22, seed=0, longest=400):
    random = np.random.default_rng(seed)
    lengths = np.where(random.random(count) < 0.2, longest, random.integers(2, 12, count))
    return ["".join(random.choice(list("abcdefg "), length)) for length in lengths]


def tagged(rows):
    """Each letter has a tag, and spaces and padding are ignored."""
    ids = pad_sequence([torch.tensor(list(row.encode())) for row in rows], batch_first=True)
    return ids, torch.where(ids > ord(" "), ids % 3, -100)


class Tagger(nn.Module):
    """Beyond `room` letters a batch, memory runs out `during` "forward" or "backward"."""

    def __init__(self, room=None, during="forward", dropout=0.0):
        super().__init__()
        self.letters, self.dropout = nn.Embedding(128, 8), nn.Dropout(dropout)
        self.wide, self.head = nn.Linear(8, 2048), nn.Linear(2048, 3)
        self.room, self.during, self.shapes = room, during, []

    def forward(self, ids):
        hidden = self.letters(ids)
        if torch.is_grad_enabled():
            self.shapes.append(tuple(ids.shape))
            if self.room is not None and ids.numel() > self.room:
                # In backward, the later layers have their gradients by then.
                hidden.register_hook(run_out) if self.during == "backward" else run_out()
        return self.head(self.dropout(self.wide(hidden).tanh())).transpose(1, 2)


def run_out(gradient=None):
    raise torch.OutOfMemoryError("out of memory")


def tag(data=None, *, room=None, during="forward", dropout=0.0, **options):
    torch.manual_seed(0)
    model = Tagger(room, during, dropout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    defaults = {"epochs": 2, "batch_size": 8, "prepare": tagged, "device": "cpu"}
    options = {"loss": cross_entropy, **defaults, **options}
    state = ferry.fit(model, texts() if data is None else data, optimizer=optimizer, **options)
    return model, state


def assert_same_run(found, wanted, exactly=False):
    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-4, "atol": 1e-5}
    runs = [(model.state_dict(), state.history) for model, state in (found, wanted)]
    torch.testing.assert_close(*runs, **tolerance, check_device=False)
