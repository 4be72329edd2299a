"""Sorting labels into a taxonomy, and manual edits."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.api.core import PathLike, WorkspaceBase
from interp.progress import Outcome
from sae.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from interp.workspace.taxonomies import Category


class TaxonomyMixin(WorkspaceBase):
    def taxonomy(self, *, redo: bool = False, **options: Any) -> Outcome:
        """Assign new labels to the tree. Only `redo`, or another `provider`, `model` or `start`, replaces the tree.

        `options` are the settings under [taxonomy] and [hosted], and `max_cost`, `dry_run` and `yes`.
        """
        from interp.autointerp.taxonomy.induction import build_taxonomy

        context = self._create_model_context("taxonomy", **options)
        if context.settings.taxonomy.provider == "lexicon":
            for name in ("model", "start"):
                if options.get(name):
                    raise UserError(f"--{name} needs a model to induce a tree. Add --provider local, gemini or openai.")
        self._refresh_stage("index")
        return build_taxonomy(
            context, redo=redo, allow_switch=any(options.get(name) for name in ("provider", "model", "start"))
        )

    def categories(self) -> list[Category]:
        """Return the categories of the current tree, followed by those added by edits."""
        from interp.autointerp.label_resolution import LabelResolver
        from interp.autointerp.review import list_categories

        return list_categories(LabelResolver(self._create_context().get_dictionary_store()))

    def edit(
        self,
        concept: int,
        *,
        name: str | None = None,
        description: str | None = None,
        category: str | None = None,
        subcategory: str | None = None,
        aesthetic: bool | None = None,
        verified: bool | None = None,
        excluded: bool | None = None,
    ) -> Outcome:
        """Set the fields of `concept` that are not None. No rerun overwrites them.

        "" resets `name` to the generated one, and clears any other text field. `category` is an id or a name, and a new
        name creates a category. Changing it resets `subcategory` and `aesthetic`, unless they are passed too.
        """
        from interp.autointerp.review import PendingChange

        text_fields = {"name": name, "description": description, "category": category, "subcategory": subcategory}
        boolean_fields = {"aesthetic": aesthetic, "verified": verified, "excluded": excluded}
        change = PendingChange(self._create_context().get_dictionary_store())
        change.set_fields(
            concept,
            {
                field: field_value
                for field, field_value in (text_fields | boolean_fields).items()
                if field_value is not None
            },
        )
        return change.save("edit")

    def undo(self, concept: int | None = None, *, change: int | None = None) -> Outcome:
        """Revert the latest edit or import, or the one numbered `change`. With `concept`, only for that concept."""
        from interp.autointerp.review import undo_change

        return undo_change(self._create_context().get_dictionary_store(), concept, change)

    def edits(self) -> pd.DataFrame:
        """Return a row for each field ever edited, oldest first."""
        import pandas as pd

        from interp.autointerp.review import list_edit_rows

        column_types = {"change": "int64", "concept": "int64"}
        column_types |= dict.fromkeys(["field", "value", "origin", "created"], "str") | {"undone": "bool"}
        return pd.DataFrame(
            list_edit_rows(self._create_context().get_dictionary_store()), columns=list(column_types)
        ).astype(column_types)

    def export_review(self, path: PathLike, *, force: bool = False) -> Outcome:
        """Write the labels to the CSV file `path`, to edit in a spreadsheet. `force` replaces an edited file."""
        from interp.autointerp.review_sheets import export_review_sheet

        self._refresh_stage("index")
        return export_review_sheet(self._create_context(), Path(path).expanduser(), force=force)

    def import_review(self, path: PathLike) -> Outcome:
        """Store the cells that were changed in the review sheet at `path`, as one change."""
        from interp.autointerp.review_sheets import import_review_sheet

        return import_review_sheet(self._create_context().get_dictionary_store(), Path(path).expanduser())
