"""Warning about sources whose images have padding bars, which a dictionary would learn as a style."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from interp.workspace.shards import Shard

PADDING_COLUMN = "padding"
_MIN_PADDED_FRACTION, _MIN_PADDED_COUNT = 0.05, 3


def count_padded_images(shards: Iterable[Shard], image_ids: Iterable[str]) -> int:
    """Count the `image_ids` in `shards` that have padding bars.

    Shards of formats 1 and 2, and shards of precomputed embeddings, lack the column and count as unpadded.
    """
    padded_ids: set[str] = set()
    for shard in shards:
        table = shard.images
        if PADDING_COLUMN in table.read_column_names():
            rows = table.read(["image_id", PADDING_COLUMN])
            padded_ids.update(rows.image_id[rows[PADDING_COLUMN] != ""])
    return len(padded_ids.intersection(image_ids)) if padded_ids else 0


def format_padding_warning(source_name: str, padded_count: int, image_count: int) -> str | None:
    """Return the warning, or None if `padded_count` is so low that the bars may be part of the images."""
    if padded_count < max(_MIN_PADDED_COUNT, _MIN_PADDED_FRACTION * image_count):
        return None
    return (
        f"{padded_count:,} of the {image_count:,} images in {source_name} have white or black padding bars, "
        "which concepts will take for a style. Use unpadded copies (with img2dataset, --resize_mode keep_ratio)."
    )
