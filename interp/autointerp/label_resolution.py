"""Resolving each concept's label from the model's label, the active taxonomy tree and user edits.

This module does not import pandas, so that `status` starts quickly.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from interp.autointerp.lexicon import CATEGORY_NAMES, TERMS
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.edits import EditStore, FieldValues, VerifiedLabel
from interp.workspace.labels import UNCLEAR, Label, strip_source_path
from interp.workspace.taxonomies import LEXICON, Category, LabelText, TaxonomyStore

REVIEW_SOURCE = "review"
"""The `source` of a name that a user set."""
_AESTHETIC_CATEGORY_IDS = {term.category for term in TERMS if term.aesthetic}
PAPER_CATEGORIES = tuple(Category(key, name, key in _AESTHETIC_CATEGORY_IDS) for key, name in CATEGORY_NAMES.items())
"""The lexicon's seven categories, which are those in the paper's figures."""
_LEXICON_TREE = tuple(
    category._replace(
        subcategories=tuple(dict.fromkeys(term.subcategory for term in TERMS if term.category == category.id))
    )
    for category in PAPER_CATEGORIES
)


@dataclass(slots=True)
class ResolvedLabel:
    """A concept's label after the active tree and user edits are applied."""

    model_label: Label | None = None
    """The best stored label, or the one that a user verified."""
    source: str | None = None
    name: str | None = None
    description: str | None = None
    category: Category | None = None
    subcategory: str | None = None
    aesthetic: bool | None = None
    """The flag regardless of `excluded`."""
    synonym_of: str | None = None
    verified: bool = False
    excluded: bool = False
    edited: bool = False
    """Whether a user set the name, description, category, subcategory or aesthetic flag."""
    label_text: LabelText | None = None
    """The key by which a tree classifies it. None if the concept is unlabelled, unclear or excluded."""

    @property
    def is_renamed(self) -> bool:
        return self.source == REVIEW_SOURCE


class TreeSummary(NamedTuple):
    assigned_count: int
    """The number of concepts with a category."""
    pending_count: int
    """The number of concepts whose labels the induced tree has not classified yet."""
    source: str
    """Provider and model, or "lexicon"."""

    @property
    def induced(self) -> bool:
        return self.source != LEXICON

    @property
    def origin(self) -> str:
        """A phrase that names the tree, to follow the word "placed" in a message."""
        return f"in a tree induced by {self.source}" if self.induced else "in the lexicon's categories"


class LabelResolver:
    """A snapshot of a dictionary's labels, active tree and edits."""

    def __init__(self, dictionary_store: DictionaryStore) -> None:
        taxonomy_store = TaxonomyStore(dictionary_store)
        self.tree = taxonomy_store.get_active_tree()
        self.placements = taxonomy_store.get_placements(self.tree) if self.tree else {}
        self.categories = {category.id: category for category in (self.tree.categories if self.tree else _LEXICON_TREE)}
        self.edits = EditStore(dictionary_store).get_active_edits()
        self.best_labels = dictionary_store.label_store.get_best_labels()

    def resolve_labels(self) -> dict[int, ResolvedLabel]:
        """Return the resolved label of every labelled or edited concept, in labelling order."""
        return {concept: self.resolve_label(concept) for concept in dict.fromkeys([*self.best_labels, *self.edits])}

    def summarize_tree(self) -> TreeSummary:
        resolved_labels = self.resolve_labels().values()
        assigned_count = sum(resolved_label.category is not None for resolved_label in resolved_labels)
        if not self.tree:
            return TreeSummary(assigned_count, 0, LEXICON)
        pending_count = sum(
            resolved_label.label_text is not None and resolved_label.label_text not in self.placements
            for resolved_label in resolved_labels
        )
        return TreeSummary(assigned_count, pending_count, self.tree.source)

    def resolve_label(self, concept: int, pending_edits: Mapping[str, object] | None = None) -> ResolvedLabel:
        """Return the resolved label of `concept`, applying the unsaved `pending_edits` last."""
        edits = {**self.edits.get(concept, {}), **(pending_edits or {})}
        resolved_label = ResolvedLabel()
        if verified_label := edits.get("verified"):
            resolved_label.model_label, resolved_label.source = verified_label
        elif entry := self.best_labels.get(concept):
            resolved_label.model_label, resolved_label.source = entry.label, entry.source
        if label := resolved_label.model_label:
            resolved_label.name, resolved_label.description, resolved_label.aesthetic = (
                label.name,
                label.description,
                label.aesthetic,
            )
            if label.name != UNCLEAR:
                resolved_label.label_text = LabelText(label.name, label.description or "")
                self._assign_category(resolved_label, label)
        if edits:
            self._apply_edits(resolved_label, edits)
        return resolved_label

    def _assign_category(self, resolved_label: ResolvedLabel, label: Label) -> None:
        if self.tree:
            self._apply_tree_placement(resolved_label)
        elif label.category:
            resolved_label.category = self.categories.get(label.category) or Category(
                label.category, label.category, None
            )
            resolved_label.subcategory = label.subcategory

    def _apply_tree_placement(self, resolved_label: ResolvedLabel) -> None:
        """Apply the active tree's placement to `resolved_label`. Do nothing if the tree has none for its text."""
        placement = self.placements.get(resolved_label.label_text) if resolved_label.label_text else None
        if placement and placement.category:
            resolved_label.category = self.categories[placement.category]
            resolved_label.subcategory, resolved_label.synonym_of = placement.subcategory, placement.synonym_of
            resolved_label.aesthetic = resolved_label.category.aesthetic

    def _apply_edits(self, resolved_label: ResolvedLabel, edits: FieldValues) -> None:
        if "description" in edits:
            resolved_label.description = edits["description"]
        if name := edits.get("name"):
            resolved_label.name, resolved_label.source = name, REVIEW_SOURCE
        if name == UNCLEAR:
            resolved_label.label_text, resolved_label.category, resolved_label.subcategory, resolved_label.aesthetic = (
                None,
                None,
                None,
                False,
            )
        elif name or (resolved_label.label_text and "description" in edits):
            # The model's description applied to the model's name, so it is not used.
            resolved_label.label_text = LabelText(resolved_label.name or "", edits.get("description") or "")
            self._apply_tree_placement(resolved_label)
        if name or "category" in edits:
            resolved_label.synonym_of = None
        if "category" in edits:
            category = edits["category"]
            resolved_label.category = category and self.categories.get(category.id, category)
            if category and category.aesthetic is not None:
                resolved_label.aesthetic = category.aesthetic
        if "subcategory" in edits and resolved_label.category:
            resolved_label.subcategory = edits["subcategory"]
        elif "category" in edits:
            resolved_label.subcategory = None
        if edits.get("aesthetic") is not None:
            resolved_label.aesthetic = edits["aesthetic"]
        resolved_label.verified = bool(edits.get("verified") and resolved_label.name)
        resolved_label.excluded = edits.get("excluded", False)
        resolved_label.edited = (
            bool(name) or edits.get("aesthetic") is not None or bool({"description", "category"} & {*edits})
        )
        if resolved_label.excluded:
            resolved_label.label_text = None


def read_tree_summary(dictionary_store: DictionaryStore) -> TreeSummary:
    return LabelResolver(dictionary_store).summarize_tree()


def copy_tree_and_edits(source: DictionaryStore, target: DictionaryStore) -> None:
    """Copy the active tree and the edits from `source` to `target`.

    If `target` has ever had an active tree, only placements are added, and only if its active tree is the same.
    Concepts that have been edited in `target` are skipped.
    """
    source_trees, target_trees = TaxonomyStore(source), TaxonomyStore(target)
    if tree := source_trees.get_active_tree():
        with target.lock_artefact("taxonomy"):
            target_tree = target_trees.get_active_tree()
            if not any(stored_tree.finished for stored_tree in target_trees.list_trees()):
                target_tree = target_trees.create_tree(strip_source_path(tree.source), tree.seeded, tree.categories)
                target_trees.add_placements(target_tree, source_trees.get_placements(tree))
                target_trees.set_active_tree(target_tree)
            elif target_tree and (strip_source_path(target_tree.source), target_tree.categories) == (
                strip_source_path(tree.source),
                tree.categories,
            ):
                target_trees.add_placements(target_tree, source_trees.get_placements(tree))
    edited_concepts = {edit.concept for edit in EditStore(target).read_history()}
    edits = {
        concept: fields
        for concept, fields in EditStore(source).get_active_edits().items()
        if concept not in edited_concepts
    }
    for fields in edits.values():
        if (verified_label := fields.get("verified")) and verified_label.source:
            fields["verified"] = VerifiedLabel(verified_label.label, strip_source_path(verified_label.source))
    EditStore(target).add_edits(edits, "bundle")
