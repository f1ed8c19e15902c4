"""The `torchferry` command. It imports torch only once its arguments have been read."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext

from torchferry._base.messages import spelling_options
from torchferry._base.options import require
from torchferry._cli import messages
from torchferry._cli.arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = parse(argv)
    try:
        if args.processes == 1:
            _run(args)
        else:
            from torchferry._cli.processes import run_in_processes

            run_in_processes(_run, args)
    except KeyboardInterrupt:
        how = " without --overwrite" if args.overwrite else ""
        messages.say(f"Interrupted. Run it again{how} to resume.")
        return 130
    except Exception as error:
        if args.traceback:
            raise
        messages.show_error(error)
        return 1
    return 0


def _run(args: Namespace) -> None:
    with warnings.catch_warnings(), spelling_options(messages.as_flag):
        warnings.showwarning = messages.show_warning
        require("pyarrow", "tables")
        from torchferry._cli import commands
        from torchferry.tasks._loading import quietly

        with quietly() if args.is_hugging_face else nullcontext():
            getattr(commands, args.command)(args)
