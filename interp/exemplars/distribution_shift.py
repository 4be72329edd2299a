"""Detecting images outside a dictionary's training distribution."""

from interp.text import format_count
from interp.workspace.dictionaries import DictionaryStore

# In-distribution images stay under 1.4; paintings under a dictionary of photographs reach 1.6.
POOR_FIT_RATIO = 1.5
# The median of fewer images is too noisy.
MIN_SHARD_IMAGES = 8


def get_poor_fit_warning(dictionary_store: DictionaryStore) -> str | None:
    """Return a warning if a shard added after training exceeds `POOR_FIT_RATIO` times the held-out error, else None."""
    expected_error = dictionary_store.record.metrics.get("median_error")
    if not expected_error or not dictionary_store.fit.exists():
        return None
    training_shards = set(dictionary_store.record.shards)
    poor_shards = [
        (row["n_images"], row["median_error"] / expected_error)
        for row in dictionary_store.fit.read_rows()
        if row["shard"] not in training_shards
        and row["n_images"] >= MIN_SHARD_IMAGES
        and row["median_error"] > POOR_FIT_RATIO * expected_error
    ]
    if not poor_shards:
        return None
    image_count = sum(shard_size for shard_size, _ in poor_shards)
    ratio = sum(shard_size * ratio for shard_size, ratio in poor_shards) / image_count
    return (
        f"The dictionary fits {format_count(image_count, 'image')} added after its training poorly: {ratio:.1f} times "
        "the error of its held-out images. `louvre train` makes one that covers them."
    )
