"""The paper's whole run through `train`: 18,900 steps on 5.15M synthetic rows in 2,000 shards (13 GB of disk).

python benchmarks/train_paper.py [--device cuda] [--rows N] [--steps N] [--init data] [--peers NAME ...]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from peers import PEERS
from train_data import PlantedData, get_peak_gb, read_clock

from sae.ops.sparse_products import find_sparse_device
from sae.training.batches import TrainingRows
from sae.training.device_batches import iterate_batches
from sae.training.recipe import PAPER
from sae.training.trainer import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--rows", type=int, default=5_150_000)
    parser.add_argument("--steps", type=int, default=18_900)
    parser.add_argument("--init", choices=["random", "data"], default=PAPER.init)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[], help="train these on the same batches")
    options = parser.parse_args()
    device, data = options.device, PlantedData(1280, 16_384, 24, device=options.device)
    calibration, test_rows = (data.sample_rows(min(32_768, options.rows // 64)).cpu().numpy() for _ in range(2))
    timestamps: list[float] = []

    def record_step_time(step_count: int) -> None:
        if step_count in (1, options.steps):
            timestamps.append(read_clock(device))

    with tempfile.TemporaryDirectory() as directory:
        parts, recipe = (
            data.write_shards(options.rows, Path(directory)),
            replace(PAPER, steps=options.steps, init=options.init),
        )
        start, checkpoint = read_clock(device), Path(directory, "checkpoint.safetensors")
        result = train(
            parts, calibration, data.space, recipe, device=device, checkpoint=checkpoint, on_step=record_step_time
        )
        setup_time, step_time, finish_time = np.diff([start, *timestamps, read_clock(device)])
        print(f"{len(parts)} shards, {options.steps} steps: {setup_time + step_time + finish_time:.1f} s in all")
        print(f"  until the end of the first step {setup_time:.1f} s, folding and calibration {finish_time:.1f} s")
        print(f"  other steps {step_time:.1f} s, {step_time / (options.steps - 1) * 1e3:.2f} ms each")
        print(f"  peak memory {get_peak_gb(device):.2f} GB on the {device}, {get_peak_gb('cpu'):.2f} GB resident")

        dictionary = result.dictionary
        codes, recovery = dictionary.encode(test_rows, device), data.compute_recovery(dictionary.decoder)
        r2 = 1 - np.square(dictionary.decode(codes) - test_rows).sum() / np.square(test_rows - test_rows.mean(0)).sum()
        print(f"  held-out R² {r2:.3f}, {codes.nnz / len(test_rows):.1f} active, {recovery:.1%} of directions found")

        for peer_name in options.peers:
            torch.manual_seed(recipe.seed)
            peer, rows = PEERS[peer_name](data.space.dim, recipe, device, True), TrainingRows(parts, data.space.dim)
            for batch in iterate_batches(
                rows, recipe.batch_size, recipe.seed, 0, recipe.steps, find_sparse_device(device)
            ):
                peer.step(batch.float())
            print(f"{peer_name}: {data.compute_recovery(peer.decoder()):.1%} of directions found")


if __name__ == "__main__":
    main()
