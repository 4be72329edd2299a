"""Deriving groups from directories, for images that have no explicit group."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath

import pandas as pd

from interp.corpus.scanning.containers import CONTAINER_SUFFIX_PATTERN, SHARD_NAME_PATTERN
from interp.corpus.sources.uris import get_parent_uri, join_uri
from interp.workspace.manifest import Source
from interp.workspace.paths import slugify_name
from sae.errors import UserError

_MAX_LISTED_MATCHES = 6


def get_parent_directories(root: str, paths: pd.Series) -> pd.Series:
    """Return the parent directory of each of `paths`, which are relative to `root`, prefixed with `root`."""
    return (f"{root}/" + paths).str.replace(r"/[^/]*$", "", regex=True)


def compute_unique_suffixes(directories: list[str]) -> dict[str, str]:
    """Map each of `directories` to its shortest path suffix that no other one shares."""
    components_by_directory = {directory: PurePosixPath(directory).parts for directory in directories}
    suffix_counts = Counter(
        components[start:] for components in components_by_directory.values() for start in range(len(components))
    )
    return {
        directory: next(
            (
                "/".join(components[-length:])
                for length in range(1, len(components))
                if suffix_counts[components[-length:]] == 1
            ),
            directory,
        )
        for directory, components in components_by_directory.items()
    }


def get_relative_directories(source: Source, records: pd.DataFrame) -> pd.Series:
    """Return each record's directory relative to the root of `source`.

    An archive counts as a directory; a numbered shard does not.
    """
    directories = records.path.str.replace(r"(^|/)[^/]*$", "", regex=True)
    if source.space and not (source.catalogued and source.group_level is not None):
        directories = pd.Series("", records.index, "str")  # Embedding paths are row numbers or arbitrary catalog text.
    return records.at_folder.fillna(directories) if "at_folder" in records else directories


def get_group_directories(root: str, source: Source, records: pd.DataFrame) -> pd.Series:
    """Return a directory key per record. Equal keys form one group, which `compute_unique_suffixes` names."""
    directories = get_relative_directories(source, records)
    group_by_directory = {}
    for directory in directories.unique():
        if source.group_level is not None:
            level_directory = _truncate_to_level(directory, source.group_level)
            group_by_directory[directory] = f"{root}/{level_directory.rpartition('/')[2]}" if level_directory else root
        else:
            group_by_directory[directory] = (
                get_parent_uri(root) if directory == ".." else join_uri(root, directory).removesuffix("/")
            )
    return directories.map(group_by_directory).astype("str")


def find_duplicate_directory_name(source: Source, records: pd.DataFrame) -> tuple[str, list[str]] | None:
    """Return the most repeated base name among the group directories of `records`, and those directories, or None."""
    directories_by_name: defaultdict[str, list[str]] = defaultdict(list)
    level = -1 if source.group_level is None else source.group_level
    for directory in sorted(
        {_truncate_to_level(directory, level) for directory in get_relative_directories(source, records).unique()}
    ):
        directories_by_name[directory.rpartition("/")[2]].append(directory)
    name = max(directories_by_name, key=lambda name: len(directories_by_name[name]), default="")
    return (name, directories_by_name[name]) if len(directories_by_name[name]) > 1 else None


def compute_group_roots(sources: Mapping[str, Source]) -> dict[str, str]:
    """Map each of `sources` to its root directory for grouping. `art.zip` maps to `art`, unless another source does."""
    roots = {name: _get_group_root(name, source) for name, source in sources.items()}
    root_counts = Counter(roots.values())
    archive_names = [name for name, source in sources.items() if source.packed and name.startswith(f"{roots[name]}.")]
    return roots | {name: name for name in archive_names if root_counts[roots[name]] > 1}


def _get_group_root(name: str, source: Source) -> str:
    if source.form in ("pattern", "list") or (
        source.form == "file" and re.search(SHARD_NAME_PATTERN, name.rpartition("/")[2])
    ):
        return get_parent_uri(name) or name
    if source.space:
        return name.removesuffix(".npy").removesuffix("/img_emb")
    return re.sub(CONTAINER_SUFFIX_PATTERN, "", name) if source.form == "file" else name


def _truncate_to_level(directory: str, level: int) -> str:
    """Truncate `directory` at `level`: 1 is the first directory under the source, and -1 the image's parent.

    A `level` beyond the depth of `directory` is clamped.
    """
    return "" if directory == ".." else "/".join(directory.split("/")[: level if level >= 0 else level + 1 or None])


def match_directory(records: pd.DataFrame, query: str) -> tuple[str, pd.Series] | None:
    """Return the name of the directory whose path ends in `query`, and a mask of the `records` under it, or None.

    Case and accents are ignored if there is no exact match. A source's root can match, but its ancestors cannot. Raise
    `UserError` if several directories match.
    """
    query_components = PurePosixPath(query.strip().replace("\\", "/")).parts
    if not query_components:
        return None
    record_directories = pd.Series(None, range(len(records)), "str")
    descendants_by_directory: dict[PurePosixPath, set[str]] = {}
    for source, indices in records.groupby("source", observed=True).indices.items():
        record_directories.iloc[indices] = source_directories = get_parent_directories(
            str(source), records.path.iloc[indices]
        ).array
        depth = len(PurePosixPath(str(source)).parts)
        for record_directory in source_directories.unique():
            for directory in PurePosixPath(record_directory, "_").parents:
                if len(directory.parts) >= depth:
                    descendants_by_directory.setdefault(directory, set()).add(record_directory)
    suffixes = {directory: directory.parts[-len(query_components) :] for directory in descendants_by_directory}
    matches = [directory for directory, suffix in suffixes.items() if suffix == query_components]
    if not matches and slugify_name(query_components[-1]):
        query_slugs = list(map(slugify_name, query_components))
        matches = [
            directory for directory, suffix in suffixes.items() if list(map(slugify_name, suffix)) == query_slugs
        ]
    if len(matches) > 1:
        names = sorted(compute_unique_suffixes(list(map(str, matches))).values())
        candidate_list = ", ".join(map(repr, names[:_MAX_LISTED_MATCHES]))
        if len(names) > _MAX_LISTED_MATCHES:
            candidate_list += " and more"
        raise UserError(f"{query!r} could be {candidate_list}. Give one of these.")
    if not matches:
        return None
    return matches[0].name, record_directories.isin(descendants_by_directory[matches[0]]).set_axis(records.index)
