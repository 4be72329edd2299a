"""overcomplete: a state dict, under any name. It records neither the class nor BatchTopK's threshold."""

import numpy as np

from sae.errors import UserError
from sae.formats.checkpoint_files import ForeignCheckpoint, ImportedDictionary

_TIED_PREFIX = "encoder.tied_to."


def read_checkpoint(checkpoint: ForeignCheckpoint) -> ImportedDictionary:
    """Convert an overcomplete `checkpoint`."""
    if any(name.startswith(("encoder.mlp_blocks.", "encoder.final_block.1.")) for name in checkpoint.tensors):
        checkpoint.raise_unsupported_feature("an MLP encoder or a normalisation layer")
    notes = []
    if "dictionary.W" in checkpoint:
        decoder = _read_archetypal_decoder(checkpoint)
    else:
        decoder = checkpoint.pop_tensor("dictionary._weights", "concepts", "dim")
        row_norms = np.linalg.norm(decoder, axis=1, keepdims=True)
        # The library normalises before each use, so saved rows can be one optimiser step away from length 1.
        decoder = decoder / (row_norms + 1e-8)
        if np.abs(row_norms - 1).max() > 0.1:
            notes.append(
                f"The saved decoder rows have lengths from {row_norms.min():.2g} to {row_norms.max():.2g}. They were "
                'read with the default normalization, "l2": if training used another, reconstructions are wrong.'
            )
    decoder = decoder * np.exp(checkpoint.pop_tensor("dictionary.multiplier"))

    layer = "encoder.final_block.0" if "encoder.final_block.0.weight" in checkpoint else "encoder"
    if tied_names := [name for name in checkpoint.tensors if name.startswith(_TIED_PREFIX)]:
        encoder = decoder
        for name in tied_names:
            del checkpoint.tensors[name]
    elif f"{layer}.weight" in checkpoint:
        encoder = checkpoint.pop_tensor(f"{layer}.weight", "concepts", "dim")
    else:
        checkpoint.raise_unsupported_feature("no linear encoder")
    bias = (
        checkpoint.pop_tensor(f"{layer}.bias", "concepts") if f"{layer}.bias" in checkpoint else np.zeros(len(encoder))
    )

    threshold_lost = "thresholds" not in checkpoint
    if threshold_lost:
        notes.append("overcomplete saves neither its class nor its threshold, so ReLU, TopK and BatchTopK look alike.")
    threshold = 0.0 if threshold_lost else np.exp(checkpoint.pop_tensor("thresholds", "concepts"))
    dictionary = checkpoint.build_dictionary(
        encoder, bias, decoder, np.zeros(checkpoint.space.dim), threshold=threshold
    )
    return ImportedDictionary(dictionary, "overcomplete", threshold_lost, notes=tuple(notes))


def _read_archetypal_decoder(checkpoint: ForeignCheckpoint) -> np.ndarray:
    """Return the decoder, each row of which is a convex mixture of data points plus a shift of bounded length."""
    shift = checkpoint.pop_tensor("dictionary.Relax", "concepts", "dim")
    mixture, points = (
        checkpoint.pop_tensor("dictionary.W", "concepts", "points"),
        checkpoint.pop_tensor("dictionary.C", "points", "dim"),
    )
    # The bound is not saved, so only the library can apply it. It makes the mixtures convex at the same time.
    row_sums = mixture.sum(axis=1)
    if mixture.min() < 0 or not np.allclose(row_sums[row_sums > 0], 1, atol=1e-4):
        raise UserError(
            f"{checkpoint.path} was saved in training mode, without its delta. Call .eval() before saving it."
        )
    return mixture @ points + shift
