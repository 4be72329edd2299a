"""LoRA adapters: adding one to train, writing it as diffusers reads it, and loading one."""

from contextlib import ExitStack
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from sae.errors import ModelUnavailableError, UserError
from sae.hub import hash_file
from steering.pipelines import suppress_library_logs

ADAPTER_FILE_NAME = "pytorch_lora_weights.safetensors"
_ATTENTION_MODULES = ["to_q", "to_k", "to_v", "to_out.0"]
_ADAPTER_KEY_MARKERS = (".lora_", "lokr_")


def require_peft() -> None:
    """Raise `UserError` if peft is not installed."""
    if find_spec("peft") is None:
        raise UserError("LoRA adapters need peft. Run `pip install 'louvre-interp[finetune]'`.")


def add_adapter(unet: Any, rank: int, alpha: float, seed: int) -> dict[str, nn.Parameter]:
    """Add an identity adapter to every attention projection of `unet`, and return its trainable float32 weights."""
    require_peft()
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    unet.requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        unet.add_adapter(
            LoraConfig(r=rank, lora_alpha=alpha, init_lora_weights="gaussian", target_modules=_ATTENTION_MODULES)
        )
    cast_training_params(unet)
    return {name: weights for name, weights in unet.named_parameters() if weights.requires_grad}


def serialize_adapter(unet: Any) -> bytes:
    """Return the adapter of `unet` as a file for `load_lora_weights`. Alpha is folded in, so no loader can omit it."""
    from peft import get_peft_model_state_dict

    config = unet.peft_config["default"]
    tensors = {
        f"unet.{name}": weights.cpu() * (config.lora_alpha / config.r if ".lora_B." in name else 1)
        for name, weights in get_peft_model_state_dict(unet).items()
    }
    return save(tensors, {"format": "pt"})


def load_adapter(pipeline: Any, path: str | Path) -> str:
    """Load the adapter at `path` (a file or a directory), replacing any earlier one. Return the file's SHA-256."""
    require_peft()
    expanded_path, pipeline_name = Path(path).expanduser(), type(pipeline).__name__
    weights_path = expanded_path / ADAPTER_FILE_NAME if expanded_path.is_dir() else expanded_path
    if weights_path.suffix != ".safetensors" or not weights_path.is_file():
        raise UserError(
            f"{expanded_path} is no LoRA adapter. Give a .safetensors file, or a directory with {ADAPTER_FILE_NAME}."
        )
    if not hasattr(pipeline, "load_lora_weights"):
        raise UserError(f"{pipeline_name} takes no LoRA adapter. Give the model that {expanded_path} was trained on.")
    try:
        with suppress_library_logs():
            pipeline.unload_lora_weights()
            unmatched_keys = _load_lora_weights(pipeline, weights_path)
        if unmatched_keys or not any(pipeline.get_list_adapters().values()):
            raise ValueError("its layers are not the model's")
    except Exception as error:  # safetensors, diffusers and peft raise different exception types.
        cause = " ".join(str(error).split())[:200]
        raise ModelUnavailableError(
            f"Could not load the adapter {expanded_path} ({cause}). Give a complete adapter and its base model."
        ) from error
    return hash_file(weights_path)


def _load_lora_weights(pipeline: Any, path: Path) -> list[str]:
    """Load the adapter at `path` into `pipeline`, and return its missing and unexpected keys.

    Diffusers loads the keys that match and discards the result of `load_state_dict`, so a hook records it.
    """
    keys_by_component: dict[nn.Module, list[str]] = {}

    def record_keys(component: nn.Module, incompatible_keys: Any) -> None:
        # Only the first call loads the adapter. FLUX then loads normalisation layers, without the adapter's keys.
        keys_by_component.setdefault(component, incompatible_keys.missing_keys + incompatible_keys.unexpected_keys)

    with ExitStack() as hooks:
        for component in pipeline.components.values():
            if isinstance(component, nn.Module):
                hooks.enter_context(component.register_load_state_dict_post_hook(record_keys))
        pipeline.load_lora_weights(str(path.parent), weight_name=path.name, use_safetensors=True)
    keys = chain.from_iterable(keys_by_component.values())
    return [key for key in keys if any(marker in key for marker in _ADAPTER_KEY_MARKERS)]
