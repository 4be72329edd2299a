"""Distinguishing the files that were deleted from a source from those that are only unreachable."""

import os
from functools import cache
from pathlib import Path

import pandas as pd

from interp.corpus.columns import build_location_table, is_in
from interp.corpus.sources.locations import UNREADABLE_STATUS, unescape_path
from interp.corpus.sources.uris import is_url


def find_mount_points(base_uri: str, files: pd.DataFrame) -> list[str]:
    """Return the mount points of the local file systems that hold `files`, which are relative to `base_uri`."""

    @cache
    def find_mount_point(directory: Path) -> Path:
        is_boundary = directory == directory.parent or os.path.ismount(directory)
        return directory if is_boundary else find_mount_point(directory.parent)

    directories = map(unescape_path, _get_directories(base_uri, files).unique())
    return sorted({str(find_mount_point(Path(name).resolve())) for name in directories if not is_url(name)})


def detect_deleted_files(
    base_uri: str, missing_files: pd.DataFrame, listed_files: pd.DataFrame, mount_points: list[str] | None
) -> pd.Series:
    """Return a mask of the `missing_files` that were deleted. The others may be on an unavailable drive or server.

    `listed_files` are the source's current files, and `mount_points` its stored `Source.mount_points`.
    """
    is_failure = listed_files.status.notna() & listed_files.status.ne("ok") & listed_files.image_id.isna()
    if is_failure.all() or not all(map(_is_mounted, mount_points or [])):
        return pd.Series(False, missing_files.index)
    failures = listed_files[is_failure]
    unreadable_paths = failures.path[failures.status.str.startswith(UNREADABLE_STATUS)]
    failed_containers = failures.at_file[failures.at_offset.isna()]
    listed_directories = set(_get_directories(base_uri, listed_files[~is_failure]).unique())

    @cache
    def is_reachable(directory: str) -> bool:
        if directory in listed_directories:
            return True
        # fsspec omits a remote directory whose listing failed, so its absence proves nothing.
        return not is_url(directory) and _is_local_path_reachable(
            Path(unescape_path(directory)), allow_empty=mount_points is not None
        )

    return (
        _get_directories(base_uri, missing_files).map(is_reachable).astype(bool)
        & ~is_in(missing_files.path, unreadable_paths)
        & ~is_in(missing_files.at_file, failed_containers)
    )


def _is_mounted(mount_point: str) -> bool:
    """Return whether `mount_point` is mounted and not empty. A bind mount of an unplugged drive is empty."""
    try:
        return os.path.ismount(mount_point) and any(Path(mount_point).iterdir())
    except OSError:
        return False


def _get_directories(base_uri: str, files: pd.DataFrame) -> pd.Series:
    """Return the escaped absolute directory of each of `files`, or of the container that holds it."""
    return build_location_table(base_uri, files).file.str.replace(r"[^/]*$", "", n=1, regex=True)


def _is_local_path_reachable(directory: Path, *, allow_empty: bool) -> bool:
    """Return whether the nearest existing ancestor of `directory` is readable, and no link below it is dangling.

    Without `allow_empty`, an empty ancestor counts as the mount point of an unavailable drive.
    """
    for ancestor in (directory, *directory.parents):
        try:
            return any(ancestor.iterdir()) or allow_empty
        except FileNotFoundError, NotADirectoryError:
            if ancestor.is_symlink():
                return False
        except OSError:
            return False
    return False
