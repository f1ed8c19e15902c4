"""Storage of predictions on disk. The format is in docs/reference/large-results.md."""

from torchferry._predict.stored.reading import load_predictions

__all__ = ["load_predictions"]
