"""Other libraries' trainers behind one interface. They are installed separately.

Each uses its default initialisation, loss and optimiser settings, and takes the recipe's sizes, rate and warm-up.
See docs/methods/benchmarks.md for the installation commands.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sae.training.recipe import Recipe


class PeerTrainer(NamedTuple):
    step: Callable[[Tensor], object]
    decoder: Callable[[], Tensor]
    """(concepts, dim)"""


def _create_adam_step(model: torch.nn.Module, recipe: Recipe) -> Callable[[], None]:
    optimiser = torch.optim.Adam(model.parameters(), recipe.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step_index: recipe.get_learning_rate(step_index) / recipe.learning_rate
    )

    def update_weights() -> None:
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()

    return update_weights


def create_dictionary_learning_trainer(dim: int, recipe: Recipe, device: str, bf16: bool) -> PeerTrainer:
    from dictionary_learning.trainers.batch_top_k import BatchTopKTrainer

    decay_start = round(recipe.steps * (1 - recipe.cooldown)) if recipe.cooldown else None
    trainer = BatchTopKTrainer(
        recipe.steps, dim, recipe.concepts, recipe.k, 0, "none",
        lr=recipe.learning_rate, warmup_steps=recipe.warmup, decay_start=decay_start, device=device,
    )  # fmt: skip

    def train_step(batch: Tensor) -> None:
        with torch.autocast(device, torch.bfloat16, bf16):
            trainer.update(trainer.scheduler.last_epoch, batch)

    return PeerTrainer(train_step, lambda: trainer.ae.decoder.weight.T)


def create_overcomplete_trainer(dim: int, recipe: Recipe, device: str, bf16: bool) -> PeerTrainer:
    from overcomplete.sae import BatchTopKSAE

    model = BatchTopKSAE(dim, recipe.concepts, recipe.k * recipe.batch_size, device=device)
    update_weights = _create_adam_step(model, recipe)

    def train_step(batch: Tensor) -> None:
        with torch.autocast(device, torch.bfloat16, bf16):
            preactivations, codes, reconstruction = model(batch)
            dead_mask = ~(codes > 0).any(0)
            loss = (batch - reconstruction).square().mean() - recipe.reanimation * (preactivations * dead_mask).mean()
        loss.backward()
        update_weights()

    return PeerTrainer(train_step, model.get_dictionary)


def create_saelens_trainer(dim: int, recipe: Recipe, device: str, bf16: bool) -> PeerTrainer:
    from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig, SAETrainer
    from sae_lens.config import SAETrainerConfig

    model = BatchTopKTrainingSAE(BatchTopKTrainingSAEConfig(d_in=dim, d_sae=recipe.concepts, k=recipe.k, device=device))
    config = SAETrainerConfig(
        recipe.steps * recipe.batch_size, recipe.batch_size, lr=recipe.learning_rate, lr_end=0,
        lr_warm_up_steps=recipe.warmup, lr_decay_steps=round(recipe.steps * recipe.cooldown),
        device=device, autocast=bf16,
    )  # fmt: skip
    trainer = SAETrainer(config, model, iter(()))

    def train_step(batch: Tensor) -> None:
        trainer.step(batch)
        trainer.n_training_steps += 1

    return PeerTrainer(train_step, lambda: model.W_dec)


def create_sparsify_trainer(dim: int, recipe: Recipe, device: str, bf16: bool) -> PeerTrainer:
    """Return a trainer with per-row top-k.

    The library's trainer needs a language model, so this reproduces its step.
    """
    if device == "cpu":
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    from sparsify import SparseCoder, SparseCoderConfig

    model = SparseCoder(dim, SparseCoderConfig(num_latents=recipe.concepts, k=recipe.k), device)
    update_weights = _create_adam_step(model, recipe)

    def train_step(batch: Tensor) -> None:
        if not model.b_dec.any():
            model.b_dec.data = batch.mean(0)
        model.set_decoder_norm_to_unit_norm()
        with torch.autocast(device, torch.bfloat16, bf16):
            loss = model(batch).fvu
        loss.backward()
        model.remove_gradient_parallel_to_decoder_directions()
        update_weights()

    return PeerTrainer(train_step, lambda: model.W_dec)


PEERS = {
    "dictionary_learning": create_dictionary_learning_trainer,
    "overcomplete": create_overcomplete_trainer,
    "saelens": create_saelens_trainer,
    "sparsify": create_sparsify_trainer,
}
