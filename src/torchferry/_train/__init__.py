"""One training loop, and the supervised step that `fit` and `evaluate` put into it."""
