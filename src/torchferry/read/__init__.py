"""Files as data for `predict`, `predict_table`, `fit` and `evaluate`. Each needs its extra."""

from torchferry.read._audio import audio
from torchferry.read._images import images
from torchferry.read._table import table

__all__ = ["audio", "images", "table"]
