"""Train and save a model with each installed peer library, then compare its codes and reconstructions with louvre's.

    python benchmarks/interop.py [--embeddings FILE.npy]

Exits with 1 if any differ, or if no peer is installed.
"""

import argparse
import contextlib
import io
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sae.formats.reading import read_foreign
from sae.formats.saelens import write_saelens
from sae.space import Space
from sae.training.calibration import calibrate

CONCEPT_COUNT, K, BATCH_SIZE, STEPS, TEST_ROW_COUNT = 256, 8, 128, 30, 512
TOLERANCE = 1e-4
"""The limit on the maximum error, as a fraction of the maximum value."""


@dataclass
class InteropCase:
    """A peer's saved model, with the peer's codes and reconstructions of the test rows."""

    name: str
    path: Path
    codes: torch.Tensor
    reconstructions: torch.Tensor
    options: dict[str, Any] = field(default_factory=dict)


def sample_batches(rows: torch.Tensor) -> Iterator[torch.Tensor]:
    while True:
        yield rows[torch.randint(len(rows), (BATCH_SIZE,))]


def create_space(rows: torch.Tensor) -> Space:
    return Space("benchmark", rows.shape[1])


def generate_sae_lens_cases(train_rows: torch.Tensor, test_rows: torch.Tensor, root: Path) -> Iterator[InteropCase]:
    import sae_lens as lens
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.activation_scaler import ActivationScaler
    from sae_lens.training.sae_trainer import SAETrainer

    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "standard": (lens.StandardTrainingSAEConfig, {}),
        "standard uncentred": (lens.StandardTrainingSAEConfig, {"apply_b_dec_to_input": False}),
        "topk": (lens.TopKTrainingSAEConfig, {"k": K}),
        "topk unscaled": (lens.TopKTrainingSAEConfig, {"k": K, "rescale_acts_by_decoder_norm": False}),
        "jumprelu": (lens.JumpReLUTrainingSAEConfig, {}),
        "batchtopk": (lens.BatchTopKTrainingSAEConfig, {"k": K, "topk_threshold_lr": 0.3}),
        "matryoshka": (
            lens.MatryoshkaBatchTopKTrainingSAEConfig,
            {"k": K, "topk_threshold_lr": 0.3, "matryoshka_widths": [32, CONCEPT_COUNT]},
        ),
    }
    scalings = ("none", "expected_average_only_in", "covariance_whitening")
    for (kind, (make_config, settings)), scaling in itertools.product(kinds.items(), scalings):
        name, directory = f"{kind}, {scaling}", root / kind / scaling
        config = make_config(d_in=train_rows.shape[1], d_sae=CONCEPT_COUNT, normalize_activations=scaling, **settings)
        model = lens.TrainingSAE.from_dict(config.to_dict())
        trainer_config = SAETrainerConfig(
            STEPS * BATCH_SIZE, BATCH_SIZE, lr=3e-3, lr_end=3e-3, n_batches_for_norm_estimate=20
        )
        SAETrainer(
            replace(trainer_config, n_checkpoints=1, checkpoint_path=str(directory / "run")),
            model,
            sample_batches(train_rows),
        ).fit()
        model.save_inference_model(directory / "final")
        model = lens.SAE.load_from_disk(directory / "final")
        yield InteropCase(f"{name}, final", directory / "final", model.encode(test_rows), model(test_rows))

        # The expected output of a checkpoint is that of its inference export on inputs scaled by its scaler.
        (checkpoint,) = (directory / "run").iterdir()
        scaler = ActivationScaler()
        scaler.load(checkpoint / "activation_scaler.json")
        lens.TrainingSAE.load_from_disk(checkpoint).save_inference_model(directory / "halfway")
        model = lens.SAE.load_from_disk(directory / "halfway")
        scaled_rows = scaler.scale(test_rows)
        yield InteropCase(
            f"{name}, checkpoint", checkpoint, model.encode(scaled_rows), scaler.unscale(model(scaled_rows))
        )

    for kind in ("batchtopk", "topk unscaled"):
        dictionary = read_foreign(
            str(root / kind / "none" / "final"), create_space(test_rows)
        ).dictionary.with_unit_rows()
        write_saelens(dictionary, root / kind / "ours")
        model = lens.SAE.load_from_disk(root / kind / "ours")
        yield InteropCase(f"{kind}, written by louvre", root / kind / "ours", model.encode(test_rows), model(test_rows))
        model.save_model(root / kind / "again")
        for directory in (root / kind / "ours", root / kind / "again"):
            assert (
                read_foreign(str(directory), dictionary.space).dictionary.id
                == dictionary.id
                == model.cfg.metadata.louvre["id"]
            )


def generate_overcomplete_cases(train_rows: torch.Tensor, test_rows: torch.Tensor, root: Path) -> Iterator[InteropCase]:
    from overcomplete import sae as over

    size = (train_rows.shape[1], CONCEPT_COUNT)
    per_row_options = {"k": K, "per_row": True}
    models: dict[str, tuple[Any, dict[str, Any]]] = {
        "ReLU": (over.SAE(*size), {"threshold": 0}),
        "TopK": (over.TopKSAE(*size, top_k=K, dictionary_params={"use_multiplier": True}), per_row_options),
        "TopK tied": (over.TopKSAE(*size, top_k=K).tied(), per_row_options),
        "TopK untied": (over.TopKSAE(*size, top_k=K).untied(bias=True), per_row_options),
        "TopK archetypal": (over.RATopKSAE(*size, points=train_rows[:300], top_k=K), per_row_options),
        "BatchTopK": (over.BatchTopKSAE(*size, top_k=K * BATCH_SIZE), {}),
        "Jump": (over.JumpSAE(*size), {}),
    }
    for name, (model, options) in models.items():
        loader = list(itertools.islice(sample_batches(train_rows), STEPS))
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        over.train_sae(
            model, loader, lambda x, x_hat, *_: (x - x_hat).square().mean(), optimizer, None, 1, monitoring=0
        )
        if "archetypal" in name:
            model.eval()
        torch.save(model.state_dict(), root / f"{name}.pt")
        if model.training:
            model.eval()
        if name == "BatchTopK":
            options = {"threshold": model.running_threshold.item()}
        yield InteropCase(name, root / f"{name}.pt", *model(test_rows)[1:], options)

    imported_sae = read_foreign(str(root / "BatchTopK.pt"), create_space(test_rows), k=K)
    l0 = calibrate(imported_sae.dictionary, train_rows[:2048].numpy(), K, "cpu").encode(
        test_rows.numpy(), "cpu"
    ).nnz / len(test_rows)
    assert imported_sae.threshold_lost and abs(l0 - K) < 0.25 * K, f"Calibration to {K} gave an L0 of {l0}."


def generate_dictionary_learning_cases(
    train_rows: torch.Tensor, test_rows: torch.Tensor, root: Path
) -> Iterator[InteropCase]:
    from dictionary_learning.trainers.batch_top_k import BatchTopKTrainer
    from dictionary_learning.trainers.jumprelu import JumpReluTrainer
    from dictionary_learning.trainers.matryoshka_batch_top_k import MatryoshkaBatchTopKTrainer
    from dictionary_learning.trainers.standard import StandardTrainer
    from dictionary_learning.trainers.top_k import TopKTrainer
    from dictionary_learning.training import trainSAE
    from dictionary_learning.utils import load_dictionary

    common_options = {
        "steps": STEPS,
        "activation_dim": train_rows.shape[1],
        "dict_size": CONCEPT_COUNT,
        "layer": 0,
        "lm_name": "none",
    }
    common_options |= {"warmup_steps": 2, "lr": 3e-3, "device": "cpu"}
    top_k_options = {"k": K, "threshold_start_step": 5, "threshold_beta": 0.5}
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "standard": (StandardTrainer, {"sparsity_warmup_steps": 2}),
        "JumpReLU": (JumpReluTrainer, {"sparsity_warmup_steps": 2}),
        "TopK": (TopKTrainer, top_k_options),
        "BatchTopK": (BatchTopKTrainer, top_k_options),
        "BatchTopK, threshold -1": (BatchTopKTrainer, {"k": K}),
        "Matryoshka": (MatryoshkaBatchTopKTrainer, top_k_options | {"group_fractions": [0.25, 0.75]}),
    }
    for name, (make_trainer, settings) in kinds.items():
        config = {"trainer": make_trainer} | common_options | settings
        save_options = {"save_dir": str(root / name), "save_steps": [STEPS // 2]}
        trainSAE(sample_batches(train_rows), [config], STEPS, normalize_activations=True, device="cpu", **save_options)
        directory = root / name / "trainer_0"
        model, _ = load_dictionary(str(directory), "cpu")
        checkpoint = directory / "checkpoints" / f"ae_{STEPS // 2}.pt"
        for stage, path, weights in (
            ("final", root / name, directory / "ae.pt"),
            ("checkpoint", checkpoint, checkpoint),
        ):
            model.load_state_dict(torch.load(weights, weights_only=True))
            yield InteropCase(f"{name}, {stage}", path, model.encode(test_rows), model(test_rows))

    # Release 0.1.0 writes no backups, so this one is assembled as in the library's repository.
    trainer, scale = BatchTopKTrainer(**common_options | top_k_options), 7.0
    for step, batch in zip(range(STEPS), sample_batches(train_rows), strict=False):
        trainer.update(step, batch / scale)
    backup = {"step": STEPS, "ae": trainer.ae.state_dict(), "optimizer": trainer.optimizer.state_dict()}
    torch.save(backup | {"config": trainer.config, "norm_factor": scale}, root / "ae.pt")
    trainer.ae.scale_biases(scale)
    yield InteropCase("BatchTopK, backup", root / "ae.pt", trainer.ae.encode(test_rows), trainer.ae(test_rows))


def generate_sparsify_cases(train_rows: torch.Tensor, test_rows: torch.Tensor, root: Path) -> Iterator[InteropCase]:
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    from sparsify import SparseCoder, SparseCoderConfig

    for name, normalize_decoder in (("unit rows", True), ("free rows", False)):
        # Its trainer needs a language model, so this loop replaces it.
        model = SparseCoder(
            train_rows.shape[1], SparseCoderConfig(num_latents=CONCEPT_COUNT, k=K, normalize_decoder=normalize_decoder)
        )
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for batch in itertools.islice(sample_batches(train_rows), STEPS):
            if normalize_decoder:
                model.set_decoder_norm_to_unit_norm()
            optimizer.zero_grad()
            model(batch).fvu.backward()
            optimizer.step()
        model.save_to_disk(root / name)
        output = SparseCoder.load_from_disk(root / name)(test_rows)
        codes = torch.zeros(len(test_rows), CONCEPT_COUNT).scatter(1, output.latent_indices, output.latent_acts)
        yield InteropCase(name, root / name, codes, output.sae_out)


PEERS = {
    "sae_lens": ("sae-lens", generate_sae_lens_cases),
    "overcomplete": ("overcomplete", generate_overcomplete_cases),
    "dictionary_learning": ("dictionary-learning", generate_dictionary_learning_cases),
    "sparsify": ("eai-sparsify", generate_sparsify_cases),
}


def compare_case(case: InteropCase, test_rows: torch.Tensor) -> tuple[bool, str]:
    dictionary = read_foreign(str(case.path), create_space(test_rows), **case.options).dictionary
    peer_codes, reconstructions = case.codes.detach().numpy(), case.reconstructions.detach().numpy()
    codes = dictionary.encode(test_rows.numpy(), "cpu").toarray()
    unit_dictionary = dictionary.with_unit_rows()
    unit_codes = unit_dictionary.encode(test_rows.numpy(), "cpu")
    flip_mask = ((codes > 0) != (peer_codes > 0)) | ((unit_codes.toarray() > 0) != (peer_codes > 0))
    # Rounding can put a code on the other side of its threshold. Such rows are counted, and may be 1 in 100.
    stable_rows = ~flip_mask.any(axis=1)
    code_error = np.abs(codes - peer_codes)[stable_rows].max(initial=0) / peer_codes.max()
    error = (
        np.abs(unit_dictionary.decode(unit_codes) - reconstructions)[stable_rows].max(initial=0)
        / np.abs(reconstructions).max()
    )
    is_equal = bool(stable_rows.mean() >= 0.99 and code_error < TOLERANCE and error < TOLERANCE)
    line = f"{case.name:58}{(peer_codes > 0).sum():8}{flip_mask.sum():8}{code_error:9.0e}{error:9.0e}"
    return is_equal, f"{line}  {'same' if is_equal else 'DIFFERENT'}"


def generate_planted_rows() -> torch.Tensor:
    """Return sparse sums of directions, with a large offset and scale that expose unfolded normalisation."""
    codes = torch.rand(4096, 128) * (torch.rand(4096, 128) < 0.05)
    return 3 * codes @ torch.randn(128, 64) + 0.3 * torch.randn(4096, 64) + 2 * torch.randn(64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--embeddings", type=Path, help="A .npy of 1,024 rows or more; by default, synthetic ones.")
    path = parser.parse_args().embeddings
    torch.manual_seed(0)
    rows = torch.from_numpy(np.load(path)).float() if path else generate_planted_rows()
    test_rows, train_rows = rows[torch.randperm(len(rows))].tensor_split([TEST_ROW_COUNT])

    results = []
    for module, (package, make_cases) in PEERS.items():
        if find_spec(module) is None:
            print(f"{package} is not installed.")
            continue
        print(f"{package + ' ' + version(package):60}{'active':>8}{'flipped':>8}{'codes':>9}{'rebuilt':>9}")
        with tempfile.TemporaryDirectory() as root:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                cases = list(make_cases(train_rows, test_rows, Path(root)))
            for case in cases:
                is_equal, line = compare_case(case, test_rows)
                results.append(is_equal)
                print(f"  {line}")
    print(f"{sum(results)} of {len(results)} agree.")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
