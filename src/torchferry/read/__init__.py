"""Files as data for `predict`, `predict_table`, `fit` and `evaluate`. Each needs its extra."""

__all__: list[str] = []
