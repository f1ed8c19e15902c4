"""`torchferry train` and `torchferry report`."""

import copy
import os
import time
from argparse import Namespace
from typing import Any

from torchferry._cli.messages import say
from torchferry._finetune.report import report as judge


def train(args: Namespace) -> None:
    from torchferry._finetune.api import finetune

    start = time.monotonic()
    names = "inputs", "label", "epochs", "lr", "batch_size", "seed", "overwrite"
    options = {name: getattr(args, name) for name in names}
    data = _opened(args, args.input)
    valid = args.valid if isinstance(args.valid, float) else _opened(args, args.valid)
    try:
        finetune(args.model, data, out=args.output, valid=valid, **options)
    except OSError as error:  # It names its file. The advice for a row of `predict` does not apply.
        vars(error).pop("__notes__", None)
        raise
    page = os.path.join(args.output, "report.html")
    say(f"Done in {time.monotonic() - start:.1f} s. See {page}.")


def _opened(args: Namespace, path: str) -> Any:
    from torchferry._cli.inputs import open_input

    args = copy.copy(args)
    args.input = path
    return open_input(args)[0]


def report(args: Namespace) -> None:
    if args.html and os.path.realpath(args.html) == os.path.realpath(args.table):
        raise ValueError(f"--html would replace TABLE, {args.table!r}. Give another path.")
    found = judge(args.table, truth=args.truth, predicted=args.predicted)
    print(found)
    if args.html:
        found.save_html(args.html)
