"""Labelling concepts, scoring the labels, and searching with the encoder's text tower."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.api.core import PathLike, WorkspaceBase
from interp.pipeline.stages import DEFAULT_TOP
from interp.progress import Outcome

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from interp.exemplars.importance import TopConcepts


class LabelMixin(WorkspaceBase):
    def label(
        self,
        top: TopConcepts | None = None,
        *,
        redo: bool = False,
        stale: bool = False,
        weak: bool = False,
        retry: bool = False,
        wait: bool = True,
        prompt: PathLike | None = None,
        **options: Any,
    ) -> Outcome:
        """Label the `top` concepts that lack a label: by default 128, or all that are `stale`, `weak` or to `retry`.

        `options` are `max_cost`, `dry_run`, `yes`, and the keys of the `label` and `hosted` settings, such as
        `provider` and `model`. A hosted provider needs `max_cost` or `yes`.
        """
        from interp.autointerp.label_selection import RelabelOptions
        from interp.autointerp.labelling import label_concepts

        context = self._create_model_context(
            "label", prompt=prompt and str(Path(prompt).expanduser().resolve()), **options
        )
        relabel_options = RelabelOptions(redo, stale, weak, retry, retry_anywhere=retry and top is None)
        if top is None:
            top = "all" if stale or weak else DEFAULT_TOP
        return label_concepts(self._prepare_image_context(context), top, relabel_options, wait=wait)

    def calls(self) -> pd.DataFrame:
        """Return every request to a hosted model for this dictionary, with its raw reply, tokens and cost."""
        return self._create_context().get_dictionary_store().request_log.read_table()

    def score(self, top: TopConcepts = "all", *, redo: bool = False, retry: bool = False, **options: Any) -> Outcome:
        """Score the labels of the `top` concepts on held-out images, unless their current name has a score.

        `options` are `max_cost`, `dry_run`, `yes`, and the keys of the `score` and `hosted` settings, such as
        `provider` and `model`. A hosted judge needs `max_cost` or `yes`.
        """
        from interp.autointerp.scoring import score_labels

        return score_labels(
            self._prepare_image_context(self._create_model_context("score", **options)), top, redo=redo, retry=retry
        )

    def scores(self) -> pd.DataFrame:
        """Return a row for each label with its `score`, `top_score`, `control` and `judge`, null until it is scored."""
        from interp.autointerp.scoring import read_current_scores

        self._refresh_stage("index")
        return read_current_scores(self._create_context().get_dictionary_store())

    def has_text_tower(self) -> bool:
        """Return whether the encoder supports `embed_text` and `search_concepts`. Loads no model."""
        from interp.autointerp.text_tower import has_text_tower

        return has_text_tower(self._create_context())

    def embed_text(self, texts: Sequence[str]) -> np.ndarray:
        """Return a unit vector in the image embedding space for each of `texts`. The text tower stays loaded."""
        from interp.autointerp.text_tower import load_text_tower

        return load_text_tower(self._create_context()).embed_texts(texts)

    def search_concepts(self, text: str, n: int = 24) -> pd.DataFrame:
        """Return the `n` live concepts whose direction is nearest to `text`, with their `similarity`."""
        from interp.autointerp.text_tower import search_concepts

        self._refresh_stage("index")
        return search_concepts(self._create_context(), text, n)
