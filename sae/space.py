"""The identity of embeddings: the requested encoder (`EncoderSpec`), and the resulting embedding space (`Space`)."""

import hashlib
import json
import operator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, cast

Library = Literal["transformers", "timm", "open_clip"]
Precision = Literal["float32", "bfloat16", "float16"]
Resize = Literal[
    "short side, bicubic, centre crop",
    "short side, bicubic, rounded centre crop",
    "stretch, bicubic",
    "stretch, bilinear",
    "centre square, bicubic",
]

CENTRE_CROP: Resize = "short side, bicubic, centre crop"
FIRST_RESIZE: Resize = "centre square, bicubic"
"""The rule of workspaces and bundles of format versions 1 and 2. It blurs a crop at a fractional pixel offset."""

_RESIZE_DESCRIPTIONS: dict[str, str] = {
    FIRST_RESIZE: ", earlier resize rule",
    "short side, bicubic, rounded centre crop": ", rounded crop",
    "stretch, bicubic": ", stretched bicubically",
    "stretch, bilinear": ", stretched bilinearly",
}


def strip_directory(location: str) -> str:
    """Return the last component of `location` if it is an absolute path or a URL. A hub id is unchanged."""
    return Path(location).name if Path(location).is_absolute() or "://" in location else location


@dataclass(frozen=True)
class EncoderSpec:
    """Which vision model to embed with."""

    model: str
    """A Hugging Face id or a local directory."""
    library: Library = "transformers"
    subfolder: str = ""
    """The model's directory inside the repository."""
    layers: tuple[int, ...] = ()
    """Blocks, counted from 1, whose mean patch tokens are concatenated. If empty, the model's default embedding."""
    precision: Precision | Literal["auto"] = "auto"
    revision: str | None = None
    """A commit or branch on the hub."""
    resize: Resize | Literal["auto"] = "auto"
    """With "auto", the rule follows the model's own preprocessing."""
    weights: str = field(default="", metadata={"exclude_if": operator.not_})
    """The weights' hash in a stored space, which the encoder keeps if it identifies the same files. Not a setting."""


@dataclass(frozen=True)
class Space:
    """Everything that determines an image's embedding. Vectors are comparable only within one space."""

    model: str
    """The encoder's name, or the name declared for precomputed embeddings."""
    dim: int
    library: Library | None = None
    """None for precomputed embeddings, which no encoder here can reproduce."""
    subfolder: str = ""
    revision: str | None = None
    weights: str = ""
    """SHA-256 over the weight files."""
    layers: tuple[int, ...] = ()
    pooling: str = ""
    size: int = 0
    resize: str = ""
    normalised: bool = False
    precision: Precision = "float32"

    @property
    def id(self) -> str:
        """A hash of the fields. If the weights' hash is known, it does not depend on where they were loaded from."""
        fields = asdict(self)
        if self.weights:
            del fields["model"], fields["subfolder"], fields["revision"]
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]

    def encoder(self) -> EncoderSpec | None:
        """Return the encoder specification that reproduces this space, or None for precomputed embeddings."""
        if self.library is None:
            return None
        resize = cast(Resize, self.resize or "auto")
        return EncoderSpec(
            self.model, self.library, self.subfolder, self.layers, self.precision, self.revision, resize, self.weights
        )

    @property
    def is_stretched(self) -> bool:
        """Whether the encoder's input is the whole image, stretched to a square, rather than its centre square."""
        return self.resize.startswith("stretch")

    def without_local_path(self) -> Space:
        """Return the same space without the path of a local model."""
        return replace(self, model=strip_directory(self.model)) if self.weights else self

    def __str__(self) -> str:
        layers = f", layers {'+'.join(map(str, self.layers))}" if self.layers else ""
        precision = f", {self.precision}" if self.library else ""
        normalisation = ", unit length" if self.normalised else ""
        resize_rule = _RESIZE_DESCRIPTIONS.get(self.resize, "")
        return f"{self.model} ({self.dim} dimensions{layers}{precision}{normalisation}{resize_rule})"
