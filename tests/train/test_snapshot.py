import jobs
import pytest
import torch
from awkward import assert_same_weights
from jobs import At, Augmented, augmented_loader, columns, train
from resuming import DATA, checkpoints, crash
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry.callbacks import EMA, Checkpoint


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("data", DATA)
@pytest.mark.slow
def test_a_run_stopped_after_every_step_equals_one_that_never_stopped(tmp_path, data, accumulate):
    options = {"make_data": DATA[data], "accumulate": accumulate, "valid": columns()}
    steps = 7 if data == "workers" else 15
    wanted, whole = train(tmp_path / "whole", steps=steps, **options)
    for stop in range(1, steps + 1):
        # Another seed shows that nothing but the checkpoint carries the run on.
        model, state = train(tmp_path / "parts", steps=stop, seed=stop - 1, **options)
        assert state.steps_done == stop
    assert_same_weights(model, wanted)
    assert state.history == whole.history
    assert (tmp_path / "parts/log.csv").read_text() == (tmp_path / "whole/log.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("every_steps", [None, 1, 4])
@pytest.mark.parametrize("step", [1, 6, 7, 11, 15])
def test_a_crash_loses_only_time(tmp_path, every_steps, step):
    options = {"make_data": augmented_loader, "epochs": 3, "every_steps": every_steps}
    wanted, whole = train(tmp_path / "whole", **options)
    with pytest.raises(KeyError):
        train(tmp_path / "parts", callbacks=[At(step, crash)], **options)
    model, state = train(tmp_path / "parts", **options)
    assert_same_weights(model, wanted)
    assert state.history == whole.history


def test_limits_are_totals(tmp_path):
    train(tmp_path, epochs=2)
    done = []
    for _ in range(2):
        train(
            tmp_path,
            epochs=4,
            callbacks=[At(n, lambda s: done.append(s.steps_done)) for n in range(30)],
        )
    assert done == list(range(11, 21))
    assert checkpoints(tmp_path) == ["step-000000015.pt", "step-000000020.pt"]


def gan(folder, steps):
    ferry.rng.seed(0)
    maker, critic, scale = nn.Linear(2, 4), jobs.network(), torch.ones(1, requires_grad=True)
    optimizers = [
        torch.optim.Adam(weights) for weights in ([*maker.parameters(), scale], critic.parameters())
    ]
    extra, ema = ferry.cycle(DataLoader(Augmented(7), 3, shuffle=True)), EMA(maker, 0.9)

    def step(batch):
        real, fake = torch.cat([batch[0], next(extra)[0]]), scale * maker(torch.randn(4, 2))
        ferry.optimizer_step(optimizers[0], lambda: softplus(-critic(fake)).mean())
        ferry.optimizer_step(
            optimizers[1], lambda: critic(fake.detach()).mean() - critic(real).mean()
        )

    parts = {
        "maker": maker,
        "critic": critic,
        "g": optimizers[0],
        "d": optimizers[1],
        "extra": extra,
    }
    ferry.Recipe(step, augmented_loader(), parts=parts, callbacks=[ema, Checkpoint(folder)]).run(
        steps=steps
    )
    return nn.ModuleList([maker, critic, ema.module])


def test_two_optimizers_and_a_second_loader(tmp_path):
    for stop in range(1, 13):
        resumed = gan(tmp_path / "parts", stop)
    assert_same_weights(resumed, gan(tmp_path / "whole", 12))


def test_a_head_in_the_loss_thawing_and_a_plateau_all_resume(tmp_path):
    def run(folder, steps):
        ferry.rng.seed(0)
        model, head = jobs.network(), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        state = ferry.fit(
            model,
            columns(),
            loss=lambda output, target: nn.functional.cross_entropy(head(output), target),
            optimizer=optimizer,
            steps=steps,
            batch_size=5,
            valid=columns(),
            valid_every_steps=3,
            device="cpu",
            callbacks=[
                At(2, lambda state: model.requires_grad_()),
                ferry.callbacks.Schedule(plateau, every="epoch", monitor="valid_loss"),
                Checkpoint(folder),
            ],
        )
        return model.state_dict(), head.state_dict(), state.history

    for stop in range(1, 15):
        resumed = run(tmp_path / "parts", stop)
    torch.testing.assert_close(resumed, run(tmp_path / "whole", 14), rtol=0, atol=0)


def test_a_resume_says_so(tmp_path, capsys):
    for progress, is_said in [(None, False), (None, True), (False, False)]:
        train(tmp_path, epochs=2, progress=progress)
        assert ("step-000000010.pt, with 2 epoch(s) done" in capsys.readouterr().err) == is_said
