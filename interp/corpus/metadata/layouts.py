"""Inferring artist and movement from the directory and file names of WikiArt and ArtBench.

See docs/reference/catalog.md.
"""

import re
import unicodedata
from contextlib import suppress
from pathlib import Path

import pandas as pd

from interp.corpus.catalog import fill_missing_values
from interp.tabular.tables import open_table

DUPLICATE_WORK_STATUS = "a second copy of a work that another style's folder holds"
ARTBENCH_TABLE_NAME = "ArtBench-10.csv"

_STYLE_NAMES = (
    "Abstract Expressionism, Action Painting, Analytical Cubism, Art Nouveau, Baroque, Color Field Painting, "
    "Contemporary Realism, Cubism, Early Renaissance, Expressionism, Fauvism, High Renaissance, Impressionism, "
    "Mannerism Late Renaissance, Minimalism, Naive Art Primitivism, New Realism, Northern Renaissance, Pointillism, "
    "Pop Art, Post-Impressionism, Realism, Renaissance, Rococo, Romanticism, Surrealism, Symbolism, Synthetic Cubism, "
    "Ukiyo-e"
)
_MOVEMENTS = {re.sub("[ -]", "_", style.lower()): style for style in _STYLE_NAMES.split(", ")}
_MOVEMENTS["art_nouveau_modern"] = "Art Nouveau"
_DATASET_NAME_PATTERN = (
    r"(?i)(^|/|--)(wiki[ _-]?art|artbench(-10)?(-imagefolder)?(-split)?)"
    r"(\.(zip|tar|tgz|tar\.\w+))?(@[^/]*|/snapshots/\w+)?(/data(/[^/]*\.parquet)?)?$"
)
"""Matches the data sets' published names, but not derived names such as `wikiart-sdxl`."""
_NAME_PARTICLES = {"da", "de", "del", "della", "den", "der", "di", "du", "la", "le", "the", "van", "von", "y"}
_STYLE_DIRECTORY_PATTERN = r"^(?P<collection>.*?)(?:/(?P<split>train|test|val|validation))?/(?P<style>[^/]*)$"
_ARTIST_TITLE_PATTERN = r"^(?P<group>[^_A-Z0-9 ][^_A-Z ]*)_(?P<title>.+)\.[^.]+$"
_TYPICAL_FILE_NAME_PATTERN = r"[^_A-Z0-9 ]+-[^_A-Z0-9 ]+_[^A-Z ]*[a-z][^A-Z ]*\.jpe?g"
"""`first-last_some-title.jpg`. Cameras and generators use digits and capitals."""


def is_known_art_dataset(uri: str) -> bool:
    """Return whether `uri` is named WikiArt or ArtBench. No weaker evidence marks images as artworks."""
    return bool(re.search(_DATASET_NAME_PATTERN, uri))


def fill_from_layout(records: pd.DataFrame, root: str, *, kind: str | None, group: bool) -> pd.DataFrame:
    """Fill null cells of those `records` under `root` that follow either layout.

    `kind` is the source's kind. If `group` is true, artists become groups.
    """
    if kind not in (None, "artwork"):
        return records
    paths = records["path"][records["kind"].isna() | records["kind"].eq("artwork")]
    directories = paths.str.replace(r"[^/]*$", "", n=1, regex=True)
    unique_directories = directories.drop_duplicates()
    directory_table = (
        (f"{root}/" + unique_directories)
        .str.removesuffix("/")
        .str.extract(_STYLE_DIRECTORY_PATTERN)
        .set_axis(unique_directories)
    )
    directory_table["movement"] = _map_styles_to_movements(directory_table["style"])
    directory_table = directory_table[
        directory_table["collection"].isin(directory_table["collection"][directory_table["movement"].notna()])
    ]
    if directory_table.empty:
        return records
    layout_directories = directories[directories.isin(directory_table.index)]
    files = directory_table.loc[layout_directories].set_axis(layout_directories.index)
    files["name"] = paths[layout_directories.index].str.replace(r"^.*/", "", regex=True)
    files["kind"] = records["kind"].fillna(kind) if kind else records["kind"]
    artworks = pd.concat(
        _parse_collection(str(collection), collection_files)
        for collection, collection_files in files.groupby("collection")
    )
    if artworks.empty:
        return records
    inferred_values = artworks.drop(columns=["collection", "style", "name"])
    if kind:
        inferred_values = inferred_values.drop(columns="kind")
    if not group:
        inferred_values = inferred_values.drop(columns="group")
    records = fill_missing_values(records, inferred_values)
    return _mark_duplicate_works(records, artworks[artworks["group"].notna() & artworks["kind"].notna()])


def _map_styles_to_movements(styles: pd.Series) -> pd.Series:
    return styles.str.lower().str.replace("[ -]", "_", regex=True).map(_MOVEMENTS).astype("str")


def _parse_collection(collection: str, files: pd.DataFrame) -> pd.DataFrame:
    """Return the `files` under the directory `collection` that follow the layout, with the values parsed from their
    names.
    """
    has_typical_name, has_known_movement = (
        files["name"].str.fullmatch(_TYPICAL_FILE_NAME_PATTERN),
        files["movement"].notna(),
    )
    artbench_rows = _read_artbench_rows(Path(collection), files)
    dataset_name_match = re.search("(?i)(wiki[ _-]?art|artbench)[^/]*$", collection)
    files = files.assign(kind="artwork") if is_known_art_dataset(collection) else files
    # Minimalism/living-room_sofa.jpg matches too, but its sibling directories are seldom art movements.
    has_several_styles = (
        files["style"][has_known_movement & has_typical_name].nunique() > 1
        and has_known_movement[has_typical_name].mean() >= 0.5
    )
    matches_layout = has_typical_name[has_known_movement].mean() >= 0.5 and (
        has_several_styles or files["kind"].notna().all()
    )
    if not (matches_layout or len(artbench_rows) or dataset_name_match):
        return files.iloc[:0]
    # Larger copies of WikiArt have more styles.
    files = files[has_known_movement | has_typical_name.groupby(files["style"]).transform("mean").ge(0.5)]
    files = files.assign(movement=files["movement"].fillna(files["style"].str.replace("_", " ")))
    artworks = (
        artbench_rows.combine_first(files.join(files["name"].str.extract(_ARTIST_TITLE_PATTERN)))
        .loc[files.index]
        .astype("str")
    )
    for column, format_slug in (
        ("group", _format_artist_name),
        ("title", lambda slug: _repair_mojibake(slug).replace("-", " ")),
    ):
        artworks[column] = (
            artworks[column].map({slug: format_slug(slug) for slug in artworks[column].dropna().unique()}).astype("str")
        )
    return artworks


def _read_artbench_rows(collection: Path, files: pd.DataFrame) -> pd.DataFrame:
    """Return the rows for `files` from ArtBench's table, if it is in `collection` or up to two levels above."""
    candidate_paths = [
        directory / ARTBENCH_TABLE_NAME
        for directory in (collection, *collection.parents[:2])
        if directory.is_absolute()
    ]
    if not (path := next(filter(Path.is_file, candidate_paths), None)):
        return pd.DataFrame(index=files.index[:0])
    with open_table("ArtBench's table", path, ("name", "artist", "label")) as table:
        rows = table.reindex(columns=["name", "label", "artist", "split", "url", "is_public_domain"]).astype("str")
    rows["movement"] = _map_styles_to_movements(rows.pop("label"))
    rows = rows.rename(columns={"artist": "group"}).drop_duplicates(["name", "movement"])
    return files[["name", "movement"]].join(rows.set_index(["name", "movement"]), on=["name", "movement"], how="inner")


def _format_artist_name(slug: str) -> str:
    slug = _repair_mojibake(slug)
    if not slug.islower():
        return slug
    first_word, *other_words = slug.replace("-", " ").split() or [slug]
    return " ".join([first_word.title(), *(word if word in _NAME_PARTICLES else word.title() for word in other_words)])


def _repair_mojibake(slug: str) -> str:
    """Repair the encoding of `slug`.

    WikiArt's UTF-8 was decoded as Windows-1252 and lower-cased, and unzipping may decode the result as code page 437.
    """
    if slug.isascii():
        return slug
    with suppress(UnicodeError):
        slug = unicodedata.normalize("NFC", slug.encode("cp437").decode())

    def decode_pair(match: re.Match[str]) -> str:
        for encoding in ("latin-1", "cp1252"):
            with suppress(UnicodeError):
                return (match[0][0].upper() + match[0][1]).encode(encoding).decode().lower()
        return match[0]

    return re.sub(r"[ÂÃÄÅâãäå][^\0-\x7f]", decode_pair, slug)


def _mark_duplicate_works(records: pd.DataFrame, artworks: pd.DataFrame) -> pd.DataFrame:
    """Skip `artworks` that repeat a file name with a different size, which would count twice in a profile.

    Identical copies already share one image id.
    """
    copies = artworks[["collection", "name"]].join(records[["bytes", "status"]])
    copies = copies[copies["bytes"].gt(0).fillna(False) & copies["status"].fillna("ok").eq("ok")]
    copies = copies.sort_values("status", kind="stable")  # Keep the copy that is already embedded.
    first_copy_size = copies.groupby(["collection", "name"])["bytes"].transform("first")
    duplicate_indices = copies.index[copies["bytes"].ne(first_copy_size)]
    return records.assign(status=records["status"].mask(records.index.isin(duplicate_indices), DUPLICATE_WORK_STATUS))
