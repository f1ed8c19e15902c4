"""`python -m torchferry`, which is the `torchferry` command."""

import sys

from torchferry._cli import main

if __name__ == "__main__":
    sys.exit(main())
