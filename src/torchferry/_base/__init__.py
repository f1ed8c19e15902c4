"""Small helpers that every layer may use. Only `torch_private` imports torch."""
