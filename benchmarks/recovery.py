"""How many planted directions each trainer finds in equal steps, and whether the sparse step costs any R².

python benchmarks/recovery.py [--device cuda] [--dim D --directions N --active K] [--steps N] [--seeds 1 2 3]

A direction is found if some decoder row has a cosine above 0.9 with it. The peers get centred rows of unit variance.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch
from peers import PEERS
from torch.nn.functional import normalize
from train_data import PlantedData

from sae.dictionary import Dictionary
from sae.training.batches import Part, TrainingRows
from sae.training.device_batches import iterate_batches
from sae.training.initialization import initialize_state
from sae.training.recipe import Recipe
from sae.training.state import fold_standardiser
from sae.training.trainer import calibrate, train


def train_dense_reference(rows: TrainingRows, data: PlantedData, recipe: Recipe, device: torch.device) -> Dictionary:
    """Train Equation 1 with float32 autograd, using louvre's initial state and batches."""
    state = initialize_state(rows, recipe, device)
    encoder, encoder_bias, decoder, decoder_bias = weights = state.weights
    optimiser = torch.optim.Adam([{"params": weight.requires_grad_()} for weight in weights])
    for step, batch in enumerate(iterate_batches(rows, recipe.batch_size, recipe.seed, 0, recipe.steps, device)):
        inputs = state.standardiser(batch)
        preactivations = inputs @ encoder.T + encoder_bias
        codes = preactivations.relu() * (
            preactivations >= preactivations.detach().flatten().topk(recipe.k * len(inputs), sorted=False).values.min()
        )
        mse = (codes @ normalize(decoder) + decoder_bias - inputs).square().mean()
        optimiser.zero_grad()
        (mse - recipe.reanimation * (preactivations * (codes == 0).all(0)).mean()).backward()
        for group, rate_factor in zip(optimiser.param_groups, (recipe.encoder_rate, 1, 1, 1), strict=True):
            group["lr"] = rate_factor * recipe.get_learning_rate(step)
        optimiser.step()
        decoder.data = normalize(decoder.data)
    for weight in weights:
        weight.requires_grad_(False)
    return fold_standardiser(weights, state.standardiser, data.space)


def run_trial(options: argparse.Namespace, learning_rate: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    device = options.device
    data = PlantedData(options.dim, options.directions, options.active, noise=0.2, device=device, seed=seed)
    embeddings, calibration, test_rows = (
        data.sample_rows(row_count).cpu().numpy() for row_count in (128 * options.batch_size, 4096, 4096)
    )
    parts = [Part(embeddings, np.arange(len(embeddings)))]
    rows, torch_device = TrainingRows(parts, options.dim), torch.device(device)
    recipe = Recipe(2 * options.directions, options.active, options.batch_size, options.steps, seed=seed)
    recipe = replace(recipe, learning_rate=learning_rate)

    def compute_r2(dictionary: Dictionary) -> float:
        error = dictionary.decode(dictionary.encode(test_rows, device)) - test_rows
        return 1 - np.square(error).sum() / np.square(test_rows - test_rows.mean(0)).sum()

    louvre_dictionary = train(parts, calibration, data.space, recipe, device=device).dictionary
    # From a random start no concept is restarted, so the step is all that differs from the reference.
    random_init_recipe = replace(recipe, init="random")
    sparse_dictionary = train(parts, calibration, data.space, random_init_recipe, device=device).dictionary
    dense_dictionary = calibrate(
        train_dense_reference(rows, data, random_init_recipe, torch_device), calibration, recipe.k, device
    )
    results = {
        "R², random start, sparse step": compute_r2(sparse_dictionary),
        "R², random start, dense autograd": compute_r2(dense_dictionary),
    }
    results |= {
        "found, louvre": data.compute_recovery(louvre_dictionary.decoder),
        "found, louvre from a random start": data.compute_recovery(sparse_dictionary.decoder),
    }
    mean, std = torch.tensor(embeddings.mean(0), device=device), float((embeddings - embeddings.mean(0)).std())
    for name in options.peers:
        peer = PEERS[name](options.dim, recipe, device, False)
        for batch in iterate_batches(rows, recipe.batch_size, seed, 0, recipe.steps, torch_device):
            peer.step((batch - mean) / std)
        results[f"found, {name}"] = data.compute_recovery(peer.decoder())
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    for name, default in {"dim": 64, "directions": 256, "active": 4, "batch-size": 256, "steps": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    table = [[run_trial(options, rate, seed) for seed in options.seeds] for rate in options.rates]
    print(f"{'learning rate':36}" + "".join(f"{rate:9g}" for rate in options.rates))
    for name in table[0][0]:
        print(f"{name:36}" + "".join(f"{np.mean([run[name] for run in runs]):9.4f}" for runs in table))


if __name__ == "__main__":
    main()
