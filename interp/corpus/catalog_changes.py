"""Detecting, by checksum and without parsing, that a source's catalog has changed since the source was added."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from interp.corpus.sources.uris import get_file_base_uri, get_source_uri, is_source_available, is_url
from interp.workspace.atomic_files import hash_values
from interp.workspace.checksums import compute_checksum
from interp.workspace.manifest import Manifest, Source
from interp.workspace.store import Store

_CATALOG_NAME_PREFIXES = ("catalog.", "metadata.")


def compute_catalog_stamp(store: Store, source_name: str, source: Source) -> str:
    """Hash the explicit catalog of `source`, or else the catalogs in its root directory.

    Return an empty string if the location is remote or unreadable.
    """
    uri = get_source_uri(store, source.catalog or source_name)
    if is_url(uri):
        return ""
    try:
        if source.catalog or source.form == "list":
            files = [Path(uri)]
        else:
            file_names = os.listdir(uri) if source.form == "folder" else []  # noqa: PTH208
            files = [
                Path(uri, source_name)
                for source_name in sorted(file_names)
                if source_name.lower().startswith(_CATALOG_NAME_PREFIXES)
            ]
        return hash_values([compute_checksum(file) for file in files if file.is_file()])
    except OSError:
        return ""


def compute_catalog_checksums(base_uri: str, names: Iterable[str]) -> dict[str, str]:
    """Return a hash of each readable local file in `names`, which are relative to `base_uri`."""
    checksums = {}
    for name in [] if is_url(base_uri) else names:
        with suppress(OSError):
            if (path := Path(base_uri, name)).is_file():
                checksums[name] = hash_values(compute_checksum(path))
    return checksums


def _has_edited_catalog(store: Store, name: str, source: Source) -> bool:
    base_uri = get_file_base_uri(get_source_uri(store, name), source)
    if not compute_catalog_checksums(base_uri, source.catalog_checksums).items() <= source.catalog_checksums.items():
        return True
    unchanged_stamps = (source.catalog_stamp, "", hash_values([]))
    return bool(source.catalog_stamp) and compute_catalog_stamp(store, name, source) not in unchanged_stamps


def find_sources_with_edited_catalogs(store: Store, manifest: Manifest) -> list[str]:
    """Return the names of the sources in `manifest` whose catalog has changed.

    A missing catalog does not count as an edit, because it may only be offline.
    """
    return [
        name
        for name, source in manifest.sources.items()
        if _has_edited_catalog(store, name, source) and is_source_available(store, name)
    ]
