"""The labels that a taxonomy classifies, and the operations on them that all providers share."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from interp.autointerp.label_resolution import PAPER_CATEGORIES, LabelResolver
from interp.autointerp.names import slugify_category
from interp.exemplars.importance import read_activation_scales
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.taxonomies import Category, LabelText, Placement

TOP_NAME_COUNT = 1000
"""The number of names from which categories are induced, as in the paper."""


class TaxonomyItem(NamedTuple):
    """A distinct label to classify."""

    label_text: LabelText
    aesthetic: bool | None = None
    category: str | None = None
    """The labeller's flag and category, if it reported them and no user has renamed the concept."""


def list_taxonomy_items(dictionary_store: DictionaryStore, resolver: LabelResolver) -> list[TaxonomyItem]:
    """Return each distinct label once, in descending order of the mean activation of its strongest concept."""
    resolved_labels, taxonomy_items = resolver.resolve_labels(), {}
    ranked_concepts = read_activation_scales(dictionary_store).sort_values(
        "mean_activation", ascending=False, kind="stable"
    )
    for label in filter(None, map(resolved_labels.get, ranked_concepts.concept.tolist())):
        if label.label_text and label.label_text not in taxonomy_items:
            labeller_fields = (
                (label.model_label.aesthetic, label.model_label.category)
                if label.model_label and not label.is_renamed
                else ()
            )
            taxonomy_items[label.label_text] = TaxonomyItem(label.label_text, *labeller_fields)
    return list(taxonomy_items.values())


def list_top_names(taxonomy_items: Iterable[TaxonomyItem], limit: int = TOP_NAME_COUNT) -> list[str]:
    """Return the first `limit` distinct names of `taxonomy_items`."""
    return list(dict.fromkeys(taxonomy_item.label_text.name for taxonomy_item in taxonomy_items))[:limit]


def to_prompt_json(payload: object) -> str:
    """Return `payload` as one line of JSON with "<" escaped, so that a label cannot inject text or control tokens."""
    return json.dumps(payload, ensure_ascii=False).replace("<", "\\u003c")


def get_category_id(name: str) -> str:
    """Return the id for the category `name`, which is the same in every tree. The paper's categories have short ids."""
    return next(
        (category.id for category in PAPER_CATEGORIES if slugify_category(category.name) == slugify_category(name)),
        slugify_category(name),
    )


def normalize_spelling(name: str) -> str:
    """Return a key that is equal for names that differ only in case, hyphens, spaces, or -our and -or."""
    return re.sub(r"(?<=\w{3})our", "or", slugify_category(name)).replace("-", "") or name


def merge_synonyms(
    taxonomy_items: Sequence[TaxonomyItem],
    stored_placements: Mapping[LabelText, Placement],
    new_placements: Mapping[LabelText, Placement],
    synonym_pairs: Iterable[tuple[str, str]],
) -> dict[LabelText, Placement]:
    """Return `new_placements` with `synonym_of` set from `synonym_pairs`.

    Names merge only within a category, into a name in `stored_placements` or else the earlier one in `taxonomy_items`.
    """
    synonyms = defaultdict(list)
    for first_name, second_name in synonym_pairs:
        synonyms[normalize_spelling(first_name)].append(normalize_spelling(second_name))
        synonyms[normalize_spelling(second_name)].append(normalize_spelling(first_name))
    canonical_names: dict[tuple[str, str | None], str] = {}
    for label_text, placement in stored_placements.items():
        canonical_names.setdefault(
            (normalize_spelling(label_text.name), placement.category), placement.synonym_of or label_text.name
        )
    merged_placements = {}
    for label_text in (
        taxonomy_item.label_text for taxonomy_item in taxonomy_items if taxonomy_item.label_text in new_placements
    ):
        category, spelling_key = new_placements[label_text].category, normalize_spelling(label_text.name)
        candidates = (
            canonical_names[candidate_key, category]
            for candidate_key in (spelling_key, *synonyms[spelling_key])
            if (candidate_key, category) in canonical_names
        )
        canonical_name = canonical_names.setdefault((spelling_key, category), next(candidates, label_text.name))
        merged_placements[label_text] = new_placements[label_text]._replace(
            synonym_of=canonical_name if category and canonical_name != label_text.name else None
        )
    return merged_placements


def deduplicate_categories(categories: Iterable[Category]) -> tuple[Category, ...]:
    """Merge `categories` with the same id, and subcategories with the same normalised spelling, into the first."""
    categories_by_id: dict[str, Category] = {}
    for category in categories:
        first_category = categories_by_id.get(category.id, category._replace(subcategories=()))
        names: dict[str, str] = {}
        for name in (*first_category.subcategories, *category.subcategories):
            names.setdefault(normalize_spelling(name), name)
        categories_by_id[category.id] = first_category._replace(subcategories=tuple(names.values()))
    return tuple(categories_by_id.values())
