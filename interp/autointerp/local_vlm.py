"""The local labeller: a small vision-language model selects a concept's name from the lexicon."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from interp.autointerp.labeller import Evidence
from interp.autointerp.lexicon import TERMS, select_best_label
from interp.autointerp.pixel_statistics import compute_pixel_scores
from interp.autointerp.vlm_features import FeatureCacheProtocol, VlmFeatureExtractor
from interp.workspace.labels import Label
from sae.errors import UserError

_EXEMPLAR_COUNT = 8
_WEAKER_IMAGE_COUNT = 64  # With fewer exemplars or weaker images, their scores are scaled down.
_MIN_CONTRAST_IMAGES, _MAX_BACKGROUND_IMAGES = 8, 64
_PLAUSIBILITY_WEIGHT = 0.3  # The weight of a term's absolute logit; z-scores alone favour implausible terms.
_MODEL_WEIGHT, _PIXEL_WEIGHT = 0.5, 0.8  # For a term that is also measured from pixels.
# A higher weight raises the held-out score slightly, but selects names that the exemplars do not show.
_WEAKER_WEIGHT = 2.5
# The model detects a subject from only two of eight images, and gives moods high logits on any image.
_TERM_PENALTIES = np.array([0.2 if not term.aesthetic or term.subcategory == "mood" else 0 for term in TERMS])
_SCORE_THRESHOLD, _WEAKER_THRESHOLD_OFFSET = 1.6, 0.6  # About the 90th percentile of the best score on random images.


class LocalLabeller:
    """Labels a concept with the term that best separates its images from inactive images.

    `background` is a random sample of images, used if the evidence has too few inactive images. `memory` caches the
    model's feature vectors.
    """

    def __init__(
        self,
        model: str,
        background: Sequence[Image.Image],
        device: str = "auto",
        memory: FeatureCacheProtocol | None = None,
    ) -> None:
        if len(background) < _MIN_CONTRAST_IMAGES:
            raise UserError(
                f"Labelling compares with at least {_MIN_CONTRAST_IMAGES} other images and got {len(background)}. Add "
                "more."
            )
        self.source = f"local:{model}"
        self._extractor = VlmFeatureExtractor(model, device, memory)
        name_vectors = self._extractor.embed_texts(term.name for term in TERMS)
        self._term_vectors = np.stack([name_vectors, self._extractor.embed_cues(term.cues for term in TERMS)], axis=1)
        # Sample with a stride, because adjacent files in a directory are often similar.
        self._background = background[:: math.ceil(len(background) / _MAX_BACKGROUND_IMAGES)]

    def label(self, evidence: Iterable[Evidence]) -> list[Label]:
        """Return one label for each item of `evidence`, in the same order. Prototypes are not used."""
        return [
            select_best_label(
                concept_evidence.concept, self._compute_margins(concept_evidence), concept_evidence.rejected
            )
            if concept_evidence.exemplars
            else Label.create_unclear(concept_evidence.concept)
            for concept_evidence in evidence
        ]

    def _compute_margins(self, evidence: Evidence) -> np.ndarray:
        """Return each term's score on `evidence` minus the threshold that random images rarely exceed."""
        contrast_images = evidence.inactive if len(evidence.inactive) >= _MIN_CONTRAST_IMAGES else self._background
        top_logits, weaker_logits, inactive_logits = map(
            self._compute_logits, (evidence.exemplars[:_EXEMPLAR_COUNT], evidence.weaker, contrast_images)
        )
        baseline, scale = inactive_logits.mean(0), np.concatenate([weaker_logits, inactive_logits]).std(0)
        # Limit the scale by the within-group deviation: a large gap between the groups is signal, not noise.
        within_group_std = np.concatenate(
            [logits - logits.mean(0) for logits in (weaker_logits, inactive_logits) if len(logits)]
        ).std(0)
        scale = np.minimum(scale, 1.5 * within_group_std).clip(min=1e-3)

        z_scores = (top_logits - baseline) / scale
        # The median prevents one outlier image from determining the label.
        z_scores = (
            (z_scores.mean(0) + np.median(z_scores, 0)).mean(1) / 2 * math.sqrt(len(top_logits) / _EXEMPLAR_COUNT)
        )
        cue_logits = top_logits[..., 1]
        plausibility = ((cue_logits - cue_logits.mean(1, keepdims=True)) / cue_logits.std(1, keepdims=True)).mean(0)
        scores = z_scores + _PLAUSIBILITY_WEIGHT * plausibility - _TERM_PENALTIES

        pixel_scores = compute_pixel_scores(evidence.exemplars, contrast_images)
        for index, term in enumerate(TERMS):
            if term.name in pixel_scores:
                scores[index] = _MODEL_WEIGHT * scores[index] + _PIXEL_WEIGHT * pixel_scores[term.name]

        if len(weaker_logits):
            weaker_mean = np.average(
                weaker_logits, axis=0, weights=np.linspace(2, 0.3, len(weaker_logits))
            )  # The strongest come first.
            size_factor = math.sqrt(min(len(weaker_logits) / _WEAKER_IMAGE_COUNT, 1))
            scores += size_factor * _WEAKER_WEIGHT * ((weaker_mean - baseline) / scale)[:, 0] - _WEAKER_THRESHOLD_OFFSET
        return scores - _SCORE_THRESHOLD

    def _compute_logits(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return an array [images, terms, 2] with the logit of each term's name and of its cues."""
        return np.tensordot(self._extractor.extract_features(images), self._term_vectors, (1, 2))
