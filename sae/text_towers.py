"""The text tower of a CLIP or SigLIP encoder: maps texts to vectors in the space of its image embeddings."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sae.errors import LouvreError, ModelUnavailableError, UserError, summarize_error
from sae.hub import download_model, download_snapshot, find_partial_model, identify_weights, silence_transformers
from sae.space import EncoderSpec

if TYPE_CHECKING:
    import torch

    _Embed = Callable[[list[str]], torch.Tensor]

_ERROR_HINT = "Check the connection, or give --encoder a local copy of the model."
_BATCH_SIZE = 64


def has_text_tower(spec: EncoderSpec) -> bool:
    """Return whether the encoder `spec` has a text tower, from local files only, without torch or the network."""
    return _supports_text(spec, find_partial_model(spec.model, spec.revision))


def _supports_text(spec: EncoderSpec, root: Path | None) -> bool:
    if spec.layers or spec.library == "timm":  # Mean patch tokens are not in the space that texts are mapped to.
        return False
    return spec.library == "open_clip" or (root is not None and _find_text_subfolders(root, spec.subfolder) is not None)


class TextTower:
    """The text model of the encoder `spec`. `weights`, if given, is the expected hash of the encoder's weights."""

    def __init__(self, spec: EncoderSpec, device: str = "auto", weights: str = "") -> None:
        from sae.ops.devices import find_device

        self._device = find_device(device)
        root = None
        if not spec.layers and spec.library != "timm":
            root = download_model(spec.model, spec.subfolder, spec.revision, spec.library, error_hint=_ERROR_HINT)
        if root is None or not _supports_text(spec, root):
            layer_note = " at its middle layers" if spec.layers else ""
            raise UserError(
                f"The encoder {spec.model} has no text tower{layer_note}. Make a workspace with --preset clip for one."
            )
        if weights and identify_weights(root, replace(spec, weights=weights)) != weights:
            raise UserError(f"{spec.model} has other weights than those that embedded the images. Restore them.")
        try:
            self._embed = (self._load_open_clip if spec.library == "open_clip" else self._load_transformers)(root, spec)
        except LouvreError:
            raise
        except Exception as error:  # Each of the two libraries raises different exception types.
            raise ModelUnavailableError(
                f"Could not load the text tower of {spec.model} ({summarize_error(error)}). {_ERROR_HINT}"
            ) from error

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the unit float32 embeddings (n, dim) of `texts`.

        A text that is too long for the model is truncated.
        """
        import torch

        if isinstance(texts, str) or not len(texts):
            raise UserError("Give a list of one text or more.")
        with torch.inference_mode():
            batch_embeddings = [self._embed(list(batch)) for batch in batched(texts, _BATCH_SIZE, strict=False)]
            return torch.nn.functional.normalize(torch.cat(batch_embeddings).float()).cpu().numpy()

    def _load_open_clip(self, root: Path, spec: EncoderSpec) -> _Embed:
        import open_clip

        name = f"local-dir:{root / spec.subfolder}"
        model = open_clip.create_model_from_pretrained(name, return_transform=False)
        del model.visual
        model.to(self._device).eval()
        tokenizer = open_clip.get_tokenizer(name)
        return lambda texts: model.encode_text(tokenizer(texts).to(self._device))

    def _load_transformers(self, root: Path, spec: EncoderSpec) -> _Embed:
        import ftfy
        import torch
        import transformers

        silence_transformers()
        model_subfolder, tokenizer_subfolder = _find_text_subfolders(root, spec.subfolder) or ("", "")
        if model_subfolder != spec.subfolder:
            download_model(spec.model, model_subfolder, spec.revision, error_hint=_ERROR_HINT)
            if not (root / tokenizer_subfolder).exists():
                download_snapshot(
                    spec.model, _ERROR_HINT, revision=spec.revision, allow_patterns=f"{tokenizer_subfolder}/*"
                )
        model_config = transformers.AutoConfig.from_pretrained(root / model_subfolder, trust_remote_code=False)
        config = getattr(model_config, "text_config", model_config)
        is_siglip = config.model_type == "siglip_text_model"
        if not is_siglip:
            config.projection_dim = model_config.projection_dim
        model_class = transformers.SiglipTextModel if is_siglip else transformers.CLIPTextModelWithProjection
        model, loading_info = model_class.from_pretrained(
            root / model_subfolder, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise ModelUnavailableError(
                f"The checkpoint of {spec.model} lacks {min(loading_info['missing_keys'])}. {_ERROR_HINT}"
            )
        # Without its files, transformers would silently create an empty vocabulary.
        if not any(
            (root / tokenizer_subfolder / name).exists() for name in ("tokenizer.json", "vocab.json", "spiece.model")
        ):
            raise ModelUnavailableError(f"{spec.model} has no tokenizer. {_ERROR_HINT}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(root / tokenizer_subfolder, trust_remote_code=False)
        model.to(self._device).eval()
        # SigLIP pools the last position, and was trained on lower-case text padded to full length without a mask.
        options = {
            "padding": "max_length" if is_siglip else True,
            "return_attention_mask": not is_siglip,
            "truncation": True,
            "max_length": config.max_position_embeddings,
        }

        def embed_texts(texts: list[str]) -> torch.Tensor:
            # As in training, HTML entities and curly quotes are replaced. transformers' tokenizers omit this step.
            cleaned_texts = [ftfy.fix_text(text, unescape_html=True).lower() for text in texts]
            output = model(**tokenizer(cleaned_texts, return_tensors="pt", **options).to(self._device))
            return output.pooler_output if is_siglip else output.text_embeds

        return embed_texts


def _find_text_subfolders(root: Path, subfolder: str) -> tuple[str, str] | None:
    """Return the subfolders of the text model and of its tokenizer in the repository at `root`, or None."""
    config_path = root / subfolder / "config.json"
    model_type = json.loads(config_path.read_bytes()).get("model_type") if config_path.exists() else None
    if model_type in ("clip", "siglip"):
        return subfolder, subfolder
    # A Kandinsky prior contains both towers of one CLIP model. In other pipelines they are of different models.
    if model_type == "clip_vision_model" and subfolder == "image_encoder" and _is_kandinsky_prior(root):
        return "text_encoder", "tokenizer"
    return None


def _is_kandinsky_prior(root: Path) -> bool:
    return (root / "prior").is_dir() or any(component.endswith("-prior") for component in root.parts[-3:])
