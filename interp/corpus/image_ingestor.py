"""Reading a source's new images: hashing each one, and embedding those that the workspace lacks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from interp.corpus.columns import build_location_table, is_in, sort_by_storage_order
from interp.corpus.embedding import embed_files
from interp.corpus.scanning.containers import Container, scan_container
from interp.corpus.scanning.scan import inspect_image
from interp.corpus.sources.container_readers import CORRUPTION_ERRORS
from interp.corpus.sources.locations import (
    Location,
    close_cached_container,
    escape_path,
    read_file,
    read_locations,
    to_locations,
)
from interp.corpus.sources.uris import SourceUnavailableError
from interp.progress import Progress
from interp.runtime.context import Context
from sae.errors import LouvreError

MAX_SPOOL_BYTES = 2**30
"""The size at which the temporary file of downloaded images is embedded and deleted."""
_READ_BATCH_SIZE = 1024
_INSPECTION_COLUMNS = ["image_id", "at_generation", "status"]

_InspectionRow = tuple[str | None, str | None, str | None]


class ImageIngestor:
    """Hashes and embeds images, except those in `embedded_ids`. `failures` maps each failed image id to the reason."""

    def __init__(self, context: Context, embedded_ids: set[str]) -> None:
        self._context, self._embedded_ids = context, embedded_ids
        self.failures: dict[str, str] = {}
        self._spool_path: Path | None = None
        self._spooled_ranges: dict[str, tuple[int, int]] = {}
        self._spool_size = 0

    def scan_remote_archives(self, containers: Sequence[Container], scans: list[pd.DataFrame]) -> None:
        """Download each tar file in `containers` once, both to list its members and to embed them.

        Each result is appended to `scans`, so the caller keeps it after an interruption.
        """
        with self._spool_downloads(len(containers), "Downloading and embedding archives") as report_progress:
            for completed_count, container in enumerate(containers, 1):
                scans.append(scan_container(container, self._inspect_and_spool_image))
                report_progress(completed_count)

    def identify_images(self, base_uri: str, records: pd.DataFrame) -> None:
        """Set `image_id`, `at_generation` and `status` of new and changed `records`, in place, even if interrupted."""
        unidentified_records = records[records.image_id.isna() & records.status.isna()].drop_duplicates("path")
        location_table = sort_by_storage_order(build_location_table(base_uri, unidentified_records))
        is_remote = location_table.file.str.contains("://")
        batch_results = [pd.DataFrame(columns=_INSPECTION_COLUMNS, dtype="str")]
        try:
            with (
                self._context.progress.task("Reading", int((~is_remote).sum())) as report_progress,
                ThreadPoolExecutor(4) as pool,
            ):
                for completed_count, batch in _split_into_batches(location_table[~is_remote]):
                    batch_results.append(self._inspect_batch(batch, None if batch.packing.ne("").any() else pool))
                    report_progress(completed_count)
            if is_remote.any():
                with self._spool_downloads(int(is_remote.sum()), "Downloading and embedding") as report_progress:
                    for completed_count, batch in _split_into_batches(location_table[is_remote]):
                        batch_results.append(self._inspect_batch(batch, None))
                        report_progress(completed_count)
        finally:
            inspection_table = pd.concat(batch_results)
            inspection_table = (
                inspection_table.set_axis(unidentified_records.path[inspection_table.index])
                .reindex(records.path)
                .set_axis(records.index)
            )
            for column in _INSPECTION_COLUMNS:
                records[column] = records[column].fillna(inspection_table[column])

    def embed_new_images(self, base_uri: str, records: pd.DataFrame) -> None:
        """Embed the images of `records` that are not embedded yet. Their file names are relative to `base_uri`."""
        pending_records = records[~is_in(records.image_id, self._embedded_ids)].drop_duplicates("image_id")
        if len(pending_records):
            self.failures |= embed_files(
                self._context, sort_by_storage_order(build_location_table(base_uri, pending_records))
            )

    def _inspect_batch(self, batch: pd.DataFrame, pool: ThreadPoolExecutor | None) -> pd.DataFrame:
        def inspect_bytes(image_bytes: bytes | str) -> _InspectionRow:
            return (
                (None, None, image_bytes)
                if isinstance(image_bytes, str)
                else (*self._inspect_and_spool_image(image_bytes), None)
            )

        def inspect_files(batch_locations: Sequence[Location]) -> list[_InspectionRow]:
            return [inspect_bytes(read_file(location)) for location in batch_locations]

        batch_locations = to_locations(batch)
        if pool:
            chunks = batched(batch_locations, 16, strict=False)
            rows = [row for chunk_rows in pool.map(inspect_files, chunks) for row in chunk_rows]
        else:
            rows_by_index = {
                index: inspect_bytes(image_bytes) for index, image_bytes in read_locations(batch_locations)
            }
            rows = [rows_by_index[index] for index in range(len(batch_locations))]
        return pd.DataFrame(rows, index=batch.index, columns=_INSPECTION_COLUMNS, dtype="str")

    def _inspect_and_spool_image(self, image_bytes: bytes) -> tuple[str, str | None]:
        """Return the id and generation parameters of `image_bytes`. Append a new image to the spool, if one is open."""
        image_id, generation = inspect_image(image_bytes)
        if self._spool_path and image_id not in self._embedded_ids and image_id not in self._spooled_ranges:
            try:
                with self._spool_path.open("ab") as file:
                    file.write(image_bytes)
                self._spooled_ranges[image_id] = (self._spool_size, len(image_bytes))
                self._spool_size += len(image_bytes)
                if self._spool_size >= MAX_SPOOL_BYTES:
                    self._flush_spool()
            except LouvreError:
                raise
            except CORRUPTION_ERRORS as error:  # The archive reader would report it as corruption.
                raise LouvreError(
                    f"Could not embed a download from {self._spool_path} ({error}). Check TMPDIR."
                ) from error
        return image_id, generation

    @contextmanager
    def _spool_downloads(self, total: int, task_name: str) -> Iterator[Callable[[int], None]]:
        """Spool new images to a temporary file within the block, so that embedding does not download them again."""
        with (
            TemporaryDirectory(prefix="louvre-") as directory,
            self._context.progress.task(task_name, total) as report_progress,
        ):
            # Remote Ray workers cannot read this machine's temporary files, so they download the images again.
            self._spool_path = Path(directory) / "images" if self._context.settings.ray in (None, "local") else None
            try:
                yield report_progress
                self._flush_spool()
            except SourceUnavailableError:
                self._flush_spool()
                raise
            finally:
                self._spool_path = None

    def _flush_spool(self) -> None:
        if not self._spool_path or not self._spooled_ranges:
            return
        location_table = pd.DataFrame(self._spooled_ranges.values(), columns=["offset", "size"])
        location_table = location_table.assign(
            image_id=list(self._spooled_ranges), file=escape_path(str(self._spool_path)), packing="tar", column=""
        )
        silent_context = copy(self._context)
        silent_context.progress = Progress()  # The download already has a progress bar.
        self.failures |= embed_files(silent_context, location_table)
        self._embedded_ids.update(self._spooled_ranges)
        close_cached_container()
        self._spool_path.unlink()
        self._spooled_ranges, self._spool_size = {}, 0


def _split_into_batches(location_table: pd.DataFrame) -> Iterator[tuple[int, pd.DataFrame]]:
    """Yield the cumulative row count and each batch of `location_table`."""
    for start in range(0, len(location_table), _READ_BATCH_SIZE):
        yield min(start + _READ_BATCH_SIZE, len(location_table)), location_table.iloc[start : start + _READ_BATCH_SIZE]
