"""The input and output of every format reader: a safely loaded checkpoint, and the imported dictionary."""

import json
import math
import pickle
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from safetensors.torch import load_file

from sae.dictionary import Dictionary
from sae.errors import UserError
from sae.space import Space

# Keys under which training scripts nest a state dict, and the prefixes that DataParallel and torch.compile add.
_WRAPPER_KEYS = ("ae", "state_dict", "model_state_dict", "model")
_PREFIX_PATTERN = re.compile(r"^(module\.|_orig_mod\.)+")


@dataclass(frozen=True)
class ImportedDictionary:
    """A dictionary converted from another library's format."""

    dictionary: Dictionary
    """Reproduces that library's codes, so its decoder rows can have any length."""
    format: str
    threshold_lost: bool = False
    """Whether the files lack the activation rule. If so, the thresholds are 0 until the caller calibrates them."""
    k: int | None = None
    """The mean number of active concepts to expect, or to calibrate to."""
    notes: tuple[str, ...] = ()
    """Messages for the user about assumptions and conversions."""


class ForeignCheckpoint:
    """One weights file. A reader pops the tensors that its architecture uses; any remaining imply another one."""

    def __init__(self, path: Path, space: Space) -> None:
        self.path, self.space = path, space
        content = read_state_dict(path)
        wrapper_key = next((key for key in _WRAPPER_KEYS if isinstance(content.get(key), dict)), None)
        self.extras: dict[str, Any] = content if wrapper_key else {}
        """The checkpoint's entries other than its state dict."""
        state = content[wrapper_key] if wrapper_key else content
        self.tensors = {
            _PREFIX_PATTERN.sub("", str(name)): state_value
            for name, state_value in state.items()
            if state_value is not None
        }
        self._sizes = {"dim": space.dim}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def pop_tensor(self, name: str, *axes: Literal["dim", "concepts", "points"]) -> np.ndarray:
        """Remove the tensor `name` and return it as float32.

        The first use of an axis other than `dim` sets its size.
        """
        if name not in self:
            raise UserError(f"{self.path} lacks the tensor {name}. Save the whole state dict again.")
        tensor = self.tensors.pop(name)
        if isinstance(tensor, int | float):
            tensor = torch.tensor(tensor)
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != len(axes) or tensor.numel() == 0:
            self._raise_shape_error(name, axes)
        is_first_tensor = len(self._sizes) == 1
        for axis, size in zip(axes, tensor.shape, strict=True):
            if size != self._sizes.setdefault(axis, size):
                if is_first_tensor:
                    raise UserError(
                        f"{self.path} takes embeddings of {size} dimensions, but the space is {self.space}. "
                        "Use a workspace created with the encoder that it was trained on."
                    )
                self._raise_shape_error(name, axes)
        array = tensor.detach().float().numpy()
        if not np.isfinite(array).all():
            raise UserError(
                f"{name} in {self.path} contains NaN or infinity. Use a checkpoint from before it diverged."
            )
        return array

    def read_config(self, name: str) -> dict[str, Any]:
        """Return the JSON file `name` in the directory of the weights, or an empty dict if it does not exist."""
        path = self.path.parent / name
        if not path.is_file():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read as JSON ({error}). Copy or download it again.") from error
        return self.validate_mapping(content, name)

    def validate_mapping(self, setting_value: object, name: str) -> dict[str, Any]:
        """Return `setting_value`, the setting `name`, which must be a mapping or None."""
        if not isinstance(setting_value, dict | None):
            raise UserError(f"The settings of {self.path} are invalid: {name} is not a mapping. Restore them.")
        return setting_value or {}

    def validate_positive_number(self, setting_value: object, name: str) -> float:
        """Return `setting_value`, the setting `name`, which must be a finite positive number."""
        if not isinstance(setting_value, int | float) or not 0 < setting_value < math.inf:
            raise UserError(
                f"The settings of {self.path} give {name} as {setting_value!r}. Set it to a positive number."
            )
        return setting_value

    def validate_k(self, setting_value: object) -> int:
        """Return `setting_value`, a number of active concepts, rounded up: some libraries allow fractions."""
        return math.ceil(self.validate_positive_number(setting_value, "k"))

    def raise_unsupported_feature(self, feature: str) -> NoReturn:
        """Raise `UserError` because the checkpoint has the unsupported `feature`."""
        raise UserError(
            f"{self.path} has {feature}, which louvre cannot reproduce. "
            "Import a ReLU, JumpReLU, TopK or BatchTopK dictionary with one linear encoder."
        )

    def build_dictionary(
        self,
        encoder: np.ndarray,
        encoder_bias: np.ndarray,
        decoder: np.ndarray,
        decoder_bias: np.ndarray,
        *,
        centres_input: bool = False,
        threshold: np.ndarray | float = 0.0,
        top_k: int = 0,
    ) -> Dictionary:
        """Return a `Dictionary`. `centres_input` means that the library subtracts the decoder bias from its input."""
        if centres_input:
            encoder_bias = encoder_bias - encoder @ decoder_bias
        # Every library applies a ReLU too, so a negative threshold acts as zero.
        threshold = np.full(len(encoder), np.maximum(threshold, 0))
        arrays = (encoder, encoder_bias, decoder, decoder_bias, threshold)
        encoder, encoder_bias, decoder, decoder_bias, threshold = (
            np.ascontiguousarray(array, np.float32) for array in arrays
        )
        return Dictionary(self.space, encoder, encoder_bias, decoder, decoder_bias, threshold, top_k)

    def format_tensor_names(self) -> str:
        """Return the names of the first five remaining tensors, for error messages."""
        return ", ".join(sorted(self.tensors)[:5]) + (", ..." if len(self.tensors) > 5 else "")

    def _raise_shape_error(self, name: str, axes: tuple[str, ...]) -> NoReturn:
        shape = ", ".join(str(self._sizes.get(axis, axis)) for axis in axes)
        raise UserError(f"{name} in {self.path} is not a tensor of shape ({shape}). Save one dictionary's state dict.")


def read_state_dict(path: Path) -> dict[str, Any]:
    """Return the tensors and plain values of the checkpoint at `path`, without executing code from it."""
    try:
        with path.open("rb") as file:
            header = file.read(32)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check the file and its permissions.") from error
    if header.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    unsafe_message = (
        f"{path} is not a plain state dict saved by PyTorch 1.6 or later, and unpickling other files can run code. "
        "Where you trust it, save it again with torch.save(model.state_dict(), path)."
    )
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # An unpickler raises almost any exception type for corrupt data.
        if isinstance(error, pickle.UnpicklingError) and header.startswith((b"PK", pickle.PROTO)):
            raise UserError(unsafe_message) from error
        raise UserError(f"{path} is corrupt, or is not a weights file. Copy or download it again.") from error
    if not isinstance(content, dict):
        raise UserError(unsafe_message)
    return content
