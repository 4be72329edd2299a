"""Moving a model to a device whose memory may be too small for it."""

from typing import Any

import torch

from sae.errors import ModelUnavailableError


def move_to_device(model: Any, device: torch.device, model_name: str, error_hint: str) -> Any:
    """Return `model` on `device`. If it does not fit, raise `ModelUnavailableError`, ending with `error_hint`."""
    try:
        return model.to(device)
    except RuntimeError as error:
        # The MPS backend raises a plain `RuntimeError`.
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        raise ModelUnavailableError(
            f"{model_name} does not fit in the free memory of {device}. {error_hint}"
        ) from error
