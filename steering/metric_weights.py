"""The pretrained networks of the transfer metrics, from the Hugging Face hub or from local files.

Torchvision's download is never used: it has no timeout. A failed download raises `ModelUnavailableError`; an
incompatible local file raises `UserError`.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from sae.errors import ModelUnavailableError, UserError, summarize_error
from sae.formats.checkpoint_files import read_state_dict
from sae.hub import download_model, download_snapshot, silence_transformers
from steering.paper_results import CLIP

# OpenAI's repository has only a pickled checkpoint, from which transformers reads nothing but tensors.
_CLIP_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def find_vgg_weights(local_path: Path | None, model: str, flag: str) -> Path:
    """Return `local_path`, or if it is None the downloaded weights of `model`. Errors name the option `flag`."""
    if local_path is None:
        error_hint = f"Check the connection, or give {flag} torchvision's checkpoint."
        return download_model(model, error_hint=error_hint) / "model.safetensors"
    if not local_path.is_file():
        raise UserError(f"There is no file {local_path}. Give {flag} a .pth or .safetensors checkpoint.")
    return local_path


def load_vgg_weights(layers: Iterable[tuple[str, nn.Module]], weights_path: Path, flag: str) -> None:
    """Load every weight of `layers`, which are named by their index in torchvision's `features`."""
    state_dict = read_state_dict(weights_path)
    for layer_index, layer in layers:
        for name, parameter in layer.named_parameters():
            key = f"features.{layer_index}.{name}"
            if getattr(state_dict.get(key), "shape", None) != parameter.shape:
                raise UserError(
                    f"{weights_path} has no {key} of shape {tuple(parameter.shape)}. "
                    f"Give {flag} the checkpoint of that network, without batch normalisation."
                )
            parameter.data.copy_(state_dict[key])


def load_clip(local_path: Path | None) -> tuple[Any, Any, Path]:
    """Return the CLIP model in `local_path` (by default from the hub), its processor, and the path of its weights."""
    import transformers

    silence_transformers()
    error_hint = "Check the connection, or give --clip a local copy of the model."
    directory = local_path or Path(
        download_snapshot(CLIP, error_hint, allow_patterns=["*.json", "*.txt", *_CLIP_WEIGHTS])
    )
    error_class = UserError if local_path else ModelUnavailableError
    load_hint = f"Give --clip a directory with a complete CLIP model in transformers' format, such as {CLIP}."
    weights_path = next((directory / name for name in _CLIP_WEIGHTS if (directory / name).is_file()), None)
    if weights_path is None:
        raise error_class(f"There is no {' or '.join(_CLIP_WEIGHTS)} in {directory}. {load_hint}")
    # Without its vocabulary a tokenizer still loads, and reads every text as unknown tokens.
    if not any((directory / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise error_class(f"There is no tokenizer in {directory}. {load_hint}")
    try:
        model, loading_info = transformers.CLIPModel.from_pretrained(
            directory, dtype="float32", output_loading_info=True
        )
        processor = transformers.CLIPProcessor.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # Configurations, tokenizers and checkpoints raise different exception types.
        raise error_class(f"Could not load {directory} ({summarize_error(error)}). {load_hint}") from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise error_class(f"The checkpoint in {directory} lacks {missing_keys[0]}. {load_hint}")
    return model, processor, weights_path
