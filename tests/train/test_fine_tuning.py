"""Several optimizers, `augment`, `valid_step`, and models that compute their own loss."""

import numpy as np
import pytest
import torch
from fitting import fit, twins, x, y
from in_pieces import assert_same_run, tag, tagged
from jobs import network, train
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry.callbacks import Checkpoint, EarlyStopping


def muon_and_adamw(model):
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if weight.ndim != 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)]


def two_layers():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def test_several_optimizers_match_a_hand_loop():
    model, twin = twins(two_layers)
    optimizers = muon_and_adamw(twin)
    for rows in torch.arange(20).split(5):
        twin.zero_grad()
        cross_entropy(twin(x[rows]), y[rows]).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
    fit(model, optimizer=muon_and_adamw(model), batch_size=5, shuffle=False, clip_norm=0.1)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("autocast", [None, "float16"])
def test_several_optimizers_and_a_random_augment_resume_exactly(autocast, tmp_path):
    def run(folder, steps):
        torch.manual_seed(0)
        model = network()
        options = {"epochs": None, "steps": steps, "batch_size": 4, "autocast": autocast}
        options |= {"augment": mixup, "callbacks": [Checkpoint(tmp_path / folder)]}
        return model, fit(model, optimizer=muon_and_adamw(model), **options)

    for stop in (2, 5, 9):
        found = run("parts", stop)
    assert_same_run(found, run("whole", 9), exactly=True)


def test_loss_scaling_reaches_each_optimizer():
    model, twin = twins(two_layers)
    fit(model, optimizer=[torch.optim.SGD(model[n].parameters(), 0.1) for n in (0, 2)], **HALF)
    fit(twin, **HALF)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


HALF = {"autocast": "float16", "shuffle": False, "batch_size": 2}


def test_optimizers_that_cannot_share_a_loss_are_refused():
    model = nn.Linear(4, 3)
    weight, both = torch.optim.SGD([model.weight], 0.1), torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match=r"optimizer\[0\] and optimizer\[1\] hold the same"):
        fit(model, optimizer=[weight, both])
    with pytest.raises(ValueError, match="LBFGS"):
        fit(model, optimizer=[weight, torch.optim.LBFGS([model.bias])])
    with pytest.raises(TypeError, match="a list of them"):
        fit(model, optimizer=[])


def mixup(batch):
    inputs, target = batch
    share, target = torch.rand(()), one_hot(target, 3).float()
    return inputs.lerp(inputs.roll(1, 0), share), target.lerp(target.roll(1, 0), share)


def test_augment_trains_as_a_hand_loop_does_and_stays_out_of_validation():
    model, twin = twins()
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    torch.manual_seed(0)
    for rows in torch.arange(20).split(5):
        optimizer.zero_grad()
        inputs, target = mixup((x[rows], y[rows]))
        cross_entropy(twin(inputs), target).backward()
        optimizer.step()
    torch.manual_seed(0)
    state = fit(model, augment=mixup, batch_size=5, shuffle=False, valid=(x, y))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert state.metrics["valid_loss"] == pytest.approx(cross_entropy(twin(x), y).item())


@pytest.mark.parametrize("split", [{"micro_batch_size": 3}, {"batch_size": 4, "accumulate": 2}])
def test_batches_are_weighed_by_the_labels_that_augment_leaves(split):
    def hide(batch):
        return batch[0], batch[1].where(batch[0] > ord("d"), -100)

    wanted = tag(prepare=lambda rows: hide(tagged(rows)))
    assert_same_run(tag(augment=hide, **split), wanted)


def test_an_augment_that_is_a_module_is_saved(tmp_path):
    class Fading(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("noise", torch.ones(()))

        def forward(self, batch):
            return batch[0] + self.noise.mul_(0.5), batch[1]

    for stop in (2, 6):
        found = train(tmp_path / "parts", steps=stop, augment=Fading())
    assert_same_run(found, train(tmp_path / "whole", steps=6, augment=Fading()), exactly=True)


def test_the_generator_of_an_augment_is_saved(tmp_path):
    class Noise:
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __call__(self, batch):
            return batch[0] + self.generator.random(), batch[1]

    for stop in (2, 6):
        found = train(tmp_path / "parts", steps=stop, augment=Noise())
    assert_same_run(found, train(tmp_path / "whole", steps=6, augment=Noise()), exactly=True)


def test_an_augment_that_returns_nothing_is_named():
    with pytest.raises(TypeError, match="augment returned None"):
        fit(nn.Linear(4, 3), augment=lambda batch: None)


def test_valid_step_gives_what_evaluate_gives():
    def step(batch):
        assert not model.training and not torch.is_grad_enabled()
        guesses = model(batch[0]).argmax(1)
        return {"zeros": (guesses == 0).float().mean(), "output": guesses, "target": batch[1]}

    model, metrics = nn.Linear(4, 3), {"right": lambda guesses, labels: (guesses == labels).sum()}
    stopping = EarlyStopping("valid_zeros", mode="min", patience=5)
    options = {"valid": (x, y), "metrics": metrics, "callbacks": [stopping], "batch_size": 7}
    state = fit(model, valid_step=step, **options)
    assert list(state.history[0]) == ["loss", "valid_zeros", "valid_right"]
    guesses = model(x).argmax(1)
    assert state.metrics["valid_zeros"] == pytest.approx((guesses == 0).float().mean().item())
    assert state.metrics["valid_right"] == (guesses == y).sum()
    with pytest.raises(ValueError, match="need valid="):
        fit(model, valid_step=step)


class Autoencoder(nn.Linear):
    def forward(self, *parts):
        if isinstance(parts[0], list):
            parts = [torch.tensor([list(map(float, row.split())) for row in parts[0]])]
        inputs = torch.cat(parts, 1)
        return (super().forward(inputs) - inputs).square().mean()


WITHOUT_TARGETS = {
    "tensor": x,
    "tuple of one": (x,),
    "tuple of three": x.split([1, 1, 2], 1),
    "loader": DataLoader(x, 2),
    "text": [" ".join(map(repr, row)) for row in x.tolist()],
}


@pytest.mark.parametrize("pieces", [None, 1])
@pytest.mark.parametrize("kind", WITHOUT_TARGETS)
def test_a_model_with_its_own_loss_needs_no_target(kind, pieces):
    model, twin = twins(lambda: Autoencoder(4, 4))
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for rows in x.split(2):
        ferry.optimizer_step(optimizer, lambda rows=rows: twin(rows))
    data, options = WITHOUT_TARGETS[kind], {"shuffle": False, "micro_batch_size": pieces}
    state = fit(model, data, loss="model", valid=data, batch_size=2, **options)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert state.metrics["valid_loss"] == pytest.approx(twin(x).item(), 1e-5)


class Detector(nn.Linear):
    """As torchvision's: lists in, and losses out in train mode only."""

    def forward(self, images, targets=None):
        boxes = super().forward(torch.stack([image.mean((1, 2)) for image in images]))
        if not self.training:
            return [{"boxes": box[None]} for box in boxes]
        wanted = torch.stack([target["boxes"].mean(0) for target in targets])
        return {"loss_box": (boxes - wanted).square().mean(), "loss_size": boxes.abs().mean()}


SCENES = [(torch.rand(3, 4 + n, 5), {"boxes": torch.rand(1 + n % 3, 4)}) for n in range(7)]


def as_lists(rows):
    return [image for image, _ in rows], [target for _, target in rows]


def miss(found, truth):
    pairs = zip(found, truth, strict=True)
    return sum(float(abs(ours["boxes"][0] - theirs["boxes"][0]).sum()) for ours, theirs in pairs)


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("how", ["metrics", "step", "pieces"])
def test_a_detector_can_be_validated(how, loader):
    model = Detector(3, 4)
    data = DataLoader(SCENES, 2, collate_fn=as_lists) if loader else ferry.Rows(SCENES)
    options = {
        "metrics": {},
        "step": {"valid_step": lambda batch: {"output": model(batch[0]), "target": batch[1]}},
        "pieces": {"micro_batch_size": 1},
    }[how] | {"prepare": None if loader else as_lists, "batch_size": 2}
    state = fit(model, data, loss="model", valid=data, metrics={"miss": miss}, **options)
    assert list(state.history[0]) == ["loss", "loss_box", "loss_size", "valid_miss"]
    images, truth = as_lists(SCENES)
    with torch.no_grad():
        assert state.metrics["valid_miss"] == pytest.approx(miss(model.eval()(images), truth))


def test_a_detector_with_nothing_to_score_it_by_is_told_how():
    scenes = ferry.Rows(SCENES)
    with pytest.raises(TypeError, match=r"gives a list and no loss.*valid_step="):
        fit(Detector(3, 4), scenes, loss="model", valid=scenes, prepare=as_lists)
