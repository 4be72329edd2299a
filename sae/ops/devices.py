"""Selection of the torch device and of its fastest dtype."""

import torch

from sae.errors import UserError


def find_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device `name`, or for "auto" the first available of CUDA, MPS and CPU."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(device_type for device_type, is_available in availability.items() if is_available))
    if not availability.get(str(name).partition(":")[0]):
        raise UserError(f"There is no device {str(name)!r} here. Use auto or cpu.")
    return torch.device(name)


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` multiplies it natively, else float32: emulated bfloat16 is slower."""
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_native_bfloat16 else torch.float32
