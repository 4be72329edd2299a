"""Reading a dictionary that another library trained."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sae.errors import UserError
from sae.formats import dictionary_learning, featurelab, overcomplete, saelens, sparsify
from sae.formats.checkpoint_files import ForeignCheckpoint, ImportedDictionary
from sae.formats.file_lookup import find_weights_file
from sae.space import Space

__all__ = ["ImportedDictionary", "read_foreign"]


def read_foreign(
    place: str,
    space: Space,
    *,
    subfolder: str = "",
    k: int | None = None,
    threshold: float | None = None,
    per_row: bool = False,
) -> ImportedDictionary:
    """Read the dictionary at `place` (a directory, a weights file or a Hugging Face id) as belonging to `space`.

    The last three arguments are for files that lack their activation rule. `threshold` sets a global threshold, and
    `per_row` keeps each embedding's `k` largest codes. `k` alone is the mean L0 to which the caller should calibrate.
    """
    if threshold is not None and (per_row or k is not None):
        raise UserError("A threshold decides how many concepts stay. Give either --threshold or --k.")
    if threshold is not None and not 0 <= threshold < math.inf:
        raise UserError(f"The threshold is {threshold}. Give a finite one of 0 or more.")
    checkpoint = ForeignCheckpoint(find_weights_file(place, subfolder), space)
    with np.errstate(over="ignore", invalid="ignore"):
        imported_dictionary = _select_reader(checkpoint)(checkpoint)
    if checkpoint.tensors:
        checkpoint.raise_unsupported_feature(
            f"tensors that a plain {imported_dictionary.format} dictionary lacks ({checkpoint.format_tensor_names()})"
        )
    dictionary = imported_dictionary.dictionary
    if not all(np.isfinite(array).all() for array in vars(dictionary).values() if isinstance(array, np.ndarray)):
        raise UserError(f"The weights of {checkpoint.path} overflow float32. Use a checkpoint from before it diverged.")

    if imported_dictionary.threshold_lost:
        imported_dictionary = replace(imported_dictionary, k=imported_dictionary.k if k is None else k)
    elif threshold is not None or per_row:
        raise UserError(f"{checkpoint.path} states which concepts stay. Leave out --threshold and --per-row.")
    elif k is not None and k != imported_dictionary.k:
        note = f"The files state which concepts stay, so k = {k} changes nothing."
        imported_dictionary = replace(
            imported_dictionary, k=imported_dictionary.k or k, notes=(*imported_dictionary.notes, note)
        )
    if imported_dictionary.k is not None and not 1 <= imported_dictionary.k <= dictionary.concept_count:
        raise UserError(
            f"k is {imported_dictionary.k}, but {checkpoint.path} needs one from 1 to {dictionary.concept_count}. "
            "Correct it."
        )

    if threshold is not None:
        dictionary = replace(dictionary, threshold=np.full_like(dictionary.threshold, threshold))
    elif per_row and imported_dictionary.k:
        dictionary = replace(dictionary, top_k=imported_dictionary.k)
    elif per_row:
        raise UserError(f"{checkpoint.path} does not say how many concepts an embedding keeps. Give --k too.")
    else:
        return imported_dictionary
    return replace(imported_dictionary, dictionary=dictionary, threshold_lost=False)


def _select_reader(checkpoint: ForeignCheckpoint) -> Callable[[ForeignCheckpoint], ImportedDictionary]:
    if "dictionary.multiplier" in checkpoint:
        return overcomplete.read_checkpoint
    if "enc_bias" in checkpoint and "dec_bias" in checkpoint:
        return featurelab.read_checkpoint
    if "encoder.weight" in checkpoint and "W_dec" in checkpoint:
        return sparsify.read_checkpoint
    if "encoder.weight" in checkpoint and "decoder.weight" in checkpoint:
        return dictionary_learning.read_checkpoint
    if "W_enc" in checkpoint:
        # The two libraries' JumpReLU tensors have the same names, but only SAELens centres its input.
        is_dictionary_learning = "group_sizes" in checkpoint or dictionary_learning.read_trainer_settings(checkpoint)
        return dictionary_learning.read_checkpoint if is_dictionary_learning else saelens.read_checkpoint
    raise UserError(
        f"{checkpoint.path} is in no format that louvre knows (it contains "
        f"{checkpoint.format_tensor_names() or 'nothing'}). Give a dictionary saved by SAELens, overcomplete, "
        "dictionary_learning, sparsify or FeatureLab."
    )
