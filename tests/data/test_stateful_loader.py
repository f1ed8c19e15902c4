import pytest
import torch
from awkward import assert_same_weights
from jobs import Augmented, train
from torch.utils.data import IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes)")
reads = []


class Counted(Augmented):
    def __getitem__(self, index):
        reads.append(index)
        return super().__getitem__(index)


class Stream(IterableDataset):
    rows, place = Counted(), 0

    def __iter__(self):
        while self.place < 20:
            self.place += 1
            yield self.rows[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


LOADERS = {
    "shuffled": lambda: StatefulDataLoader(Counted(), 4, shuffle=True),
    "sampler": lambda: StatefulDataLoader(Counted(), 4, sampler=RandomSampler(range(20))),
    "generator": lambda: StatefulDataLoader(Counted(), 4, True, generator=torch.Generator()),
    "stream": lambda: StatefulDataLoader(Stream(), 4),
    "cycle": lambda: ferry.cycle(StatefulDataLoader(Counted(), 4, shuffle=True)),
    "workers": lambda: StatefulDataLoader(Counted(), 4, shuffle=True, num_workers=1),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_is_exact_and_reads_no_finished_batch(tmp_path, name):
    for steps in (2, 3, 8):
        train(tmp_path / "parts", LOADERS[name], steps=steps)
    before = len(reads)
    model, _ = train(tmp_path / "parts", LOADERS[name], steps=12)
    assert len(reads) - before <= 4 * 4 + 4  # The data's fingerprint may read a few rows.
    assert_same_weights(model, train(tmp_path / "whole", LOADERS[name], steps=12)[0])
