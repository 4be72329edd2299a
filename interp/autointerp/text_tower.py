"""Labelling and searching concepts with the encoder's text tower, if it has one."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from interp.autointerp.label_selection import get_label_source
from interp.autointerp.labeller import Evidence
from interp.autointerp.lexicon import TERMS, select_best_label
from interp.exemplars.importance import rank_by_importance
from interp.runtime.context import Context
from interp.workspace.labels import Label
from sae import text_towers
from sae.errors import UserError
from sae.ops.vectors import normalize_rows

if TYPE_CHECKING:
    import pandas as pd

_TEMPLATES = ("{}", "an image of {}", "a picture with {}", "an artwork, {}")
# Among about 400 terms, the nearest to a random direction has about this z-score.
_Z_SCORE_THRESHOLD = 3.0


def has_text_tower(context: Context) -> bool:
    """Return whether the workspace's encoder has a text tower."""
    space = context.store.read_manifest().space
    return bool(space and space.library) and text_towers.has_text_tower(context.settings.encoder)


def load_text_tower(context: Context) -> text_towers.TextTower:
    """Return the cached text tower of the workspace's encoder. Raise `UserError` if the workspace has no encoder."""
    space, spec, device = context.store.read_manifest().space, context.settings.encoder, context.settings.device
    if space is None or space.library is None:
        raise UserError("This workspace has no encoder, so no text tower. Add images with --preset clip to a new one.")
    return context.get_or_load_model(
        ("text tower", spec, device), lambda: text_towers.TextTower(spec, device, space.weights)
    )


class TextLabeller:
    """Labels a concept with the term whose text embedding is nearest to its direction. It uses no images."""

    def __init__(self, source: str, directions: np.ndarray, tower: text_towers.TextTower) -> None:
        self.source, self._directions = source, directions
        texts = [template.format(term.name) for term in TERMS for template in _TEMPLATES]
        term_embeddings = tower.embed_texts(texts).reshape(len(TERMS), len(_TEMPLATES), -1).mean(1)
        self._term_embeddings = normalize_rows(
            term_embeddings - term_embeddings.mean(0)
        )  # The mean over all terms is uninformative.

    def label(self, evidence: Iterable[Evidence]) -> Iterator[Label]:
        for concept_evidence in evidence:
            cosines = self._term_embeddings @ self._directions[concept_evidence.concept]
            z_scores = (cosines - cosines.mean()) / max(cosines.std(), 1e-9)
            yield select_best_label(concept_evidence.concept, z_scores - _Z_SCORE_THRESHOLD, concept_evidence.rejected)


def load_text_labeller(context: Context) -> TextLabeller:
    tower = load_text_tower(context)
    return TextLabeller(get_label_source(context), _get_directions(context), tower)


def search_concepts(context: Context, text: str, limit: int) -> pd.DataFrame:
    """Return the `limit` active concepts whose directions are most similar to `text`, with their `similarity`."""
    if not text.strip() or limit < 1:
        raise UserError(f"Give a non-empty search text and a count of 1 or more, not {text!r} and {limit}.")
    query, baseline = load_text_tower(context).embed_texts(
        [_TEMPLATES[1].format(text), _TEMPLATES[1].format("something")]
    )
    active_concepts = rank_by_importance(context.get_dictionary_store())[["concept"]]
    similarity = (_get_directions(context) @ normalize_rows(query - baseline))[active_concepts.concept]
    return active_concepts.assign(similarity=similarity).nlargest(limit, "similarity").reset_index(drop=True)


def _get_directions(context: Context) -> np.ndarray:
    dictionary_store = context.get_dictionary_store()
    return context.get_or_load_model(
        ("directions", dictionary_store.id), lambda: np.asarray(dictionary_store.dictionary.decoder)
    )
