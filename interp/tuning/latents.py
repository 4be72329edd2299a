"""Encoding the training images with the model's VAE once, into a memory-mapped file."""

from collections.abc import Iterator

import numpy as np

from interp.progress import Progress
from interp.text import format_count
from interp.tuning.training_images import TrainingImages
from interp.workspace.atomic_files import write_file_atomically
from interp.workspace.finetune_runs import FinetuneRecord, FinetuneRunStore
from sae.errors import UserError
from sae.images import UnreadableImageError, read_image
from steering.denoiser import Denoiser
from steering.finetuning import TrainingExamples


def load_encoded_examples(
    run_store: FinetuneRunStore, record: FinetuneRecord, images: TrainingImages, denoiser: Denoiser, progress: Progress
) -> TrainingExamples:
    """Return the latents and captions of `images`, encoding them on the first call.

    Images that cannot be decoded are excluded, and listed in `record.left_out`.
    """
    table = images.table
    if not run_store.latents_path.exists():
        decode_failures: dict[str, str] = {}
        with (
            write_file_atomically(run_store.latents_path) as temporary_path,
            progress.task("Encoding images", len(table)) as report_progress,
        ):
            shape = (len(table), *denoiser.encoded_shape)
            latents = np.lib.format.open_memmap(temporary_path, "w+", np.float16, shape)
            for completed_count, (row, latents_or_error) in enumerate(_encode_images(images, denoiser), 1):
                if isinstance(latents_or_error, str):
                    decode_failures[table["image_id"].iloc[row]] = latents_or_error
                else:
                    latents[row] = latents_or_error
                report_progress(completed_count)
            latents.flush()
            del latents
            _check_decode_failures(run_store, record, images, decode_failures, progress)
            record.left_out = decode_failures
            run_store.write_record(record)
    try:
        stored_latents = np.lib.format.open_memmap(run_store.latents_path, "r")
    except ValueError as error:
        raise UserError(f"{run_store.latents_path} is corrupt. Delete it, and run this again.") from error
    rows = np.flatnonzero(~table["image_id"].isin(record.left_out))
    return TrainingExamples([stored_latents[row] for row in rows], table["caption"].iloc[rows].tolist())


def _encode_images(images: TrainingImages, denoiser: Denoiser) -> Iterator[tuple[int, np.ndarray | str]]:
    for row, image_bytes in images.read_files():
        try:
            yield row, denoiser.encode_image(read_image(image_bytes, 2 * denoiser.resolution))
        except UnreadableImageError as error:
            yield row, str(error)


def _check_decode_failures(
    run_store: FinetuneRunStore,
    record: FinetuneRecord,
    images: TrainingImages,
    decode_failures: dict[str, str],
    progress: Progress,
) -> None:
    if run_store.has_started() and decode_failures.keys() != record.left_out.keys():
        raise UserError(f"Other images can be decoded now than when {run_store.path} began. Give -o a new directory.")
    if decode_failures:
        image_id, reason = next(iter(decode_failures.items()))
        example = f"{images.table.set_index('image_id')['path'][image_id]} ({reason})"
        if len(decode_failures) == len(images.table):
            raise UserError(f"No image can be decoded, such as {example}. Give others.")
        progress.say(f"Left out: {format_count(len(decode_failures), 'image')}, such as {example}.")
