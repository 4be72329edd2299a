"""dictionary_learning: `ae.pt` beside `config.json`, as a final save, a checkpoint or a mid-run backup."""

import numpy as np

from sae.formats.checkpoint_files import ForeignCheckpoint, ImportedDictionary
from sae.formats.file_lookup import get_run_config_path


def read_trainer_settings(checkpoint: ForeignCheckpoint) -> dict[str, object]:
    """Return the trainer settings of `checkpoint`; empty unless dictionary_learning wrote them."""
    settings = checkpoint.extras.get("config") if "ae" in checkpoint.extras else None
    settings = settings or checkpoint.read_config(get_run_config_path(checkpoint.path)).get("trainer")
    return settings if isinstance(settings, dict) and "dict_class" in settings else {}


def read_checkpoint(checkpoint: ForeignCheckpoint) -> ImportedDictionary:
    """Convert a dictionary_learning `checkpoint`."""
    if "gate_bias" in checkpoint:
        checkpoint.raise_unsupported_feature("a gated encoder")
    settings = read_trainer_settings(checkpoint)
    if "W_enc" in checkpoint:
        encoder, bias = checkpoint.pop_tensor("W_enc", "dim", "concepts").T, checkpoint.pop_tensor("b_enc", "concepts")
        decoder = checkpoint.pop_tensor("W_dec", "concepts", "dim")
    else:
        encoder, bias = (
            checkpoint.pop_tensor("encoder.weight", "concepts", "dim"),
            checkpoint.pop_tensor("encoder.bias", "concepts"),
        )
        decoder = checkpoint.pop_tensor("decoder.weight", "dim", "concepts").T
    bias_name = next((name for name in ("bias", "decoder.bias") if name in checkpoint), "b_dec")
    decoder_bias = checkpoint.pop_tensor(bias_name, "dim")
    # Matryoshka groups shape the loss only.
    is_matryoshka = checkpoint.tensors.pop("group_sizes", None) is not None

    notes = []
    stored_k = checkpoint.pop_tensor("k").item() if "k" in checkpoint else settings.get("k")
    k = None if stored_k is None else checkpoint.validate_k(stored_k)
    threshold: np.ndarray | float = 0.0
    top_k, threshold_lost, centres_input = 0, False, bias_name != "decoder.bias"
    if settings.get("dict_class") == "AutoEncoderTopK":
        checkpoint.tensors.pop("threshold", None)  # Tracked, but not used by default.
        top_k = checkpoint.validate_k(k)
    elif k:
        threshold = checkpoint.pop_tensor("threshold").item()
        if threshold_lost := threshold < 0:
            notes.append("Training ended before dictionary_learning began to track a threshold.")
        if not settings and not is_matryoshka:
            notes.append("It was read as BatchTopK. If it is TopK, put its config.json beside it.")
    elif bias_name == "b_dec":
        threshold, centres_input = checkpoint.pop_tensor("threshold", "concepts"), False

    # Only backups are still in the units of the scaled inputs.
    scale = 1.0
    if checkpoint.extras.get("norm_factor") is not None:
        scale = checkpoint.validate_positive_number(checkpoint.extras["norm_factor"], "norm_factor")
        notes.append("The input scaling of this mid-run backup was folded into the weights.")
    dictionary = checkpoint.build_dictionary(
        encoder,
        bias * scale,
        decoder,
        decoder_bias * scale,
        centres_input=centres_input,
        threshold=threshold * scale,
        top_k=top_k,
    )
    return ImportedDictionary(dictionary, "dictionary_learning", threshold_lost, k, tuple(notes))
