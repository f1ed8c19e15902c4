import copy
import functools
import io
import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
import schedulefree
import torch
from jobs import Augmented, columns
from resuming import DATA
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import torchferry as ferry
from torchferry._batch.digest import digest

pytestmark = pytest.mark.filterwarnings("ignore:No learning rate to suggest")


class Network(nn.Module):
    """It changes in every way that a model can."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.head, self.calls = nn.Linear(8, 3), 0
        self.memory = {"sizes": [0]}
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("ones", torch.ones(1).expand(4))

    def forward(self, x):
        self.calls += 1
        self.memory["sizes"].append(len(x))
        x = x + 1 / len(self.memory["sizes"])
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return self.head(self.body(self.frozen(x - self.mean) * self.ones)) + 1 / self.calls


class LearntLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return cross_entropy(output * self.scale, target)


class Reshuffling:
    def __init__(self):
        self.order, self.epoch = list(range(20)), 0

    def __iter__(self):
        self.epoch += 1
        np.random.default_rng(self.epoch).shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return 20


def begun_cycle():
    endless = DATA["cycle"]()
    next(endless)
    return endless


LOADERS = DATA | {
    "batches": lambda: ferry.Batches(columns(), 4, shuffle=True),
    "own sampler": lambda: DataLoader(Augmented(), 4, sampler=Reshuffling()),
    "persistent": lambda: DataLoader(Augmented(), 10, num_workers=1, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(Augmented(), 4, shuffle=True),
    "begun cycle": begun_cycle,
}


def sgd_and_adam(weights):
    return [torch.optim.SGD(weights[:4], lr=0.1, momentum=0.9), torch.optim.Adam(weights[4:])]


def script(search, data="columns", optimizer=torch.optim.Adam, warm=False, **options):
    """Everything that a script holds after `search`, and after a `fit` that follows it."""
    ferry.rng.seed(0)
    model, loss, loader = Network().eval(), LearntLoss(), LOADERS[data]()
    optimizer, noise = optimizer([*model.parameters(), loss.scale]), np.random.default_rng(0)
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    options |= {"loss": loss, "optimizer": optimizer, "batch_size": 4}
    options["augment"] = lambda batch: (batch[0] + noise.random(), batch[1])

    def held():
        return digest(
            [
                [part.state_dict() for part in (model, loss, *optimizers)],
                [weight.grad for weight in (*model.parameters(), loss.scale)],
                [layer.training for layer in model.modules()],
                ferry.rng.state(),
            ]
        )

    if warm:
        ferry.fit(model, loader, steps=3, **options)
    search(model, loader, **options)
    between = held()
    ferry.fit(model, loader, steps=7, **options)
    return between, held()


def nothing(*arguments, **options):
    pass


search = functools.partial(ferry.find_lr, steps=12)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # From torchdata.
@pytest.mark.parametrize("data", [name for name in LOADERS if name != "workers"])
def test_a_fit_after_it_is_the_fit_without_it(data):
    assert script(search, data) == script(nothing, data)


@pytest.mark.filterwarnings("ignore:.*[bB]atch ?[nN]orm")
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2, "clip_norm": 1.0, "autocast": "bfloat16"},
        {"optimizer": sgd_and_adam, "micro_batch_size": "auto"},
        {"optimizer": schedulefree.AdamWScheduleFree},
        {"optimizer": lambda weights: torch.optim.Adam(weights, lr=torch.tensor(0.01))},
        {"optimizer": lambda weights: torch.optim.LBFGS(weights, lr=0.1, max_iter=2)},
    ],
)
def test_any_optimizer_ends_as_it_began(options, warm):
    assert script(search, warm=warm, **options) == script(nothing, warm=warm, **options)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_changes_nothing_either(error):
    def fail():
        raise error

    def failing(*arguments, **options):
        calls = itertools.count()
        with pytest.raises(error):
            search(*arguments, call=lambda m, x: fail() if next(calls) == 7 else m(x), **options)

    assert script(failing, "batches", warm=True) == script(nothing, "batches", warm=True)


def test_objects_keep_their_identity_and_a_sampler_its_epoch():
    model, rows = Network(), TensorDataset(*columns())
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows, num_replicas=1, rank=0))
    loader.sampler.set_epoch(9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    group, mean = optimizer.param_groups[0], model.mean
    search(model, loader, loss=cross_entropy, optimizer=optimizer)
    assert optimizer.param_groups[0] is group and model.mean is mean
    assert (loader.sampler.epoch, model.calls, group["lr"]) == (9, 0, 0.1)


def test_frozen_weights_are_not_copied():
    model = nn.Sequential(nn.Linear(4, 3))
    model[0].table = nn.Parameter(torch.zeros(2**20), requires_grad=False)
    optimizer = torch.optim.SGD(model.parameters())
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        search(model, columns(), loss=cross_entropy, optimizer=optimizer)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2**20


def test_a_frozen_weight_that_the_model_changes_raises():
    model = Network()
    model.register_forward_hook(lambda model, *_: model.frozen.weight.data.mul_(0.9).sum() and None)
    with pytest.raises(RuntimeError, match="were not put back"):
        search(model, columns(), loss=cross_entropy, optimizer=torch.optim.SGD(model.parameters()))


def test_losses_are_a_hand_loops_and_groups_keep_their_ratio():
    def sgd(model):
        return torch.optim.SGD([{"params": model.bias}, {"params": model.weight, "lr": 4}], lr=1)

    model, (x, y) = nn.Linear(4, 3), columns()
    twin, optimizer = copy.deepcopy(model), sgd(model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    found = search(model, (x, y), loss=cross_entropy, optimizer=optimizer, start=1e-3, end=1)
    assert found.lrs == pytest.approx(np.logspace(-3, 0, 12))
    optimizer = sgd(twin)
    for lr, loss in zip(found.lrs, found.losses, strict=True):
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = lr / 4, lr
        step = ferry.optimizer_step(optimizer, lambda: cross_entropy(twin(x), y))
        assert loss == pytest.approx(step, rel=1e-5)


@pytest.mark.parametrize("offset", [0, -100])
def test_it_stops_at_divergence_and_suggests_a_stable_rate(offset):
    x, model = 3 * torch.randn(640, 1), nn.Linear(1, 1, bias=False)
    stable = 1 / x.square().mean()  # Gradient descent on a parabola diverges beyond this.
    found = ferry.find_lr(
        model,
        (x, 2 * x),
        loss=lambda output, target: mse_loss(output, target) + offset,
        optimizer=torch.optim.SGD(model.parameters()),
    )
    assert stable < found.lrs[-1] < 30 * stable
    assert stable / 50 < found.suggestion < stable
    (ax,) = found.plot().axes
    ax.figure.savefig(io.BytesIO())
    assert ax.lines[0].get_ydata().tolist() == found.losses
    assert ax.lines[-1].get_xdata()[0] == found.suggestion
    plt.close(ax.figure)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_the_suggestion_learns_digits(kind):
    x, y = load_digits(return_X_y=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    options = {"loss": cross_entropy, "optimizer": kind(model.parameters())}
    found = ferry.find_lr(model, (x / 16, y), **options)
    options["optimizer"].param_groups[0]["lr"] = found.suggestion
    ferry.fit(model, (x / 16, y), epochs=10, **options)
    assert (ferry.predict(model, x / 16).argmax(1) == y).mean() > 0.9


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"end": 1e-5}, "did not fall"),
        ({"end": 3e-2}, "raise end"),
        ({"start": 1e3, "end": 1e30}, "lower start"),
    ],
)
def test_no_rate_is_invented(options, reason):
    x, model = torch.randn(6400, 8), nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.warns(RuntimeWarning, match=f"(?i){reason}"):
        found = ferry.find_lr(model, (x, x[:, :1]), loss=mse_loss, optimizer=optimizer, **options)
    assert found.suggestion is None
    figure = found.plot()
    assert figure.axes[0].get_title().startswith("No learning rate")
    plt.close(figure)


def test_labels_that_cannot_be_learnt_get_no_suggestion():
    for _ in range(5):
        model, data = nn.Linear(4, 3), (torch.randn(1600, 4), torch.randint(3, (1600,)))
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        options = {"loss": cross_entropy, "optimizer": torch.optim.Adam(model.parameters())}
        assert ferry.find_lr(model, data, batch_size=16, **options).suggestion is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start": 0}, ValueError, "0 < start < end"),
        ({"end": 1e-9}, ValueError, "0 < start < end"),
        ({"steps": 3}, ValueError, "at least 10"),
        ({"optimizer": torch.optim.SGD}, TypeError, "must be a torch optimizer"),
        ({"data": iter([columns()])}, TypeError, "opened again"),
        ({"data": ferry.Rows(iter([]))}, TypeError, "opened again"),
        ({"model": nn.LazyLinear(3)}, ValueError, "one batch first"),
        ({"data": (torch.full((4, 4), torch.nan), [0] * 4)}, FloatingPointError, "at step 1"),
        ({"data": (torch.ones(4, 4), [-100] * 4)}, ValueError, "no label"),
    ],
)
def test_bad_input_raises(options, error, message):
    model = options.get("model", nn.Linear(4, 3))
    usual = {"model": model, "data": columns(), "loss": cross_entropy}
    with pytest.raises(error, match=message):
        ferry.find_lr(**usual | {"optimizer": torch.optim.SGD(model.parameters())} | options)
