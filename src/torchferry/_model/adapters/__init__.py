"""Other libraries' models, run on raw rows by their own methods."""

from torchferry._model.adapters.adapter import Adapter, AdapterCalibrator
from torchferry._model.adapters.libraries import foreign_model

__all__ = ["Adapter", "AdapterCalibrator", "foreign_model"]
