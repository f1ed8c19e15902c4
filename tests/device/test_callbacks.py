"""Callbacks whose state is on an accelerator."""

import torch
import torchmetrics
from jobs import columns, network
from torch.nn.functional import cross_entropy

import torchferry as ferry
from torchferry.callbacks import Checkpoint, Log, Metrics, Schedule, Unfreeze


def test_a_fine_tuning_resumes_within_an_epoch(tmp_path):
    def run(folder, steps):
        ferry.rng.seed(0)
        model, logged = network(), {}
        optimizer = torch.optim.SGD(model[3].parameters(), lr=0.1)
        hinge = torchmetrics.HingeLoss("multiclass", num_classes=3, validate_args=False)
        metrics = {"hinge": hinge, "top": lambda output, _: output.max()}
        callbacks = [
            Unfreeze(model[0], epoch=1),
            Schedule(lambda total: torch.optim.lr_scheduler.StepLR(optimizer, 2)),
            Metrics(metrics),
            Log(lambda values, step: logged.update(values)),
            Checkpoint(tmp_path / folder),
        ]
        options = {"steps": steps, "batch_size": 5, "valid": columns(), "callbacks": callbacks}
        state = ferry.fit(model, columns(), loss=cross_entropy, optimizer=optimizer, **options)
        assert not model[0].weight.is_cpu
        return state.history, state.evaluations, logged

    run("parts", 6)
    torch.testing.assert_close(run("parts", 8), run("whole", 8))
