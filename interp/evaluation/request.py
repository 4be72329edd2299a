"""The methods and metrics of an `evaluate` command, validated before any work starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sae.errors import UserError

DEFAULT_JUDGE = "timm/resnet50.a1_in1k"
METRICS_BY_NETWORK = {
    "vgg": ("vgg_style", "vgg_content"),
    "lpips": ("lpips",),
    "clip": ("clip_style", "clip_content"),
    "judge": ("movement",),
}
"""The metrics that each network computes."""


@dataclass(frozen=True)
class EvaluationRequest:
    against: Sequence[str] = ()
    """The ids of additional dictionaries to evaluate."""
    methods: Mapping[str, Path] = field(default_factory=dict)
    ablate: bool = False
    alpha: float | None = None
    skip: Sequence[str] = ()
    judge: str = DEFAULT_JUDGE
    vgg19: Path | None = None
    vgg16: Path | None = None
    clip: Path | None = None

    def __post_init__(self) -> None:
        if unknown_names := [name for name in self.skip if name not in METRICS_BY_NETWORK]:
            raise UserError(
                f"There is no measure {unknown_names[0]!r} to skip. Choose from {', '.join(METRICS_BY_NETWORK)}."
            )
        if self.alpha is not None and not 0 < self.alpha <= 1000:
            raise UserError(f"Cannot steer by an alpha of {self.alpha}. Give a positive number such as 0.5 or 2.")
        if not all(name.strip() for name in self.methods):
            raise UserError("A method has no name. Give --method NAME=DIR.")
