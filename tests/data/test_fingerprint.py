import pytest
import torch
from jobs import Augmented, columns, train
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry.callbacks import Checkpoint


@pytest.mark.parametrize(
    "fold",
    [
        lambda rows: tuple(column[rows] for column in columns()),
        lambda rows: torch.utils.data.Subset(Augmented(), rows),
        lambda rows: DataLoader(Augmented(), 4, sampler=torch.utils.data.SubsetRandomSampler(rows)),
    ],
)
def test_another_folds_data_in_the_same_folder_warns(tmp_path, fold):
    for _ in range(2):
        train(tmp_path, lambda: fold([*range(10)]), epochs=1)
    with pytest.warns(RuntimeWarning, match="other data"):
        train(tmp_path, lambda: fold([*range(10, 20)]), epochs=1)


@pytest.mark.parametrize("sampler", [[(0, (8, 8)), (1, (9, 9))], [{"row": 0}, {"row": 1}]])
def test_unusual_datasets_and_samplers_can_be_saved(tmp_path, sampler):
    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            raise NotImplementedError

    class Keyed(Augmented):
        def __getitem__(self, key):
            return super().__getitem__(0)

    data = Keyed()
    data.source = Endless()
    assert train(tmp_path, lambda: DataLoader(data, sampler=sampler), epochs=1)[1].steps_done == 2


def test_files_that_moved_are_the_same_data(tmp_path):
    for epochs, folder in enumerate(["/scratch/1", "/scratch/2"], 1):
        paths = ferry.Batches([f"{folder}/{name}.png" for name in "abc"])
        state = ferry.Recipe(lambda batch: {}, paths, callbacks=[Checkpoint(tmp_path)]).run(epochs)
    assert state.steps_done == 2
