import torch
from awkward import assert_same_weights
from fitting import fit, twins, x, y


def test_lists_of_numbers_in_a_datasets_items_are_rows():
    class Items(torch.utils.data.Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, row):
            return {"input": x[row].tolist(), "labels": int(y[row])}

    ours, theirs = twins()
    fit(ours, Items(), shuffle=False)
    fit(theirs, shuffle=False)
    assert_same_weights(ours, theirs)
