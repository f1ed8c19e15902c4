"""One process or many: the collectives, and how gradients are shared."""
