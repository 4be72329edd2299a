"""A trained dictionary: raw embeddings to sparse concept codes, and back."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save
from scipy import sparse

from sae.errors import UserError
from sae.space import Space

if TYPE_CHECKING:
    from sae.encoding import SparseEncoder

_TENSOR_NAMES = ("encoder", "encoder_bias", "decoder", "decoder_bias", "threshold")
_sparse_encoders: WeakKeyDictionary[Dictionary, SparseEncoder] = WeakKeyDictionary()
"""A cache: preparing the weights costs as much as encoding hundreds of rows. It is not pickled with a dictionary."""


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Concept j's code for an embedding x is `x @ encoder[j] + encoder_bias[j]` if that exceeds `threshold[j]`, else 0.

    The arrays are float32. Any centring or whitening is already folded into them.
    """

    space: Space
    encoder: np.ndarray
    """(concepts, dim)"""
    encoder_bias: np.ndarray
    """(concepts,)"""
    decoder: np.ndarray
    """(concepts, dim), with rows of length 1; under `top_k`, of median length 1."""
    decoder_bias: np.ndarray
    """(dim,)"""
    threshold: np.ndarray
    """(concepts,), never negative."""
    top_k: int = 0
    """If not 0, the maximum number of active concepts per embedding, as in per-row TopK dictionaries."""

    @property
    def concept_count(self) -> int:
        return len(self.encoder)

    @cached_property
    def id(self) -> str:
        """A hash of the weights and the space."""
        digest = hashlib.sha256(f"{self.space.id} {self.top_k}".encode())
        for name in _TENSOR_NAMES:
            digest.update(np.ascontiguousarray(getattr(self, name)).data)
        return digest.hexdigest()[:12]

    def encode(self, embeddings: np.ndarray, device: str = "auto") -> sparse.csr_array:
        """Return the codes (n, concepts) of `embeddings` (n, dim). A row's codes do not depend on the other rows."""
        from sae.encoding import SparseEncoder
        from sae.ops.sparse_products import find_sparse_device

        if embeddings.ndim != 2 or embeddings.shape[1] != self.space.dim:
            raise UserError(f"Expected embeddings of shape (n, {self.space.dim}), got {embeddings.shape}.")
        torch_device = find_sparse_device(device)
        sparse_encoder = _sparse_encoders.get(self)
        if sparse_encoder is None or sparse_encoder.device != torch_device:
            arrays = {name: getattr(self, name) for name in _TENSOR_NAMES}
            sparse_encoder = _sparse_encoders[self] = SparseEncoder(**arrays, top_k=self.top_k, device=torch_device)
        return sparse_encoder.encode_embeddings(embeddings)

    def compute_preactivations(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the dense values (n, concepts) of `embeddings` before thresholding. Intended for small n."""
        return embeddings.astype(np.float32) @ self.encoder.T + self.encoder_bias

    def decode(self, codes: sparse.csr_array) -> np.ndarray:
        """Return the embeddings (n, dim) reconstructed from `codes` (n, concepts)."""
        return codes @ self.decoder + self.decoder_bias

    def with_unit_rows(self) -> Dictionary:
        """Return an equivalent dictionary with each decoder row's norm moved into its concept's activation.

        With `top_k`, only the median norm is moved: unequal factors would change which concepts are selected.
        """
        row_norms = np.linalg.norm(self.decoder, axis=1)
        if self.top_k:
            row_norms[:] = np.median(row_norms)
        # Rows with norm 1 up to rounding are not rescaled, so that a second call preserves the id.
        row_norms[(row_norms == 0) | (np.abs(row_norms - 1) < 1e-5)] = 1
        return replace(
            self,
            encoder=self.encoder * row_norms[:, None],
            encoder_bias=self.encoder_bias * row_norms,
            decoder=self.decoder / row_norms[:, None],
            threshold=self.threshold * row_norms,
        )

    def without_local_path(self) -> Dictionary:
        """Return a copy whose space does not contain the path of a local model."""
        return replace(self, space=self.space.without_local_path())

    def save(self, path: str | Path) -> None:
        """Write the dictionary to `path` in safetensors format."""
        tensors = {name: np.ascontiguousarray(getattr(self, name)) for name in _TENSOR_NAMES}
        # `save_file` would ignore the umask, and make a file that only its owner can read.
        Path(path).write_bytes(save(tensors, {"space": json.dumps(asdict(self.space)), "top_k": str(self.top_k)}))

    @classmethod
    def load(cls, path: str | Path) -> Dictionary:
        """Read the dictionary that `save` wrote to `path`."""
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name) for name in _TENSOR_NAMES}
        space_fields = json.loads(metadata["space"])
        return cls(
            Space(**space_fields | {"layers": tuple(space_fields["layers"])}), top_k=int(metadata["top_k"]), **tensors
        )
