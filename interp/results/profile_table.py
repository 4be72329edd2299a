"""The profiles table in compressed sparse form, since at a million images it has millions of rows."""

from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from scipy import sparse

from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.errors import translate_read_errors
from interp.workspace.parquet import open_table

MIN_SIGNATURE_IMAGES = 8
_KEY_COLUMNS = ["kind", "group", "cohort"]
_VALUE_DTYPES = {"concept": "int32", "mean": "float64", "presence": "float64", "style_weight": "float64"}


class _ProfileArrays(NamedTuple):
    names: pd.DataFrame
    offsets: np.ndarray
    """The start of each profile in `values`, followed by the end of the last."""
    values: dict[str, np.ndarray]


class ProfileTable:
    """The profiles of the workspace and of the dictionary's bundle, read on first use."""

    def __init__(self, dictionary_store: DictionaryStore) -> None:
        self._dictionary_store = dictionary_store

    @cached_property
    def _arrays(self) -> _ProfileArrays:
        files = (self._dictionary_store.profiles, self._dictionary_store.bundle_profiles)
        with ExitStack() as stack:
            parquet_files = []
            for path in (file.path for file in files if file.exists()):
                stack.enter_context(translate_read_errors(path))
                parquet_files.append(stack.enter_context(open_table(path)))
            return _read_profile_arrays(parquet_files)

    @property
    def names(self) -> pd.DataFrame:
        """One row for each profile: kind, group, cohort, n_images and bundled."""
        return self._arrays.names.copy(deep=False)

    def get_matrix(self, column: str = "mean") -> sparse.csr_array:
        """Return `column` as a read-only (profiles, concepts) view, in the order of `names`."""
        names, offsets, arrays_by_column = self._arrays
        return sparse.csr_array(
            (arrays_by_column[column], arrays_by_column["concept"], offsets),
            (len(names), self._dictionary_store.record.concepts),
        )

    def _build_rows(self, entry_indices: np.ndarray) -> pd.DataFrame:
        names, offsets, arrays_by_column = self._arrays
        table = names.iloc[offsets.searchsorted(entry_indices, side="right") - 1].reset_index(drop=True)
        table = table.assign(**{name: arrays_by_column[name][entry_indices] for name in _VALUE_DTYPES}).astype(
            {"concept": "int64"}
        )
        return table[[*_KEY_COLUMNS, *_VALUE_DTYPES, "n_images", "bundled"]]

    def to_dataframe(self) -> pd.DataFrame:
        """Return one row for each non-zero entry of every profile."""
        return self._build_rows(np.arange(self._arrays.offsets[-1]))

    def get_group_rows(self, kind: str, group: str) -> pd.DataFrame:
        """Return the rows of the group with this `kind` and name `group`, as a whole and in each cohort."""
        names, offsets, _ = self._arrays
        profile_indices = np.flatnonzero((names.kind == kind) & (names.group == group))
        return self._build_rows(
            np.concatenate(
                [np.arange(0), *(np.arange(offsets[index], offsets[index + 1]) for index in profile_indices)]
            )
        )

    def get_concept_rows(self, concept: int) -> pd.DataFrame:
        """Return the rows of `concept` in every profile that contains it."""
        return self._build_rows(np.flatnonzero(self._arrays.values["concept"] == concept))


def _read_profile_arrays(files: list[pq.ParquetFile]) -> _ProfileArrays:
    """Read `files`: the workspace's profiles, then the bundle's. A group in both keeps only the workspace's."""
    profile_indices: dict[tuple, int] = {}
    entry_count, end_offset = sum(file.metadata.num_rows for file in files), 0
    arrays_by_column = {
        name: np.empty(entry_count, dtype) for name, dtype in (_VALUE_DTYPES | {"profile": "int32"}).items()
    }
    for is_bundled, file in zip((False, True), files, strict=False):
        local_groups = {key[:2] for key in profile_indices}
        for batch in (
            file.read_row_group(row_group_index).to_pandas() for row_group_index in range(file.num_row_groups)
        ):
            batch_profile_indices = batch.groupby(_KEY_COLUMNS, dropna=False, sort=False).ngroup().to_numpy()
            first_rows = (
                batch[[*_KEY_COLUMNS, "n_images"]]
                .iloc[np.unique(batch_profile_indices, return_index=True)[1]]
                .astype(object)
            )
            keys = [(*key, is_bundled) for key in first_rows.where(first_rows.notna(), None).itertuples(index=False)]
            global_indices = [
                -1 if key[:2] in local_groups else profile_indices.setdefault(key, len(profile_indices)) for key in keys
            ]
            batch["profile"] = np.array(global_indices, np.int32)[batch_profile_indices]
            selected_rows = batch.loc[batch.profile >= 0, list(arrays_by_column)]
            for name, array in arrays_by_column.items():
                array[end_offset : end_offset + len(selected_rows)] = selected_rows[name]
            end_offset += len(selected_rows)
    profiles = arrays_by_column.pop("profile")[:end_offset]
    order = np.argsort(profiles * np.int64(2**32) + arrays_by_column["concept"][:end_offset], kind="stable")
    for name in arrays_by_column:
        arrays_by_column[name] = arrays_by_column[name][order]
        arrays_by_column[name].flags.writeable = False
    names = pd.DataFrame(list(profile_indices), columns=[*_KEY_COLUMNS, "n_images", "bundled"])
    names = names.astype(dict.fromkeys(_KEY_COLUMNS, "str") | {"n_images": "int64", "bundled": "bool"})
    return _ProfileArrays(names, np.cumsum([0, *np.bincount(profiles)], dtype=np.int32), arrays_by_column)


def compute_signatures(profiles: ProfileTable, concepts: np.ndarray) -> pd.DataFrame:
    """Return for each whole group the one of `concepts` whose `presence` most exceeds that `elsewhere`.

    The largest differences come first. The result is descriptive: no significance test is run.
    """
    names = profiles.names
    local_indices = np.flatnonzero(names.cohort.isna() & ~names.bundled)
    presence, image_counts = profiles.get_matrix("presence"), np.zeros(len(names))
    image_counts[local_indices] = names.n_images[local_indices]
    active_counts, rows = (image_counts @ presence)[concepts], []
    for index in local_indices if len(local_indices) > 1 and len(concepts) else []:
        group_presence = presence[[index]].toarray()[0, concepts]
        other_presence = (active_counts - image_counts[index] * group_presence) / (
            image_counts.sum() - image_counts[index]
        )
        best_index = np.argmax(group_presence - other_presence)
        if image_counts[index] >= MIN_SIGNATURE_IMAGES and group_presence[best_index] > other_presence[best_index]:
            rows.append(
                (
                    names.kind[index],
                    names.group[index],
                    concepts[best_index],
                    group_presence[best_index],
                    max(other_presence[best_index], 0),
                )
            )
    table = pd.DataFrame(rows, columns=["kind", "group", "concept", "presence", "elsewhere"])
    return table.iloc[np.argsort(table.elsewhere - table.presence, kind="stable")].reset_index(drop=True)
