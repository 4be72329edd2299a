"""Which concepts compression alone shifts: a sample is re-encoded, embedded and compared with the originals."""

import io
from collections.abc import Iterable
from functools import cache
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse

from interp.corpus.original_images import read_first_originals
from interp.profiles.image_filters import read_image_metadata
from interp.runtime.context import Context
from interp.stats.deviations import MIN_ACTIVE_PROMPTS
from interp.stats.multiple_testing import compute_q_values
from interp.stats.permutation import compute_permutation_p_values
from interp.stats.reporting import DISCOVERY_Q
from interp.stats.resampling import compute_t_quantile
from interp.workspace.atomic_files import hash_values
from interp.workspace.paths import get_reencoding_table
from sae.errors import LouvreError, UserError
from sae.images import read_image

MIN_IMAGES, _MAX_IMAGES = 20, 256
DEFAULT_QUALITY = 75
_MIN_EXPLAINED_FRACTION = 0.5
_HEADERS_PER_GROUP = 9
_BATCH_SIZE = 64
_METHOD_VERSION = 1


class ReencodingUnavailableError(UserError):
    """The re-encoding check cannot run. The message gives the reason."""


def run_reencoding_check(context: Context, records: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return `compute_paired_shifts` for a sample of `records`, with the `codec` and `quality` used. It is cached.

    The quality is that of the group whose JPEG files are compressed most.
    """
    if not context.has_images:
        raise ReencodingUnavailableError(
            "This workspace holds ready-made embeddings, so there are no images to re-encode."
        )
    rows = records.join(read_image_metadata(context, records)[["format", "shard", "row"]], on="image_id", how="inner")
    rows = _interleave_groups(rows, seed)
    dictionary_store = context.get_dictionary_store()
    # The None is hashed into the file name of every check stored in workspace format 3 or earlier. It must stay, since
    # the image files needed to repeat a check may be unavailable.
    cache_file = get_reencoding_table(
        dictionary_store, hash_values(_METHOD_VERSION, rows["image_id"].unique().tolist(), _MAX_IMAGES, None)
    )
    if cache_file.exists():
        return cache_file.read()

    formats = set(rows["format"])
    codec = "WEBP" if "WEBP" in formats and "JPEG" not in formats and len(formats) > 1 else "JPEG"
    quality = _find_lowest_quality(context, rows[rows["format"].eq("JPEG")])
    # Re-encoding a JPEG barely changes it, so including JPEG files would underestimate the shift.
    other_format_rows = rows[rows["format"].ne(codec)]
    rows = other_format_rows if other_format_rows["image_id"].nunique() >= MIN_IMAGES else rows
    available_count = sum(1 for _ in read_first_originals(context.store, rows, MIN_IMAGES))
    if available_count < MIN_IMAGES:
        raise ReencodingUnavailableError(
            f"The re-encoding check needs {MIN_IMAGES} of the image files, and {available_count} are where they were "
            "added. Restore the folders, or add them from their new place."
        )
    sample, reencoded_embeddings = _embed_reencoded_images(context, rows, codec, quality)
    shard_rows = zip(sample["shard"], sample["row"], strict=True)
    original_embeddings = np.stack([context.store.get_shard(shard).read_embeddings()[row] for shard, row in shard_rows])
    codes = (
        dictionary_store.dictionary.encode(embeddings, context.settings.device)
        for embeddings in (original_embeddings, reencoded_embeddings)
    )
    table = compute_paired_shifts(*codes).assign(codec=codec, quality=quality)
    cache_file.write(table)
    return table


def compute_paired_shifts(original_codes: sparse.csr_array, reencoded_codes: sparse.csr_array) -> pd.DataFrame:
    """Return the mean `shift`, its 95% interval, `p`, `q` and `moved` for each concept active in either set of codes.

    The exact test swaps each image's two versions: the audit's null, with images instead of prompts.
    """
    image_count = original_codes.shape[0]
    active_counts = (original_codes + reencoded_codes).count_nonzero(axis=0)
    concepts = np.flatnonzero(active_counts)
    original_codes, reencoded_codes = (
        original_codes[:, concepts].astype(np.float64),
        reencoded_codes[:, concepts].astype(np.float64),
    )
    p_values = compute_permutation_p_values(
        sparse.vstack([original_codes, reencoded_codes], format="csr"),
        np.repeat([0, 1], image_count),
        np.tile(np.arange(image_count), 2),
    )[1]
    q_values = compute_q_values(p_values)
    differences = (reencoded_codes - original_codes).toarray()
    shift = differences.mean(axis=0)
    half_width = compute_t_quantile(image_count - 1) * differences.std(axis=0, ddof=1) / np.sqrt(image_count)
    half_width[active_counts[concepts] < MIN_ACTIVE_PROMPTS] = np.nan
    columns = {"concept": concepts, "shift": shift, "ci_low": shift - half_width, "ci_high": shift + half_width}
    return pd.DataFrame(columns).assign(
        p=p_values, q=q_values, moved=q_values < DISCOVERY_Q, n_active=active_counts[concepts], n_images=image_count
    )


def is_explained_by_compression(
    check_table: pd.DataFrame, concepts: Iterable[int], effects: Iterable[float]
) -> np.ndarray:
    """Return, for each of `effects`, whether `check_table` allows that compression causes at least half of it.

    The sign is ignored, since the generator may be either the compressed or the uncompressed one.
    """
    moved_rows = check_table[check_table["moved"]].set_index("concept")
    max_shifts = moved_rows[["ci_low", "ci_high"]].abs().max(axis=1).reindex(list(concepts)).to_numpy(float)
    return max_shifts >= _MIN_EXPLAINED_FRACTION * np.abs(np.fromiter(effects, float))


def _interleave_groups(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Shuffle `rows` with `seed` and interleave the groups, so that any prefix is a balanced sample."""
    rows = rows.sort_values(["image_id", "kind", "group", "source", "path"]).sample(frac=1, random_state=seed)
    return rows.iloc[rows.groupby(["kind", "group"], dropna=False).cumcount().to_numpy().argsort(kind="stable")]


def _find_lowest_quality(context: Context, jpeg_rows: pd.DataFrame) -> int:
    """Return the lowest median JPEG quality among the groups of `jpeg_rows`, or `DEFAULT_QUALITY`."""
    # In one pass, since a compressed archive is unpacked from its start each time.
    jpeg_rows = (
        jpeg_rows.drop_duplicates(["kind", "group", "image_id"]).groupby(["kind", "group"]).head(_HEADERS_PER_GROUP)
    )
    originals = read_first_originals(context.store, jpeg_rows, len(jpeg_rows))
    quality_by_id = {
        jpeg_rows["image_id"].iloc[index]: estimate_jpeg_quality(io.BytesIO(image_bytes))
        for index, image_bytes in originals
    }
    medians = (
        jpeg_rows["image_id"]
        .map(quality_by_id)
        .astype(float)
        .groupby([jpeg_rows["kind"], jpeg_rows["group"]])
        .median()
        .dropna()
    )
    return round(medians.min()) if len(medians) else DEFAULT_QUALITY


def estimate_jpeg_quality(file: Path | io.BytesIO) -> int:
    """Return the quality setting, 1 to 100, whose luminance quantisation is closest to that of `file`."""
    return int(np.abs(_compute_quantization_sums() - _sum_quantization_table(file)).argmin()) + 1


def _sum_quantization_table(file: Path | io.BytesIO) -> int:
    with Image.open(file) as image:
        return sum(next(iter(image.quantization.values())))  # type: ignore[attr-defined]


@cache
def _compute_quantization_sums() -> np.ndarray:
    return np.array(
        [_sum_quantization_table(_encode_image(Image.new("L", (8, 8)), "JPEG", quality)) for quality in range(1, 101)]
    )


def _encode_image(image: Image.Image, codec: str, quality: int) -> io.BytesIO:
    file = io.BytesIO()
    image.save(file, codec, quality=quality)
    return file


def _embed_reencoded_images(
    context: Context, rows: pd.DataFrame, codec: str, quality: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the first `rows` whose files are available, and their embeddings after re-encoding with `codec`."""
    from interp.corpus.embedding import embed_bytes

    try:
        encoder = context.encoder
    except LouvreError as error:
        raise ReencodingUnavailableError(f"The re-encoding check needs the encoder. {error}") from error
    indices, embedding_batches = [], []
    copies = (
        (index, _encode_image(read_image(image_bytes), codec, quality).getvalue())
        for index, image_bytes in read_first_originals(context.store, rows, _MAX_IMAGES)
    )
    with context.progress.task("Re-encoding", min(_MAX_IMAGES, rows["image_id"].nunique())) as report_progress:
        for batch in map(dict, batched(copies, _BATCH_SIZE, strict=False)):
            indices += list(batch)
            embedding_batches.append(embed_bytes(encoder, batch.values()))
            report_progress(len(indices))
    return rows.iloc[indices], np.concatenate(embedding_batches)
