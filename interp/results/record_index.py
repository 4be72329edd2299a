"""Indexed lookups of a workspace's images and records."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from interp.corpus.records import read_usable_records
from interp.exemplars.image_lookup import ImageLookup, LazyImageIds
from interp.stats.cohorts import select_cohort_rows, select_prompted_rows
from interp.workspace.manifest import Manifest
from interp.workspace.paths import slugify_name
from interp.workspace.store import Store

_COHORT_COLUMNS = ["kind", "group", "prompt_set", "prompt", "prompt_id", "image_id"]
_SEARCH_COLUMNS = ("path", "group", "prompt")
_MAX_QUERY_WORDS = 8
_MAX_WORD_LENGTH = 255
_ACCENTED_LETTERS = [(slugify_name(letter), letter) for letter in map(chr, range(0xC0, 0x180))]
"""Pairs of an unaccented form and a Latin letter."""


class ImageRecord(NamedTuple):
    path: str
    kind: str
    group: str


class RecordIndex:
    """The records and images of one `manifest`. Each table is read on first use."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.contents_hash = manifest.content_hash
        """Identifies this version of the images and their records."""

    @cached_property
    def image_lookup(self) -> ImageLookup:
        return ImageLookup(self._store, self._manifest)

    @cached_property
    def records(self) -> pd.DataFrame:
        """The usable records, indexed by image row. Text is categorical, except `image_id` and `path`."""
        table = read_usable_records(self._store, self._manifest)
        categorical_columns = table.select_dtypes("str").columns.difference(["image_id", "path"])
        table = table.astype(dict.fromkeys(categorical_columns, "category")).set_axis(
            self.image_lookup.find_rows(table.image_id)
        )
        pa.default_memory_pool().release_unused()
        # A job may have recorded images since the manifest was read.
        return table if (table.index >= 0).all() else table[table.index >= 0]

    @cached_property
    def _first_record_indices(self) -> np.ndarray:
        """For each image row, the index of its first record, or -1."""
        first_indices = np.full(len(self.image_lookup), -1)
        rows, record_indices = np.unique(self.records.index, return_index=True)
        first_indices[rows] = record_indices
        return first_indices

    @cached_property
    def live_mask(self) -> np.ndarray:
        """For each image row, whether a record still references it."""
        return self._first_record_indices >= 0

    @cached_property
    def _record_columns(self) -> list[pd.api.extensions.ExtensionArray]:
        return [self.records[name].array for name in ImageRecord._fields]

    def get_record(self, image_id: str) -> ImageRecord | None:
        """Return the first record of `image_id`, or None if the image has been removed."""
        [row] = self.image_lookup.find_rows([image_id])
        return (
            ImageRecord(*(column[self._first_record_indices[row]] for column in self._record_columns))
            if row >= 0 and self.live_mask[row]
            else None
        )

    def get_first_records(self, image_ids: Iterable[str]) -> pd.DataFrame:
        """Return the first record of each of `image_ids`, in order, omitting removed images."""
        rows = self.image_lookup.find_rows(image_ids)
        record_indices = self._first_record_indices[rows[rows >= 0]]
        return self.records.iloc[record_indices[record_indices >= 0]]

    def get_image_records(self, image_id: str) -> pd.DataFrame:
        """Return all records of `image_id`."""
        return self.records.iloc[np.flatnonzero(self.records.index == self.image_lookup.find_rows([image_id])[0])]

    def select_images(self, image_ids: Iterable[str]) -> LazyImageIds:
        """Return `image_ids` as a sequence that stores their rows, so that later queries need no id lookup."""
        return LazyImageIds(self.image_lookup, self.image_lookup.find_rows(image_ids))

    def search_images(self, query: str) -> LazyImageIds:
        """Return the images whose path, group or prompt contains each word of `query`, in the order of their ids."""
        records = self.records
        record_mask = np.ones(len(records), bool)
        for word in query.split()[:_MAX_QUERY_WORDS]:
            pattern = _build_word_pattern(word)
            columns = [records[name] for name in _SEARCH_COLUMNS if records[name].count()]
            record_mask &= np.any([column.str.contains(pattern, case=False, na=False) for column in columns], axis=0)
        rows_by_id = self.image_lookup.rows_by_id
        image_mask = np.zeros(len(rows_by_id), bool)
        image_mask[records.index[record_mask]] = True
        return LazyImageIds(self.image_lookup, rows_by_id[image_mask[rows_by_id]])

    def group_images(self, *columns: str) -> dict[tuple[str, ...], LazyImageIds]:
        """Return the images with each combination of the values of `columns`, sorted by id."""
        rows_by_id = self.image_lookup.rows_by_id
        ranks = np.argsort(rows_by_id)[self.records.index]
        indices_by_key = self.records.groupby(list(columns)).indices
        return {
            key if isinstance(key, tuple) else (key,): LazyImageIds(
                self.image_lookup, rows_by_id[np.unique(ranks[record_indices])]
            )
            for key, record_indices in indices_by_key.items()
        }

    @cached_property
    def members(self) -> dict[tuple[str, ...], LazyImageIds]:
        """The images of each (kind, group)."""
        return self.group_images("kind", "group")

    @cached_property
    def cohort_images(self) -> pd.DataFrame:
        """The images on which cohorts are compared: cohort, group, prompt (a key) and image_id."""
        generated_records = self.records.loc[self.records.kind == "generated", _COHORT_COLUMNS]
        return select_cohort_rows(select_prompted_rows(generated_records.reset_index(drop=True).astype("str")))


def _build_word_pattern(word: str) -> str:
    """Return a regular expression for `word` in which a letter matches its accented forms: `ete` matches `Été`."""
    character_classes = []
    for character in word[:_MAX_WORD_LENGTH]:
        accented_forms = "".join(letter for base, letter in _ACCENTED_LETTERS if base == character.lower())
        character_classes.append(f"[{re.escape(character)}{accented_forms}]")
    return "".join(character_classes)
