import torch

import torchferry as ferry
from torchferry import dist


def test_a_single_process_is_rank_0_of_1():
    dist.init()
    dist.barrier()
    assert (dist.rank(), dist.world_size(), dist.is_main()) == (0, 1, True)
    assert ferry.predict(torch.neg, [1, 2], distributed=True).tolist() == [-1, -2]
