"""Local taxonomy induction: text embeddings cluster the labels, and a small model only names and merges them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.cluster.hierarchy import cut_tree, linkage
from sklearn.preprocessing import normalize

from interp.autointerp.label_resolution import PAPER_CATEGORIES
from interp.autointerp.lexicon import TERMS
from interp.autointerp.names import normalize_text
from interp.autointerp.taxonomy.items import (
    TaxonomyItem,
    deduplicate_categories,
    get_category_id,
    list_top_names,
    normalize_spelling,
)
from interp.runtime.context import Context
from interp.workspace.taxonomies import Category, LabelText, Placement, TaxonomyTree

if TYPE_CHECKING:
    from interp.autointerp.taxonomy.models import InstructModel

_MAX_CLUSTERS, _MIN_NAMES_PER_CLUSTER, _NEIGHBOUR_COUNT = 8, 4, 5
_MAX_PROMPT_LABELS = 12
_MIN_HEADING_COSINE = 0.3  # A heading's mean cosine to its labels.
_RANK_PENALTY = 0.03  # Subtracted from a heading's cosine for each rank in the model's ordering.
_MIN_ASSIGNMENT_COSINE = 0.15
_MIN_SYNONYM_COSINE = 0.82
_BLOCK_ROWS = 1024
_FALLBACK_HEADINGS = {True: "other looks", False: "other subjects"}
_HEADING_PATTERN = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+){0,2}")
_INCOMPLETE_PHRASE_PATTERN = re.compile(r".*\b(and|or|of|the|in|with|for)", re.IGNORECASE)


class LocalTaxonomyBuilder:
    """Induces a tree from `items`, assigns them to a tree and finds synonyms, using local models."""

    def __init__(self, context: Context, taxonomy_items: Sequence[TaxonomyItem]) -> None:
        from interp.autointerp.taxonomy.models import SentenceEncoder

        self._context, self._settings = context, context.settings.taxonomy
        self._encode = SentenceEncoder(self._settings.embedder, context.settings.device)
        self._vectors: dict[str, np.ndarray] = {}
        self._embed_names([taxonomy_item.label_text.name for taxonomy_item in taxonomy_items])
        self._items = [self._fill_missing_category(taxonomy_item) for taxonomy_item in taxonomy_items]

    @cached_property
    def _model(self) -> InstructModel:
        from interp.autointerp.taxonomy.models import InstructModel

        return InstructModel(self._settings.model, self._context.settings.device)

    def _embed_names(self, names: Sequence[str]) -> np.ndarray:
        if uncached_names := [name for name in dict.fromkeys(names) if name not in self._vectors]:
            self._vectors.update(zip(uncached_names, self._encode(uncached_names), strict=True))
        return np.stack([self._vectors[name] for name in names])

    @cached_property
    def _lexicon_embeddings(self) -> np.ndarray:
        return self._embed_names([term.name for term in TERMS])

    def _fill_missing_category(self, taxonomy_item: TaxonomyItem) -> TaxonomyItem:
        """Return `taxonomy_item` with the nearest lexicon term's flag and category, unless it has a flag and a paper
        category.
        """
        if taxonomy_item.aesthetic is not None and any(
            taxonomy_item.category == category.id for category in PAPER_CATEGORIES
        ):
            return taxonomy_item
        similarities = self._lexicon_embeddings @ self._vectors[taxonomy_item.label_text.name]
        term = TERMS[
            np.where([taxonomy_item.aesthetic in (None, term.aesthetic) for term in TERMS], similarities, -1).argmax()
        ]
        return TaxonomyItem(taxonomy_item.label_text, term.aesthetic, term.category)

    def induce_tree(self, *, seeded: bool) -> tuple[tuple[Category, ...], dict[LabelText, Placement]]:
        """Return the categories, and the placements of the labels from which they were induced."""
        selected_names = set(list_top_names(self._items))
        taxonomy_items = [
            taxonomy_item for taxonomy_item in self._items if taxonomy_item.label_text.name in selected_names
        ]
        groups = list(
            self._group_by_paper_category(taxonomy_items) if seeded else self._group_by_cluster(taxonomy_items)
        )
        categories = []
        placements: dict[LabelText, Placement] = {}
        with self._context.progress.task("Naming categories", len(groups)) as report_progress:
            for completed_count, (category, members) in enumerate(groups, 1):
                clusters = self._cluster_items(members, round(math.sqrt(len(list_top_names(members)) / 2)))
                used_spellings = {normalize_spelling(category.name)}
                names = (
                    [self._select_heading(cluster, used_spellings) or "other" for cluster in clusters]
                    if len(clusters) > 1
                    else []
                )
                (category,) = deduplicate_categories([category._replace(subcategories=tuple(names))])
                names_by_spelling = {normalize_spelling(name): name for name in category.subcategories}
                for index, cluster in enumerate(clusters):
                    subcategory = names_by_spelling[normalize_spelling(names[index])] if names else None
                    placements |= {
                        taxonomy_item.label_text: Placement(category.id, subcategory) for taxonomy_item in cluster
                    }
                categories.append(category)
                report_progress(completed_count)
        return tuple(categories), placements

    def _group_by_paper_category(
        self, taxonomy_items: Sequence[TaxonomyItem]
    ) -> Iterator[tuple[Category, list[TaxonomyItem]]]:
        return (
            (category, [taxonomy_item for taxonomy_item in taxonomy_items if taxonomy_item.category == category.id])
            for category in PAPER_CATEGORIES
        )

    def _group_by_cluster(
        self, taxonomy_items: Sequence[TaxonomyItem]
    ) -> Iterator[tuple[Category, list[TaxonomyItem]]]:
        """Cluster aesthetic and subject labels separately, so that a small model cannot change any aesthetic flag."""
        used_spellings = set(map(normalize_spelling, _FALLBACK_HEADINGS.values()))
        for aesthetic, fallback_heading in _FALLBACK_HEADINGS.items():
            groups_by_heading: dict[str, tuple[str, list[TaxonomyItem]]] = {}
            matching_items = [taxonomy_item for taxonomy_item in taxonomy_items if taxonomy_item.aesthetic == aesthetic]
            for cluster in self._cluster_items(
                matching_items, math.ceil(math.sqrt(len(list_top_names(matching_items))))
            ):
                name = self._select_heading(cluster, used_spellings) or fallback_heading
                groups_by_heading.setdefault(normalize_spelling(name), (name, []))[1].extend(
                    cluster
                )  # Equal headings merge.
            for name, members in groups_by_heading.values():
                yield Category(get_category_id(name), name[0].upper() + name[1:], aesthetic), members
            used_spellings |= {*groups_by_heading}

    def _cluster_items(self, taxonomy_items: Sequence[TaxonomyItem], cluster_count: int) -> list[list[TaxonomyItem]]:
        """Partition `taxonomy_items` by name into at most `cluster_count` clusters with Ward linkage."""
        names = list_top_names(taxonomy_items)
        if (cluster_count := min(cluster_count, _MAX_CLUSTERS, len(names) // _MIN_NAMES_PER_CLUSTER)) < 2:
            return [list(taxonomy_items)] if taxonomy_items else []
        # A single word's embedding partly reflects its spelling. A template and neighbour averaging reduce that.
        vectors = self._embed_names([f"pictures of {name}" for name in names])
        vectors = normalize(vectors - vectors.mean(axis=0))
        cosines = vectors @ vectors.T
        cosines[cosines < np.sort(cosines)[:, -_NEIGHBOUR_COUNT, None]] = 0
        cluster_by_name = dict(
            zip(names, cut_tree(linkage(normalize(cosines @ vectors), "ward"), cluster_count)[:, 0], strict=True)
        )
        return [
            [
                taxonomy_item
                for taxonomy_item in taxonomy_items
                if cluster_by_name[taxonomy_item.label_text.name] == cluster_index
            ]
            for cluster_index in range(cluster_count)
        ]

    def _select_heading(self, taxonomy_items: Sequence[TaxonomyItem], used_spellings: set[str]) -> str | None:
        """Return the model's suggestion that best fits `taxonomy_items`, or None if none reaches the minimum cosine."""
        names = list_top_names(taxonomy_items)
        centroid = self._embed_names(names).mean(axis=0)
        names_by_centrality = [
            names[index] for index in np.argsort(-(self._embed_names(names) @ centroid), kind="stable")
        ]
        # Sample evenly by distance from the centroid, so that the heading also covers outlying labels.
        suggestions = self._model.suggest_headings(
            names_by_centrality[:: math.ceil(len(names_by_centrality) / _MAX_PROMPT_LABELS)]
        )
        candidates = [
            name
            for name in dict.fromkeys(normalize_text(text).strip('".').lower() for text in suggestions)
            if _HEADING_PATTERN.fullmatch(name)
            and not _INCOMPLETE_PHRASE_PATTERN.fullmatch(name)
            and normalize_spelling(name) not in used_spellings
        ]
        cosines = self._embed_names(candidates) @ centroid if candidates else np.zeros(1)
        if cosines.max() < _MIN_HEADING_COSINE:
            return None
        return candidates[
            np.where(cosines >= _MIN_HEADING_COSINE, cosines - _RANK_PENALTY * np.arange(len(candidates)), -1).argmax()
        ]

    def assign_labels(
        self, tree: TaxonomyTree, stored_placements: Mapping[LabelText, Placement]
    ) -> dict[LabelText, Placement]:
        """Assign each label that is not in `stored_placements` to the nearest subcategory with the same aesthetic flag.

        In a seeded `tree`, the category must match instead. A label below the minimum cosine gets no subcategory.
        """
        members = defaultdict(list)
        self._embed_names(
            [label_text.name for label_text in stored_placements]
        )  # Includes labels that are no longer in use.
        for label_text, placement in stored_placements.items():
            if placement.category:
                members[placement._replace(synonym_of=None)].append(label_text.name)
        candidate_placements, categories_by_id = list(members), {category.id: category for category in tree.categories}
        centroids = normalize([self._embed_names(names).mean(axis=0) for names in members.values()])
        category_ids = np.array([placement.category for placement in candidate_placements])
        aesthetic_flags = np.array([categories_by_id[identifier].aesthetic for identifier in category_ids])
        placements = {}
        for taxonomy_item in (
            taxonomy_item for taxonomy_item in self._items if taxonomy_item.label_text not in stored_placements
        ):
            is_allowed = (
                category_ids == taxonomy_item.category if tree.seeded else aesthetic_flags == taxonomy_item.aesthetic
            )
            similarities = np.where(is_allowed, centroids @ self._vectors[taxonomy_item.label_text.name], -1)
            fallback = Placement(taxonomy_item.category if tree.seeded else None)
            placements[taxonomy_item.label_text] = (
                candidate_placements[similarities.argmax()]
                if similarities.max() >= _MIN_ASSIGNMENT_COSINE
                else fallback
            )
        return placements

    def find_synonym_pairs(
        self, stored_placements: Mapping[LabelText, Placement], new_placements: Mapping[LabelText, Placement]
    ) -> list[tuple[str, str]]:
        """Pair each new name with the nearest earlier name of its category, if they are close and the model agrees.

        Embeddings alone are insufficient: "high contrast" is as near to "low contrast" as to "strong contrast".
        """
        names_by_category: defaultdict[str | None, dict[str, bool]] = defaultdict(dict)
        for label_text in [
            *stored_placements,
            *(taxonomy_item.label_text for taxonomy_item in self._items if taxonomy_item.label_text in new_placements),
        ]:
            names_by_category[(stored_placements.get(label_text) or new_placements[label_text]).category].setdefault(
                label_text.name, label_text not in stored_placements
            )
        pairs = [
            pair
            for category, group in names_by_category.items()
            if category
            for pair in _find_close_pairs(group, self._embed_names)
        ]
        confirmed_pairs = []
        with self._context.progress.task("Merging synonyms", len(pairs)) as report_progress:
            for completed_count, (first_name, second_name) in enumerate(pairs, 1):
                is_plural_variant = normalize_spelling(first_name).removesuffix("s") == normalize_spelling(
                    second_name
                ).removesuffix("s")
                if is_plural_variant or self._model.is_synonym(first_name, second_name):
                    confirmed_pairs.append((first_name, second_name))
                report_progress(completed_count)
        return confirmed_pairs


def _find_close_pairs(
    is_new: Mapping[str, bool], embed: Callable[[list[str]], np.ndarray]
) -> Iterator[tuple[str, str]]:
    names = list(is_new)
    vectors = embed(names)
    for start in range(0, len(names), _BLOCK_ROWS):
        cosines = np.tril(vectors[start : start + _BLOCK_ROWS] @ vectors.T, start - 1)
        for row in np.flatnonzero(cosines.max(axis=1) >= _MIN_SYNONYM_COSINE):
            if is_new[names[start + row]]:
                yield names[cosines[row].argmax()], names[start + row]
