import pytest
import torch
from awkward import assert_same_weights
from fitting import fit, twins, x, y
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry import callbacks


@pytest.mark.parametrize("accumulate", [2, 4])
def test_accumulated_batches_are_one_big_batch(accumulate):
    ours, theirs = twins()
    state = fit(ours, (x[:5], y[:5]), batch_size=4, accumulate=accumulate)
    whole = fit(theirs, (x[:5], y[:5]), batch_size=5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert (state.steps_done, state.epoch_batch, len(state.batch)) == (1, 2, 2)
    assert state.history[0] == pytest.approx(whole.history[0])


@pytest.mark.parametrize("autocast", [None, "float16"])
def test_a_nan_row_never_reaches_weights_or_checkpoints(tmp_path, autocast):
    model, bad = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), x.clone()
    bad[9, 0] = torch.nan
    saving = [callbacks.Checkpoint(tmp_path, every_steps=1)]
    with pytest.raises(FloatingPointError, match=r"loss, nan, is not finite at step 3"):
        fit(model, (bad, y), batch_size=4, shuffle=False, callbacks=saving, autocast=autocast)
    saved = torch.load(tmp_path / "step-000000002.pt", weights_only=True)["parts"]["model"]
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=0)


def test_a_nan_gradient_of_a_finite_loss():
    ours, before = twins()
    with pytest.raises(FloatingPointError, match="gradient is not finite at step 1"):
        fit(ours, loss=lambda output, target: (0 * output).sum().abs().sqrt())
    assert_same_weights(ours, before)


def test_huge_finite_gradients_are_applied_and_infinite_weights_are_not_saved(tmp_path):
    model = nn.Linear(4, 3, bias=False)
    data = (torch.full((1, 4), 3e38), y[:1])
    nn.init.zeros_(model.weight)
    with pytest.raises(FloatingPointError, match="optimizer made a weight"):
        fit(
            model,
            data,
            lr=10,
            loss=lambda out, _: out.sum(),
            callbacks=[callbacks.Checkpoint(tmp_path)],
        )
    assert list(tmp_path.iterdir()) == []


def test_loss_scaling_clips_true_gradients_and_skips_overflows():
    model, before = twins()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    ema, moves = callbacks.EMA(model, 0.5), []

    class Watch:
        def on_batch_end(self, state):
            pairs = zip(model.parameters(), before.parameters(), strict=True)
            moves.append(torch.cat([(a - b).flatten() for a, b in pairs]).norm().item())
            if moves[-1]:
                state.stop()
            else:
                assert scheduler.last_epoch == 0

    fit(
        model,
        loss=lambda output, target: 50 * cross_entropy(output, target),
        optimizer=optimizer,
        epochs=30,
        autocast="float16",
        clip_norm=0.25,
        callbacks=[callbacks.Schedule(scheduler, every="step"), ema, Watch()],
    )
    assert len(moves) > 1
    assert moves[-1] == pytest.approx(0.25, rel=1e-3)
    assert scheduler.last_epoch == ema.state_dict()["updates"] == 1


class OwnLoss(nn.Linear):
    def __init__(self, shape):
        super().__init__(4, 3)
        self.shape = shape

    def forward(self, x, labels):
        logits = super().forward(x)
        return self.shape(cross_entropy(logits, labels), logits)


@pytest.mark.parametrize("data", [(x, y), {"x": x, "labels": y}, ({"x": x}, y), ((x,), y)])
@pytest.mark.parametrize(
    "shape",
    [
        lambda loss, logits: loss,
        lambda loss, logits: (loss, logits),
        lambda loss, logits: {"logits": logits, "loss": loss},
        lambda loss, logits: {"one": loss / 4, "other": 3 * loss / 4},
    ],
)
def test_a_model_that_computes_its_loss(data, shape):
    ours, theirs = OwnLoss(shape), nn.Linear(4, 3)
    theirs.load_state_dict(ours.state_dict())
    state, wanted = fit(ours, data, loss="model", shuffle=False), fit(theirs, shuffle=False)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert state.metrics["loss"] == pytest.approx(wanted.metrics["loss"])


def test_dtypes_follow_the_weights_and_columns_are_safe():
    inputs, target = x.double().numpy(), x.double().numpy()[:, :1].copy()
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 1))
    fit(model, (inputs, target), loss=mse_loss, shuffle=False)
    fit(model, DataLoader([(x, x[:, :1])], batch_size=None), loss=mse_loss)
    assert inputs.min() == x.min() < 0


def test_sparse_gradients_train():
    table = nn.Embedding(3, 3, sparse=True)
    history = fit(table, (y, y), lr=1, epochs=2).history
    assert history[1]["loss"] < history[0]["loss"]


def test_lbfgs_trains():
    model = nn.Linear(4, 1)
    fit(
        model,
        (x, x[:, :1]),
        loss=mse_loss,
        optimizer=torch.optim.LBFGS(model.parameters()),
        epochs=2,
    )
    torch.testing.assert_close(model.weight.data, torch.eye(4)[:1], atol=1e-3, rtol=0)


def test_optimizer_step():
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    assert ferry.optimizer_step(optimizer, lambda: (2 * weight, weight)) == (2, 1)
    assert ferry.optimizer_step(optimizer, lambda: {"w": weight, "loss": 3 * weight}) == {
        "w": -1,
        "loss": -3,
    }
    assert weight.item() == -4
    assert ferry.optimizer_step(torch.optim.LBFGS([weight]), lambda: (weight - 1) ** 2) == 25
    assert weight.item() == pytest.approx(1)


def test_sparse_gradients_are_clipped_like_dense_ones():
    sparse, dense = twins(lambda: nn.Embedding(5, 3))
    sparse.sparse = True
    for model in (sparse, dense):
        fit(model, (y % 2, y), clip_norm=0.01, shuffle=False, lr=10)
    torch.testing.assert_close(sparse.weight, dense.weight)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_narrow_integer_labels_train_like_int64(dtype):
    narrow, wide = twins()
    fit(narrow, (x, y.to(dtype)), shuffle=False)
    fit(wide, shuffle=False)
    assert_same_weights(narrow, wide)


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.L1Loss(), nn.BCEWithLogitsLoss()])
def test_a_column_of_outputs_trains_on_a_vector_of_targets(loss):
    model, twin = twins(lambda: nn.Linear(4, 1))
    fit(model, (x, x[:, 0].sigmoid()), loss=loss, shuffle=False)
    fit(twin, (x, x[:, :1].sigmoid()), loss=loss, shuffle=False)
    assert_same_weights(model, twin)


def test_class_names_as_labels_are_explained():
    with pytest.raises(TypeError, match="labels are text, such as 'cat'"):
        fit(nn.Linear(4, 3), (x, ["cat"] * len(x)))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
def test_one_bad_entry_in_a_gradient_of_any_dtype_is_found(dtype, bad):
    model = nn.Linear(4, 3)
    model.extra = nn.Parameter(torch.ones(100, dtype=dtype))
    factors = iter([1, bad])
    model.extra.register_hook(lambda grad: torch.cat([grad[:-1], grad[-1:] * next(factors)]))
    with pytest.raises(FloatingPointError, match="gradient is not finite at step 2"):
        fit(model, epochs=2, loss=lambda out, _: out.mean() + model.extra.abs().float().mean())
    assert model.extra.isfinite().all()
