"""The default device, and its fastest floating-point type."""

import torch

from modeling_yomind.precision import has_fast_bfloat16


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def get_fast_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
