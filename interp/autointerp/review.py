"""User edits: validating requested values, storing them as changes, and undoing changes."""

from collections.abc import Mapping
from operator import index
from typing import Any

from pydantic import TypeAdapter, ValidationError

from interp.autointerp.label_resolution import PAPER_CATEGORIES, LabelResolver
from interp.autointerp.names import normalize_text, slugify_category
from interp.progress import Outcome
from interp.text import format_count
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.edits import EditStore, FieldValues, VerifiedLabel
from interp.workspace.taxonomies import Category
from sae.errors import UserError

MAX_TEXT_LENGTHS = {"name": 120, "description": 1000, "category": 80, "subcategory": 80}
"""The maximum number of characters of each text field."""
_BOOL_ADAPTER = TypeAdapter(bool)


class PendingChange:
    """Edits that are validated one concept at a time, and then stored in one transaction."""

    def __init__(self, dictionary_store: DictionaryStore) -> None:
        self._dictionary_store, self.resolver = dictionary_store, LabelResolver(dictionary_store)
        self._edits: dict[int, FieldValues] = {}
        self._new_categories: list[str] = []
        self._categories = {
            spelling: category
            for category in reversed([*list_categories(self.resolver), *PAPER_CATEGORIES])
            for spelling in (slugify_category(category.name), category.id)
        }

    def find_category(self, text: str) -> Category | None:
        """Return the category whose id or name matches `text`, ignoring case, or None."""
        return self._categories.get(slugify_category(text))

    def set_fields(self, concept: int, requested_values: Mapping[str, Any]) -> None:
        """Validate `requested_values` for `concept`, and queue those that differ from its current edits.

        Values are booleans or text; "" clears a text field.
        """
        concept = self._dictionary_store.validate_concept_id(index(concept))
        fields = {field: _validate_field(field, field_value) for field, field_value in requested_values.items()}
        self._resolve_category_fields(concept, fields)
        if fields.pop("verified", None):
            resolved_label = self.resolver.resolve_label(concept, fields)
            if not resolved_label.name:
                raise UserError(f"Concept {concept} has no label to verify. Give it a name as well.")
            entry = self.resolver.best_labels.get(concept)
            if not resolved_label.verified:
                fields["verified"] = VerifiedLabel(entry.label, entry.source) if entry else VerifiedLabel(None, None)
        elif "verified" in requested_values:
            fields["verified"] = None
        current_values = {"name": None, "verified": None, "excluded": False}
        current_values |= self.resolver.edits.get(concept, {})
        if fields := {
            field: field_value
            for field, field_value in fields.items()
            if (field, field_value) not in current_values.items()
        }:
            self._edits[concept] = fields

    def _resolve_category_fields(self, concept: int, fields: FieldValues) -> None:
        """Set both category and subcategory in `fields` if either is present.

        Storing them together prevents relabelling from leaving a subcategory under a different category.
        """
        if not {"category", "subcategory"} & {*fields}:
            return
        current_label = self.resolver.resolve_label(concept)
        category = current_label.category
        if "category" in fields:
            category = fields["category"] and (
                self.find_category(fields["category"]) or self._create_category(fields["category"])
            )
        is_same_category = (category and category.id) == (current_label.category and current_label.category.id)
        fields.setdefault("subcategory", current_label.subcategory if is_same_category else None)
        if fields["subcategory"] and not category:
            raise UserError(f"Concept {concept} has no category to hold a subcategory. Give it a category as well.")
        if category and (requested_subcategory := fields["subcategory"]):
            fields["subcategory"] = next(
                (
                    name
                    for name in category.subcategories
                    if slugify_category(name) == slugify_category(requested_subcategory)
                ),
                requested_subcategory,
            )
        if category and is_same_category and category.aesthetic is not None:
            # An unchanged category preserves the aesthetic flag, even if it differs from the category's flag.
            category = category._replace(aesthetic=self.resolver.resolve_label(concept, {"aesthetic": None}).aesthetic)
        fields["category"] = category and category._replace(subcategories=())

    def _create_category(self, name: str) -> Category:
        if not slugify_category(name):
            raise UserError(f"The category {name!r} has no letter or digit. Give it a name.")
        self._categories[slugify_category(name)] = Category(slugify_category(name), name, None)
        self._new_categories.append(name)
        return self._categories[slugify_category(name)]

    def save(self, origin: str) -> Outcome:
        """Store the queued edits as one change, recording `origin`."""
        change_number = EditStore(self._dictionary_store).add_edits(self._edits, origin)
        message = (
            f"{format_count(len(self._edits), 'concept')} edited, as change {change_number}."
            if change_number
            else "Nothing changed."
        )
        if self._new_categories:
            message += f" New categories: {'; '.join(self._new_categories)}."
        details = {"change": change_number, "concepts": list(self._edits), "new_categories": self._new_categories}
        return Outcome("review", message, details)


def list_categories(resolver: LabelResolver) -> list[Category]:
    """Return the categories of the active tree, then those that user edits added or retained from an earlier tree."""
    categories_by_id = dict(resolver.categories)
    for fields in resolver.edits.values():
        if category := fields.get("category"):
            categories_by_id.setdefault(category.id, category)
    return list(categories_by_id.values())


def _validate_field(field: str, field_value: Any) -> Any:
    if field in MAX_TEXT_LENGTHS:
        if not isinstance(field_value, str):
            raise UserError(f"The {field} must be text, not {field_value!r}.")
        if len(text := normalize_text(field_value)) > MAX_TEXT_LENGTHS[field]:
            raise UserError(f"The {field} has {len(text):,} characters. Shorten it to {MAX_TEXT_LENGTHS[field]:,}.")
        return text or None
    try:
        return _BOOL_ADAPTER.validate_python(field_value)
    except ValidationError:
        raise UserError(f"{field} must be True or False, not {field_value!r}.") from None


def undo_change(dictionary_store: DictionaryStore, concept: int | None, change: int | None) -> Outcome:
    """Undo `change` (default: the latest) for `concept` (default: all of its concepts)."""
    edit_store = EditStore(dictionary_store)
    if concept is not None:
        dictionary_store.validate_concept_id(concept)
    active_edits = [
        edit
        for edit in edit_store.read_history()
        if not edit.undone and concept in (None, edit.concept) and change in (None, edit.change)
    ]
    if not active_edits:
        scope = " of ".join(
            f"{noun} {number}" for noun, number in (("change", change), ("concept", concept)) if number is not None
        )
        raise UserError(f"There is nothing to undo{scope and f' in {scope}'}. See `louvre review list`.")
    latest_edits = [edit for edit in active_edits if edit.change == active_edits[-1].change]
    edit_store.undo_edits(latest_edits)
    concepts = list(dict.fromkeys(edit.concept for edit in latest_edits))
    message = f"Change {latest_edits[0].change} undone for {format_count(len(concepts), 'concept')}."
    return Outcome("review", message, {"change": latest_edits[0].change, "concepts": concepts})


def list_edit_rows(dictionary_store: DictionaryStore) -> list[dict[str, Any]]:
    """Return every edit, oldest first, with its value formatted as a user would type it."""

    def format_value(field: str, field_value: Any) -> str:
        if field in MAX_TEXT_LENGTHS:
            return field_value.name if isinstance(field_value, Category) else field_value or ""
        return "yes" if field_value else "no"

    return [
        {name: attribute_value for name, attribute_value in edit._asdict().items() if name != "id"}
        | {"value": format_value(edit.field, edit.value)}
        for edit in EditStore(dictionary_store).read_history()
    ]
