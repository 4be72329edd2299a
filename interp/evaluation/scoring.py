"""Scoring methods' images with the paper's five metrics, and with the judge's similarity shifts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from interp.corpus.directory_scan import compute_image_id
from interp.evaluation.methods import TransferMethod
from interp.evaluation.protocol import Artist, EvaluationProtocol
from interp.evaluation.request import DEFAULT_JUDGE, METRICS_BY_NETWORK, EvaluationRequest
from interp.runtime.context import Context
from interp.styles.image_io import load_image
from interp.workspace.evaluations import CachedCompute, EvaluationInputs
from sae.encoders import PretrainedEncoder, embed_images
from sae.errors import ModelUnavailableError, UserError
from sae.ops.devices import find_device
from sae.space import EncoderSpec
from steering.movement import ArtistCentroids
from steering.paper_results import CLIP, METRICS, VGG16, VGG19
from steering.transfer_metrics import ClipScores, Lpips, VggLosses

JUDGE_STAGES = (2, 3, 4)
"""In a ResNet, the first three stages after the stem. The last stage encodes subject more than style."""

_DOWNLOADS = {"vgg": (VGG19, 575), "lpips": (VGG16, 553), "clip": (CLIP, 605), "judge": (DEFAULT_JUDGE, 102)}


class MetricNetworks:
    """The metric networks that could be loaded. `unavailable` maps each other metric to the reason."""

    def __init__(self, context: Context, request: EvaluationRequest, artist_count: int) -> None:
        self.unavailable: dict[str, str] = {}
        _announce_downloads(context, request)
        device = find_device(context.settings.device)
        self._skipped_networks = request.skip
        self.vgg = self._load_network("vgg", lambda: VggLosses(request.vgg19, device))
        self.lpips = self._load_network("lpips", lambda: Lpips(request.vgg16, device))
        self.clip = self._load_network("clip", lambda: ClipScores(request.clip, device))
        self.judge = self._load_network("judge", lambda: _load_judge(context, request.judge, artist_count))

    def get_checksums(self) -> dict[str, str]:
        """Return the weights' hash by network, because local files can contain any weights."""
        networks = {"VGG19": self.vgg, "VGG16": self.lpips, "CLIP": self.clip}
        return {name: network.weights for name, network in networks.items() if network}

    def _load_network[T](self, network_name: str, load: Callable[[], T]) -> T | None:
        reason = f"Left out by --skip {network_name}."
        if network_name not in self._skipped_networks:
            try:
                return load()
            except ModelUnavailableError as error:
                reason = str(error)
        self.unavailable |= dict.fromkeys(METRICS_BY_NETWORK[network_name], reason)
        return None


def _announce_downloads(context: Context, request: EvaluationRequest) -> None:
    local_overrides = {
        "vgg": request.vgg19,
        "lpips": request.vgg16,
        "clip": request.clip,
        "judge": request.judge != DEFAULT_JUDGE,
    }
    downloads = [
        f"{model} ({megabytes} MB)"
        for network_name, (model, megabytes) in _DOWNLOADS.items()
        if not (
            network_name in request.skip
            or local_overrides[network_name]
            or try_to_load_from_cache(model, "config.json")
        )
    ]
    if downloads:
        context.progress.say(f"To download from huggingface.co: {', '.join(downloads)}. --skip leaves any out.")


def _load_judge(context: Context, model: str, artist_count: int) -> PretrainedEncoder:
    if artist_count < 2:
        raise ModelUnavailableError("The judge compares artists, and this evaluation has only one.")
    try:
        judge = PretrainedEncoder(
            EncoderSpec(model, "timm", layers=JUDGE_STAGES, precision="float32"), context.settings.device
        )
    except ModelUnavailableError as error:
        cause = str(error).partition(" Check the name")[0]  # The rest is advice about --encoder.
        raise ModelUnavailableError(
            f"{cause} Check the connection, or give --judge a timm model's directory."
        ) from error
    if (space := context.store.read_manifest().space) and space.weights == judge.space.weights:
        raise UserError(f"The judge, {model}, is this workspace's own encoder. Give --judge another timm model.")
    return judge


@dataclass(frozen=True)
class MethodScores:
    rows: pd.DataFrame
    """A row for each artist and content image, averaged over the method's images of that pair."""
    shifts: np.ndarray | None
    """Similarity shifts of shape (target artist, content image, artist), or None without a judge."""


class MethodScorer:
    def __init__(
        self,
        networks: MetricNetworks,
        protocol: EvaluationProtocol,
        inputs: EvaluationInputs,
        captions: Mapping[str, str],
        get_or_compute: CachedCompute,
    ) -> None:
        self._networks, self._protocol, self._inputs, self._get_or_compute = networks, protocol, inputs, get_or_compute
        self.unavailable = dict(networks.unavailable)
        self._captions = captions
        if uncaptioned_names := [name for name in protocol.contents if name not in captions]:
            self._captions = {}
            self.unavailable.setdefault(
                "clip_content",
                f"{len(uncaptioned_names)} of the {len(protocol.contents)} content images have no caption. Fill them "
                f"in, in {inputs.captions_path.relative_to(inputs.root.parent).as_posix()}, and run this again.",
            )
        # The cache is keyed by content hash, so that a replaced file is scored again and a moved one is not.
        self._hash_file = cache(lambda file: compute_image_id(file.read_bytes()))
        self._read_image: Callable[[Path], Image.Image] = lru_cache(maxsize=4)(load_image)
        if vgg := networks.vgg:
            self._compute_style_features = lru_cache(maxsize=1)(
                lambda files: vgg.compute_style([load_image(file) for file in files])
            )
            self._compute_content_features = lru_cache(maxsize=64)(
                lambda file: vgg.compute_content(self._read_image(file))
            )
        self.artists = None
        if networks.judge:
            held_out_embeddings = [
                [self._embed_with_judge(file) for file in self._list_held_out_files(artist)]
                for artist in protocol.artists
            ]
            self.artists = ArtistCentroids(np.array(held_out_embeddings))

    def score_methods(
        self, methods: Sequence[TransferMethod], report_progress: Callable[[int], None]
    ) -> list[MethodScores]:
        """Return the scores of `methods`, one artist at a time, so that its Gram matrices are computed once."""
        protocol = self._protocol
        rows: list[list[dict[str, object]]] = [[] for _ in methods]
        shifts = np.zeros((len(methods), len(protocol.artists), len(protocol.contents), len(protocol.artists)))
        for pair_index, (artist, content) in enumerate(protocol.iterate_pairs()):
            artist_index, content_index = divmod(pair_index, len(protocol.contents))
            content_file = self._inputs.get_content_path(content)
            for method_index, method in enumerate(methods):
                files = method.images[artist.folder, content]
                metrics = np.mean([self._compute_metrics(file, artist, content) for file in files], axis=0)
                row = {"method": method.name, "artist": artist.name, "content": content, "n_images": len(files)}
                row |= zip(METRICS, metrics, strict=True)
                if self.artists:
                    output_similarity = self.artists.compute_similarity(
                        np.array([self._embed_with_judge(file) for file in files])
                    ).mean(0)
                    shift = shifts[method_index, artist_index, content_index] = (
                        output_similarity - self.artists.compute_similarity(self._embed_with_judge(content_file))
                    )
                    row |= {
                        "toward_target": shift[artist_index],
                        "toward_others": np.delete(shift, artist_index).mean(),
                    }
                rows[method_index].append(row)
            report_progress(pair_index + 1)
        return [
            MethodScores(pd.DataFrame(method_rows), method_shifts if self.artists else None)
            for method_rows, method_shifts in zip(rows, shifts, strict=True)
        ]

    def _compute_metrics(self, file: Path, artist: Artist, content: str) -> np.ndarray:
        """Return the metrics of `file` in the order of `METRICS`, with NaN for unavailable ones."""
        metric_values = np.full(len(METRICS), np.nan)
        content_file, held_out_files = self._inputs.get_content_path(content), self._list_held_out_files(artist)
        file_hashes = [self._hash_file(file), self._hash_file(content_file)]
        if vgg := self._networks.vgg:
            metric_values[:2] = self._get_or_compute(
                ["vgg", vgg.weights, *file_hashes, *map(self._hash_file, held_out_files)],
                lambda: vgg.compute_losses(
                    self._read_image(file),
                    self._compute_style_features(held_out_files),
                    self._compute_content_features(content_file),
                ),
            )
        if lpips := self._networks.lpips:
            metric_values[2:3] = self._get_or_compute(
                ["lpips", lpips.weights, *file_hashes],
                lambda: lpips.compute_distance(self._read_image(file), self._read_image(content_file)),
            )
        if clip := self._networks.clip:
            texts = [artist.prompt, *([self._captions[content]] if self._captions else [])]
            metric_values[3 : 3 + len(texts)] = self._get_or_compute(
                ["clip", clip.weights, self._hash_file(file), *texts],
                lambda: clip.compute_cosines(self._read_image(file), texts),
            )
        return metric_values

    def _list_held_out_files(self, artist: Artist) -> tuple[Path, ...]:
        return tuple(self._inputs.get_held_out_path(artist.folder, file) for file in artist.held_out)

    def _embed_with_judge(self, file: Path) -> np.ndarray:
        judge = self._networks.judge
        assert judge
        return self._get_or_compute(
            ["judge", judge.space.id, self._hash_file(file)], lambda: embed_images(judge, [self._read_image(file)])
        )
