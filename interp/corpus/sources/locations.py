"""The `Location` of an image's bytes, and reading many locations efficiently."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote_to_bytes

import pandas as pd

from interp.corpus.sources.container_readers import CORRUPTION_ERRORS, ContainerReader, create_container_reader
from interp.corpus.sources.uris import SEQUENTIAL_READ_BYTES, is_url, open_uri, read_uri_bytes

MAX_FILE_GB = 2
TOO_LARGE_STATUS = f"larger than {MAX_FILE_GB} GB"
UNREADABLE_STATUS = "cannot be read"
_MAX_CONCURRENT_DOWNLOADS = 16
_SPARSE_READ_BYTES = 2**16


class Location(NamedTuple):
    """The address of an image's bytes: a standalone file, an archive member or a Parquet cell."""

    file: str
    """An absolute path or a URL: of the image, or of the archive or Parquet file that holds it."""
    packing: str = ""
    """Empty for a standalone file; else "zip", "parquet", "tar", or a compressed tar such as "tar.gz"."""
    column: str = ""
    offset: int = 0
    """The byte offset of a zip member's header or of a tar member's data, or a Parquet row index."""
    size: int = 0


def to_locations(location_table: pd.DataFrame) -> list[Location]:
    """Convert `location_table`, the compact form of many locations, to objects. Its `file` column is escaped."""
    columns = [location_table[name].tolist() for name in Location._fields if name in location_table]
    return [Location(unescape_path(str(file)), *other_fields) for file, *other_fields in zip(*columns, strict=True)]


def escape_path(name: str) -> str:
    """Percent-escape "%" and undecodable bytes in `name`: a file name need not be valid Unicode, but a cell must be."""
    return re.sub("[%\udc80-\udcff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def unescape_path(name: str) -> str:
    """Invert `escape_path`."""
    return os.fsdecode(unquote_to_bytes(name)) if "%" in name else name


class _OpenContainer(NamedTuple):
    key: tuple[object, ...]
    file: BinaryIO
    reader: ContainerReader


_cached_containers: list[_OpenContainer] = []
"""The container that the last call read. Without it, each shard would decompress a tar file from its start."""


def read_locations(locations: Sequence[Location]) -> Iterator[tuple[int, bytes | str]]:
    """Yield the index of each of `locations` with its bytes, or with a string that gives the failure reason.

    Files are read in the given order, and the members of one container in storage order. Raise `SourceUnavailableError`
    if a server fails.
    """
    first_index_by_file: dict[str, int] = {}
    sort_keys = [
        (first_index_by_file.setdefault(location.file, index), location.offset) if location.packing else (index, 0)
        for index, location in enumerate(locations)
    ]
    sorted_indices = sorted(range(len(locations)), key=sort_keys.__getitem__)
    for container_key, index_group in groupby(
        sorted_indices, lambda index: locations[index].packing and locations[index][:3]
    ):
        indices = list(index_group)
        group_locations = [locations[index] for index in indices]
        yield from zip(
            indices, _read_members(group_locations) if container_key else _read_files(group_locations), strict=True
        )


def close_cached_container() -> None:
    """Close the container that `read_locations` has left open."""
    while container := _pop_cached_container():
        container.file.close()


def format_read_error(error: Exception) -> str:
    """Return the status of a file whose read raised `error`."""
    if isinstance(error, FileNotFoundError):
        return f"{UNREADABLE_STATUS}: No such file or directory"
    return f"{UNREADABLE_STATUS}: {getattr(error, 'strerror', None) or ' '.join(str(error).split())}"


def read_file(location: Location) -> bytes | str:
    """Return the bytes of the standalone file at `location`, or a string that gives the failure reason."""
    try:
        size = location.size if is_url(location.file) else Path(location.file).stat().st_size
        return TOO_LARGE_STATUS if size > MAX_FILE_GB * 10**9 else read_uri_bytes(location.file)
    except OSError as error:
        return format_read_error(error)


def _read_files(locations: list[Location]) -> Iterator[bytes | str]:
    if not any(is_url(location.file) for location in locations):
        yield from map(read_file, locations)
        return
    with ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS) as pool:
        for batch in batched(locations, 2 * _MAX_CONCURRENT_DOWNLOADS, strict=False):
            yield from pool.map(read_file, batch)


def _read_members(locations: list[Location]) -> Iterator[bytes | str]:
    read_count, container = 0, None
    try:
        container = _open_or_reuse_container(locations)
        for location in locations:
            member_bytes = container.reader.read_member(location.offset, location.size)
            read_count += 1
            yield member_bytes
        close_cached_container()
        _cached_containers.append(container)
        container = None
    except CORRUPTION_ERRORS as error:
        yield from [format_read_error(error)] * (len(locations) - read_count)
    finally:
        if container:
            container.file.close()


def _pop_cached_container() -> _OpenContainer | None:
    try:
        return _cached_containers.pop()  # Atomic, so that no two threads share a reader.
    except IndexError:
        return None


def _open_or_reuse_container(locations: list[Location]) -> _OpenContainer:
    """Return the cached container if it can serve `locations`, which share one file, or else open that file."""
    location = locations[0]
    file_stat = None if is_url(location.file) else Path(location.file).stat()
    key = (*location[:3], os.getpid(), file_stat and (file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns))
    if container := _pop_cached_container():
        if container.key == key and container.reader.can_seek_to(location.offset):
            return container
        container.file.close()
    # A large buffer helps only if much of the byte range is requested. Parquet requests its own ranges.
    is_sparse = (
        4 * sum(member.size for member in locations) < locations[-1].offset - location.offset or len(locations) == 1
    )
    use_small_buffer = location.packing == "parquet" or (is_sparse and location.packing in ("zip", "tar"))
    file = open_uri(location.file, _SPARSE_READ_BYTES if use_small_buffer else SEQUENTIAL_READ_BYTES)
    try:
        return _OpenContainer(key, file, create_container_reader(file, location.packing, location.column))
    except BaseException:
        file.close()
        raise
