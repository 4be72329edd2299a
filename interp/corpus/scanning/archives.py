"""Listing the images in a zip or tar file, with their sidecar files and catalogs. Nothing is extracted to disk."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from tarfile import TarFile, TarInfo
from typing import Any, BinaryIO

import pandas as pd

from interp.corpus.columns import SCAN_COLUMNS
from interp.corpus.directory_scan import (
    MANAGED_DIRECTORY_MARKERS,
    UNSUPPORTED_IMAGE_SUFFIXES,
    append_copy_number,
    is_hidden,
    is_image,
    to_printable_name,
)
from interp.corpus.metadata.prompts import MAX_SIDECAR_BYTES, parse_sidecar
from interp.corpus.scanning.dataset_metadata import MAX_METADATA_COLUMNS, normalize_metadata
from interp.corpus.sources.container_readers import CORRUPTION_ERRORS, TAR_COMPRESSIONS, TarStream, read_zip_member
from interp.corpus.sources.locations import MAX_FILE_GB, TOO_LARGE_STATUS
from interp.tabular.typed_formats import format_cell
from sae.errors import LouvreError

ARCHIVE_SUFFIX_PATTERN = r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz|zst))$"
CATALOG_NAME_PATTERN = r"(catalog|metadata)\.(csv|tsv|jsonl|parquet|xlsx)$"
MAX_CATALOG_MB = 500
_MIN_ZIP_BOMB_MB, _MAX_COMPRESSION_RATIO = 100, 200
_MAX_HEADER_BYTES = 2**20
_TAR_BLOCK_BYTES = 512

ImageInspector = Callable[[bytes], tuple[str, str | None]]
"""Maps an image file's bytes to its id and its generation parameters."""


class ArchiveIndex:
    """Accumulates one row per relevant member of an archive. A non-empty `corruption` says why rows may be missing."""

    def __init__(self, container_format: str, *, read_sample_fields: bool = False) -> None:
        self.container_format = container_format
        self.corruption = ""
        self._read_sample_fields = read_sample_fields
        self._rows: dict[str, tuple[Any, ...]] = {}
        self._sidecar_prompts: dict[str, str] = {}
        self._fields: dict[str, dict[str, str]] = {}
        self._catalogs: dict[str, bytes] = {}
        self._managed_directories: list[str] = []
        self._duplicate_counts: Counter[str] = Counter()

    def add_member(
        self,
        name: str,
        member_info: tuple[int, int, int],
        read_data: Callable[[], bytes | str],
        skip_reason: str | None = None,
        inspect_image: ImageInspector | None = None,
    ) -> None:
        """Index the member `name`. `member_info` is its offset, its size and a stamp that changes with its contents.

        A member with a `skip_reason` is never read. An image is read only if `inspect_image` is given.
        """
        offset, size, modification_stamp = member_info
        path = normalize_member_name(name)
        if not path:
            return
        stem, dot, extension = path.rpartition(".")
        suffix = (dot + extension).lower()
        directory, _, file_name = path.rpartition("/")
        skip_reason = skip_reason or (TOO_LARGE_STATUS if size > MAX_FILE_GB * 10**9 else None)
        if is_image(file_name):
            member_bytes = read_data() if inspect_image and not skip_reason else None
            inspection = (
                inspect_image(member_bytes) if inspect_image and isinstance(member_bytes, bytes) else (None, None)
            )
            self._insert_row(path, (size, modification_stamp, skip_reason, *inspection, offset))
        elif file_name in MANAGED_DIRECTORY_MARKERS and directory:
            self._managed_directories.append(f"{directory}/")
        elif suffix == ".txt":
            member_bytes = b"" if skip_reason or size > MAX_SIDECAR_BYTES else read_data()
            self._sidecar_prompts[stem] = (
                parse_sidecar(member_bytes) if isinstance(member_bytes, bytes) else None
            ) or ""
        elif suffix in (".json", ".cls"):
            if self._read_sample_fields and not skip_reason and size <= MAX_SIDECAR_BYTES:
                self._fields.setdefault(stem, {}).update(_parse_sample_fields(suffix, read_data()))
        elif suffix in UNSUPPORTED_IMAGE_SUFFIXES:
            self._insert_row(path, (size, modification_stamp, f"unsupported format: {suffix}", None, None, offset))
        elif re.match(CATALOG_NAME_PATTERN, file_name.lower()):
            member_bytes = skip_reason or (
                f"larger than {MAX_CATALOG_MB} MB" if size > MAX_CATALOG_MB * 10**6 else read_data()
            )
            if isinstance(member_bytes, bytes):
                self._catalogs[path] = member_bytes
            self._rows[path] = (
                size,
                modification_stamp,
                member_bytes if isinstance(member_bytes, str) else None,
                None,
                None,
                offset,
            )
        elif re.search(ARCHIVE_SUFFIX_PATTERN, file_name.lower()):
            self._insert_row(
                path,
                (size, modification_stamp, "an archive inside an archive: unpack the outer one", None, None, offset),
            )

    def add_link(self, name: str, target: str) -> None:
        """Index the link `name` as a copy of the member `target`, or as skipped if there is no such member."""
        path = normalize_member_name(name)
        if is_image(path):
            unresolved_link_row = (0, 0, "a link inside an archive", None, None, 0)
            self._insert_row(path, self._rows.get(normalize_member_name(target), unresolved_link_row))

    def _insert_row(self, path: str, row: tuple[Any, ...]) -> None:
        unique_path = path
        while unique_path in self._rows:  # Archives can repeat a name, for example after concatenation.
            self._duplicate_counts[path] += 1
            unique_path = append_copy_number(path, self._duplicate_counts[path] + 1)
        self._rows[unique_path] = row

    def to_table(self) -> pd.DataFrame:
        """Return `SCAN_COLUMNS`, member offsets, catalog bytes in `at_catalog`, and the metadata from sidecar files."""
        paths = [path for path in self._rows if not path.startswith(tuple(self._managed_directories))]
        dtypes = SCAN_COLUMNS | {"at_offset": "Int64"}
        rows = pd.DataFrame([(path, *self._rows[path]) for path in paths], columns=list(dtypes), dtype=object)
        rows = rows.astype(dtypes).assign(at_packing=self.container_format)
        if self._catalogs:
            rows["at_catalog"] = pd.Series(map(self._catalogs.get, paths), dtype=object)
        if self._fields:
            key_counts = Counter(key for fields in self._fields.values() for key in fields)
            keys = [key for key, _ in key_counts.most_common(MAX_METADATA_COLUMNS)]
            fields = pd.DataFrame(
                [_find_sidecar(path, self._fields) or {} for path in paths], columns=keys, dtype="str"
            )
            rows = rows.join(normalize_metadata(fields))
        if self._sidecar_prompts:
            captions = pd.Series([_find_sidecar(path, self._sidecar_prompts) for path in paths], dtype="str")
            rows["caption"] = captions.fillna(rows["caption"]) if "caption" in rows else captions
        return rows


def normalize_member_name(name: str) -> str:
    """Return the member path `name` without empty, "." and ".." components, or "" if the file is hidden."""
    path_components = [component for component in name.split("/") if component not in ("", ".", "..")]
    return "" if any(map(is_hidden, path_components)) else to_printable_name("/".join(path_components))


def _find_sidecar(path: str, sidecars: dict[str, Any]) -> Any:
    """Return the entry of `sidecars` for `path`. For `a.b.png`, the keys tried are `a.b.png`, `a.b` and `a`."""
    directory, separator, name = path.rpartition("/")
    stems = (path, path.rpartition(".")[0], directory + separator + name.partition(".")[0])
    return next((sidecars[stem] for stem in stems if stem in sidecars), None)


def _parse_sample_fields(suffix: str, member_bytes: bytes | str) -> dict[str, str]:
    """Return the scalar fields of a WebDataset `.json` or `.cls` member as strings, or none if it is invalid."""
    with suppress(ValueError, AttributeError, RecursionError):
        fields = {"label": int(member_bytes)} if suffix == ".cls" else json.loads(member_bytes)
        scalar_fields = {
            key: format_cell(field_value)
            for key, field_value in fields.items()
            if not isinstance(field_value, list | dict)
        }
        "".join(
            [*scalar_fields, *scalar_fields.values()]
        ).encode()  # Raises on a lone surrogate, which cannot be stored.
        return {key: text for key, text in scalar_fields.items() if text or key == "error_message"}
    return {}


def scan_zip(file: BinaryIO) -> ArchiveIndex:
    """Index the zip archive `file` from its central directory, without reading the images."""
    archive_index = ArchiveIndex("zip")
    try:
        archive = zipfile.ZipFile(file)
    except CORRUPTION_ERRORS:
        archive_index.corruption = "it is empty, cut short or not a zip file"
        return archive_index
    for member in archive.infolist():
        if not member.is_dir():
            member_info = (member.header_offset, member.file_size, member.CRC)
            archive_index.add_member(
                _decode_zip_name(member),
                member_info,
                partial(read_zip_member, archive, member),
                _get_zip_skip_reason(member),
            )
    return archive_index


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & 0x800 and not name.isascii():
        with suppress(UnicodeError):  # macOS and Info-ZIP write UTF-8 without setting the flag.
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _get_zip_skip_reason(member: zipfile.ZipInfo) -> str | None:
    if member.flag_bits & 1:
        return "locked with a password"
    # Python inflates the other methods without a bound on memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "not packed with Deflate: zip it again"
    if member.external_attr >> 28 == 0o12:
        return "a link inside an archive"
    if member.file_size > max(_MIN_ZIP_BOMB_MB * 10**6, _MAX_COMPRESSION_RATIO * member.compress_size):
        return f"unpacks to over {_MAX_COMPRESSION_RATIO} times its size"
    return None


class _CheckedTarStream(TarStream):
    """The stream that `tarfile` reads headers from.

    `tarfile` treats a truncated header as the end of the archive, and trusts the declared length of a long name. So
    this class records the last block read, and bounds each read.
    """

    last_block = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise ValueError(f"invalid tar header size: {size}")
        self.last_block = super().read(size)
        return self.last_block

    def read_member(self, member: TarInfo) -> bytes:
        self.seek(member.offset_data)
        if len(member_bytes := super().read(member.size)) < member.size:
            raise EOFError
        return member_bytes


def scan_tar(
    file: BinaryIO, stamp: int, inspect_image: ImageInspector, *, is_remote: bool, read_sample_fields: bool
) -> ArchiveIndex:
    """Index the tar archive `file` in one pass.

    If it is compressed or `is_remote`, the pass must read every image anyway, so `inspect_image` is applied to each.
    """
    first_block = file.read(_TAR_BLOCK_BYTES)
    file.seek(0)
    matching_formats = (name for name, (magic, _) in TAR_COMPRESSIONS.items() if first_block.startswith(magic))
    archive_index = ArchiveIndex(
        "tar" if first_block[257:262] == b"ustar" else next(matching_formats, "tar"),
        read_sample_fields=read_sample_fields,
    )
    stream = _CheckedTarStream(file, archive_index.container_format)
    try:
        archive = TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
        while member := archive.next():
            # TarFile would otherwise keep every header in memory.
            archive.members.clear()  # type: ignore[attr-defined]
            if member.islnk() or member.issym():
                archive_index.add_link(member.name, member.linkname if member.islnk() else "")
            elif member.size < 0:
                raise ValueError(f"negative tar member size: {member.size}")
            elif member.isreg():
                archive_index.add_member(
                    member.name,
                    (member.offset_data, member.size, stamp),
                    partial(stream.read_member, member),
                    "a sparse file" if member.issparse() else None,
                    inspect_image if is_remote or not stream.is_seekable else None,
                )
        if stream.last_block != bytes(_TAR_BLOCK_BYTES):
            raise EOFError
    except LouvreError:
        raise
    except CORRUPTION_ERRORS:
        archive_index.corruption = (
            "it is cut short" if stream.tell() > _TAR_BLOCK_BYTES else "it is empty, cut short or not a tar file"
        )
    return archive_index
