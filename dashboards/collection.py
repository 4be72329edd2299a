"""One version of a workspace, indexed for browsing. All sessions share it, so its values are never modified."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from interp.display.cards import INTERACTIVE_POLICY, ConceptLookup
from interp.results.concept_names import build_category_table
from interp.results.reader import Reader
from interp.results.record_index import ImageRecord

ROLES_BY_KIND = {"artwork": "artist", "generated": "generator", "photo": "photographs", "unknown": "group"}


class GroupRef(NamedTuple):
    kind: str
    name: str

    @property
    def key(self) -> str:
        """The group's identifier in a URL."""
        return f"{self.kind}:{self.name}"

    @property
    def role(self) -> str:
        return ROLES_BY_KIND.get(self.kind, self.kind.replace("_", " "))


class Collection:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.lookup = ConceptLookup(reader, INTERACTIVE_POLICY)
        self._cache: dict[str, Any] = {}

    def get_cached_result[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the cached result of `compute` for `name`. Nothing is evicted, so use few names."""
        if name not in self._cache:
            self._cache[name] = compute()
        return self._cache[name]

    @property
    def concepts(self) -> pd.DataFrame:
        return self.lookup.concepts

    @cached_property
    def categories(self) -> pd.DataFrame:
        return build_category_table(self.concepts)

    def get_record(self, image_id: str) -> ImageRecord | None:
        """Return the first record of `image_id`, or None if it was removed after indexing."""
        return self.reader.get_record(image_id)

    def get_prompt_text(self, *image_ids: str) -> str:
        """Return the prompt that `image_ids` share, or its id if the catalog has no text for it."""
        rows = self.reader.record_index.get_first_records(image_ids)
        return next(iter([*rows.prompt.dropna(), *rows.prompt_id.dropna()]), "")

    @cached_property
    def members(self) -> dict[GroupRef, Sequence[str]]:
        """Each group's image ids in a fixed random order, so that any prefix is a random sample."""
        return {GroupRef(*key): ids for key, ids in self.reader.record_index.members.items()}

    @cached_property
    def kinds(self) -> set[str]:
        return {group.kind for group in self.members}

    def list_profiled_groups(self) -> list[GroupRef]:
        """Return the groups that have a stored profile."""
        names = self.reader.profile_table.names
        return list(dict.fromkeys(map(GroupRef, names.kind, names.group, strict=True)))

    def get_profile_rows(self, group: GroupRef) -> pd.DataFrame:
        """Return the profile rows of `group` for all cohorts. Empty if it was added after `profile` ran."""
        return self.reader.profile_table.get_group_rows(*group)

    @property
    def cohort_images(self) -> pd.DataFrame:
        """The images on which cohorts are compared: cohort, group, prompt (a key) and image_id."""
        return self.reader.record_index.cohort_images
