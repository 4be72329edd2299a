"""Loading local models through transformers, rejecting remote code, missing weights and missing vocabularies."""

from pathlib import Path
from typing import Any

import torch
import transformers

from sae.errors import ModelUnavailableError, summarize_error
from sae.hub import download_model, silence_transformers


class TransformersLoader:
    """Loads components from the directory of `model`, downloading it unless cached.

    `error_hint` is appended to errors.
    """

    def __init__(self, model: str, error_hint: str) -> None:
        self._model, self._error_hint = model, error_hint
        self.directory: Path = download_model(model, error_hint=error_hint)
        silence_transformers()

    def make_error(self, problem: str) -> ModelUnavailableError:
        return ModelUnavailableError(f"{self._model} {problem}. {self._error_hint}")

    def load_component(self, auto_class: Any, **options: Any) -> Any:
        """Return `auto_class.from_pretrained` with `options`. Raise `ModelUnavailableError` on any failure."""
        try:
            # If `trust_remote_code` is unset, transformers prompts the user to run the model's code.
            return auto_class.from_pretrained(self.directory, trust_remote_code=False, **options)
        except Exception as error:  # Configurations, tokenizers and checkpoints raise different exception types.
            raise self.make_error(f"cannot be loaded ({summarize_error(error)[:200]})") from error

    def load_network(self, auto_class: Any, device: torch.device, dtype: torch.dtype) -> Any:
        """Return the frozen network on `device`. Raise `ModelUnavailableError` if the checkpoint lacks a weight."""
        network, loading_info = self.load_component(
            auto_class, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        # Sentence encoders omit the pooler, which is not used.
        if missing_keys := [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]:
            raise self.make_error(f"lacks {min(missing_keys)}")
        return network.to(device).requires_grad_(False)

    def load_tokenizer(self) -> Any:
        tokenizer = self.load_component(transformers.AutoTokenizer)
        # A tokenizer loads even without its vocabulary, and then encodes all text as unknown tokens.
        if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
            raise self.make_error("has no vocabulary for its tokenizer")
        return tokenizer
