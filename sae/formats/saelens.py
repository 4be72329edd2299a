"""SAELens: `sae_weights.safetensors` beside `cfg.json`, read and written."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from sae.dictionary import Dictionary
from sae.errors import UserError
from sae.formats.checkpoint_files import ForeignCheckpoint, ImportedDictionary

_BATCH_TOP_K = ("batchtopk", "matryoshka_batchtopk")
_AFFINE_SCALINGS = ("expected_average_only_in", "covariance_whitening")


def write_saelens(dictionary: Dictionary, folder: Path) -> None:
    """Write `dictionary` to the directory `folder`, in the format of `sae_lens.SAE.load_from_disk`."""
    if dictionary.top_k and dictionary.threshold.any():
        raise UserError("SAELens has no architecture with both top-k and a threshold. Export a bundle instead.")
    tensors = {
        "W_enc": dictionary.encoder.T,
        "b_enc": dictionary.encoder_bias,
        "W_dec": dictionary.decoder,
        "b_dec": dictionary.decoder_bias,
    }
    config: dict[str, Any] = {
        "d_in": dictionary.space.dim,
        "d_sae": dictionary.concept_count,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": False,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "metadata": {
            # With an earlier version or none, SAELens takes its legacy path and drops the other keys.
            "sae_lens_version": "6.0.0",
            "sae_lens_training_version": None,
            "model_name": dictionary.space.model,
            "louvre": {"id": dictionary.id, "space_id": dictionary.space.id, "space": asdict(dictionary.space)},
        },
    }
    if dictionary.top_k:
        config |= {"architecture": "topk", "k": dictionary.top_k, "rescale_acts_by_decoder_norm": False}
    else:
        config["architecture"] = "jumprelu"
        tensors["threshold"] = dictionary.threshold
    folder.mkdir(parents=True, exist_ok=True)
    weights = save({name: np.ascontiguousarray(array) for name, array in tensors.items()})
    (folder / "sae_weights.safetensors").write_bytes(weights)
    (folder / "cfg.json").write_text(json.dumps(config, indent=2) + "\n")


def read_checkpoint(checkpoint: ForeignCheckpoint) -> ImportedDictionary:
    """Convert an SAELens `checkpoint`."""
    config = checkpoint.read_config("cfg.json")
    if not config:
        raise UserError(f"{checkpoint.path} has no cfg.json beside it to say how it encodes. Copy that file there too.")
    metadata = checkpoint.validate_mapping(config.get("metadata"), "metadata")
    _check_space(checkpoint, checkpoint.validate_mapping(metadata.get("louvre"), "louvre"))
    architecture, k = _parse_architecture(checkpoint, config, metadata)

    encoder, bias = checkpoint.pop_tensor("W_enc", "dim", "concepts").T, checkpoint.pop_tensor("b_enc", "concepts")
    decoder, decoder_bias = checkpoint.pop_tensor("W_dec", "concepts", "dim"), checkpoint.pop_tensor("b_dec", "dim")
    if "scaling_factor" in checkpoint and not np.allclose(checkpoint.pop_tensor("scaling_factor", "concepts"), 1):
        checkpoint.raise_unsupported_feature("a fine-tuning scale on its codes")
    threshold: np.ndarray | float = 0.0
    if architecture in _BATCH_TOP_K:
        threshold = checkpoint.pop_tensor("topk_threshold")
    elif architecture == "jumprelu" and "log_threshold" in checkpoint:
        threshold = np.exp(checkpoint.pop_tensor("log_threshold", "concepts"))
    elif architecture == "jumprelu":
        threshold = checkpoint.pop_tensor("threshold", "concepts")
    dictionary = checkpoint.build_dictionary(
        encoder,
        bias,
        decoder,
        decoder_bias,
        centres_input=config.get("apply_b_dec_to_input", True),
        top_k=checkpoint.validate_k(k) if architecture == "topk" else 0,
    )
    if config.get("rescale_acts_by_decoder_norm"):
        # Here the lengths scale the activations before selection, so the threshold is in those units already.
        dictionary = replace(replace(dictionary, top_k=0).with_unit_rows(), top_k=dictionary.top_k)
    dictionary = replace(dictionary, threshold=np.maximum(dictionary.threshold, threshold))

    notes = []
    if (scaling := config.get("normalize_activations") or "none") != "none":
        dictionary = _fold_scaling(checkpoint, dictionary, scaling)
        notes.append("The input scaling of this checkpoint was folded into the weights.")
    threshold_lost = architecture in _BATCH_TOP_K and not dictionary.threshold.any()
    return ImportedDictionary(
        dictionary, "SAELens", threshold_lost, checkpoint.validate_k(k) if k else None, tuple(notes)
    )


def _check_space(checkpoint: ForeignCheckpoint, louvre_metadata: dict[str, Any]) -> None:
    if louvre_metadata and louvre_metadata.get("space_id") != checkpoint.space.id:
        stored_space, expected_space = (
            checkpoint.validate_mapping(louvre_metadata.get("space"), "space"),
            json.loads(json.dumps(asdict(checkpoint.space))),
        )
        differing_fields = ", ".join(name for name in expected_space if stored_space.get(name) != expected_space[name])
        raise UserError(
            f"{checkpoint.path} belongs to another embedding space, of {stored_space.get('model')}, which differs "
            f"from {checkpoint.space} in: {differing_fields}. Use a workspace created with the encoder that it was "
            "trained on."
        )


def _parse_architecture(
    checkpoint: ForeignCheckpoint, config: dict[str, Any], metadata: dict[str, Any]
) -> tuple[str, object]:
    """Return the architecture's name in SAELens 6, and k if `config` or `metadata` has it."""
    architecture = config.get("architecture", "standard")
    details = checkpoint.validate_mapping(
        metadata.get("training_architecture_details"), "training_architecture_details"
    )
    # Before version 6, TopK was an activation function of the standard architecture.
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    options = checkpoint.validate_mapping(config.get("activation_fn_kwargs"), "activation_fn_kwargs")
    if architecture not in ("standard", "topk", "jumprelu", *_BATCH_TOP_K):
        checkpoint.raise_unsupported_feature(f"the {architecture} architecture")
    if activation not in ("relu", "topk") or options.get("signed"):
        checkpoint.raise_unsupported_feature(f"the {'signed ' if options.get('signed') else ''}{activation} activation")
    return "topk" if activation == "topk" else architecture, options.get("k") or config.get("k") or details.get("k")


def _fold_scaling(checkpoint: ForeignCheckpoint, dictionary: Dictionary, scaling: object) -> Dictionary:
    """Fold the input `scaling`, which training checkpoints store in separate files, into `dictionary`."""
    if scaling is not True and scaling not in _AFFINE_SCALINGS:  # Old files say `true` for the first of those.
        checkpoint.raise_unsupported_feature(f"{scaling} on its inputs")
    is_whitened = scaling == "covariance_whitening"
    path = checkpoint.path.with_name("activation_whitening.safetensors" if is_whitened else "activation_scaler.json")
    if not path.is_file():
        raise UserError(
            f"{checkpoint.path} was trained on scaled inputs, but {path.name} is not beside it. Copy that file there, "
            'or, if the scale is in the weights already, set normalize_activations to "none" in cfg.json.'
        )
    if not is_whitened:
        scale = checkpoint.validate_positive_number(
            checkpoint.read_config(path.name).get("scaling_factor"), "scaling_factor"
        )
        return replace(
            dictionary,
            encoder=dictionary.encoder * scale,
            decoder=dictionary.decoder / scale,
            decoder_bias=dictionary.decoder_bias / scale,
        )
    whitening = ForeignCheckpoint(path, checkpoint.space)
    mean, inverse_matrix = whitening.pop_tensor("mean", "dim"), whitening.pop_tensor("inverse_matrix", "dim", "dim")
    encoder = dictionary.encoder @ whitening.pop_tensor("matrix", "dim", "dim").T
    return replace(
        dictionary,
        encoder=encoder,
        encoder_bias=dictionary.encoder_bias - encoder @ mean,
        decoder=dictionary.decoder @ inverse_matrix,
        decoder_bias=dictionary.decoder_bias @ inverse_matrix + mean,
    )
