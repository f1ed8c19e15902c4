"""`fit`, `evaluate` and `Recipe` on an accelerator."""

import copy
import itertools
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from fitting import fit
from in_pieces import assert_same_run, tag
from jobs import At, Augmented, augmented_loader, columns, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry.callbacks import EMA, EarlyStopping, Schedule


def assert_equal_weights(found, wanted):
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_fit_matches_a_hand_loop_on_the_cpu(device):
    model, (x, y) = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), columns()
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9)
    for rows in torch.arange(20).split(4) * 2:
        optimizer.zero_grad()
        cross_entropy(twin(x[rows]), y[rows]).backward()
        optimizer.step()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"epochs": 2, "batch_size": 4, "shuffle": False, "valid": (x, y)}
    options["metrics"] = {"right": lambda output, target: (output.argmax(1) == target).sum()}
    options["callbacks"] = [EMA(model), EarlyStopping(patience=9, restore=False)]
    state = ferry.fit(model, (x, y), loss=cross_entropy, optimizer=optimizer, **options)

    assert ferry.find_device(model) == device
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False)
    output = twin.eval()(x)
    assert state.metrics["valid_loss"] == pytest.approx(cross_entropy(output, y).item(), 1e-4)
    assert state.metrics["valid_right"] == (output.argmax(1) == y).sum()


def jitter(batch):
    return batch[0] + torch.randn_like(batch[0]), batch[1]


RUNS = {
    "columns": {},
    "float16": {"autocast": "float16"},
    "bfloat16": {"autocast": "bfloat16"},
    "random prepare": {"prepare": jitter},
    "random dataset": {"make_data": augmented_loader},
    "random dataset on workers": {"make_data": lambda: augmented_loader(2)},
}


@pytest.mark.parametrize("run", RUNS)
def test_a_resume_is_exact_with_dropout(device, run, tmp_path):
    options = {"device": device, "valid": columns(), **RUNS[run]}
    wanted, whole = train(tmp_path / "whole", steps=13, **options)
    for stop in (2, 5, 7, 13):
        found, state = train(tmp_path / "parts", steps=stop, **options)
    assert_equal_weights(found, wanted)
    assert state.history == whole.history


def test_a_checkpoint_from_the_device_resumes_on_the_cpu(device, tmp_path):
    wanted, _ = train(tmp_path, steps=3, device=device)
    assert_equal_weights(train(tmp_path, steps=3, device="cpu")[0], wanted.cpu())


def test_a_nan_gradient_leaves_the_weights(device):
    model = nn.Linear(4, 3).to(device)
    before = copy.deepcopy(model)
    model.bias.register_hook(lambda gradient: gradient * torch.nan)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(FloatingPointError, match="A gradient"):
        ferry.fit(model, columns(), loss=cross_entropy, optimizer=optimizer, steps=1)
    assert_equal_weights(model, before)


@pytest.mark.parametrize("bad", [0, 2, 4])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_step_that_is_checked_late_is_taken_back(device, kind, bad):
    def run(x, steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).to(device)
        optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.1)
        decay = Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1), every="step")
        options = {"batch_size": 4, "shuffle": False, "callbacks": [decay], "device": device}
        message = f"at step {bad + 1}, in epoch 1"
        with nullcontext() if steps == bad else pytest.raises(FloatingPointError, match=message):
            fit(model, (x, y), optimizer=optimizer, steps=steps, epochs=None, **options)
        return model.state_dict(), optimizer.state_dict()

    x, y = columns(20)
    spoilt = x.index_fill(0, torch.tensor(4 * bad), torch.nan)
    torch.testing.assert_close(run(spoilt, 9), run(x, bad), rtol=0, atol=0)


def test_a_late_step_is_recorded_before_one_without_labels_is_evaluated(device):
    def evaluations(device):
        torch.manual_seed(0)
        options = {"batch_size": 4, "shuffle": False, "valid": (x, y), "valid_every_steps": 2}
        return fit(nn.Linear(4, 3), (x, y), device=device, **options).evaluations

    x, y = columns(16)
    y[4:8] = -100
    torch.testing.assert_close(evaluations(device), evaluations("cpu"), rtol=1e-4, atol=1e-5)


def noisy_on_the_host(model, inputs):
    return model(inputs * torch.rand(()).item())


@pytest.mark.parametrize("autocast", [None, "float16"])
def test_running_ahead_keeps_the_order_of_random_draws(device, autocast, tmp_path):
    options = {"device": device, "prepare": jitter, "call": noisy_on_the_host, "autocast": autocast}
    options["log_steps"] = 3
    watching = At(1, lambda state: None)  # No step is left early under a callback of the user's.
    wanted, whole = train(tmp_path / "watched", steps=13, callbacks=[watching], **options)
    for stop in (3, 7, 13):
        found, state = train(tmp_path / "ahead", steps=stop, every_steps=4, **options)
    assert_equal_weights(found, wanted)
    assert state.history == whole.history
    assert (tmp_path / "ahead/log.csv").read_text() == (tmp_path / "watched/log.csv").read_text()


@pytest.mark.parametrize("autocast", [None, "float16"])
def test_a_signal_during_an_early_read_is_resumed_exactly(device, autocast, tmp_path):
    class Interrupting(Augmented):
        def __getitem__(self, row):
            if next(reads) == 9:
                signal.raise_signal(signal.SIGINT)
            return super().__getitem__(row)

    def run(folder):
        options = {"device": device, "autocast": autocast, "steps": 8, "log_steps": None}
        return train(tmp_path / folder, lambda: DataLoader(Interrupting(), 4), **options)[0]

    reads = itertools.count()
    with pytest.raises(KeyboardInterrupt):
        run("parts")
    assert [path.name for path in tmp_path.glob("parts/*.pt")] == ["step-000000003.pt"]
    assert_equal_weights(run("parts"), run("whole"))


def test_huge_gradients_are_not_taken_for_infinite(device):
    model = nn.Linear(4, 3).to(device)
    model.weight.register_hook(lambda gradient: torch.full_like(gradient, 3e38))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-38)
    ferry.fit(model, columns(), loss=cross_entropy, optimizer=optimizer, steps=1)
    assert model.weight.max() < -2


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_weight_that_only_the_optimizer_holds_is_moved(device, kind):
    model, temperature = nn.Linear(4, 3), kind(torch.ones(3))
    optimizer = torch.optim.Adam([*model.parameters(), temperature], lr=0.1)

    def loss(output, target):
        return cross_entropy(output / temperature, target)

    ferry.fit(model, columns(), loss=loss, optimizer=optimizer, steps=2)
    assert temperature.device == device and (temperature != 1).all()


def test_a_frozen_recurrent_layer_passes_gradients(device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.recurrent = nn.Linear(4, 4), nn.RNN(4, 3, batch_first=True)

        def forward(self, x):
            return self.recurrent(self.first(x)[:, None])[0][:, 0]

    model = Net().eval()
    model.recurrent.requires_grad_(False)
    before = model.first.weight.clone()
    optimizer = torch.optim.SGD(model.first.parameters(), lr=0.1)
    ferry.fit(model, columns(), loss=cross_entropy, optimizer=optimizer, steps=1)
    assert not torch.equal(model.first.weight.cpu(), before)


@pytest.mark.parametrize("dtype", "?bBhHiIlLqQefdFD")
def test_shuffled_columns_of_every_dtype(device, dtype):
    column = np.arange(6).astype(dtype)
    wanted = ferry.concat(ferry.Batches(column, 4, shuffle=True, seed=0))
    found = ferry.Batches(column, 4, shuffle=True, seed=0, device=device)
    assert ferry.concat(map(ferry.to_cpu, found)).tolist() == wanted.tolist()


@pytest.mark.parametrize("where", ["cpu", "auto"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_ignored_labels_count_for_nothing(device, where, accumulate):
    x, y = columns(12)
    y[:5] = -100

    def run(data, device):
        torch.manual_seed(0)
        model = nn.Linear(4, 3)
        options = {"epochs": 2, "batch_size": 4, "shuffle": False, "accumulate": accumulate}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
        options |= {"valid": data, "device": device, "loss": loss, "optimizer": optimizer}
        return ferry.fit(model, data, **options).history, ferry.to_cpu(model.state_dict())

    found = run(ferry.to_device((x, y), where), device)
    torch.testing.assert_close(found, run((x, y), "cpu"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("size", ["auto", 3])
def test_pieces_and_augment_make_the_update_of_the_cpu(device, size):
    def hide(batch):
        devices.add(batch[0].device)
        return batch[0], batch[1].where(batch[0] > ord("b"), -100)

    devices = set()
    found = tag(device=device, micro_batch_size=size, augment=hide)
    assert devices == {device}
    assert_same_run(found, tag(augment=hide))


@pytest.mark.parametrize("during", ["forward", "backward"])
def test_a_batch_that_does_not_fit_goes_on_in_pieces(device, during):
    row, sizes = torch.accelerator.get_memory_info()[1] // 5, []

    def fill(tensor):
        torch.empty(len(tensor) * row, dtype=torch.uint8, device=device)
        sizes.append(len(tensor))

    def call(model, inputs):
        hidden = model[0](inputs)
        if hidden.requires_grad:
            fill(hidden) if during == "forward" else hidden.register_hook(fill)
        return model[1](hidden)

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    twin, options = copy.deepcopy(model), {"batch_size": 16, "shuffle": False, "epochs": 2}
    fit(model, columns(32), call=call, device=device, micro_batch_size="auto", **options)
    fit(twin, columns(32), **options)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False)
    assert sum(sizes) == 64 and max(sizes) <= 4
    torch.accelerator.empty_cache()


@pytest.mark.cuda
@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_a_torchvision_detector_trains_and_is_validated(micro_batch_size):
    detection = pytest.importorskip("torchvision.models.detection")
    options = {"weights_backbone": None, "num_classes": 2, "min_size": 64, "max_size": 96}
    model = detection.fasterrcnn_resnet50_fpn(**options)
    for layer in model.modules():
        layer.train(not isinstance(layer, nn.BatchNorm2d))
    truth = {"boxes": torch.tensor([[8.0, 8, 40, 48]]), "labels": torch.tensor([1])}
    scenes = ferry.Rows([(torch.rand(3, 64, 64 + 8 * row), truth) for row in range(4)])
    state = ferry.fit(
        model,
        scenes,
        prepare=lambda rows: ([image for image, _ in rows], [target for _, target in rows]),
        loss="model",
        optimizer=torch.optim.AdamW(model.parameters(), 1e-6),
        epochs=1,
        batch_size=2,
        micro_batch_size=micro_batch_size,
        valid=scenes,
        metrics={"scenes": lambda found, truth: sum("scores" in scene for scene in found)},
    )
    assert state.metrics["loss_classifier"] > 0 and state.metrics["valid_scenes"] == 4
