"""Confounds between groups other than style: failed images, and the size, aspect ratio and format of their files."""

import io

import pandas as pd
from PIL import Image

from interp.corpus.records import NOT_EMBEDDED_STATUS
from interp.corpus.sources.locations import UNREADABLE_STATUS
from interp.runtime.context import Context
from sae.imaging.padding import is_blank

BLANK = "blank"
PLACEHOLDER = "the same picture for several prompts"
COPIED = "the same file as another generator's"
_MIN_PLACEHOLDER_PROMPTS = 3
_MAX_BLANK_THUMBNAIL_BYTES = 1000  # a uniform WebP is under 500 bytes, so few thumbnails need decoding
_MIN_FORMAT_FRACTION_GAP = 0.1
_GROUP_COLUMNS = ["kind", "group"]


def read_image_metadata(context: Context, records: pd.DataFrame) -> pd.DataFrame:
    """Return the shards' metadata for the images of `records`, with `shard` and `row`, indexed by image id."""
    store, requested_ids, frames = context.store, pd.Index(records["image_id"].dropna().unique()), []
    for name in store.read_manifest().shards:
        shard_images = store.get_shard(name).images.read().reset_index(names="row")
        frames.append(shard_images[requested_ids.get_indexer(shard_images["image_id"]) >= 0].assign(shard=name))
    images = pd.concat(frames) if frames else pd.DataFrame(columns=["image_id", "thumbnail_length"])
    # Precomputed embeddings have no size or format.
    images = images.reindex(columns=images.columns.union(["width", "height", "format"])).astype({"format": "str"})
    return images.drop_duplicates("image_id").set_index("image_id")


def find_failed_images(context: Context, records: pd.DataFrame) -> pd.Series:
    """Return the failure reason of each image of `records` that an audit must exclude, indexed by image id."""
    unusable_records = records[~records["status"].isin(["ok", NOT_EMBEDDED_STATUS])].dropna(subset="image_id")
    images = read_image_metadata(context, records)
    blank_ids = [
        image.Index
        for image in images[images["thumbnail_length"].between(1, _MAX_BLANK_THUMBNAIL_BYTES)].itertuples()
        if is_blank(_read_thumbnail(context, image.shard, image.thumbnail_start, image.thumbnail_length))
    ]
    reasons = dict.fromkeys(find_placeholder_ids(records), PLACEHOLDER) | dict.fromkeys(blank_ids, BLANK)
    reasons |= dict(zip(unusable_records["image_id"], unusable_records["status"], strict=True))
    return pd.Series(reasons.values(), pd.Index(reasons, dtype="str", name="image_id"), "str", "reason")


def _read_thumbnail(context: Context, shard: str, start: int, length: int) -> Image.Image:
    return Image.open(io.BytesIO(context.store.get_shard(shard).read_thumbnail(start, length)))


def find_placeholder_ids(records: pd.DataFrame) -> list[str]:
    """Return the ids of generated images that are the same file for several prompts, such as a "blocked" notice."""
    rows = records[records["kind"].eq("generated") & records["image_id"].notna()]
    rows = rows[rows["image_id"].duplicated(keep=False)]
    rows = rows.assign(prompt_key=rows["prompt"].fillna(rows["prompt_id"]))
    prompt_counts = rows.groupby(["image_id", "group", "prompt_set"], dropna=False)["prompt_key"].nunique()
    return prompt_counts[prompt_counts >= _MIN_PLACEHOLDER_PROMPTS].index.get_level_values("image_id").tolist()


def get_exclusion_reasons(records: pd.DataFrame, failure_reasons: pd.Series) -> pd.Series:
    """Return the reason for each excluded record: an image in `failure_reasons`, a missing file, or a copy.

    A file under two generators is kept for the smaller. Counted twice, it would make a third generator an outlier.
    """
    reason = (
        records["image_id"]
        .map(failure_reasons)
        .astype("str")
        .fillna(records["status"].mask(records["status"].eq("ok")))
    )
    rows = records.loc[reason.isna() & records["kind"].eq("generated"), ["image_id", "group"]]
    rows = rows.assign(n=rows.groupby("group")["group"].transform("size"))[rows["image_id"].duplicated(keep=False)]
    owners = rows.sort_values(["n", "group"]).drop_duplicates("image_id").set_index("image_id")["group"]
    reason[rows.index[rows["group"].ne(rows["image_id"].map(owners))]] = COPIED
    return reason.dropna()


def build_failure_table(records: pd.DataFrame, failure_reasons: pd.Series) -> pd.DataFrame:
    """Return the number of excluded `records` per group and reason."""
    # Error details differ per image, and may contain a URL that a report must not disclose.
    cause_pattern = rf"(?s)^(damaged|{UNREADABLE_STATUS}|not generated: error):.*"
    reason = get_exclusion_reasons(records, failure_reasons).str.replace(cause_pattern, r"\1", regex=True)
    return (
        records[_GROUP_COLUMNS]
        .join(reason.rename("reason"))
        .groupby([*_GROUP_COLUMNS, "reason"])
        .size()
        .reset_index(name="n")
    )


def build_format_table(context: Context, records: pd.DataFrame) -> pd.DataFrame:
    """Return a row per group of `records`, with its median width, height and aspect ratio, and its formats.

    `cropped` is the mean fraction of an image outside its central square.
    """
    images = read_image_metadata(context, records)[["width", "height", "format"]].dropna()
    rows = records[[*_GROUP_COLUMNS, "image_id"]].drop_duplicates().join(images, on="image_id", how="inner")
    width, height = rows["width"].astype(float), rows["height"].astype(float)
    rows = rows.assign(
        aspect=width / height,
        cropped=1 - (width / height).where(width < height, height / width),
        size=width + 1j * height,
    )
    table = rows.groupby(_GROUP_COLUMNS).agg(
        n_images=("image_id", "size"),
        width=("width", "median"),
        height=("height", "median"),
        sizes=("size", "nunique"),
        aspect=("aspect", "median"),
        cropped=("cropped", "mean"),
    )
    fractions = rows.groupby(_GROUP_COLUMNS)["format"].value_counts(normalize=True).reset_index(name="share")
    fractions["text"] = fractions["format"] + fractions["share"].map(" {:.0%}".format).astype("str")
    formats = fractions.groupby(_GROUP_COLUMNS).agg(format=("format", "first"), formats=("text", ", ".join))
    return table.join(formats).reset_index()


def has_mixed_formats(table: pd.DataFrame) -> bool:
    """Return whether a format's fraction differs by 0.1 or more between two rows of `build_format_table`'s `table`."""
    fractions = pd.DataFrame(
        [dict(format_entry.split() for format_entry in text.split(", ")) for text in table["formats"]]
    )
    fractions = fractions.fillna("0%").map(lambda percentage: int(percentage.rstrip("%")))
    return bool((fractions.max() - fractions.min() >= 100 * _MIN_FORMAT_FRACTION_GAP).any())
