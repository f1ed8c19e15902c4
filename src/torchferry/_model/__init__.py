"""From data to a model call: what `predict`, `fit` and `evaluate` share."""
