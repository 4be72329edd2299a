"""Shards: immutable blocks of images, each with embeddings, a metadata table, packed thumbnails and a FAISS index."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from interp.workspace.atomic_files import write_file_atomically
from interp.workspace.errors import ignore_corruption_markers, mark_file_corrupt, translate_read_errors
from interp.workspace.parquet import TableFile, open_table

if TYPE_CHECKING:
    import pandas as pd


class Shard:
    """The files of the shard `name` in `directory`."""

    def __init__(self, directory: Path, name: str) -> None:
        self.name = name
        self.images = TableFile(directory / f"{name}.parquet")
        self.embeddings_path = directory / f"{name}.npy"
        self.index_path = directory / f"{name}.faiss"
        self.thumbnails_path = directory / f"{name}.thumbnails.npy"

    def read_image_ids(self) -> pd.Series:
        return self.images.read(["image_id"]).image_id

    def read_image_id_array(self) -> pa.ChunkedArray:
        """Return the image ids as Arrow strings. For a small shard, this is ten times faster than `read_image_ids`."""
        with translate_read_errors(self.images.path), open_table(self.images.path) as parquet_file:
            return parquet_file.read(["image_id"], use_threads=False)["image_id"].cast(pa.large_string())

    @property
    def files(self) -> dict[str, Path]:
        return {
            "rows": self.images.path,
            "embeddings": self.embeddings_path,
            "thumbnails": self.thumbnails_path,
            "index": self.index_path,
        }

    def read_embeddings(self) -> np.ndarray:
        """Return the embeddings as a read-only memory map."""
        with translate_read_errors(self.embeddings_path):
            return np.load(self.embeddings_path, mmap_mode="r")

    def read_index_vectors(self, image_count: int, dimension: int) -> np.ndarray:
        """Return the FAISS index's float16 copy of the embeddings, [`image_count`, `dimension`], without importing
        FAISS.

        The vectors are the last bytes of the file, and are preceded by their length.
        """
        byte_count = 2 * image_count * dimension
        with translate_read_errors(self.index_path):
            index_bytes = np.memmap(self.index_path, np.uint8, "r")
            if (
                len(index_bytes) < byte_count + 8
                or int.from_bytes(index_bytes[-byte_count - 8 : -byte_count], "little") != byte_count
            ):
                raise ValueError(f"the index does not contain {image_count} vectors of dimension {dimension}")
        return index_bytes[-byte_count:].view(np.float16).reshape(image_count, dimension)

    def read_thumbnail(self, start: int, length: int) -> bytes:
        """Return the WebP file of `length` bytes at offset `start` of the packed thumbnails."""
        # Ignore the corruption marker: the other thumbnails in a corrupt file are still usable.
        with (
            ignore_corruption_markers(),
            translate_read_errors(self.thumbnails_path),
            self.thumbnails_path.open("rb") as file,
        ):
            file.seek(self._thumbnails_offset + start)
            return validate_webp(file.read(length))

    @cached_property
    def _thumbnails_offset(self) -> int:
        """The offset of the array data. It is cached because parsing the header costs ten times a thumbnail read."""
        return np.load(self.thumbnails_path, mmap_mode="r").offset

    def write(self, images: pd.DataFrame, embeddings: np.ndarray, thumbnails: Sequence[bytes]) -> None:
        self.write_embeddings(embeddings)
        self.write_images(images, thumbnails)

    def write_embeddings(self, embeddings: np.ndarray) -> None:
        _write_array(self.embeddings_path, embeddings)

    def write_images(self, images: pd.DataFrame, thumbnails: Sequence[bytes]) -> None:
        """Write the packed `thumbnails`, and the table `images` with each thumbnail's offset and length."""
        lengths = np.array([len(thumbnail) for thumbnail in thumbnails], dtype=np.int64)
        _write_array(self.thumbnails_path, np.frombuffer(b"".join(thumbnails), np.uint8))
        self.images.write(images.assign(thumbnail_start=lengths.cumsum() - lengths, thumbnail_length=lengths))

    def replace_thumbnails(self, replacements: Mapping[str, bytes]) -> None:
        """Rewrite the thumbnails with `replacements`, by image id. An empty value erases a thumbnail."""
        images = self.images.read()
        with translate_read_errors(self.thumbnails_path):
            packed_bytes = np.load(self.thumbnails_path)
        ranges = zip(images.image_id, images.thumbnail_start, images.thumbnail_length, strict=True)
        thumbnails = [
            replacements.get(image_id, packed_bytes[start : start + length].tobytes())
            for image_id, start, length in ranges
        ]
        mark_file_corrupt(self.images.path)  # A crash between the two writes would leave invalid offsets.
        self.write_images(images, thumbnails)

    def delete(self) -> None:
        for path in self.files.values():
            path.unlink(missing_ok=True)


def validate_webp(webp_bytes: bytes) -> bytes:
    """Return `webp_bytes` if it has a WebP header and the declared length. Raise `ValueError` otherwise."""
    if webp_bytes[:4] + webp_bytes[8:12] != b"RIFFWEBP" or int.from_bytes(webp_bytes[4:8], "little") + 8 != len(
        webp_bytes
    ):
        raise ValueError("not a complete WebP file")
    return webp_bytes


def _write_array(path: Path, array: np.ndarray) -> None:
    """Write `array` as an .npy file. `np.save` uses buffered C I/O, which does not report a full disk."""
    array = np.ascontiguousarray(array)
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)
