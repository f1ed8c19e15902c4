import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import Function, gradcheck, gradgradcheck

from torchferry import autograd


class Power(Function):
    @autograd.forward(0, 1)
    def forward(x, exponent=2):
        return x**exponent

    @autograd.backward
    def backward(grad, x, exponent):
        return grad * exponent * x ** (exponent - 1), None


class ProductAndSum(Function):
    @autograd.forward(1, 0)
    def forward(a, b):
        return a * b, a + b

    @autograd.backward
    def backward(product_grad, sum_grad, b, a):
        return product_grad * b + sum_grad, product_grad * a + sum_grad


class Negate(Function):
    @autograd.forward()
    def forward(x):
        return -x

    @autograd.backward
    def backward(grad):
        return -grad


class Cube(autograd.as_module(Power)):
    def forward(self, x):
        return super().forward(x, 3)


def leaf():
    return torch.randn(3, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    ("function", "make_inputs"),
    [
        (Power, lambda: (leaf(), 3)),
        (Power, lambda: (leaf(),)),
        (ProductAndSum, lambda: (leaf(), leaf())),
        (Negate, lambda: (leaf(),)),
    ],
)
def test_derivatives_match_finite_differences(function, make_inputs):
    assert gradcheck(function.apply, make_inputs())
    assert gradgradcheck(function.apply, make_inputs())


def test_changing_a_saved_tensor_in_place_is_noticed():
    x = leaf() * 1
    y = Power.apply(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_only_saved_tensors_are_kept_and_only_until_backward():
    saved, unsaved = leaf() * 1, leaf() * 1
    references = [weakref.ref(saved), weakref.ref(unsaved)]
    y = Power.apply(saved) + Negate.apply(unsaved)
    del saved, unsaved
    assert [reference() is not None for reference in references] == [True, False]
    y.sum().backward()
    assert references[0]() is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")  # Loading the compiler warns.
def test_compile_covers_both_functions_and_still_gives_second_derivatives():
    class Traced(Function):
        """Adds 1 to each result that compiled code computes."""

        @autograd.forward(0, compile=True)
        def forward(x):
            return x * x + int(torch.compiler.is_compiling())

        @autograd.backward
        def backward(grad, x):
            return grad * 2 * x + int(torch.compiler.is_compiling())

    x = torch.tensor(3.0, requires_grad=True)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        y = Traced.apply(x)
        (first,) = torch.autograd.grad(y, x, retain_graph=True)
        (differentiable,) = torch.autograd.grad(y, x, create_graph=True)
        (second,) = torch.autograd.grad(differentiable, x)
    assert [each.item() for each in (y, first, differentiable, second)] == [10, 7, 6, 2]


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # torch does so itself.
def test_a_compiled_model_traces_through_in_one_graph():
    x = leaf()
    model = torch.compile(nn.Sequential(Cube()), backend="aot_eager", fullgraph=True)
    model(x).sum().backward()
    torch.testing.assert_close(x.grad, 3 * x**2)


def test_modules_and_their_classes_pickle():
    made = autograd.as_module(Power)
    assert made.__name__ == "Power"
    assert pickle.loads(pickle.dumps([made, Cube])) == [made, Cube]
    model = nn.Sequential(made(), Cube())
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(torch.tensor(2.0)).item() == 64


def test_misuse_raises_when_the_function_is_defined():
    with pytest.raises(TypeError, match="with brackets"):
        autograd.forward(lambda x: x)
    with pytest.raises(ValueError, match="at least 0"):
        autograd.forward(-1)
    with pytest.raises(IndexError, match="Cannot save argument 1"):
        autograd.forward(1)(lambda x: x)
    with pytest.raises(TypeError, match=r"subclass of torch\.autograd\.Function"):
        autograd.as_module(Power.apply)


def test_backward_needs_a_decorated_forward():
    class Half(Negate):
        @staticmethod
        def forward(ctx, x):
            return -x

    with pytest.raises(TypeError, match="needs a forward decorated"):
        Half.apply(leaf()).sum().backward()
