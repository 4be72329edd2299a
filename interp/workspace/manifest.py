"""The schema of `louvre.json`, which lists a workspace's contents. A shard is committed once it is listed there."""

from typing import Literal

from pydantic import BaseModel

from interp.settings import Settings
from interp.workspace.atomic_files import hash_values
from sae.space import Space

FORMAT_VERSION = 3

SourceForm = Literal["folder", "file", "pattern", "list"]
"""A "pattern" has a `*` in its last component. A "list" is a catalog that references images stored elsewhere."""


class ImageColumnOptions(BaseModel):
    """The options that one image column of a source was added with."""

    kind: str | None = None
    group: str | None = None
    group_column: str | None = None


class Source(BaseModel):
    """A location of images or embeddings, with the options that it was added with."""

    kind: str | None = None
    group: str | None = None
    group_level: int | None = None
    group_column: str | None = None
    image_column: str | None = None
    image_columns: dict[str, ImageColumnOptions] = {}
    """Every image column, including `image_column`, if several have been added."""
    catalog: str | None = None
    space: str | None = None
    match_names: bool = False
    """Whether generated images take their file's name as their prompt id."""
    form: SourceForm = "folder"
    packed: bool = False
    """Whether its images are the members of its archives and Parquet files, rather than standalone files."""
    catalogued: bool = False
    catalog_stamp: str = ""
    """A hash of its catalog's file as it was last read."""
    catalog_checksums: dict[str, str] = {}
    """A hash of each catalog that `catalog_stamp` does not cover, by its path relative to the source's directory."""
    mount_points: list[str] | None = None
    """The mount points of its local files. None if they have not been recorded."""
    complete: bool = False
    """False from the start of an `add` to its end."""
    records: str = ""
    """A hash of its records."""
    n_records: int = 0
    skipped: dict[str, int] = {}
    """Number of records by the reason that they were skipped."""
    n_padded: int = 0
    """Number of images with padding bars."""

    @property
    def has_grouping_option(self) -> bool:
        return bool(self.group or self.group_column or self.group_level is not None)


class Manifest(BaseModel):
    """The committed state of a workspace. Unknown keys in a stored manifest are ignored."""

    format_version: int = FORMAT_VERSION
    settings: Settings
    """The preset as it was resolved when the workspace was created."""
    synthetic: bool = False
    space: Space | None = None
    sources: dict[str, Source] = {}
    shards: dict[str, int] = {}
    """Number of images by shard name."""
    n_images: int = 0
    """Number of embedded images that a record references."""
    dictionary: str | None = None
    """The id of the active dictionary."""

    @property
    def content_hash(self) -> str:
        """A hash that changes whenever the shards or the records do."""
        return hash_values(list(self.shards), {name: source.records for name, source in self.sources.items()})
