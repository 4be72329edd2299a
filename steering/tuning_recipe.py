"""The settings of a fine-tuning run. It imports no torch, so that the command line can show its defaults."""

import math
from dataclasses import dataclass

from sae.errors import UserError


@dataclass(frozen=True)
class TuningRecipe:
    """The hyperparameters of a step. The learning rate is constant, so the number of steps is not among them."""

    batch_size: int = 4
    accumulate: int = 1
    """The number of batches per optimiser step."""
    learning_rate: float = 1e-4
    rank: int = 8
    alpha: float | None = None
    """The adapter is scaled by alpha / rank. None is the rank."""
    weight: float = 0.0
    """The weight of the profile loss. The diffusion loss has weight 1."""
    profile_batch: int = 2
    """The maximum number of images per batch in the profile loss."""
    profile_noise: float = 0.6
    """The profile loss uses only timesteps in this first fraction of the schedule. Later predictions are blurred."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("batch_size", "accumulate", "rank", "profile_batch"):
            self._check_field(name, getattr(self, name) >= 1, "1 or more")
        self._check_field("learning_rate", 0 < self.learning_rate < math.inf, "above 0")
        self._check_field("alpha", self.alpha is None or 0 < self.alpha < math.inf, "above 0")
        self._check_field("weight", 0 <= self.weight < math.inf, "0 or more")
        self._check_field("profile_noise", 0 < self.profile_noise <= 1, "above 0 and at most 1")
        self._check_field("seed", 0 <= self.seed < 2**32, "from 0 to 4294967295")

    def _check_field(self, name: str, is_valid: bool, requirement: str) -> None:
        if not is_valid:
            raise UserError(f"--{name.replace('_', '-')} must be {requirement}, not {getattr(self, name)}.")
