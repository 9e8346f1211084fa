"""The precision in which a model computes."""

from typing import Any

import torch

_LEAST_WIDTH = 512
"""The least hidden size for which `auto` chooses bfloat16 on a CPU.

A narrower model spends its time outside the matrix products, so bfloat16 only adds noise.
"""


def compute_dtype(setting: str, device: torch.device, config: Any) -> torch.dtype:
    """Resolve the `compute.dtype` setting for a model with this config, on this device."""
    if setting != "auto":
        return torch.bfloat16 if setting == "bfloat16" else torch.float32
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float32
    is_wide = getattr(config.get_text_config(), "hidden_size", 0) >= _LEAST_WIDTH
    return torch.bfloat16 if is_wide and cpu_multiplies_bfloat16() else torch.float32


def cpu_multiplies_bfloat16() -> bool:
    """Whether the CPU has AVX-512 BF16, as every CPU with AMX does. Others emulate it, slowly."""
    return bool(torch.cpu._is_avx512_bf16_supported())
