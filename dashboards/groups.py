"""Group lookup by URL key: a workspace's groups, a bundle's, and those of other groupings."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import pandas as pd
import streamlit as st

from dashboards.collection import GroupRef
from dashboards.markup import tag
from dashboards.session import Session
from dashboards.urls import build_group_url
from interp.profiles.grouping_profiles import Grouping
from interp.profiles.groupings import CLUSTER, DIRECTORY_GROUPING
from interp.profiles.nearest_groups import ProfileIndex
from interp.stats.permutation import MIN_PROMPTS
from interp.text import format_count, split_words

MAX_PROFILE_CELLS = 4_000_000
"""A grouping is offered while its groups times the concepts do not exceed this, which bounds the server's memory."""
COVER_IMAGE_COUNT = 5
_COVER_CANDIDATE_COUNT = 100
UNPAIRED = "-"
_BUNDLE_PREFIX = "bundle:"
EMPTY_PROFILE = pd.DataFrame(columns=["concept", "mean", "presence", "style_weight", "n_images", "bundled"])
_REFERENCE_TITLES = {"artwork": "All artworks", "photo": "All photographs", "generated": "All generated images"}

_caches: WeakKeyDictionary[object, dict[str, OrderedDict[Hashable, Any]]] = WeakKeyDictionary()
_cache_lock = Lock()


def get_cached_result[T](
    session: Session, name: str, key: Hashable, compute: Callable[[], T], max_entries: int = 4
) -> T:
    """Return the result of `compute` for `key`, from the LRU cache `name` of at most `max_entries`.

    All sessions share it until the images or profiles change, so the result must not depend on labels.
    """
    reader = session.collection.reader
    owner = reader.profile_table if session.has_results("profile") else reader.record_index
    key = (key, ref(reader.record_index), session.status.dictionary, session.status.get_stage_state("index"))
    with _cache_lock:
        cache = _caches.setdefault(owner, {}).setdefault(name, OrderedDict())
        if key in cache:
            cache.move_to_end(key)
            return cache[key]
    cached_result = compute()
    with _cache_lock:
        cache[key] = cached_result
        if len(cache) > max_entries:
            cache.popitem(last=False)
    return cached_result


@dataclass(frozen=True)
class GroupView:
    """A displayed group: all of its images, or only those on one cohort's prompts."""

    group: GroupRef
    image_ids: Sequence[str]
    profile: pd.DataFrame
    """Without excluded concepts. Empty if there is none yet."""
    cohort: str | None = None
    """For a generator, a key of `get_shared_cohorts`."""

    @property
    def name(self) -> str:
        return get_group_title(self.group)


def get_group_title(group: GroupRef) -> str:
    return _REFERENCE_TITLES.get(group.name, group.name) if group.kind == "kind" else group.name


def normalize_name(name: str) -> str:
    """Return the words of `name` without case or accents, joined by hyphens, for sorting and searching."""
    return "-".join(split_words(name))


def get_group_role(group: GroupRef) -> str:
    return "reference" if group.kind == "kind" else group.role


def list_groupings(session: Session) -> dict[str, list[str]]:
    """Return the group names of each other grouping. Empty unless every image's codes are indexed."""
    if (
        not session.has_results("index")
        or not session.has_results("profile")
        or session.status.get_stage_state("index") == "stale"
    ):
        return {}
    reader = session.collection.reader
    max_group_count = MAX_PROFILE_CELLS // len(session.collection.concepts)
    names_by_column = get_cached_result(session, "ways", None, lambda: session.workspace.groupings(reader))
    # The names of sources, and of directories in a catalog with absolute paths, contain local paths.
    private_columns = [
        column
        for column in ("source", DIRECTORY_GROUPING)
        if any(session.redact_path(name) != name for name in names_by_column.get(column, [])[:max_group_count])
    ]
    return {
        column: names
        for column, names in names_by_column.items()
        if len(names) <= max_group_count and column not in private_columns
    }


def get_grouping_title(column: str) -> str:
    return "Style cluster" if column == CLUSTER else column.replace("_", " ").capitalize()


def load_grouping(session: Session, column: str) -> Grouping:
    def compute_grouping() -> Grouping:
        with st.spinner("Grouping the images…"):
            return session.workspace.grouping(column, reader=session.collection.reader)

    return get_cached_result(session, "grouping", column, compute_grouping)


def list_stored_groups(session: Session) -> list[GroupRef]:
    """Return the groups of the workspace and of its bundle, sorted by kind and name."""

    def collect_groups() -> list[GroupRef]:
        groups = {
            *session.collection.members,
            *(session.collection.list_profiled_groups() if session.has_results("profile") else []),
        }
        return sorted(groups, key=lambda group: (group.kind, normalize_name(group.name), group.name))

    return get_cached_result(session, "own", None, collect_groups)


def find_group(session: Session, key: str) -> GroupRef | None:
    """Return the group that the URL `key` identifies, or None."""
    kind, _, name = key.partition(":")
    if GroupRef(kind, name) in list_stored_groups(session):
        return GroupRef(kind, name)
    candidates = (
        (column, key.removeprefix(f"{column}:"), names)
        for column, names in list_groupings(session).items()
        if key.startswith(f"{column}:")
    )
    return next((GroupRef(column, name) for column, name, names in candidates if name in names), None)


def link_catalog_value(session: Session, column: str, catalog_value: str, text: str) -> str:
    """Return `text`, as a link if `catalog_value` in the catalog's `column` is a movement or family with a page."""
    group = find_group(session, f"{column}:{catalog_value}") if column in ("movement", "family") else None
    return tag("a", text, href=build_group_url(group)) if group else text


def is_stored_group(session: Session, group: GroupRef) -> bool:
    return group in session.collection.members or group in list_stored_groups(session)


def is_too_small(session: Session, group: GroupRef) -> bool:
    """Return whether `group` is too small to be a default, such as one generated image among photographs."""
    return 0 < len(session.collection.members.get(group, [])) < MIN_PROMPTS


def get_members(session: Session, group: GroupRef) -> Sequence[str]:
    if is_stored_group(session, group):
        return session.collection.members.get(group, [])
    return load_grouping(session, group.kind).members.get(group.name, [])


def get_comparable_profiles(session: Session) -> pd.DataFrame:
    """Return the stored profiles' names, with `among` and `used`. Generators with equal `among` are comparable.

    `among` is a cohort, `UNPAIRED` for generators in no cohort, and null for other groups. A bundle's cohorts differ
    from the workspace's even if their names are equal. `used` is False for the whole-group profile of a generator that
    has a cohort.
    """

    def build_table() -> pd.DataFrame:
        names = session.collection.reader.profile_table.names
        generated_mask = names.kind == "generated"
        cohort_member_mask = generated_mask & names.group.isin(names.group[names.cohort.notna()])
        cohort_keys = names.bundled.map({True: _BUNDLE_PREFIX, False: ""}).astype("str") + names.cohort.fillna(UNPAIRED)
        return names.assign(among=cohort_keys.where(generated_mask), used=~cohort_member_mask | names.cohort.notna())

    return get_cached_result(session, "comparable", None, build_table)


def get_shared_cohorts(session: Session, *generators: GroupRef) -> dict[str, str]:
    """Return the titles of the cohorts that contain all `generators`, by key, the largest first."""
    if not session.has_results("profile"):
        return {}
    names = get_comparable_profiles(session)
    members_by_cohort = names[names.used].groupby("among").group.agg(set)
    required_names = {group.name for group in generators}
    return {
        key: get_cohort_title(key)
        for key in sorted(members_by_cohort.index, key=lambda cohort: -len(members_by_cohort[cohort]))
        if required_names <= members_by_cohort[key]
    }


def get_cohort_title(cohort: str) -> str:
    name = cohort.removeprefix(_BUNDLE_PREFIX)
    text = "Unmatched" if name == UNPAIRED else name
    return f"{text} (came with the dictionary)" if name != cohort else text


def is_unpaired(cohort: str) -> bool:
    return cohort.removeprefix(_BUNDLE_PREFIX) == UNPAIRED


def has_shared_prompts(cohort: str | None) -> bool:
    """Return whether the workspace has the images of `cohort`, matched by prompt."""
    return cohort is not None and cohort != UNPAIRED and not cohort.startswith(_BUNDLE_PREFIX)


def _get_cohort_rows(session: Session, group: GroupRef, cohort: str) -> pd.DataFrame:
    """Return the `prompt` key and `image_id` of the images of `group` in `cohort`, sorted by id."""
    rows = session.collection.cohort_images
    indices_by_group = get_cached_result(session, "prompts", None, lambda: rows.groupby(["cohort", "group"]).indices)
    return rows.iloc[indices_by_group.get((cohort, group.name), [])][["prompt", "image_id"]].sort_values("image_id")


def get_images_by_prompt(session: Session, group: GroupRef, cohort: str) -> pd.Series:
    """Return one image id for each prompt of the generator `group` in `cohort`."""

    def select_first_images() -> pd.Series:
        return (
            _get_cohort_rows(session, group, cohort).drop_duplicates("prompt").set_index("prompt").image_id.sort_index()
        )

    return get_cached_result(session, "by prompt", (group, cohort), select_first_images, max_entries=64)


def get_image_ids(session: Session, group: GroupRef, cohort: str | None) -> Sequence[str]:
    """Return the image ids of `group`, restricted to `cohort` if that has shared prompts."""
    if cohort is None or not has_shared_prompts(cohort):
        return get_members(session, group)

    def select_cohort_images() -> Sequence[str]:
        return session.collection.reader.record_index.select_images(
            _get_cohort_rows(session, group, cohort).image_id.tolist()
        )

    return get_cached_result(session, "cohort images", (group, cohort), select_cohort_images, max_entries=256)


def select_cover_images(session: Session, group: GroupRef, cohort: str | None = None) -> Sequence[str]:
    """Return a few image ids to represent `group`: a cluster's most typical, or the same prompts across `cohort`."""

    def select_images() -> Sequence[str]:
        if group.kind == "generated" and cohort and has_shared_prompts(cohort):
            return get_images_by_prompt(session, group, cohort).head(COVER_IMAGE_COUNT).tolist()
        sample = get_members(session, group)[: _COVER_CANDIDATE_COUNT if group.kind == CLUSTER else COVER_IMAGE_COUNT]
        if group.kind != CLUSTER or not sample:
            return sample
        codes = session.collection.reader.read_codes(sample)
        similarities = codes @ codes.sum(axis=0) / np.sqrt(codes.power(2).sum(axis=1)).clip(min=1e-9)
        return [sample[index] for index in np.argsort(-similarities)[:COVER_IMAGE_COUNT]]

    return get_cached_result(session, "cover", (group, cohort), select_images, max_entries=256)


def describe_size(session: Session, group: GroupRef, image_ids: Sequence[str]) -> str:
    """Return the number of `image_ids` as text, or the reason that `group` has none."""
    if image_ids or not session.has_results("profile"):
        return format_count(len(image_ids), "image")
    names = get_comparable_profiles(session)
    is_bundled = names.bundled[(names.kind == group.kind) & (names.group == group.name)].any()
    return "came with the dictionary, without its images" if is_bundled else "its images have been removed"


def build_group_view(session: Session, group: GroupRef, cohort: str | None = None) -> GroupView:
    """Return the images and profile of `group`. `cohort` applies only to a generator."""
    cohort = cohort if group.kind == "generated" else None
    collection, image_ids = session.collection, get_image_ids(session, group, cohort)
    if not (session.has_results("index") and session.has_results("profile")):
        return GroupView(group, image_ids, EMPTY_PROFILE)
    if is_stored_group(session, group):
        profile = collection.get_profile_rows(group)
        cohort_name = (cohort or UNPAIRED).removeprefix(_BUNDLE_PREFIX)
        profile = profile[profile.cohort.fillna(UNPAIRED) == cohort_name]
    else:
        column_grouping = load_grouping(session, group.kind)
        profile = (
            column_grouping.profile(group.name).assign(bundled=False)
            if group.name in column_grouping.members
            else EMPTY_PROFILE
        )
    return GroupView(group, image_ids, profile[~profile.concept.isin(get_excluded_concepts(session))], cohort)


def get_excluded_concepts(session: Session) -> tuple[int, ...]:
    concepts = session.collection.concepts
    return tuple(sorted(concepts.index[concepts.excluded].tolist()))


def get_neighbour_index(session: Session, column: str | None = None) -> ProfileIndex:
    """Return the neighbour index of the grouping `column`, or else of `get_comparable_profiles`."""

    def build_index() -> ProfileIndex:
        included_mask = ~session.collection.concepts.excluded.sort_index().to_numpy(bool)
        if column is None:
            return ProfileIndex(
                get_comparable_profiles(session), session.collection.reader.profile_table.get_matrix(), included_mask
            )
        column_grouping = load_grouping(session, column)
        names = pd.DataFrame(
            {
                "kind": column,
                "group": list(column_grouping.members),
                "n_images": map(len, column_grouping.members.values()),
            }
        )
        return ProfileIndex(names.assign(among=None, used=True), column_grouping.means, included_mask)

    return get_cached_result(
        session, "neighbours", (column, get_excluded_concepts(session)), build_index, max_entries=3
    )
