"""Embedding and storing a checkpoint's images with the same code as `add`, and reading them back as codes."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse

from interp.corpus.directory_scan import identify_file
from interp.corpus.embedding import embed_shard
from interp.corpus.sources.locations import Location
from interp.generation.sampling_loop import SampleFunction, sample_to_directory, select_pending_rows
from interp.profiles.image_filters import PLACEHOLDER, find_placeholder_ids
from interp.runtime.context import Context
from interp.workspace.atomic_files import hash_values, write_file_atomically
from interp.workspace.monitor_runs import SampleSet
from sae.imaging.padding import is_blank
from steering.sampling import BLANK, ERROR

DUPLICATE_FILE_FAILURE = "the same file as another sample"
_IMAGE_DIRECTORY = "images"
_COLUMNS = ["prompt_id", "prompt", "seed", "file", "failure"]


@dataclass(frozen=True)
class EncodedSamples:
    rows: pd.DataFrame
    """prompt_id, prompt, seed, `failure` (null for a usable one) and clip_score."""
    codes: sparse.csr_array
    """One row per sample, one column per concept of the vocabulary."""

    @property
    def usable_rows(self) -> pd.DataFrame:
        """The rows without a failure. Their index is the row index in `codes`."""
        return self.rows[self.rows["failure"].isna()]


def is_finished(sample_set: SampleSet) -> bool:
    """Return whether `sample_set` is stored and has no errors to retry. A refusal would recur with the same seed."""
    return sample_set.table.exists() and not sample_set.table.read(["failure"])["failure"].str.startswith(ERROR).any()


def sample_checkpoint_images(
    context: Context, sample_set: SampleSet, requests: pd.DataFrame, sample_function: SampleFunction, label: str
) -> pd.DataFrame:
    """Sample `requests` into `sample_set` and return the rows for `store_samples`. Existing images are reused."""
    image_directory = sample_set.path / _IMAGE_DIRECTORY
    failures: dict[str, str] = {}
    pending_rows = select_pending_rows(requests, image_directory, failures)
    with context.progress.task(f"Sampling {label}", len(pending_rows)) as report_progress:
        # No failure limit: failures are a measurement of the checkpoint, and must not abort a training loop.
        sample_to_directory(
            sample_function,
            pending_rows,
            image_directory,
            failures,
            report_progress,
            max_consecutive_failures=None,
            png_options={"compress_level": 1},
        )
    rows = requests.assign(failure=requests["path"].map(failures))
    rows["file"] = (f"{_IMAGE_DIRECTORY}/" + rows["path"]).where(rows["failure"].isna())
    return add_image_ids(rows, sample_set.path)


def add_image_ids(rows: pd.DataFrame, root: Path) -> pd.DataFrame:
    """Return `rows` with the `image_id` of each file under `root`, or a `failure` if the file cannot be read."""
    rows = rows[_COLUMNS].astype("str")
    files = rows["file"][rows["failure"].isna()]
    identities = pd.DataFrame([identify_file(root / file) for file in files], files.index, ["id", "reason"], "str")
    return rows.assign(image_id=identities["id"], failure=rows["failure"].fillna(identities["reason"]))


def hash_sample_rows(rows: pd.DataFrame) -> str:
    return hash_values(rows[["prompt_id", "prompt", "seed", "image_id"]].to_csv(index=False))


def store_samples(context: Context, sample_set: SampleSet, rows: pd.DataFrame) -> None:
    """Embed and store the images of `rows`. Blank and placeholder images count as failures, as in an audit."""
    files = rows.dropna(subset="image_id").drop_duplicates("image_id")
    locations = {row.image_id: Location(str(sample_set.path / row.file)) for row in files.itertuples()}
    embeddings = np.zeros((len(rows), context.get_dictionary_store().dictionary.space.dim), np.float16)
    embedded_shard = embed_shard(context.encoder, locations)
    thumbnails = dict(zip(embedded_shard.rows["image_id"], embedded_shard.thumbnails, strict=True))
    embedding_indices = pd.Index(list(thumbnails), dtype="str").get_indexer(rows["image_id"])
    if thumbnails:
        embeddings[embedding_indices >= 0] = embedded_shard.embeddings[embedding_indices[embedding_indices >= 0]]

    failure_by_id = dict.fromkeys(
        find_placeholder_ids(rows.assign(kind="generated", group="", prompt_set="")), PLACEHOLDER
    )
    failure_by_id |= {
        image_id: BLANK for image_id, webp in thumbnails.items() if is_blank(Image.open(io.BytesIO(webp)))
    }
    failure_column = rows["failure"].fillna(rows["image_id"].map(failure_by_id | embedded_shard.failures).astype("str"))
    failure_column = failure_column.mask(
        failure_column.isna() & rows.sort_values("prompt_id")["image_id"].duplicated(), DUPLICATE_FILE_FAILURE
    )
    with write_file_atomically(sample_set.embeddings_path) as temporary_path:
        np.save(temporary_path, embeddings)
    row_thumbnails = [thumbnails.get(image_id, b"") for image_id in rows["image_id"]]
    sample_set.table.write(rows.assign(failure=failure_column, thumbnail=row_thumbnails), hash_sample_rows(rows))


def read_samples(context: Context, sample_set: SampleSet, concepts: np.ndarray) -> EncodedSamples:
    """Return the samples of `sample_set`, with the codes of `concepts` and no CLIP scores."""
    rows = sample_set.table.read([*_COLUMNS, "image_id"]).astype("str")
    codes = context.get_dictionary_store().dictionary.encode(sample_set.read_embeddings(), context.settings.device)
    return EncodedSamples(rows.assign(clip_score=np.nan), codes[:, concepts])
