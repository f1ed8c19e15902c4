import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from awkward import assert_same_weights
from jobs import At, augmented_loader, columns, network
from sklearn.metrics import confusion_matrix, f1_score, r2_score
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry
from torchferry import callbacks

x, y = columns()


def fit(model, data=(x, y), lr=0.1, **options):
    options.setdefault("optimizer", torch.optim.SGD(model.parameters(), lr=lr))
    return ferry.fit(
        model, data, **{"loss": cross_entropy, "epochs": 1, "device": "cpu", **options}
    )


def twins(make=lambda: nn.Linear(4, 3)):
    model = make()
    return model, copy.deepcopy(model)


@pytest.mark.parametrize(
    "make", [augmented_loader, lambda: DataLoader(TensorDataset(x, y), 8, True)]
)
def test_fit_equals_a_hand_loop_bit_for_bit(make):
    ours, theirs = twins(network)
    ferry.rng.seed(1)
    state = fit(ours, make(), epochs=3, clip_norm=0.5)
    ferry.rng.seed(1)
    optimizer, loader = torch.optim.SGD(theirs.parameters(), lr=0.1), make()
    for epoch in range(3):
        total = 0
        for inputs, target in loader:
            optimizer.zero_grad()
            loss = cross_entropy(theirs(inputs), target)
            loss.backward()
            nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            optimizer.step()
            total += loss.item() * len(target)
        assert state.history[epoch] == {"loss": pytest.approx(total / 20)}
    assert_same_weights(ours, theirs)
    assert (state.epoch, state.steps_done) == (3, 3 * len(loader))


def test_validation_never_changes_training():
    def run(model, validates):
        ferry.rng.seed(1)
        generator = torch.Generator().manual_seed(0)
        train, valid = (
            DataLoader(augmented_loader().dataset, 4, True, generator=generator) for _ in "ab"
        )
        extras = {
            "valid": valid,
            "valid_every_steps": 2,
            "callbacks": [callbacks.Call(np.random.rand)],
        }
        fit(model, train, epochs=3, **(extras if validates else {}))

    ours, theirs = twins(lambda: nn.Sequential(network(), nn.BatchNorm1d(3)))
    run(ours, True)
    run(theirs, False)
    assert_same_weights(ours, theirs)


def test_means_are_over_rows():
    data = (np.zeros((5, 4)), [0.0, 0, 0, 0, 100])

    def loss(output, target):
        return 0 * output.sum() + target.mean()

    state = fit(nn.Linear(4, 1), data, loss=loss, batch_size=4, valid=data)
    assert state.history == [{"loss": 20, "valid_loss": 20}]
    assert ferry.evaluate(nn.Linear(4, 1), data, loss=loss, batch_size=4) == {"loss": 20}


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


def test_huge_finite_gradients_pass_and_infinite_weights_are_not_saved(tmp_path):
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


def test_modes():
    model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), network())
    seen = []
    watch = At(1, lambda state: seen.append((model[0].training, model[1][1].training)))
    model[0].eval()
    fit(model, valid=(x, y), callbacks=[watch])
    assert (model[0].training, model.training) == (False, True)
    fit(model.eval(), callbacks=[watch])
    assert seen == [(False, True)] * 2
    assert not any(module.training for module in model.modules())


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


def test_metrics_are_exact_over_all_rows():
    model = nn.Linear(4, 3)
    wanted = f1_score(y, model(x).argmax(1), average="macro")
    metrics = {
        "object": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        "function": lambda output, target: f1_score(target, output.argmax(1), average="macro"),
        "each": torchmetrics.Recall("multiclass", num_classes=3, average=None),
        "two": lambda output, target: {"rows": len(output)},
    }
    for size in (None, 3):
        found = ferry.evaluate(model, (x, y), metrics=metrics, batch_size=size)
        assert found["object"] == pytest.approx(wanted) == found["function"]
        assert (len(found["each"]), found["two_rows"]) == (3, 20)
    state = fit(model, lr=0, valid=(x, y), metrics=metrics, batch_size=3, epochs=2)
    assert state.history[1]["valid_object"] == pytest.approx(wanted)


def test_a_custom_evaluation_step():
    model = network()

    def step(batch):
        assert not model.training and not torch.is_grad_enabled()
        return {
            "kept": (batch[1] > 0).float().mean(),
            "output": model(batch[0]),
            "target": batch[1],
        }

    found = ferry.evaluate(
        model, (x, y), step=step, metrics={"rows": lambda o, t: len(t)}, batch_size=7
    )
    assert found == {"kept": pytest.approx((y > 0).float().mean().item()), "rows": 20}


def test_dtypes_follow_the_weights_and_columns_are_safe():
    inputs, target = x.double().numpy(), x.double().numpy()[:, :1].copy()
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 1))
    fit(model, (inputs, target), loss=mse_loss, shuffle=False)
    fit(model, DataLoader([(x, x[:, :1])], batch_size=None), loss=mse_loss)
    assert inputs.min() == x.min() < 0


def test_sparse_gradients_and_lbfgs():
    table = nn.Embedding(3, 3, sparse=True)
    history = fit(table, (y, y), lr=1, epochs=2).history
    assert history[1]["loss"] < history[0]["loss"]
    model = nn.Linear(4, 1)
    fit(
        model,
        (x, x[:, :1]),
        loss=mse_loss,
        optimizer=torch.optim.LBFGS(model.parameters()),
        epochs=2,
    )
    torch.testing.assert_close(model.weight.data, torch.eye(4)[:1], atol=1e-3, rtol=0)


class Misspelt:
    def on_epoch_finish(self, state):
        pass


def spent():
    batches = iter([(x, y)])
    next(batches)
    return batches


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "epochs=, steps="),
        ({"epochs": -1}, "at least 0"),
        ({"callbacks": [callbacks.EarlyStopping(patience=1)]}, "valid= to fit"),
        (
            {"valid": (x, y), "callbacks": [callbacks.EarlyStopping("val_loss", patience=1)]},
            "mean 'valid_loss'",
        ),
        (
            {
                "valid": (x, y),
                "callbacks": [callbacks.EarlyStopping("valid_f1", patience=1, mode="max")],
            },
            "valid_f1",
        ),
        ({"callbacks": [Misspelt()]}, "on_epoch_finish would never be called"),
        ({"callbacks": [print]}, "Call"),
        ({"data": spent()}, "spent"),
        ({"data": iter([(x, y)]), "epochs": 2}, "spent after 1 of 2"),
        ({"valid": iter([(x, y)])}, "spent"),
        ({"data": (x[:0], y[:0])}, "no batches"),
        ({"data": (x, y, y)}, "3 items.*prepare"),
        ({"data": {"input": x, "label": y}}, "labels.*prepare"),
        ({"loss": nn.CrossEntropyLoss}, "instance"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"optimizer": torch.optim.SGD}, "torch optimizer"),
        ({"optimizer": torch.optim.SGD(network().parameters())}, "this model's"),
        ({"metrics": {"f": len}}, "valid="),
        ({"accumulate": 0}, "accumulate"),
        ({"clip_norm": 0}, "clip_norm"),
    ],
)
def test_bad_input_raises_before_any_update(options, message):
    model, before = twins()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, **options)
    assert_same_weights(model, before)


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


def test_awkward_batches_in_evaluation():
    def mean_error(output, target):
        return (output - target).abs().mean()

    squeezed = ferry.evaluate(
        torch.squeeze, (x[:5, :1], x[:5, 0]), metrics={"e": mean_error}, batch_size=4
    )
    assert squeezed == {"e": 0}
    twice = ferry.evaluate(nn.ReLU(inplace=True), x, prepare=lambda b: (b, b), loss=mean_error)
    assert twice["loss"] == pytest.approx((-x).relu().mean().item())
    batches = [
        {"input": x, "labels": torch.zeros(4)},
        {"input": x, "labels": torch.tensor([100.0])},
    ]
    assert ferry.evaluate(nn.Identity(), iter(batches), loss=lambda _, t: t.mean()) == {"loss": 20}
    with pytest.raises(TypeError, match="as a dict"):
        ferry.evaluate(abs, (x, x), loss=lambda o, t: (o.mean(), t.mean()))


def test_early_stopping_restores_weights_outside_the_model():
    scale = nn.Parameter(torch.ones(()))
    options = {"optimizer": torch.optim.SGD([scale], 0.1), "loss": mse_loss, "epochs": 4}
    stopping = [callbacks.EarlyStopping(patience=9)]
    state = ferry.fit(
        lambda v: v * scale, (x, 2 * x), valid=(x, x), callbacks=stopping, device="cpu", **options
    )
    assert mse_loss(x * scale, x).item() == pytest.approx(state.history[0]["valid_loss"])


def test_sparse_gradients_are_clipped_like_dense_ones():
    sparse, dense = twins(lambda: nn.Embedding(5, 3))
    sparse.sparse = True
    for model in (sparse, dense):
        fit(model, (y % 2, y), clip_norm=0.01, shuffle=False, lr=10)
    torch.testing.assert_close(sparse.weight, dense.weight)


def test_drop_last_spares_batch_norm_a_batch_of_one_row():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    with pytest.raises(ValueError, match="more than 1 value") as caught:
        fit(model, batch_size=19)
    assert "drop_last=True" in caught.value.__notes__[0]
    metrics = {"rows": lambda output, target: len(target)}
    state = fit(model, batch_size=19, drop_last=True, valid=(x, y), metrics=metrics)
    assert (state.steps_done, state.metrics["valid_rows"]) == (1, 20)


@pytest.mark.parametrize(
    ("model", "inputs", "hint"),
    [
        (nn.Linear(4, 3), np.ones((3, 4), int), "astype"),
        (nn.Conv2d(1, 1, 1), np.ones((3, 1, 2, 2), np.uint8), "pixels"),
    ],
)
def test_integer_features_get_a_note(model, inputs, hint):
    with pytest.raises(RuntimeError) as caught:
        ferry.predict(model, inputs)
    assert [hint in note for note in caught.value.__notes__] == [True]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_narrow_integer_labels_train_like_int64(dtype):
    narrow, wide = twins()
    fit(narrow, (x, y.to(dtype)), shuffle=False)
    fit(wide, shuffle=False)
    assert_same_weights(narrow, wide)


def test_a_summed_loss_warns():
    with pytest.warns(UserWarning, match='reduction="sum"') as caught:
        fit(nn.Linear(4, 3), loss=nn.CrossEntropyLoss(reduction="sum"))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("prepare", [None, lambda batch: {"input": batch[0], "labels": batch[1]}])
def test_metrics_get_targets_that_a_16_bit_model_would_round(prepare):
    model, data = (
        nn.Linear(1, 1).bfloat16(),
        (np.ones((3, 1)), np.array([[1001.0], [3.0], [257.0]])),
    )
    options = {"metrics": {"sum": lambda _, t: t.sum()}, "loss": mse_loss, "prepare": prepare}
    scores = ferry.evaluate(model, data, batch_size=2, **options)
    alone = ferry.evaluate(model, data, batch_size=2, loss=mse_loss)
    assert scores == {"loss": alone["loss"], "sum": 1261}
    assert fit(model, data, valid=data, **options).metrics["valid_sum"] == 1261


def test_a_metric_may_not_hide_a_part_of_the_loss():
    with pytest.raises(ValueError, match="hide another value called 'ce'"):
        ferry.evaluate(
            nn.Linear(4, 3),
            (x, y),
            loss=lambda output, target: {"ce": cross_entropy(output, target)},
            metrics={"ce": lambda output, target: 0.0},
        )


def test_a_confusion_matrix_reaches_the_history_and_is_not_plotted(tmp_path):
    model, metrics = (
        nn.Linear(4, 3),
        {"m": torchmetrics.ConfusionMatrix("multiclass", num_classes=3)},
    )
    state = fit(model, valid=(x, y), metrics=metrics, callbacks=[callbacks.Checkpoint(tmp_path)])
    wanted = confusion_matrix(y, model(x).argmax(1), labels=range(3))
    assert state.history[0]["valid_m"] == wanted.tolist()
    assert [ax.get_title() for ax in ferry.plot.history(state.history).axes] == ["loss"]


def test_lists_of_numbers_in_a_datasets_items_are_rows():
    class Items(torch.utils.data.Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, row):
            return {"input": x[row].tolist(), "labels": int(y[row])}

    ours, theirs = twins()
    fit(ours, Items(), shuffle=False)
    fit(theirs, shuffle=False)
    assert_same_weights(ours, theirs)


def test_other_categories_in_valid_warn_under_prepare():
    train, valid = (
        pd.DataFrame({"c": pd.Categorical(c), "y": [0, 1]}) for c in (["a", "b"], ["b", "c"])
    )
    with pytest.warns(RuntimeWarning, match=r"data\['c'\] has other columns or categories"):
        fit(nn.Embedding(2, 2), train, valid=valid, prepare=ferry.prepare_batch("c", "y"))


def test_a_metric_that_wants_the_truth_first_gets_it_first():
    output, target = np.array([1.0, 2.0, 4.0]), np.array([0.0, 5.0, 9.0])
    scores = ferry.evaluate(lambda v: v, (output, target), metrics={"r2": r2_score})
    assert scores["r2"] == pytest.approx(r2_score(target, output))


def test_a_pretrained_backbone_left_in_eval_mode_warns():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
    backbone = BertModel(BertConfig(vocab_size=3, num_hidden_layers=1, **sizes)).eval()
    model = nn.ModuleList([backbone, nn.Linear(4, 3)])
    options = {"data": (y[:, None], y), "call": lambda m, ids: m[1](m[0](ids).pooler_output)}
    with pytest.warns(RuntimeWarning, match="'0' is being trained in eval mode"):
        fit(model, **options)
    backbone.requires_grad_(False)
    fit(model, **options)
    assert not backbone.training


def test_a_score_for_each_class_is_logged_and_plotted(tmp_path):
    metrics = {"dice": lambda output, target: torch.tensor([0.25, 0.5])}
    logger = callbacks.CSVLogger(tmp_path / "log.csv")
    state = fit(nn.Linear(4, 3), valid=(x, y), metrics=metrics, callbacks=[logger])
    assert pd.read_csv(logger.path).loc[0, ["valid_dice_0", "valid_dice_1"]].tolist() == [0.25, 0.5]
    lines = ferry.plot.history(state.history).axes[1].lines
    assert [(line.get_label(), *line.get_ydata()) for line in lines] == [
        ("valid 0", 0.25),
        ("valid 1", 0.5),
    ]


def test_the_fix_for_a_mapping_names_its_keys():
    with pytest.raises(ValueError, match=r"prepare_batch\('image', 'mask'\)"):
        fit(nn.Linear(4, 3), {"image": x, "mask": y})


def test_a_16_bit_model_leaves_other_targets_alone():
    seen = []
    model, metrics = nn.Linear(4, 3).bfloat16(), {"m": lambda _, t: seen.append(t) or 0}
    ferry.evaluate(model, (x, y.int()), metrics=metrics)
    dates = np.arange(len(x)).astype("datetime64[D]")
    unmoved = ferry.prepare_batch(0, ferry.Field(1, move=False))
    ferry.evaluate(model, (x, dates), metrics=metrics, prepare=unmoved)
    assert [target.dtype for target in seen] == [torch.int64, dates.dtype]
