"""Counting what the removal of a source would delete."""

from pathlib import Path

from interp.corpus.records import iter_live_shards
from interp.corpus.sources.uris import resolve_source_name
from interp.workspace.errors import CorruptFileError
from interp.workspace.manifest import Manifest
from interp.workspace.store import Store


def resolve_stored_source_name(store: Store, path: str) -> str:
    """Return the name of the source at `path`, which need not be a source of `store`."""
    # Try the stored name first, because the path may have become a symlink that resolves to another name.
    is_stored_name = Path(path).is_absolute() and path in store.read_manifest().sources
    return path if is_stored_name else resolve_source_name(store, path)


def count_exclusive_embeddings(store: Store, path: str) -> int:
    """Return the number of embedded images that only the source at `path` references, or 0 if it is not a source."""
    name = resolve_stored_source_name(store, path)
    manifest = store.read_manifest()
    if name not in manifest.sources:
        return 0
    try:
        # `n_images` is updated only when an `add` completes, so it is just the fallback.
        image_count = _count_referenced_images(store, manifest)
    except CorruptFileError:  # A source with a corrupt record table must remain removable.
        image_count = manifest.n_images
    other_sources = {other_name: source for other_name, source in manifest.sources.items() if other_name != name}
    return max(0, image_count - _count_referenced_images(store, manifest.model_copy(update={"sources": other_sources})))


def _count_referenced_images(store: Store, manifest: Manifest) -> int:
    return sum(len(image_ids) for _, image_ids, _ in iter_live_shards(store, manifest))
