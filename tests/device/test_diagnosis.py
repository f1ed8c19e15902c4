"""`find_lr` and the plots of mistakes on an accelerator."""

import matplotlib.pyplot as plt
import pytest
import torch
from jobs import columns, network
from torch.nn.functional import cross_entropy

import torchferry as ferry


@pytest.mark.filterwarnings("ignore:No learning rate to suggest")
@pytest.mark.parametrize("autocast", [None, "float16"])
@pytest.mark.parametrize("warm_steps", [0, 2])
def test_a_fit_after_find_lr_is_the_fit_without_it(autocast, warm_steps):
    def script(searches):
        ferry.rng.seed(0)
        model = network()
        options = {"loss": cross_entropy, "optimizer": torch.optim.Adam(model.parameters())}
        ferry.fit(model, columns(), steps=warm_steps, device="cpu", **options)
        options |= {"batch_size": 4, "autocast": autocast}
        if searches:
            ferry.find_lr(model, columns(), steps=12, **options)
        ferry.fit(model, columns(), steps=6, **options)
        return ferry.to_cpu(model.state_dict())

    torch.testing.assert_close(script(True), script(False), rtol=0, atol=0)


def test_plots_take_tensors_on_the_device(device):
    given = torch.rand(2, 3, 4, 4), torch.eye(2).bfloat16(), torch.tensor([0, 0])
    images, logits, targets = ferry.to_device(given, device)
    matrix = ferry.plot.confusion(logits, targets).axes[0].images[0].get_array()
    assert matrix.tolist() == [[1, 1], [0, 0]]
    assert ferry.plot.mistakes(images, logits, targets).axes[0].get_title().startswith("row 1")
    plt.close("all")
