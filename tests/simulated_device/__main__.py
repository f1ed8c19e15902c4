"""Run a command in which `import torch` finds the simulated accelerator."""

import os
import sys

from . import environment

if __name__ == "__main__":
    command = sys.argv[1:]
    if not command:
        sys.exit("usage: python -m simulated_device COMMAND...")
    os.execvpe(command[0], command, {**os.environ, **environment()})
