"""From embeddings in memory to codes and each concept's top images, beside the peers with the same weights.

python benchmarks/encode_speed.py [--device cuda] [--dim D --concepts M --k K] [--rows N]
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from train_data import PlantedData, read_clock

from sae.dictionary import Dictionary
from sae.training.trainer import calibrate

EXEMPLAR_COUNT = 16
BATCH_SIZE = 4096


def build_peer_encoders(dictionary: Dictionary, k: int, device: str) -> dict[str, Callable[[Tensor], Tensor]]:
    from dictionary_learning.trainers.batch_top_k import BatchTopKSAE
    from overcomplete import sae
    from sae_lens import JumpReLUSAE, JumpReLUSAEConfig

    (concept_count, dim), threshold = dictionary.encoder.shape, float(dictionary.threshold[0])
    weight, bias = (torch.tensor(array, device=device) for array in (dictionary.encoder, dictionary.encoder_bias))
    learning_sae = BatchTopKSAE(dim, concept_count, k).to(device)
    learning_sae.threshold.fill_(threshold)
    overcomplete_sae = sae.BatchTopKSAE(dim, concept_count, device=device).eval()
    overcomplete_sae.running_threshold = threshold
    for layer in (learning_sae.encoder, overcomplete_sae.encoder.final_block[0]):
        layer.weight.data, layer.bias.data = weight, bias
    lens_sae = JumpReLUSAE(JumpReLUSAEConfig(d_in=dim, d_sae=concept_count, device=device, apply_b_dec_to_input=False))
    lens_sae.W_enc.data, lens_sae.b_enc.data, lens_sae.threshold.data = weight.T, bias, torch.full_like(bias, threshold)
    return {
        "dictionary_learning": learning_sae.encode,
        "overcomplete": lambda batch: overcomplete_sae.encode(batch)[1],
        "saelens": lens_sae.encode,
    }


def find_exemplars_sparse(dictionary: Dictionary, embeddings: np.ndarray, device: str) -> np.ndarray:
    """Return the indices of each concept's top rows, in concept order."""
    codes = dictionary.encode(embeddings, device)
    values, concepts = (torch.from_numpy(array).to(device) for array in (codes.data, codes.indices))
    concepts, order = ((concepts.long() << 32) - values.view(torch.int32) + 2**31).sort()
    concepts >>= 32
    top_entries = torch.cat(
        [order[:EXEMPLAR_COUNT], order[EXEMPLAR_COUNT:][concepts[EXEMPLAR_COUNT:] != concepts[:-EXEMPLAR_COUNT]]]
    )
    return (
        (torch.searchsorted(torch.from_numpy(codes.indptr).to(top_entries), top_entries, right=True) - 1).cpu().numpy()
    )


def find_exemplars_dense(encode: Callable[[Tensor], Tensor], embeddings: np.ndarray, device: str) -> np.ndarray:
    """Return the indices of each concept's top rows from dense codes, which are discarded after each batch."""
    batch_results = [
        encode(batch.to(device).float()).topk(EXEMPLAR_COUNT, dim=0)
        for batch in torch.from_numpy(embeddings).split(BATCH_SIZE)
    ]
    rows = torch.cat([result.indices + index * BATCH_SIZE for index, result in enumerate(batch_results)])
    return (
        rows.gather(0, torch.cat([result.values for result in batch_results]).topk(EXEMPLAR_COUNT, dim=0).indices)
        .cpu()
        .numpy()
    )


def time_per_row(function: Callable[[np.ndarray, str], object], embeddings: np.ndarray, device: str) -> float:
    """Return the microseconds per row of the fastest of three calls to `function`."""
    times = [read_clock(device)]
    for _ in range(3):
        function(embeddings, device)
        times.append(read_clock(device))
    return np.diff(times).min() / len(embeddings) * 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    for name, default in {"dim": 1280, "concepts": 20_480, "k": 32, "rows": BATCH_SIZE}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device, data = options.device, PlantedData(options.dim, options.concepts, 24, device=options.device)
    embeddings = np.concatenate(
        [data.sample_rows(BATCH_SIZE).half().cpu().numpy() for _ in range(options.rows // BATCH_SIZE)]
    )
    weight, mean = data.directions.cpu().numpy(), data.mean.cpu().numpy()
    dictionary = Dictionary(data.space, weight, -weight @ mean, weight, mean, np.zeros(len(weight), np.float32))
    dictionary = calibrate(dictionary, embeddings[:1024], options.k, device)
    reference = sparse.csr_array(dictionary.compute_preactivations(embeddings[:1024]) > dictionary.threshold)

    def print_row(name: str, microseconds: float, active_mask: sparse.csr_array) -> None:
        print(
            f"{name:30}{microseconds:10.2f}{microseconds / louvre_time:10.2f}{(active_mask != reference).nnz:10}",
            flush=True,
        )

    print(f"{'':30}{'µs a row':>10}{'/ louvre':>10}   of {reference.nnz} active in float32, so many differ")
    louvre_time = time_per_row(partial(find_exemplars_sparse, dictionary), embeddings, device)
    print_row("louvre", louvre_time, dictionary.encode(embeddings[:1024], device) > 0)
    for name, encode in build_peer_encoders(dictionary, options.k, device).items():
        for precision in ("float32", "bfloat16"):
            with torch.autocast(device, torch.bfloat16, precision == "bfloat16"):
                active_mask = encode(torch.from_numpy(embeddings[:1024]).to(device).float()) > 0
                microseconds = time_per_row(partial(find_exemplars_dense, encode), embeddings, device)
            print_row(f"{name} {precision}", microseconds, sparse.csr_array(active_mask.cpu().numpy()))


if __name__ == "__main__":
    main()
