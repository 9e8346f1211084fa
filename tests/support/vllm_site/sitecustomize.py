"""Lets a test's vLLM server import torchvision, whose compiled operators need a torch with CUDA.

torchvision expects two of them to be declared. A server that is given only text calls neither.
"""

import torch

for name in ("nms", "qnms"):
    torch.library.define(
        f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou) -> Tensor"
    )
