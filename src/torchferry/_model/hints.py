"""Exception notes for model errors that one of our options fixes."""

_HINTS = {
    "Expected more than 1 value per channel when training": (
        "Batch norm cannot train on a batch of one row. If that is the last batch, pass "
        "drop_last=True to fit, Batches or the DataLoader."
    ),
    "must have the same dtype, but got": (
        "torchferry casts floating inputs to the dtype of the weights and leaves integers alone, "
        'as they may be ids. If they are features, convert them first: .astype("float32").'
    ),
    "positional arguments but": (
        "A tuple is spread over the model's arguments. If its last items are labels or ids, pass "
        "has_label=True to predict. To hand it over whole, use call=."
    ),
    "marked as ready twice": (
        "Reentrant activation checkpointing does not work with DDP. Pass use_reentrant=False to "
        "torch.utils.checkpoint.checkpoint, or in gradient_checkpointing_kwargs."
    ),
    "Input type (unsigned char)": (
        "torchferry leaves integer pixels as they are. Scale them to floats in prepare=."
    ),
}


def annotate(error: Exception) -> None:
    """Add a note to the error, if there is one for it. Python shows notes from 3.11 on."""
    message, notes = str(error), getattr(error, "__notes__", [])
    new = [hint for text, hint in _HINTS.items() if text in message and hint not in notes]
    if new:
        vars(error)["__notes__"] = [*notes, *new]
