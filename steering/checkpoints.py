"""Loading a full fine-tune's checkpoint, which contains only the trained components, into its base pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sae.errors import ModelUnavailableError
from steering.pipelines import suppress_library_logs


def replace_components(pipeline: Any, directories: Sequence[Path]) -> None:
    """Load each of `directories`, such as `unet`, into the component of `pipeline` that has its name."""
    for directory in directories:
        try:
            component: Any = pipeline.components.get(directory.name)
            if not isinstance(component, torch.nn.Module):
                raise ValueError(f"the model has no {directory.name}")
            with suppress_library_logs():  # `from_pretrained` maps the weight names of earlier library releases.
                saved_component, loading_info = type(component).from_pretrained(  # type: ignore[attr-defined]
                    directory, dtype=component.dtype, use_safetensors=True, output_loading_info=True
                )
            if loading_info["missing_keys"]:
                raise ValueError(f"it lacks {min(loading_info['missing_keys'])}")
            component.load_state_dict(saved_component.state_dict())
        except Exception as error:  # safetensors, diffusers and transformers raise different exception types.
            cause = " ".join(str(error).split())[:200]
            raise ModelUnavailableError(
                f"Could not load {directory} ({cause}). Give a complete checkpoint and its base model."
            ) from error
