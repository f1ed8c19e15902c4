import functools

import pytest
import torch
from predicting import close, expected, t, x
from torch import nn

import torchferry as ferry
from torchferry import predict

GLOBAL = {}


class Service:
    def __init__(self, net):
        self.net = net

    def __call__(self, rows):
        return self.run(rows)

    def run(self, rows):
        return self.net(rows)


def through_global(rows):
    return GLOBAL["net"](rows)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: lambda rows: net(rows),
        lambda net: lambda rows, inner=net: inner(rows),
        lambda net: net.forward,
        lambda net: functools.partial(lambda inner, rows: inner(rows), net),
        lambda net: (lambda nets: lambda rows: sum(inner(rows) for inner in nets))([net]),
        lambda net: (lambda service: lambda rows: service.run(rows))(Service(net)),
        lambda net: torch.no_grad()(lambda rows: net(rows)),
        lambda net: GLOBAL.update(net=net) or (lambda rows: through_global(rows)),
        lambda net: Service(net),
        lambda net: Service(net).run,
        lambda net: torch.compile(net, backend="eager", fullgraph=True),
    ],
)
def test_modules_inside_functions_run_in_eval_mode(net, wrap):
    close(predict(wrap(net), x), expected(net))
    assert all(module.training for module in net.modules())


def test_exported_modules(net):
    program = torch.export.export(net.eval(), (t,), dynamic_shapes=({0: torch.export.Dim("n")},))
    close(predict(program.module(), x), expected(net))
    fixed = torch.export.export(net, (t,))
    close(predict(fixed, x, batch_size=5), expected(net))


@pytest.mark.parametrize("size", [None, 2])
def test_a_module_that_cannot_be_found_is_refused_if_its_mode_matters(size):
    holder = type("Holder", (), {"dropout": nn.Dropout(), "linear": nn.Linear(2, 2)})()
    ferry.predict(lambda x: getattr(holder, "lin" + "ear")(x), torch.ones(6, 2), batch_size=size)
    with pytest.raises(ValueError, match="Dropout in train mode"):
        ferry.predict(lambda x: getattr(holder, "drop" + "out")(x), torch.ones(6), batch_size=size)


def test_a_module_that_never_runs_does_not_round_the_inputs():
    zoo, x = {"unused": nn.Linear(2, 2).bfloat16(), "used": nn.Linear(2, 2)}, torch.rand(5, 2)

    def model(x):
        return zoo["used"](x.float())

    wanted, predictor = model(x).detach(), ferry.Predictor(model, tensors=True)
    for _ in range(2):
        torch.testing.assert_close(predictor(x), wanted)
    assert ferry.evaluate(model, (x, wanted), loss=nn.MSELoss())["loss"] < 1e-12
