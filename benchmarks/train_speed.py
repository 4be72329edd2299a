"""Time and peak memory of a whole training step, beside the bare encoder product and the peers.

python benchmarks/train_speed.py [--device cuda] [--dim D --concepts M] [--peers NAME ...] [--float32]

Louvre is timed through `train`, reading shards from disk. The peers receive batches that are already on the device.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from peers import PEERS
from train_data import PlantedData, get_peak_gb, read_clock, run_in_subprocess

from sae.ops.devices import get_fast_dtype
from sae.training.recipe import PAPER, Recipe
from sae.training.trainer import train

FIRST_STEPS = 3


def time_louvre_steps(data: PlantedData, recipe: Recipe, device: str, steps: int) -> tuple[np.ndarray, float]:
    times: list[float] = []
    with tempfile.TemporaryDirectory() as directory:
        parts, calibration_rows = (
            data.write_shards(16 * recipe.batch_size, Path(directory)),
            data.sample_rows(1024).cpu().numpy(),
        )
        recipe = replace(recipe, steps=steps + 1)
        del data.directions
        train(
            parts,
            calibration_rows,
            data.space,
            recipe,
            device=device,
            on_step=lambda _: times.append(read_clock(device)),
        )
    return np.diff(times), get_peak_gb(device)


def time_encoder_product(data: PlantedData, recipe: Recipe, device: str, steps: int) -> tuple[np.ndarray, float]:
    batch = data.sample_rows(recipe.batch_size).to(get_fast_dtype(torch.device(device)))
    weight = torch.randn(recipe.concepts, data.space.dim, device=device, dtype=batch.dtype)
    tiles, times = weight.split(512 if device == "cpu" else len(weight)), []
    for _ in range(steps + 1):
        for tile in tiles:
            batch @ tile.T
        times.append(read_clock(device))
    return np.diff(times), get_peak_gb(device)


def measure_trainer(name: str, bf16: bool, options: argparse.Namespace) -> tuple[np.ndarray, float]:
    """Return the seconds of each step after the first, and the peak memory in GB."""
    device, recipe = options.device, replace(PAPER, concepts=options.concepts, steps=18_900)
    data = PlantedData(options.dim, min(options.concepts, 16_384), 24, device=device)
    if name not in PEERS:
        return {"louvre": time_louvre_steps, "product": time_encoder_product}[name](data, recipe, device, options.steps)
    torch.backends.cuda.matmul.allow_tf32 = True
    peer, times = PEERS[name](options.dim, recipe, device, bf16), []
    batches = [data.sample_rows(recipe.batch_size) for _ in range(2)]
    del data
    for step in range(options.peer_steps + 1):
        peer.step(batches[step % 2])
        times.append(read_clock(device))
    return np.diff(times), get_peak_gb(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dim", type=int, default=1280)
    parser.add_argument("--concepts", type=int, default=PAPER.concepts)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--peer-steps", type=int, default=2)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--float32", action="store_true", help="also time the peers without bfloat16 autocast")
    options = parser.parse_args()

    seconds, memory_gb = run_in_subprocess(measure_trainer, "louvre", True, options)
    louvre_time = statistics.median(seconds)
    print(f"{'':30}{'ms a step':>10}{'/ louvre':>10}{'peak GB':>10}")
    print(f"{'louvre':30}{louvre_time * 1e3:10.2f}{1:10.2f}{memory_gb:10.2f}", end="")
    print(f"   mean {seconds.mean() * 1e3:.2f}, steps 2 to 4 {seconds[:FIRST_STEPS].mean() * 1e3:.2f}", flush=True)
    precisions = (True, False) if options.float32 else (True,)
    for name, bf16 in [("product", True), *((name, bf16) for name in options.peers for bf16 in precisions)]:
        seconds, memory_gb = run_in_subprocess(measure_trainer, name, bf16, options)
        peer_time = statistics.median(seconds)
        label = f"{name} {'bfloat16' if bf16 else 'float32'}" if name in PEERS else "the encoder product alone"
        print(f"{label:30}{peer_time * 1e3:10.2f}{peer_time / louvre_time:10.2f}{memory_gb:10.2f}", flush=True)


if __name__ == "__main__":
    main()
