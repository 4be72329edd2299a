"""Structural checks for files without a checksum. Each function raises the error that the file's reader would."""

import io
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from safetensors import safe_open

from interp.workspace.atomic_files import hash_values
from interp.workspace.errors import CorruptFileError
from interp.workspace.inventory import InventoryItem
from interp.workspace.manifest import Manifest
from interp.workspace.parquet import open_table
from interp.workspace.shards import Shard, validate_webp
from interp.workspace.store import Store


def require_consistency(condition: object) -> None:
    if not condition:
        raise ValueError("the file's contents are inconsistent")


def check_size(store: Store, manifest: Manifest, inventory_item: InventoryItem) -> None:
    """Check from its header or footer alone that the file of `inventory_item` is not truncated."""
    path = inventory_item.path
    if inventory_item.kind == "index":
        assert manifest.space
        store.get_shard(inventory_item.shard).read_index_vectors(
            manifest.shards[inventory_item.shard], manifest.space.dim
        )
    elif path.suffix == ".npy":
        array = np.lib.format.open_memmap(path, mode="r")
        require_consistency(array.offset + array.nbytes == path.stat().st_size)
    elif path.suffix == ".parquet":
        pq.read_metadata(path)
    elif path.suffix == ".safetensors":
        with safe_open(path, "numpy"):
            pass
    elif path.suffix == ".webp":
        with path.open("rb") as file:
            require_consistency(int.from_bytes(file.read(8)[4:], "little") + 8 == path.stat().st_size)
    elif inventory_item.kind == "description":
        _ = store.get_dictionary_store(inventory_item.dictionary).record


def check_contents(store: Store, manifest: Manifest, inventory_item: InventoryItem) -> None:
    """Parse the whole file of `inventory_item`, and check it against `manifest` and the other files of its shard."""
    shard, image_count = store.get_shard(inventory_item.shard), manifest.shards.get(inventory_item.shard)
    if inventory_item.kind == "rows":
        require_consistency(hash_values(open_table(inventory_item.path).read()["image_id"].to_pylist()) == shard.name)
    elif inventory_item.kind == "embeddings":
        assert manifest.space
        embeddings = shard.read_embeddings()
        require_consistency(embeddings.shape == (image_count, manifest.space.dim) and np.isfinite(embeddings).all())
        if manifest.space.library is None:
            require_consistency(hash_values(compute_vector_ids(embeddings)) == shard.name)
    elif inventory_item.kind == "codes":
        codes, errors = store.get_dictionary_store(inventory_item.dictionary).read_codes(shard.name)
        require_consistency(len(errors) == image_count and (codes.data > 0).all() and np.isfinite(codes.data).all())
    elif inventory_item.path.suffix == ".parquet":
        for batch in open_table(inventory_item.path).iter_batches():
            batch.validate(full=True)
    elif inventory_item.path.suffix == ".webp":
        from PIL import Image

        Image.open(io.BytesIO(inventory_item.path.read_bytes())).load()


def compute_vector_ids(embeddings: np.ndarray) -> list[str]:
    """Return the id of each row of precomputed `embeddings`, which is the hash of its float32 bytes."""
    from interp.corpus.directory_scan import compute_image_id

    return [compute_image_id(row.astype(np.float32).data) for row in embeddings]


def check_thumbnails(shard: Shard, *, validate_webps: bool) -> None:
    """Check the thumbnails' total length against the rows of `shard`, and with `validate_webps` every WebP."""
    lengths = open_table(shard.images.path).read(["thumbnail_length"])[0].to_pylist()
    thumbnail_bytes = np.load(shard.thumbnails_path, mmap_mode="r")
    require_consistency(len(thumbnail_bytes) == sum(lengths))
    if validate_webps:
        for end, length in zip(np.cumsum(lengths), lengths, strict=True):
            if length:
                validate_webp(thumbnail_bytes[end - length : end].tobytes())


def find_mismatched_copies(store: Store, manifest: Manifest, shard: Shard) -> list[Path]:
    """Compare the embeddings of `shard` with their copy in the FAISS index.

    Return no path if they match, the path of the corrupt file if that can be determined, and otherwise both paths.
    """
    from sae.metrics import compute_squared_errors

    embeddings = shard.read_embeddings()
    index_copy = shard.read_index_vectors(*embeddings.shape)
    # FAISS and NumPy may round a float32 to adjacent float16 values.
    tolerance = 0 if embeddings.dtype == np.float16 else np.spacing(np.abs(embeddings).astype(np.float16))
    with np.errstate(all="ignore"):
        mismatched_rows = np.flatnonzero(~(np.abs(index_copy.astype(np.float32) - embeddings) <= tolerance).all(axis=1))
        if not len(mismatched_rows):
            return []
        if manifest.space and manifest.space.library is None:  # These embeddings have matched their ids.
            return [shard.index_path]
        # Each image's reconstruction error was stored with its codes, and only the valid copy reproduces it.
        for dictionary_store in store.list_all_dictionary_stores():
            try:
                (codes, stored_errors), dictionary = (
                    dictionary_store.read_codes(shard.name),
                    dictionary_store.dictionary,
                )
            except CorruptFileError, ValueError:
                continue
            errors = [
                compute_squared_errors(dictionary, vectors[mismatched_rows], codes[mismatched_rows])
                for vectors in (embeddings, index_copy)
            ]
            matches = [np.allclose(error, stored_errors[mismatched_rows], rtol=2e-7, atol=0) for error in errors]
            if sum(matches) == 1:
                return [shard.index_path if matches[0] else shard.embeddings_path]
    return [shard.embeddings_path, shard.index_path]
