"""The labeller protocol, and the evidence that a labeller receives for a concept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from interp.workspace.labels import Label


@dataclass(frozen=True)
class Evidence:
    """A concept's exemplars (RGB, strongest first, without near-duplicates) and its prototype, if rendered."""

    concept: int
    exemplars: Sequence[Image.Image]
    prototype: Image.Image | None = None
    weaker: Sequence[Image.Image] = ()  # Images that activate the concept at any strength; for the local labeller.
    inactive: Sequence[Image.Image] = ()  # Images of the same kinds that do not; for the local labeller.
    rejected: tuple[str, ...] = ()  # Names that scored as weak.
    key: str = ""  # Identifies the evidence exactly. A hosted labeller is paid once per key.


class Labeller(Protocol):
    """Labels concepts. A label depends only on its own evidence, never on other items of the same call."""

    source: str  # Provider and model, such as "local:HuggingFaceTB/SmolVLM-256M-Instruct".

    def label(self, evidence: Iterable[Evidence]) -> Iterable[Label]:
        """Return the labels for `evidence` in any order, omitting concepts whose request was blocked or failed."""
        ...
