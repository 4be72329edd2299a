"""Readers for the images in an open archive or Parquet file. They are fastest when offsets increase."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from compression import zstd
from itertools import accumulate
from typing import Any, BinaryIO, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

NO_IMAGE_STATUS = "no image in this row"
_FORMAT_ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException)
CORRUPTION_ERRORS: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, NotImplementedError, *_FORMAT_ERRORS)
TAR_COMPRESSIONS: dict[str, tuple[bytes, Callable[[BinaryIO], Any]]] = {
    "tar.gz": (b"\x1f\x8b", gzip.open),
    "tar.bz2": (b"BZh", bz2.open),
    "tar.xz": (b"\xfd7zXZ", lzma.open),
    "tar.zst": (b"\x28\xb5\x2f\xfd", zstd.open),
}
"""The magic number and the decompressing opener of each container format."""
_PARQUET_BATCH_SIZE = 32
_SKIP_CHUNK_BYTES = 2**20


class ContainerReader(Protocol):
    """Reads container members by offset. `read` returns the member's bytes, or a string with the failure reason."""

    def can_seek_to(self, offset: int) -> bool: ...

    def read_member(self, offset: int, size: int) -> bytes | str: ...


def create_container_reader(file: BinaryIO, container_format: str, column: str) -> ContainerReader:
    """Return the reader for `file` in `container_format`. `column` is the image column of a Parquet file."""
    if container_format == "zip":
        return _ZipReader(file)
    if container_format == "parquet":
        return _ParquetReader(file, column)
    return _TarReader(file, container_format)


class TarStream:
    """The decompressed bytes of a tar file. A compressed stream can only seek forward."""

    def __init__(self, file: BinaryIO, container_format: str) -> None:
        self.is_seekable = container_format not in TAR_COMPRESSIONS
        self._stream = file if self.is_seekable else TAR_COMPRESSIONS[container_format][1](file)
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if self.is_seekable:
            self._position = self._stream.seek(position)
        while self._position < position and TarStream.read(self, min(_SKIP_CHUNK_BYTES, position - self._position)):
            pass

    def read(self, size: int) -> bytes:
        chunk = self._stream.read(size)
        self._position += len(chunk)
        return chunk


class _TarReader:
    def __init__(self, file: BinaryIO, container_format: str) -> None:
        self._stream = TarStream(file, container_format)
        self._last_offset = -1
        self._last_data = b""

    def can_seek_to(self, offset: int) -> bool:
        return self._stream.is_seekable or offset >= self._stream.tell() or offset == self._last_offset

    def read_member(self, offset: int, size: int) -> bytes:
        if offset != self._last_offset:  # A hard link has its target's offset.
            self._stream.seek(offset)
            self._last_data = self._stream.read(size)
            self._last_offset = offset
        if len(self._last_data) < size:
            raise EOFError("the archive is cut short")
        return self._last_data


class _ZipReader:
    def __init__(self, file: BinaryIO) -> None:
        self._archive = zipfile.ZipFile(file)
        self._members = {member.header_offset: member for member in self._archive.infolist()}

    def can_seek_to(self, offset: int) -> bool:
        return True

    def read_member(self, offset: int, size: int) -> bytes | str:
        member = self._members.get(offset)
        if member is None or member.file_size != size or member.flag_bits & 1:
            return "cannot be read: the archive has changed"
        return read_zip_member(self._archive, member)


def read_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes | str:
    """Return the contents of `member`, or a string with the reason if it is corrupt."""
    try:
        with archive.open(member) as file:
            return file.read(member.file_size + 1)  # Bounded, in case the header understates the size.
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        return f"damaged: {error}"


class _ParquetReader:
    """Reads only the requested row groups of a Parquet file, in small batches."""

    def __init__(self, file: BinaryIO, column: str) -> None:
        self._parquet_file = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        self._column = column
        row_counts = (
            self._parquet_file.metadata.row_group(row_group_index).num_rows
            for row_group_index in range(self._parquet_file.num_row_groups)
        )
        self._row_group_starts = (
            [0, *accumulate(row_counts)] if column in self._parquet_file.schema_arrow.names else [0]
        )
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._row_group_index, self._batch_start, self._cells = -1, 0, pa.nulls(0)

    def can_seek_to(self, offset: int) -> bool:
        return True

    def read_member(self, offset: int, size: int) -> bytes | str:
        if offset >= self._row_group_starts[-1]:
            return "cannot be read: the file has changed"
        row_group_index = bisect_right(self._row_group_starts, offset) - 1
        if row_group_index != self._row_group_index or offset < self._batch_start:
            self._batches = self._parquet_file.iter_batches(
                _PARQUET_BATCH_SIZE, [row_group_index], [self._column], use_threads=False
            )
            self._row_group_index, self._batch_start, self._cells = (
                row_group_index,
                self._row_group_starts[row_group_index],
                pa.nulls(0),
            )
        while offset >= self._batch_start + len(self._cells):
            try:
                batch = next(self._batches, None)
            except CORRUPTION_ERRORS:  # The other row groups may be intact.
                batch, self._batches = None, iter(())
            if batch is None:
                return "damaged: its row group cannot be decoded"
            self._batch_start, self._cells = self._batch_start + len(self._cells), batch.column(0)
        cell = self._cells[offset - self._batch_start].as_py()
        image_bytes = cell.get("bytes") if isinstance(cell, dict) else cell
        return image_bytes if isinstance(image_bytes, bytes) else NO_IMAGE_STATUS
