"""The names in `.steps`. Pickles and caches hold them, so they never change."""

import torch

CHANNELS_LAST = "channels-last"
FOLD = "folded batch norm"
PACK = "oneDNN packing"
COMPILE = "torch.compile"
CUDA_GRAPHS = "CUDA graphs"
OPENVINO = "OpenVINO"
BFLOAT16, FLOAT16, INT8 = "bfloat16", "float16", "int8"

Steps = tuple[str, ...]

TRACED = (FOLD, PACK, COMPILE, CUDA_GRAPHS)
HALF_DTYPES = {BFLOAT16: torch.bfloat16, FLOAT16: torch.float16}
PRECISIONS = (*HALF_DTYPES, INT8)
ALL = (CHANNELS_LAST, *TRACED, OPENVINO, *PRECISIONS)


def precision_of(steps: Steps) -> Steps:
    """The steps that give up digits."""
    return tuple(step for step in steps if step in PRECISIONS)
