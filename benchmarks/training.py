"""One epoch of `fit`, with its NaN guard and loss averaging, against a bare loop and peers."""

import accelerate
import lightning
import poutyne
import skorch
import torch
from harness import OURS, race, report, same_arrays
from ignite.engine import create_supervised_trainer
from networks import mlp
from peers import quiet_trainer
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry

ROWS, SIZE, RATE = 64_000, 64, 0.01


def trained(train):
    """A rival: it trains a fresh model, and returns the weights."""

    def run():
        model = mlp()
        train(model, torch.optim.SGD(model.parameters(), lr=RATE))
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    return run


def bare(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()


class Lit(lightning.LightningModule):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model, self.optimizer = model, optimizer

    def training_step(self, batch):
        return cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.optimizer


class Ready:
    """Batches that are made already. A list would mean something else to Lightning, and to us."""

    def __init__(self, loader):
        self.batches = [tuple(batch) for batch in loader]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def peers(loader):
    """Each peer over `loader`, which is a DataLoader or ready-made batches."""

    def with_accelerate(model, optimizer):
        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer, batches = accelerator.prepare(model, optimizer, loader)
        for x, y in batches:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(x), y))
            optimizer.step()

    def with_skorch(model, optimizer):
        net = skorch.NeuralNet(
            model,
            torch.nn.CrossEntropyLoss,
            lr=RATE,
            max_epochs=1,
            train_split=None,
            iterator_train=lambda dataset, **options: loader,
            verbose=0,
        )
        net.fit(TensorDataset(torch.zeros(1), torch.zeros(1)))

    return {
        "ignite": lambda m, o: create_supervised_trainer(m, o, cross_entropy).run(loader),
        "poutyne": lambda m, o: poutyne.Model(m, o, cross_entropy).fit_generator(
            loader, epochs=1, verbose=False
        ),
        "skorch": with_skorch,
        "accelerate": with_accelerate,
        "Lightning": lambda m, o: quiet_trainer(max_epochs=1).fit(Lit(m, o), loader),
    }


def compare(title, trainers, targets=None):
    rivals = {name: trained(train) for name, train in trainers.items()}
    report(title, race(rivals, agree=same_arrays, rounds=11), targets)


def main():
    torch.manual_seed(0)
    x, y = torch.randn(ROWS, 32), torch.randint(10, (ROWS,))

    def ours(data):
        return lambda m, o: ferry.fit(m, data, loss=cross_entropy, optimizer=o, epochs=1)

    # All rivals take the rows in the order that `fit` draws, so that their weights can be compared.
    mlp()
    order = torch.cat(list(ferry.Batches(torch.arange(ROWS), SIZE, shuffle=True)))
    loader = DataLoader(TensorDataset(x, y), SIZE, sampler=order.tolist())
    indexing = {
        "bare indexing loop": lambda m, o: bare(m, o, ((x[i], y[i]) for i in order.split(SIZE)))
    }
    compare(
        "fit: one epoch of 64,000 rows; peers read a DataLoader",
        {OURS: ours((x, y)), **indexing, **peers(loader)},
        {"bare indexing loop": 1.1, "ignite": 0.72},
    )
    ready = Ready(loader)
    compare(
        "fit: the same on ready-made batches",
        {OURS: ours(ready), "bare loop": lambda m, o: bare(m, o, ready), **peers(ready)},
    )


if __name__ == "__main__":
    main()
