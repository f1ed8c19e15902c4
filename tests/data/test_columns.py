import h5py
import numpy as np
import scipy.sparse
import torch

import torchferry as ferry
from torchferry import predict


def test_a_tuple_of_lists_is_several_inputs():
    assert predict(torch.add, ([1, 2, 3], [10, 20, 30])).tolist() == [11, 22, 33]


def test_every_kind_of_column_stays_aligned(tmp_path):
    x = np.arange(14.0).reshape(7, 2)
    np.save(tmp_path / "x.npy", x)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"], file["text"] = x, [str(row) for row in range(7)]
        same = (
            x,
            torch.tensor(x),
            x.tolist(),
            np.load(tmp_path / "x.npy", mmap_mode="r"),
            file["x"],
            scipy.sparse.coo_matrix(x),
            torch.tensor(x).to_sparse(),
            ferry.Chunks([x[:3], x[3:]]),
            ferry.Ragged(x),
        )
        data = {"same": same, "row": range(7), "text": file["text"], "shared": "s"}
        for shuffle in (False, True):
            for batch in ferry.Batches(data, 3, shuffle=shuffle):
                for column in batch["same"]:
                    np.testing.assert_array_equal(column.numpy(), x[batch["row"].numpy()])
                    column.zero_()
                assert batch["text"] == [str(row) for row in batch["row"].tolist()]
                assert batch["shared"] == "s"
    assert x.sum() == 91
