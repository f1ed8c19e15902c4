"""Exception notes for model errors that one of our options fixes."""

from torch import Tensor

from torchferry._base.messages import add_note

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


_ROWS_HINT = (
    "The items of a tuple were given to the model as separate arguments. If they are rows, as "
    "tuple(zip(*batch)) gives, make lists of them: prepare=lambda batch: tuple(map(list, batch))."
)


def _may_be_rows(inputs: object) -> bool:
    """Whether these are tensors of one kind, perhaps followed by a tuple of their targets."""
    if type(inputs) is not tuple or not inputs:
        return False
    rows = inputs[:-1] if type(inputs[-1]) is tuple else inputs
    kinds = {(row.ndim, row.dtype) if isinstance(row, Tensor) else None for row in rows}
    return len(kinds) == 1 and None not in kinds


def annotate(error: Exception, inputs: object = None) -> None:
    """Add a note to the error, if there is one for it. Python shows notes from 3.11 on."""
    hints = [hint for text, hint in _HINTS.items() if text in str(error)]
    for hint in [*hints, _ROWS_HINT] if _may_be_rows(inputs) else hints:
        if hint not in getattr(error, "__notes__", ()):
            add_note(error, hint)
