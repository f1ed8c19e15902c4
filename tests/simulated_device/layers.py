"""Kernels that cannot simply run on the CPU: batch norm, and the fused LSTM and GRU cells."""

import torch
from torch import Tensor

# A library's kernels are unregistered when it is collected.
libraries: list[torch.library.Library] = []


def register() -> None:
    aten = torch.library.Library("aten", "IMPL")
    libraries.append(aten)
    aten.impl("native_batch_norm", batch_norm, "PrivateUse1")
    # Above autograd too, so that it follows these formulas and needs no fused backward kernels.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        aten.impl("_thnn_fused_gru_cell", gru_cell, key)


def batch_norm(x, weight, bias, mean, variance, *settings):
    """Its schema hides that it updates the statistics, so the fallback would lose the update."""
    if mean is None:
        return torch.ops.aten._native_batch_norm_legit.no_stats(x, weight, bias, *settings)
    return torch.ops.aten._native_batch_norm_legit(x, weight, bias, mean, variance, *settings)


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = add_bias(input_gates, input_bias) + add_bias(hidden_gates, hidden_bias)
    admit, forget, candidate, output = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    workspace = cell.new_empty(0)
    return output.sigmoid() * cell.tanh(), cell, workspace


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = add_bias(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = add_bias(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    workspace = hidden.new_empty(0)
    return new + update * (hidden - new), workspace


def add_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
