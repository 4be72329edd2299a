"""Loading a source's catalog, and matching its `path` column to the source's image files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import pandas as pd

from interp.corpus.catalog import CATALOG_COLUMNS, find_catalog, read_catalog
from interp.corpus.columns import RESERVED_COLUMNS, is_in, join_uris
from interp.corpus.directory_scan import strip_image_suffix
from interp.corpus.scanning.containers import CONTAINER_SUFFIX_PATTERN
from interp.corpus.sources.uris import get_parent_uri, is_url, read_uri_bytes
from sae.errors import UserError

_MAX_FOREIGN_ROOTS = 8
_MAX_SAMPLED_PATHS = 5_000


class LoadedCatalog(NamedTuple):
    """The `rows` of a catalog, and the `uri` that they were read from."""

    uri: str
    rows: pd.DataFrame


def create_empty_catalog() -> pd.DataFrame:
    """Return a table with the catalog columns and no rows."""
    return pd.DataFrame(columns=list(CATALOG_COLUMNS), dtype="str")


def _build_catalog(uri: str, rows: pd.DataFrame) -> LoadedCatalog:
    """Wrap `rows`, prefixing reserved column names with `catalog_`."""
    return LoadedCatalog(uri, rows.rename(columns={column: f"catalog_{column}" for column in RESERVED_COLUMNS}))


def load_catalog(uri: str) -> LoadedCatalog:
    """Load the catalog at `uri`, a local path or a URL."""
    name = uri.rpartition("/")[2]
    try:
        if not is_url(uri) and not Path(uri).is_file():
            raise FileNotFoundError(uri)
        files = {name: read_uri_bytes(uri)} if is_url(uri) else None
    except FileNotFoundError:
        raise UserError(f"The catalog {uri} does not exist. Check the path after --catalog.") from None
    rows = (
        _read_temporary_copy(get_parent_uri(uri), files, lambda directory: directory / name)
        if files
        else read_catalog(Path(uri))
    )
    assert rows is not None
    return _build_catalog(uri, rows)


def discover_catalog(root: str, nested_files: Mapping[str, bytes | Path]) -> LoadedCatalog | None:
    """Return the catalog in the local directory `root`, or else the union of the catalogs in `nested_files`.

    `nested_files` maps paths in subdirectories, in archives or under a URL to their bytes or local files. Each such
    catalog describes its own directory. Return None if there is no catalog.
    """
    if not is_url(root) and Path(root).is_dir() and (catalog_path := find_catalog(Path(root))):
        return load_catalog(catalog_path.as_posix())
    files_by_directory: defaultdict[str, dict[str, bytes | Path]] = defaultdict(dict)
    for path, file_bytes in nested_files.items():
        directory, separator, name = path.rpartition("/")
        files_by_directory[directory + separator][name] = file_bytes
    tables: dict[str, pd.DataFrame] = {}
    for directory in sorted(files_by_directory):
        if not directory.startswith(tuple(tables)):
            rows = _read_directory_catalog(f"{root}/{directory}".rstrip("/"), files_by_directory[directory])
            if rows is not None:
                tables[directory] = rows.assign(path=join_uris(directory[:-1], rows.path)) if directory else rows
    if not tables:
        return None
    return _build_catalog(f"{root}/{min(tables)}catalog", pd.concat(tables.values(), ignore_index=True).astype("str"))


def _read_directory_catalog(display_uri: str, files: Mapping[str, bytes | Path]) -> pd.DataFrame | None:
    if local_files := [file for file in files.values() if isinstance(file, Path)]:
        return read_catalog(path) if (path := find_catalog(local_files[0].parent)) else None
    return _read_temporary_copy(
        display_uri,
        {name: file_bytes for name, file_bytes in files.items() if isinstance(file_bytes, bytes)},
        find_catalog,
    )


def _read_temporary_copy(
    display_uri: str, files: Mapping[str, bytes], select_catalog: Callable[[Path], Path | None]
) -> pd.DataFrame | None:
    """Write `files` to a temporary directory, because the readers need paths, and read the catalog among them.

    Error messages name `display_uri` instead of the temporary directory.
    """
    with TemporaryDirectory() as directory:
        for name, file_bytes in files.items():
            (Path(directory) / name).write_bytes(file_bytes)
        try:
            return read_catalog(path) if (path := select_catalog(Path(directory))) else None
        except UserError as error:
            raise UserError(str(error).replace(directory, display_uri)) from error


def merge_by_path(rows: pd.DataFrame, files: pd.DataFrame, how: Literal["outer", "right"]) -> pd.DataFrame:
    """Merge on `path`. In columns that both tables have, `rows` takes precedence and `files` fills its nulls."""
    if rows.empty and how == "outer":  # A merge would copy every column twice.
        files = files.sort_values("path", ignore_index=True)
        null_column = pd.Series(index=files.index, dtype="str")
        return pd.DataFrame(dict.fromkeys(rows, null_column) | dict(files.items()), copy=False)
    records = rows.merge(files, on="path", how=how, suffixes=("", "\0"))
    for column in [column for column in records if column.endswith("\0")]:
        records[column[:-1]] = records[column[:-1]].fillna(records.pop(column))
    return records


def match_paths(catalog: LoadedCatalog, files: pd.DataFrame, root: str, *, in_containers: bool) -> pd.Series:
    """Return the paths of `catalog` in the spelling of `files.path`. Paths that match no image are unchanged.

    With `in_containers`, a path may omit leading components such as the archive. Raise `UserError` if no path matches.
    """
    catalog_paths = catalog.rows.path
    relative_paths = catalog_paths.str.removeprefix(f"{root}/")
    resolved_paths = catalog_paths.mask(
        ~is_in(catalog_paths, files.path) & is_in(relative_paths, files.path), relative_paths
    )
    if is_in(resolved_paths, files.path).all():
        return resolved_paths
    source_paths = set(files.path.tolist())
    resolved_paths = strip_foreign_roots(
        resolved_paths, source_paths, re.sub(CONTAINER_SUFFIX_PATTERN, "", root.rpartition("/")[2])
    )
    unmatched_paths = resolved_paths[~is_in(resolved_paths, files.path)]
    resolved_paths[unmatched_paths.index] = unmatched_paths.map(
        _build_path_resolver(source_paths, root, get_parent_uri(catalog.uri))
    ).astype("str")
    unmatched_files = files[~is_in(files.path, resolved_paths)]
    if in_containers:
        resolved_paths = _match_by_suffix(resolved_paths, files.path, unmatched_files)
        unmatched_files = unmatched_files[~is_in(unmatched_files.path, resolved_paths)]
    resolved_paths = _match_ignoring_extension(resolved_paths, files.path, unmatched_files.path)
    if len(resolved_paths) and source_paths and not is_in(resolved_paths, files.path).any():
        raise UserError(
            f"No path in {catalog.uri} names an image in {root} (the first is {catalog_paths.iloc[0]!r}). "
            f"Write the paths relative to that directory, such as {files.path.iloc[0]!r}."
        )
    return resolved_paths


def _fold_path(path: str) -> str:
    """Return a case-insensitive key for `path`. Like the catalog reader, trim it and convert backslashes to slashes."""
    return path.strip().replace("\\", "/").casefold()


def _build_path_resolver(source_paths: set[str], root: str, catalog_directory: str) -> Callable[[str], str]:
    """Return a function that maps a catalog path to one of `source_paths`, or returns it unchanged.

    The path may differ in case, and may be absolute or relative to `root` or to `catalog_directory`.
    """
    folded_counts = Counter(map(_fold_path, source_paths))
    paths_by_folded = {_fold_path(path): path for path in source_paths if folded_counts[_fold_path(path)] == 1}
    bases = [] if is_url(root) else [base for base in dict.fromkeys([root, catalog_directory]) if not is_url(base)]

    @cache
    def get_relative_directory(base: str, directory: str) -> Path:
        return Path(os.path.relpath(os.path.realpath(Path(base) / directory), root))

    def generate_candidates(path: str) -> Iterator[str]:
        yield path
        directory, separator, name = path.rpartition("/")
        yield from ((get_relative_directory(base, directory + separator) / name).as_posix() for base in bases)

    def resolve_path(path: str) -> str:
        matches = (
            candidate if candidate in source_paths else paths_by_folded.get(_fold_path(candidate))
            for candidate in generate_candidates(path)
        )
        return next(filter(None, matches), path)

    return resolve_path


def _replace_unique_matches(
    paths: pd.Series, path_keys: pd.Series, file_keys: pd.Series, file_paths: pd.Series
) -> pd.Series:
    """Replace each of `paths` whose key in `path_keys` equals a key in `file_keys` by that entry of `file_paths`.

    Keys that are not unique on both sides are ignored.
    """
    file_keys = file_keys.dropna().drop_duplicates(keep=False)
    matches = (
        path_keys.drop_duplicates(keep=False)
        .map(dict(zip(file_keys, file_paths[file_keys.index], strict=True)))
        .dropna()
    )
    return paths.map(dict(zip(paths[matches.index], matches, strict=True))).astype("str").fillna(paths)


def _match_by_suffix(paths: pd.Series, source_paths: pd.Series, unmatched_files: pd.DataFrame) -> pd.Series:
    """Match `paths` to `unmatched_files` by file name or by trailing path components.

    A catalog may omit the shard that contains an image, and the top-level directory of an archive.
    """
    suffixes = unmatched_files.path
    key_columns = [unmatched_files.file_name] if "file_name" in unmatched_files else []
    while len(suffixes := suffixes[suffixes.str.contains("/")].str.replace("^[^/]*/", "", n=1, regex=True)):
        key_columns.append(suffixes)
    for file_keys in key_columns:
        unmatched_paths = paths[~is_in(paths, source_paths)].drop_duplicates()
        paths = _replace_unique_matches(
            paths,
            unmatched_paths,
            file_keys[~is_in(unmatched_files.path[file_keys.index], paths)],
            unmatched_files.path,
        )
    return paths


def _match_ignoring_extension(paths: pd.Series, source_paths: pd.Series, unmatched_files: pd.Series) -> pd.Series:
    """Match `paths` to `unmatched_files` by stem: a catalog written in advance may list a.png where a.webp arrived."""
    unmatched_paths = paths[~is_in(paths, source_paths)].drop_duplicates()
    return (
        _replace_unique_matches(
            paths, strip_image_suffix(unmatched_paths), strip_image_suffix(unmatched_files), unmatched_files
        )
        if len(unmatched_paths)
        else paths
    )


def strip_foreign_roots(catalog_paths: pd.Series, source_paths: Collection[str], source_name: str) -> pd.Series:
    """Strip the former source root from absolute `catalog_paths`, such as `C:/Users/me/art/monet/a.jpg`.

    Such paths come from another machine, or from before a move. A root that ends in `source_name` is tried first, then
    the root that matches most of `source_paths`. If two roots map to the same file, both are left unchanged:
    `sdxl/1.png` and `flux/1.png` are different images.
    """
    unmatched_paths = catalog_paths[_is_foreign(catalog_paths) & ~is_in(catalog_paths, source_paths)].str.lower()
    if unmatched_paths.empty:
        return catalog_paths
    catalog_paths = catalog_paths.copy()
    file_paths = {path.lower() for path in source_paths}
    source_suffix = f"/{source_name.lower()}/"
    unclaimed_paths = file_paths - set(catalog_paths.str.lower())
    for _ in range(_MAX_FOREIGN_ROOTS):
        sampled_paths = unmatched_paths.iloc[:: len(unmatched_paths) // _MAX_SAMPLED_PATHS + 1]
        root_counts = Counter(
            path[: separator_match.end()]
            for path in sampled_paths
            for separator_match in re.finditer("/", path)
            if path[separator_match.end() :] in unclaimed_paths
        )
        roots = sorted(root_counts, key=lambda root: (-root_counts[root], len(root)))
        if not roots:
            break
        root, *other_roots = [root for root in roots if root.endswith(source_suffix)] or roots
        conflicting_roots = [
            other_root
            for other_root in other_roots
            if not other_root.startswith(root) and not root.startswith(other_root)
        ]
        relative_paths = _strip_root(root, unmatched_paths)
        claimed_paths = file_paths.intersection(relative_paths)
        if claimed_paths <= unclaimed_paths and all(
            claimed_paths.isdisjoint(_strip_root(conflicting_root, unmatched_paths))
            for conflicting_root in conflicting_roots[:_MAX_FOREIGN_ROOTS]
        ):
            catalog_paths[relative_paths.index] = (
                catalog_paths[relative_paths.index].str.split("/", n=root.count("/")).str[-1]
            )
        unmatched_paths, unclaimed_paths = unmatched_paths.drop(relative_paths.index), unclaimed_paths - claimed_paths
    return catalog_paths


def _strip_root(root: str, paths: pd.Series) -> pd.Series:
    return paths[paths.str.startswith(root)].str.removeprefix(root)


def _is_foreign(paths: pd.Series) -> pd.Series:
    """Return a mask of the `paths` that are Windows or UNC paths, or whose absolute directory does not exist."""
    directories = paths[paths.str.match("/[^/]")].str.replace("/[^/]*$", "", regex=True)
    missing_directories = [directory for directory in directories.unique() if not os.path.isdir(directory)]  # noqa: PTH112
    return paths.str.match("[A-Za-z]:/|//") | directories.isin(missing_directories).reindex(
        paths.index, fill_value=False
    )
