"""The louvre methods: a style profile from each artist's references, applied to every content image."""

import io
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from interp.autointerp.label_table import build_label_table
from interp.corpus.directory_scan import identify_file
from interp.evaluation.methods import TransferMethod
from interp.evaluation.protocol import Artist, EvaluationProtocol
from interp.prototypes import get_cached_decoder
from interp.runtime.context import Context
from interp.styles.image_io import load_image
from interp.text import format_count
from interp.workspace.atomic_files import hash_values, write_bytes
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.evaluations import CachedCompute, EvaluationStore
from sae.dictionary import Dictionary
from sae.encoders import embed_images
from sae.imaging.resizing import get_min_decode_side, resize_for_encoder
from steering.decoders import check_spaces
from steering.profiles import EmptyProfileError, compute_mean_and_presence, shared_style


class _ArtistStyle(NamedTuple):
    residual: np.ndarray
    concept_count: int
    seconds: float
    """The time from reading the reference files to computing the residual."""


class _StylizationRun(NamedTuple):
    dictionary: Dictionary
    min_presence: float
    styles: dict[str, _ArtistStyle]
    images: dict[tuple[str, str], Path]


class Stylizer:
    def __init__(
        self,
        context: Context,
        evaluation_store: EvaluationStore,
        protocol: EvaluationProtocol,
        get_or_compute: CachedCompute,
        alpha: float | None,
    ) -> None:
        self._context, self._evaluation_store, self._protocol, self._get_or_compute = (
            context,
            evaluation_store,
            protocol,
            get_or_compute,
        )
        self._settings = context.settings
        self._alpha = float(alpha or get_cached_decoder(context).alpha)
        # Inputs are identified by content hash, so replacing a file invalidates everything derived from it.
        inputs = evaluation_store.inputs
        self._reference_hashes = {
            artist.folder: hash_values(
                [identify_file(inputs.get_reference_path(artist.folder, name)) for name in artist.references]
            )
            for artist in protocol.artists
        }
        self._content_hashes = {name: identify_file(inputs.get_content_path(name)) for name in protocol.contents}

    def build_methods(self, configurations: Sequence[tuple[DictionaryStore, float]]) -> list[TransferMethod]:
        """Return a method for each (dictionary, presence threshold) in `configurations`. Existing images are reused."""
        runs = [self._plan_run(dictionary_store, min_presence) for dictionary_store, min_presence in configurations]
        pending_images = [
            (run, *pair)
            for run in runs
            for pair, file in run.images.items()
            if _read_png_metadata(file).get("inputs") != self._hash_inputs(*pair)
        ]
        if pending_images:
            self._context.progress.say(
                f"To stylise: {format_count(len(pending_images), 'image')}, for {self._protocol}. "
                "You can stop at any time: the same command goes on from there."
            )
            with self._context.progress.task("Stylising", len(pending_images)) as report_progress:
                for completed_count, (run, artist, content) in enumerate(pending_images, 1):
                    self._stylize_image(run, artist, content)
                    report_progress(completed_count)
        return [self._build_method(run) for run in runs]

    def _hash_inputs(self, artist: str, content: str) -> str:
        return hash_values(self._reference_hashes[artist], self._content_hashes[content])

    def _plan_run(self, dictionary_store: DictionaryStore, min_presence: float) -> _StylizationRun:
        excluded_concepts = np.flatnonzero(build_label_table(dictionary_store).excluded)
        # The name includes every setting that affects an image, so that none is ever reused under other settings.
        name = f"{dictionary_store.id}-{self._settings.decoder}-P{min_presence}-S{self._settings.profile.strength}"
        name += f"-alpha{self._alpha}" + (
            f"-without-{hash_values(excluded_concepts.tolist())[:8]}" if len(excluded_concepts) else ""
        )
        return _StylizationRun(
            dictionary_store.dictionary,
            min_presence,
            styles={
                artist.folder: self._compute_style(dictionary_store.dictionary, excluded_concepts, min_presence, artist)
                for artist in self._protocol.artists
            },
            images={
                (artist.folder, content): self._evaluation_store.get_image_path(name, artist.folder, content)
                for artist, content in self._protocol.iterate_pairs()
            },
        )

    def _compute_style(
        self, dictionary: Dictionary, excluded_concepts: np.ndarray, min_presence: float, artist: Artist
    ) -> _ArtistStyle:
        files = [self._evaluation_store.inputs.get_reference_path(artist.folder, name) for name in artist.references]
        key = ["references", dictionary.space.id, self._reference_hashes[artist.folder]]
        cached_values = self._get_or_compute(key, lambda: self._embed_references(files))
        start_time = time.perf_counter()
        codes = dictionary.encode(cached_values[1:].reshape(len(files), -1).astype(np.float32), self._settings.device)
        mean, presence = compute_mean_and_presence(codes)
        presence[excluded_concepts] = 0
        try:
            style = shared_style(
                artist.name, dictionary.id, mean, presence, len(files), min_presence, self._settings.profile.strength
            )
            residual, concept_count = style.residual(dictionary, self._alpha), len(style.concepts)
        except EmptyProfileError:  # Counted as unsteered: omitting the artist would bias a high threshold's scores.
            residual, concept_count = np.zeros(dictionary.space.dim, np.float32), 0
        return _ArtistStyle(residual, concept_count, float(cached_values[0]) + time.perf_counter() - start_time)

    def _embed_references(self, files: Sequence[Path]) -> np.ndarray:
        """Return a flat array: the elapsed seconds, followed by the embeddings of `files`."""
        encoder = self._context.encoder
        start_time = time.perf_counter()
        space = encoder.space
        embeddings = embed_images(
            encoder, [resize_for_encoder(load_image(file, get_min_decode_side(space)), space) for file in files]
        )
        return np.append(time.perf_counter() - start_time, embeddings)

    def _stylize_image(self, run: _StylizationRun, artist: str, content: str) -> None:
        decoder, encoder, residual = (
            get_cached_decoder(self._context),
            self._context.encoder,
            run.styles[artist].residual,
        )
        check_spaces(decoder, encoder, run.dictionary)
        content_image = load_image(self._evaluation_store.inputs.get_content_path(content))
        start_time = time.perf_counter()
        image = decoder.stylize(content_image, residual, run.dictionary.encoder)
        # The timing is stored in the PNG, so that a resumed evaluation still has it.
        png_metadata = PngImagePlugin.PngInfo()
        png_metadata.add_text("inputs", self._hash_inputs(artist, content))
        if residual.any():
            png_metadata.add_text("seconds", f"{time.perf_counter() - start_time:.4f}")
            png_metadata.add_text("hardware", _describe_hardware(encoder.device))
        buffer = io.BytesIO()
        image.save(buffer, "PNG", pnginfo=png_metadata)
        write_bytes(run.images[artist, content], buffer.getvalue())

    def _build_method(self, run: _StylizationRun) -> TransferMethod:
        profile_sizes = [style.concept_count for style in run.styles.values()]
        timed_metadata = [
            png_metadata for png_metadata in map(_read_png_metadata, run.images.values()) if "seconds" in png_metadata
        ]
        metadata: dict[str, object] = {
            "decoder": self._settings.decoder,
            "P": run.min_presence,
            "S": self._settings.profile.strength,
            "alpha": self._alpha,
            "concepts": median(profile_sizes),
            "empty_profiles": profile_sizes.count(0),
            "extraction_seconds": median(style.seconds for style in run.styles.values()),
            "generation_seconds": median(float(png_metadata["seconds"]) for png_metadata in timed_metadata)
            if timed_metadata
            else None,
            "hardware": "; ".join(sorted({png_metadata["hardware"] for png_metadata in timed_metadata})),
        }
        threshold_suffix = (
            "" if run.min_presence == self._settings.profile.min_presence else f", P {run.min_presence:g}"
        )
        images = {pair: [file] for pair, file in run.images.items()}
        return TransferMethod(f"louvre {run.dictionary.id}{threshold_suffix}", images, metadata)


def _read_png_metadata(file: Path) -> dict[Any, Any]:
    """Return the text chunks of `file`, or an empty dictionary if it is missing or not a PNG."""
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return image.info
    except OSError:
        return {}


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU, {format_count(torch.get_num_threads(), 'thread')}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
