"""Prompt adherence: the cosine similarity between the CLIP embeddings of a sample and its prompt."""

from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from interp.corpus.embedding import embed_shard
from interp.corpus.sources.locations import Location
from interp.monitoring.config import MonitorConfig
from interp.runtime.context import Context
from interp.stats.resampling import normalize_vectors
from interp.workspace.monitor_runs import SampleSet
from sae.encoders import Encoder, PretrainedEncoder
from sae.errors import UserError
from sae.space import EncoderSpec, Library, strip_directory
from sae.text_towers import TextTower, has_text_tower

NO_CLIP_REASON = "this workspace's encoder is no CLIP. Give --clip a CLIP model's hub id or folder"
NO_PROMPTS_REASON = "the samples' prompts are not known. Give them in a catalog, or in a text file beside each image"


class ClipScorer:
    def __init__(self, context: Context, encoder_spec: EncoderSpec, encoder: Encoder) -> None:
        device = context.settings.device
        self._text_encoder = context.get_or_load_model(
            ("text tower", encoder_spec, device), lambda: TextTower(encoder_spec, device)
        )
        self._encoder, self._uses_workspace_encoder = (
            encoder,
            encoder.space.id == context.get_dictionary_store().dictionary.space.id,
        )
        self.name, self.id = strip_directory(encoder_spec.model), replace(encoder.space, precision="float32").id

    def compute_scores(self, sample_set: SampleSet, rows: pd.DataFrame) -> np.ndarray:
        """Return the CLIP score of each of `rows`: NaN if it failed, or has no prompt or readable file."""
        table, input_hash = sample_set.get_clip_score_table(self.id), sample_set.table.read_input_hash()
        if table.read_input_hash() == input_hash:
            return table.read()["clip_score"].to_numpy()
        scores, scorable_rows = np.full(len(rows), np.nan), rows[rows["failure"].isna() & rows["prompt"].notna()]
        if len(scorable_rows):
            prompt_indices, prompts = pd.factorize(scorable_rows["prompt"])
            text_embeddings = self._text_encoder.embed_texts(list(prompts))[prompt_indices]
            scores[scorable_rows.index] = np.einsum(
                "ij,ij->i", normalize_vectors(self._get_image_embeddings(sample_set, scorable_rows)), text_embeddings
            )
        if not np.isnan(scores[scorable_rows.index]).any():
            table.write(pd.DataFrame({"clip_score": scores}), input_hash or "")
        return scores

    def _get_image_embeddings(self, sample_set: SampleSet, rows: pd.DataFrame) -> np.ndarray:
        if self._uses_workspace_encoder:
            return sample_set.read_embeddings()[rows.index].astype(np.float64)
        locations = {row.image_id: Location(str(sample_set.path / row.file)) for row in rows.itertuples()}
        embedded_shard, vectors = (
            embed_shard(self._encoder, locations),
            np.full((len(rows), self._encoder.space.dim), np.nan),
        )
        if len(embedded_shard.rows):
            vectors[rows["image_id"].isin(embedded_shard.rows["image_id"])] = embedded_shard.embeddings
        return vectors


def find_clip_scorer(context: Context, config: MonitorConfig) -> ClipScorer | None:
    """Return a scorer for `config.clip`, else for the workspace's encoder if it is a CLIP model, else None.

    Raise if `config.clip` is set and cannot be loaded.
    """
    if config.clip:
        encoder_spec = EncoderSpec(str(config.clip), cast(Library, config.clip_library or "transformers"))
        encoder = context.get_or_load_model(
            (encoder_spec, context.settings.device), lambda: PretrainedEncoder(encoder_spec, context.settings.device)
        )
        if not has_text_tower(encoder_spec):
            raise UserError(f"{config.clip} has no text tower. Give --clip a CLIP model.")
        return ClipScorer(context, encoder_spec, encoder)
    encoder_spec = context.settings.encoder
    if encoder_spec.layers or encoder_spec.library == "timm":
        return None
    workspace_encoder = context.encoder  # Loading downloads the files that the next check reads.
    return ClipScorer(context, encoder_spec, workspace_encoder) if has_text_tower(encoder_spec) else None
