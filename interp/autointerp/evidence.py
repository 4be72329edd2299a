"""Loading a concept's evidence from a workspace, and detecting labels whose exemplars have changed."""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from interp.autointerp.labeller import Evidence
from interp.exemplars.image_lookup import ImageLookup, select_distinct_hashes
from interp.runtime.context import Context
from interp.workspace.atomic_files import hash_values
from sae.images import read_image

EVIDENCE_EXEMPLAR_COUNT = 12


class EvidenceKey(NamedTuple):
    """Identifies a concept's evidence by ids and hashes, so that it can be stored and reloaded exactly."""

    concept: int
    exemplars: list[str]
    prototype: str | None
    """A hash of the prototype file."""
    rejected: Sequence[str] = ()

    @classmethod
    def from_json(cls, serialized_key: str) -> EvidenceKey:
        return cls(*json.loads(serialized_key))


class LazyThumbnails(Sequence[Image.Image]):
    """Thumbnails that are decoded on access, because a cost estimate needs only their count."""

    def __init__(self, image_lookup: ImageLookup, image_ids: Sequence[str]) -> None:
        self._image_lookup, self._image_ids = image_lookup, image_ids

    def __len__(self) -> int:
        return len(self._image_ids)

    def __getitem__(self, index: Any) -> Any:
        return (
            list(LazyThumbnails(self._image_lookup, self._image_ids[index]))
            if isinstance(index, slice)
            else self[index:][0]
        )

    def __iter__(self) -> Iterator[Image.Image]:
        return map(read_image, filter(None, map(self._image_lookup.read_thumbnail, self._image_ids)))


class EvidenceLoader:
    """Loads the exemplars and prototypes of the current dictionary's concepts."""

    def __init__(self, context: Context) -> None:
        self._dictionary_store = context.get_dictionary_store()
        self.image_lookup = ImageLookup(context.store, context.store.read_manifest())
        table = self._dictionary_store.exemplars.read(["concept", "image_id"])
        # A blank or unchanged sphere is no evidence for its concept. Format 1 has no `flag` column.
        self._concepts_with_prototype = {
            row["concept"] for row in self._dictionary_store.prototypes.read_rows() if row.get("flag") in ("ok", None)
        }
        self._distinct_rows_by_concept: dict[int, np.ndarray] = {}
        self._rows = self.image_lookup.find_rows(table.image_id)
        self._concept_offsets = table.concept.to_numpy().searchsorted(range(self._dictionary_store.record.concepts + 1))

    def get_exemplar_ids(self, concept: int) -> list[str]:
        """Return the ids of the top images of `concept`, without near-duplicates or cropped copies."""
        if concept not in self._distinct_rows_by_concept:
            self._distinct_rows_by_concept[concept] = self.image_lookup.select_distinct_rows(
                self._get_ranked_rows(concept), EVIDENCE_EXEMPLAR_COUNT
            )
        return self.image_lookup.get_ids(self._distinct_rows_by_concept[concept])

    def _get_hash_distinct_exemplar_ids(self, concept: int) -> list[str]:
        """Return exemplar ids deduplicated by perceptual hash only.

        This decodes no thumbnail, but keeps cropped copies.
        """
        rows = self._get_ranked_rows(concept)
        return self.image_lookup.get_ids(
            rows[select_distinct_hashes(self.image_lookup.get_perceptual_hashes(rows), EVIDENCE_EXEMPLAR_COUNT)]
        )

    def has_same_exemplars(self, concept: int, image_ids: Sequence[str]) -> bool:
        """Return whether `image_ids` are the current exemplars of `concept`.

        Labels of formats 1 and 2 were derived from exemplars that include cropped copies. That set matches too, so that
        those labels are not reported as stale and paid for again.
        """
        return set(image_ids) == set(self._get_hash_distinct_exemplar_ids(concept)) or set(image_ids) == set(
            self.get_exemplar_ids(concept)
        )

    def _get_ranked_rows(self, concept: int) -> np.ndarray:
        rows = self._rows[self._concept_offsets[concept] : self._concept_offsets[concept + 1]]
        return rows[rows >= 0]

    def build_key(self, concept: int, rejected_names: Sequence[str] = (), *, approximate: bool = False) -> EvidenceKey:
        """Return the key of the current evidence for `concept`.

        An `approximate` key gives a request of the same cost and is much faster to build, so it suits a cost estimate.
        """
        prototype_bytes = (
            self._dictionary_store.read_prototype(concept) if concept in self._concepts_with_prototype else None
        )
        exemplars = self._get_hash_distinct_exemplar_ids(concept) if approximate else self.get_exemplar_ids(concept)
        return EvidenceKey(
            concept,
            exemplars,
            (prototype_bytes and hashlib.sha256(prototype_bytes).hexdigest()[:16]) or None,
            rejected_names,
        )

    def load_evidence(self, evidence_key: EvidenceKey) -> Evidence:
        """Return the evidence that `evidence_key` identifies."""
        prototype_bytes = (
            self._dictionary_store.read_prototype(evidence_key.concept) if evidence_key.prototype else None
        )
        return Evidence(
            evidence_key.concept,
            LazyThumbnails(self.image_lookup, evidence_key.exemplars),
            Image.open(io.BytesIO(prototype_bytes), formats=["WEBP"]) if prototype_bytes else None,
            rejected=tuple(evidence_key.rejected),
            key=json.dumps(evidence_key),
        )

    def load_from_json(self, serialized_key: str) -> Evidence:
        """Return the evidence whose `key` field is `serialized_key`."""
        return self.load_evidence(EvidenceKey.from_json(serialized_key))


def record_stale_labels(context: Context, *, force: bool = False) -> None:
    """Record the labels whose concept's exemplars have changed. Nothing is relabelled.

    Unless `force` is true, do nothing if the table is up to date with the exemplars.
    """
    dictionary_store = context.get_dictionary_store()
    input_hash = str(dictionary_store.exemplars.read_input_hash())
    if dictionary_store.stale_labels.read_input_hash() == input_hash and not force:
        return
    rows = list(_find_stale_labels(context)) if dictionary_store.label_store.path.exists() else []
    with dictionary_store.lock_artefact("stale labels", wait=True):
        dictionary_store.stale_labels.write(pd.DataFrame(rows, columns=["concept", "saw"]), input_hash)


def _find_stale_labels(context: Context) -> Iterator[tuple[int, str]]:
    dictionary_store, evidence_loader = context.get_dictionary_store(), EvidenceLoader(context)
    for entry in dictionary_store.label_store.get_latest_entries():
        # A bundle's labels were derived from the images of another workspace.
        is_from_other_workspace = (
            dictionary_store.record.origin == "bundle"
            and (evidence_loader.image_lookup.find_rows(entry.exemplars) < 0).any()
        )
        if not is_from_other_workspace and not evidence_loader.has_same_exemplars(entry.label.concept, entry.exemplars):
            yield entry.label.concept, hash_values(sorted(entry.exemplars))
