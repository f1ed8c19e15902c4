import copy
import threading
from pathlib import Path

import pytest
import torch
from adapting import adapt, build
from fitting import fit, x, y
from jobs import network
from torch import nn

import torchferry as ferry
from torchferry import load_weights
from torchferry.callbacks import EMA, Checkpoint, EarlyStopping

SAMPLES = Path(__file__).parents[1] / "samples"


def assert_holds(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("small", [True, False])
def test_best_last_and_ema(tmp_path, small):
    last = {}
    at = {10: lambda model: last.update(copy.deepcopy(model.state_dict()))}
    best, average, state = adapt(tmp_path, 10, small=small, at=at, valid=(x, (y + 1) % 3))
    assert state.history[0]["valid_loss"] < state.history[1]["valid_loss"]

    model = build().eval()
    assert load_weights(model, tmp_path) is model
    assert_holds(model, best.state_dict())
    assert_holds(load_weights(model, str(tmp_path), "last"), last)
    assert_holds(load_weights(model, tmp_path, "ema"), average.state_dict())
    assert_holds(load_weights(model, tmp_path / "best.pt"), best.state_dict())
    assert not any(layer.training for layer in model.modules())


def three_blocks():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()) for _ in range(3)]
    return nn.Sequential(*blocks, network())


@pytest.mark.parametrize(
    "name, make",
    [
        ("checkpoint-v1.pt", network),
        ("checkpoint-v1-optional-keys.pt", network),
        ("checkpoint-v1-modes-and-groups.pt", three_blocks),
        ("checkpoint-trainable-only-v1.pt", build),
    ],
)
def test_every_stored_sample_loads(name, make):
    saved, model = torch.load(SAMPLES / name), make()
    assert_holds(load_weights(model, SAMPLES / name), make().state_dict() | saved["parts"]["model"])
    if "EMA" in saved["callbacks"]:
        wanted = make().state_dict() | saved["callbacks"]["EMA"]["module"]
        assert_holds(load_weights(model, SAMPLES / name, "ema"), wanted)


def save(folder, *callbacks, **parts):
    saving = Checkpoint(folder, trainable_only=True)
    ferry.Recipe(lambda batch: None, [0], parts=parts, callbacks=[*callbacks, saving]).run(1)


def test_the_part_that_fits_is_loaded_and_of_several_one_is_named(tmp_path):
    parts = {"critic": nn.Linear(2, 1), "student": network(), "teacher": network()}
    optimizer = torch.optim.SGD(parts["student"].parameters())
    save(tmp_path, EMA(parts["student"]), EMA(parts["teacher"]), optimizer=optimizer, **parts)
    assert_holds(load_weights(nn.Linear(2, 1), tmp_path, "last"), parts["critic"].state_dict())
    for which, part in [("last", "teacher"), ("ema", "EMA_1")]:
        with pytest.raises(ValueError, match=f"'{part}'] fits this model. Name one as part="):
            load_weights(network(), tmp_path, which)
        loaded = load_weights(network(), tmp_path, which, part=part)
        assert_holds(loaded, parts["teacher"].state_dict())
    with pytest.raises(ValueError, match=r"one of \['critic', 'student', 'teacher'\]"):
        load_weights(network(), tmp_path, "last", part="optimizer")


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPINGS = [
    lambda model: model,
    lambda model: compiled(nn.DataParallel(model)),
    lambda model: nn.Sequential(compiled(model[0]), model[1], nn.DataParallel(model[2])),
]


@pytest.mark.parametrize("saved", WRAPPINGS)
@pytest.mark.parametrize("loaded", WRAPPINGS)
def test_wrappers_may_come_and_go(tmp_path, saved, loaded):
    trained, fresh = build(), build()
    save(tmp_path, net=saved(trained))
    load_weights(loaded(fresh), tmp_path, "last")
    assert_holds(fresh.cpu(), trained.cpu().state_dict())


class Merging(nn.Linear):
    """Adds its bias to its weight while in eval mode."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (-1 if mode else 1) * self.bias.data[:, None]
        return super().train(mode)


@pytest.mark.parametrize("which", ["last", "ema"])
@pytest.mark.parametrize("training", [True, False])
def test_a_layer_that_merges_in_eval_mode_merges_once(tmp_path, which, training):
    model = Merging(4, 3)
    fit(model, callbacks=[EMA(model, 0), Checkpoint(tmp_path)])
    loaded = load_weights(Merging(4, 3).train(training), tmp_path, which)
    assert loaded.training == training
    torch.testing.assert_close(loaded.eval()(x), model.eval()(x))


@pytest.mark.parametrize("which", ["best", "last", "ema"])
def test_another_model_is_refused_and_unchanged(tmp_path, which):
    adapt(tmp_path, 5)
    other = build()
    other[0][1].bias[0] = 9
    for model, message in [(other, "frozen weight '0.1.bias'"), (build(7), "had shape")]:
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ValueError, match=message):
            load_weights(model, tmp_path, which)
        assert_holds(model, before)


def test_what_is_missing_is_named(tmp_path):
    model = network()
    with pytest.raises(FileNotFoundError, match="There is no"):
        load_weights(model, tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="no step file"):
        load_weights(model, tmp_path, "last")
    assert not list(tmp_path.iterdir())
    fit(model, callbacks=[EarlyStopping("loss", patience=1), Checkpoint(tmp_path)])
    with pytest.raises(FileNotFoundError, match="if it has best="):
        load_weights(model, tmp_path)
    with pytest.raises(ValueError, match="without an EMA"):
        load_weights(model, tmp_path, "ema")
    with pytest.raises(ValueError, match="not 'latest'"):
        load_weights(model, tmp_path, "latest")
    with pytest.raises(TypeError, match="takes a module first"):
        load_weights(tmp_path, model)
    (tmp_path / "best.pt").write_bytes(b"cut")
    with pytest.raises(ValueError, match="is damaged"):
        load_weights(model, tmp_path)
    save(tmp_path / "bare")
    with pytest.raises(ValueError, match="holds no model"):
        load_weights(model, tmp_path / "bare", "last")


def test_a_run_that_is_writing_and_pruning_is_not_disturbed(tmp_path):
    def train(steps):
        saving = Checkpoint(tmp_path, every_steps=1, keep=1)
        states.append(fit(network(), epochs=steps, callbacks=[saving], progress=False))

    states, model = [], network()
    train(1)
    draft = tmp_path / ".best.pt.0123abcd.draft"
    draft.touch()
    load_weights(model, tmp_path, "last")
    assert draft.exists()

    run = threading.Thread(target=train, args=[40])
    run.start()
    while run.is_alive():
        load_weights(model, tmp_path, "last")
    assert states[-1].steps_done == 40
