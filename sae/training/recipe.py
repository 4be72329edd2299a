"""Training hyperparameters, and their defaults for a corpus size. Settings import this module, so it has no torch."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from sae.errors import UserError

MIN_TRAINING_ROWS = 64
_MAX_VALUES = {"cooldown": 1, "whitening": 0.5, "concepts": 2**20, "steps": 10**7, "epochs": 10**5, "seed": 2**32}


@dataclass(frozen=True)
class Recipe:
    """Training hyperparameters. `resolve_sizes` derives the sizes that are 0 from the corpus size."""

    concepts: int = 0
    k: int = 0
    """Mean number of active concepts per image."""
    batch_size: int = 0
    steps: int = 0
    epochs: int = 0
    """Sets `steps` where that is 0. With both at 0: 30 epochs, and no fewer than 400 steps."""
    learning_rate: float = 1e-3
    encoder_rate: float = 0.2
    """The encoder matrix's learning rate, as a fraction of `learning_rate`. A low one keeps exemplars similar."""
    warmup: int = 50
    """Steps over which the learning rate rises linearly."""
    cooldown: float = 0.3
    """The final fraction of the steps, over which the learning rate falls linearly."""
    reanimation: float = 1e-3
    """Lambda of the paper's Equation 1, against per-element squared error."""
    standardise: bool = True
    """Centre and scale the embeddings for training."""
    whitening: float = 0.3
    """Also scale principal components by their variance to minus this power: 0 is none, 0.5 is full."""
    init: Literal["data", "random"] = "data"
    """With "data", concepts start from image neighbourhoods, and unused ones are reinitialised from large errors."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name, setting_value in vars(self).items():
            if not isinstance(setting_value, str) and not 0 <= setting_value < math.inf:
                raise UserError(f"{name} must be 0 or more, not {setting_value}.")
        for name, max_value in _MAX_VALUES.items():
            if getattr(self, name) > max_value:
                raise UserError(f"{name} must be at most {max_value}, not {getattr(self, name)}.")
        if not self.learning_rate:
            raise UserError("learning_rate must be above 0.")

    def resolve_sizes(self, row_count: int) -> Recipe:
        """Return this recipe with every size resolved for `row_count` training images."""
        if row_count < MIN_TRAINING_ROWS:
            raise UserError(
                f"Only {row_count} images are left to train on, and a dictionary needs {MIN_TRAINING_ROWS} "
                "(a few thousand give good concepts). Add more images."
            )
        # About six images per concept in a small corpus, growing with the square root in a large one.
        default_concepts = min(row_count / 6, 9 * math.sqrt(row_count), 20_480)
        concepts = self.concepts or max(3 * self.k, 16 * round(default_concepts / 16))
        k = self.k or max(1, min(160, concepts // 3))
        if k > concepts:
            raise UserError(f"k ({k}) cannot exceed the number of concepts ({concepts}). Lower --k.")
        batch_size = min(
            self.batch_size or int(min(8192, max(256, 2 ** math.floor(math.log2(row_count / 128))))), row_count
        )
        steps_per_epoch = row_count / batch_size
        steps = self.steps or math.ceil(self.epochs * steps_per_epoch or max(400, 30 * steps_per_epoch))
        return replace(self, concepts=concepts, k=k, batch_size=batch_size, steps=steps)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`, counted from 0."""
        warmup_factor = (step + 1) / max(self.warmup, 1)
        cooldown_factor = (self.steps - step) / max(self.cooldown * self.steps, 1)
        return self.learning_rate * min(1, warmup_factor, cooldown_factor)


PAPER = Recipe(
    concepts=20_480,
    k=32,
    batch_size=8192,
    epochs=30,
    learning_rate=5e-5,
    encoder_rate=1,
    warmup=100,
    cooldown=0,
    standardise=False,
    whitening=0,
    init="random",
)
