"""The names in `.steps`. Pickles, caches and unfinished results hold them, so they never change."""

import torch

CHANNELS_LAST = "channels-last"
COMPILE = "torch.compile"
CUDA_GRAPHS = "CUDA graphs"
OPENVINO = "OpenVINO"
BFLOAT16 = "bfloat16"
FLOAT16 = "float16"

HALF_DTYPES = {BFLOAT16: torch.bfloat16, FLOAT16: torch.float16}
ALL = (CHANNELS_LAST, COMPILE, CUDA_GRAPHS, OPENVINO, *HALF_DTYPES)

Steps = tuple[str, ...]


def half_of(steps: Steps) -> str | None:
    """Return the step that lowers the precision, if there is one."""
    return next((step for step in steps if step in HALF_DTYPES), None)
