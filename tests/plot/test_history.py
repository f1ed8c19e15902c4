import pytest
import torch
from figures import titles

from torchferry import fit, plot


def test_history_pairs_training_and_validation_and_skips_missing_epochs():
    rows = [{"loss": 3.0}, {"loss": 2.0, "valid_loss": 4.0, "valid_$_$": 0.5}, {"loss": 1.0}]
    figure = plot.history(rows)
    figure.canvas.draw()
    curves = [
        {line.get_label(): line.get_xydata().tolist() for line in ax.lines} for ax in figure.axes
    ]
    assert titles(figure) == ["loss", "$_$"]
    assert curves == [{"train": [[1, 3], [2, 2], [3, 1]], "valid": [[2, 4]]}, {"valid": [[2, 0.5]]}]
    for ax in figure.axes:
        low, high = ax.get_xlim()
        assert [tick for tick in ax.get_xticks() if low < tick < high] == [1, 2, 3]


def test_bad_histories_raise():
    with pytest.raises(ValueError, match="no values"):
        plot.history([])
    with pytest.raises(TypeError, match=r"state\.history"):
        plot.history({"loss": [1.0]})
    with pytest.raises(TypeError, match=r"history\[0\]\['loss'\]"):
        plot.history([{"loss": "low"}])


def test_history_draws_what_fit_returns():
    net, data = torch.nn.Linear(1, 1), (torch.randn(4, 1), torch.randn(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    loss = torch.nn.functional.mse_loss
    state = fit(net, data, loss=loss, optimizer=optimizer, epochs=2, valid=data, device="cpu")
    (ax,) = plot.history(state.history).axes
    drawn = {line.get_label(): line.get_ydata().tolist() for line in ax.lines}
    assert drawn["train"] == [row["loss"] for row in state.history]
    assert drawn["valid"] == [row["valid_loss"] for row in state.history]


def test_evaluations_are_drawn_against_the_step():
    net, data = torch.nn.Linear(1, 1), (torch.randn(8, 1), torch.randn(8, 1))
    options = {"loss": torch.nn.MSELoss(), "optimizer": torch.optim.SGD(net.parameters(), lr=0.1)}
    state = fit(net, data, steps=9, batch_size=2, valid=data, valid_every_steps=3, **options)
    (ax,) = plot.history(state.evaluations).axes
    assert ax.get_xlabel() == "step"
    for line, name in zip(sorted(ax.lines, key=str), ["loss", "valid_loss"], strict=True):
        assert line.get_xdata().tolist() == [3, 6, 9]
        assert line.get_ydata().tolist() == [row[name] for row in state.evaluations]


@pytest.mark.parametrize(
    "rows",
    [
        [{"step": 5}, {"step": 10}],
        [{"epoch": 1}, {"epoch": 2}],
        [{"epoch": 1, "step": 0.1}, {"epoch": 2, "step": 0.2}],
        [{"epoch": 1, "step": 4}, {"epoch": 2, "step": 4}],
    ],
)
def test_a_metric_called_step_or_epoch_keeps_its_panel(rows):
    figure = plot.history([{"loss": 1.0, **row} for row in rows])
    assert titles(figure) == ["loss", *rows[0]]
    assert {ax.get_xlabel() for ax in figure.axes} == {"epoch"}
