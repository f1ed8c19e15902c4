"""3x3 convolutions with half the multiplications: Winograd's F(4, 3) along the height.

Each 6 rows of input are mixed into 6 others, which pass through 1x3 filters and are mixed into
4 rows of output: 6 filters where 12 were needed. It pays only once the compiler has fused the
mixing. Doing the same along the width too costs more in mixing than it saves.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchferry._base import torch_private

# Of the usual choices, these points lose the fewest digits. The sixth is at infinity.
_POINTS = (0, 1, -1, 0.5, -2)


def suits(weight: Tensor) -> bool:
    """With few channels the mixing costs more than it saves."""
    return weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= 32


def prepare(weight: Tensor, shape: list[int], padding: tuple[int, int]) -> list[Tensor]:
    """The constants that `convolve` needs, for inputs of about this shape."""
    filters = torch.einsum("ia,kcab->ikcb", _evaluation(3), weight.double())
    filters = filters.flatten(0, 1).unsqueeze(2).float().contiguous()
    rows, channels, height, width = shape
    mixed_shape = [rows, 6 * channels, -(-height // 4), width]
    packed = torch_private.pack_convolution(filters, _geometry(padding), mixed_shape)
    mixers = _evaluation(6).inverse().T, _evaluation(4).T
    return [packed, *(mixer.float().contiguous() for mixer in mixers)]


def convolve(
    images: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    filters: Tensor,
    mix_in: Tensor,
    mix_out: Tensor,
) -> Tensor:
    """A convolution with a stride of 1. The mixing is spelt as sums so that it is fused."""
    height = images.shape[2] + 2 * padding[0] - 2
    tiles = -(-height // 4)
    margins = (0, 0, 0, 0, padding[0], padding[0] + 4 * tiles - height)
    rows = pad(images.permute(0, 2, 3, 1), margins)
    windows = rows.unfold(1, 6, 4).unsqueeze(3)  # batch, tile, column, 1, channel, 6
    mixed = (windows * mix_in[:, None]).sum(-1).contiguous().flatten(3)

    convolution, _ = torch_private.packed_operators()
    filtered = convolution(
        mixed.permute(0, 3, 1, 2), filters, None, *_geometry(padding), "none", [], ""
    )
    filtered = filtered.permute(0, 2, 3, 1).unflatten(3, (6, -1))

    output: Tensor = (mix_out[:, None, :, None] * filtered.unsqueeze(2)).sum(4)
    if bias is not None:
        output = output + bias  # batch, tile, 4, column, channel
    return (
        output.flatten(1, 2)[:, :height]
        .permute(0, 3, 1, 2)
        .contiguous(memory_format=torch.channels_last)
    )


def _evaluation(terms: int) -> Tensor:
    """The matrix that evaluates a polynomial of so many terms at the six points."""
    powers = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*powers, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")


def _geometry(padding: tuple[int, int]) -> list[object]:
    return [[0, padding[1]], [1, 1], [1, 1], 6]
