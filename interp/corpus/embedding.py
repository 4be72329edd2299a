"""Embedding images into shard contents, and the job that commits those shards."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from interp.corpus.decoding import DecodedImage, decode_image
from interp.corpus.sources.locations import Location, read_locations, to_locations
from interp.runtime.context import Context
from interp.runtime.executor import ModelProvider, WorkerResources, map_shards
from interp.workspace.atomic_files import hash_values
from interp.workspace.store import Store
from sae.errors import LouvreError
from sae.imaging.resizing import read_for_encoder, resize_for_encoder
from sae.ops.concurrency import WeightedSemaphore, iterate_results
from sae.space import Space

if TYPE_CHECKING:
    from torch import Tensor

    from sae.encoders import Encoder

ShardInput = Mapping[str, Location]
"""The locations of one shard's images, by image id."""

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_MAX_PREFETCH_BYTES = 512 * 2**20
_PREFETCH_BATCH_COUNT = 4


class ShardContents(NamedTuple):
    """A shard's contents, in input order. `failures` maps the id of each omitted image to the reason."""

    rows: pd.DataFrame
    embeddings: np.ndarray
    thumbnails: list[bytes]
    failures: dict[str, str]

    @property
    def name(self) -> str:
        return hash_values(self.rows.image_id.tolist())


class _DecodeResult(NamedTuple):
    image_id: str
    result: DecodedImage | str


class _DecodedBatch(NamedTuple):
    images: list[DecodedImage]
    failures: dict[str, str]
    completed_input: ShardInput | None
    """The shard input that this batch completes, if it is the last batch of one."""


def embed_files(context: Context, location_table: pd.DataFrame) -> dict[str, str]:
    """Embed and commit the images in `location_table`, which has `image_id` and the fields of `Location`.

    Return the failure reason of each unusable image, by id.
    """
    # Small shards limit the work lost in a crash; large ones limit the number of files.
    shard_size = min(4096, max(256, len(location_table) // 64))
    partitions = [
        location_table.iloc[start : start + shard_size] for start in range(0, len(location_table), shard_size)
    ]
    failures: dict[str, str] = {}
    with map_shards(
        context, "Embedding", _embed_partitions, partitions, list(map(len, partitions)), WorkerResources.ENCODER
    ) as shard_results:
        for space, shard_contents in shard_results:
            commit_shard(context.store, space, shard_contents)
            failures |= shard_contents.failures
    return failures


def _embed_partitions(
    models: ModelProvider, partitions: Sequence[pd.DataFrame]
) -> Iterator[tuple[Space, ShardContents]]:
    models.require_files(location.file for partition in partitions for location in to_locations(partition))
    encoder = models.encoder
    shard_inputs = (
        dict(zip(partition.image_id.tolist(), to_locations(partition), strict=True)) for partition in partitions
    )
    with closing(embed_shards(encoder, shard_inputs, models.report_progress)) as shards:
        yield from ((encoder.space, shard_contents) for shard_contents in shards)


def commit_shard(store: Store, space: Space, shard_contents: ShardContents) -> None:
    """Write `shard_contents` to `store` and add the shard to the manifest. Empty contents are ignored."""
    if shard_contents.rows.empty:
        return
    shard_name = shard_contents.name
    store.get_shard(shard_name).write(shard_contents.rows, shard_contents.embeddings, shard_contents.thumbnails)
    with store.update_manifest() as manifest:
        manifest.space = manifest.space or space
        manifest.shards[shard_name] = len(shard_contents.rows)


def embed_shard(encoder: Encoder, shard_input: ShardInput, thread_count: int | None = None) -> ShardContents:
    """Embed `shard_input`. The result depends on it and on `encoder`, not on `thread_count` or on other shards."""
    [shard_contents] = embed_shards(encoder, [shard_input], thread_count=thread_count)
    return shard_contents


def embed_shards(
    encoder: Encoder,
    shard_inputs: Iterable[ShardInput],
    report_progress: Callable[[int], None] | None = None,
    thread_count: int | None = None,
) -> Generator[ShardContents]:
    """Yield `embed_shard` of each of `shard_inputs`, pipelining reading, decoding and inference across shards.

    `report_progress` receives the cumulative number of processed images.
    """
    import torch

    from sae.encoders import embed_batch, get_batch_size, open_model_thread_pool, stack_squares

    def run_encoder(batch: _DecodedBatch, square_images: Tensor) -> tuple[_DecodedBatch, np.ndarray]:
        return batch, _to_float16(embed_batch(encoder, square_images))

    thread_count, images_per_batch = thread_count or torch.get_num_threads(), get_batch_size(encoder)
    model_thread_count = thread_count if encoder.device.type == "cpu" else 1
    with (
        ThreadPoolExecutor(thread_count) as decoder_pool,
        open_model_thread_pool(model_thread_count) as model_pool,
        closing(
            iterate_results(
                _submit_decode_tasks(decoder_pool, shard_inputs, encoder.space),
                _PREFETCH_BATCH_COUNT * max(images_per_batch, thread_count),
            )
        ) as decode_results,
    ):
        # Stack in this thread, so that the thread which feeds a GPU does no other work.
        tasks = (
            model_pool.submit(
                run_encoder, batch, stack_squares(encoder, [decoded_image.square for decoded_image in batch.images])
            )
            for batch in _group_into_batches(decode_results, images_per_batch)
        )
        with closing(iterate_results(tasks, model_thread_count + _PREFETCH_BATCH_COUNT)) as batches:
            yield from _assemble_shards(batches, report_progress)


def _submit_decode_tasks(
    pool: ThreadPoolExecutor, shard_inputs: Iterable[ShardInput], space: Space
) -> Iterator[Future[_DecodeResult | ShardInput]]:
    """Yield a future per image, and after the last image of each of `shard_inputs` a future of that input itself."""

    def try_decode_image(image_id: str, image_bytes: bytes | str) -> _DecodeResult:
        return _DecodeResult(
            image_id, image_bytes if isinstance(image_bytes, str) else decode_image(image_id, image_bytes, space)
        )

    def release_bytes(byte_count: int, task: object) -> None:
        prefetch_semaphore.release(byte_count)

    prefetch_semaphore = WeightedSemaphore(_MAX_PREFETCH_BYTES)
    for shard_input in shard_inputs:
        image_ids = list(shard_input)
        for index, image_bytes in read_locations(list(shard_input.values())):
            prefetch_semaphore.acquire(len(image_bytes))
            task: Future[_DecodeResult | ShardInput] = pool.submit(try_decode_image, image_ids[index], image_bytes)
            task.add_done_callback(partial(release_bytes, len(image_bytes)))
            del image_bytes  # Drop this reference to a large file before the next one is read.
            yield task
        end_marker: Future[_DecodeResult | ShardInput] = Future()
        end_marker.set_result(shard_input)
        yield end_marker


def _group_into_batches(
    decode_results: Iterable[_DecodeResult | ShardInput], images_per_batch: int
) -> Iterator[_DecodedBatch]:
    """Group `decode_results` into batches of `images_per_batch` decoded images that never span two shards.

    Failures do not count towards the size, so a shard rebuilt from its valid images alone has the same batches.
    """
    batch = _DecodedBatch([], {}, None)
    for decode_result in decode_results:
        if not isinstance(decode_result, _DecodeResult):
            batch = batch._replace(completed_input=decode_result)
        elif isinstance(decode_result.result, str):
            batch.failures[decode_result.image_id] = decode_result.result
        else:
            batch.images.append(decode_result.result)
        if batch.completed_input is not None or len(batch.images) == images_per_batch:
            yield batch
            batch = _DecodedBatch([], {}, None)


def _assemble_shards(
    batches: Iterable[tuple[_DecodedBatch, np.ndarray]], report_progress: Callable[[int], None] | None
) -> Iterator[ShardContents]:
    rows: dict[str, dict[str, Any]] = {}
    vectors: dict[str, np.ndarray] = {}
    thumbnails: dict[str, bytes] = {}
    failures: dict[str, str] = {}
    completed_count = 0
    for batch, embeddings in batches:
        for decoded_image, embedding in zip(batch.images, embeddings, strict=True):
            image_id = decoded_image.row["image_id"]
            rows[image_id], vectors[image_id], thumbnails[image_id] = (
                decoded_image.row,
                embedding,
                decoded_image.thumbnail,
            )
        failures |= batch.failures
        completed_count += len(batch.images) + len(batch.failures)
        if report_progress:
            report_progress(completed_count)
        if batch.completed_input is not None:
            image_ids = [image_id for image_id in batch.completed_input if image_id in rows]
            yield ShardContents(
                pd.DataFrame(
                    [rows.pop(image_id) for image_id in image_ids], columns=None if image_ids else ["image_id"]
                ),
                np.stack([vectors.pop(image_id) for image_id in image_ids]) if image_ids else embeddings,
                [thumbnails.pop(image_id) for image_id in image_ids],
                failures,
            )
            failures = {}


def embed_bytes(encoder: Encoder, files: Iterable[bytes]) -> np.ndarray:
    """Return the float16 embeddings that a shard would store for `files`, the contents of a few image files."""
    from sae.encoders import embed_images

    square_images = [
        resize_for_encoder(read_for_encoder(image_bytes, encoder.space), encoder.space) for image_bytes in files
    ]
    return _to_float16(embed_images(encoder, square_images))


def _to_float16(embeddings: np.ndarray) -> np.ndarray:
    if not is_in_float16_range(embeddings).all():
        raise LouvreError('The encoder overflowed. Use a new workspace with precision = "float32" under [encoder].')
    return embeddings.astype(np.float16)


def is_in_float16_range(vectors: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `vectors` that fit float16, which the image index uses. Rows with NaN do not."""
    return np.abs(vectors).max(axis=1) <= _FLOAT16_MAX
