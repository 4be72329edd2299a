"""The table of resolved labels, with one row per concept."""

from dataclasses import replace

import pandas as pd

from interp.autointerp.label_resolution import LabelResolver, ResolvedLabel
from interp.autointerp.names import NAME_SEPARATOR, display_names
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.scores import read_label_scores

_COLUMN_DTYPES = {
    **dict.fromkeys(["label", "label_source", "category", "subcategory"], "str"),
    **{"aesthetic": "boolean", "runners_up": "str", "confidence": "float64"},
    **dict.fromkeys(["name", "description", "category_name", "synonym_of"], "str"),
}
_FLAG_COLUMNS = ("stale", "verified", "excluded", "edited")


def build_label_table(dictionary_store: DictionaryStore) -> pd.DataFrame:
    """Return one row per concept with its resolved label, score, flags and request status."""
    resolved_labels, stale_concepts = (
        LabelResolver(dictionary_store).resolve_labels(),
        dictionary_store.get_stale_concepts(),
    )
    names = _build_display_names(resolved_labels)
    rows = [
        (
            *(names.get(concept), label.source, label.category and label.category.id, label.subcategory),
            False if label.excluded else label.aesthetic,
            "; ".join(label.model_label.runners_up) if label.model_label else None,
            label.model_label.confidence if label.model_label and not label.is_renamed else None,
            *(label.name, label.description, label.category and label.category.name, label.synonym_of),
            # Relabelling does not change a renamed or verified label, so neither is reported as stale.
            concept in stale_concepts and not (label.is_renamed or label.verified),
            *(label.verified, label.excluded, label.edited),
        )
        for concept, label in resolved_labels.items()
    ]
    table = pd.DataFrame(rows, index=list(resolved_labels), columns=[*_COLUMN_DTYPES, *_FLAG_COLUMNS], dtype=object)
    table = (
        table.reindex(pd.RangeIndex(dictionary_store.record.concepts, name="concept"))
        .astype(_COLUMN_DTYPES)
        .reset_index()
    )
    table = table.merge(read_label_scores(dictionary_store), on=["concept", "name"], how="left")
    table = table.assign(**{column: table[column].eq(True) for column in (*_FLAG_COLUMNS, "weak")})
    statuses = table.concept.astype("str").map(dictionary_store.request_log.get_statuses("label")).astype("str")
    return table.assign(weak=table.weak & ~table.verified, label_status=statuses.mask(table.name.notna(), "ok"))


def _build_display_names(resolved_labels: dict[int, ResolvedLabel]) -> dict[int, str]:
    """Return each concept's display name. A merged label is prefixed with its synonym; a user's name is unchanged."""
    # Use labelling order and include renamed concepts, so that neither adding images nor an edit
    # changes another concept's name.
    names = display_names(
        [
            replace(label.model_label, name=label.synonym_of + NAME_SEPARATOR + label.model_label.name)
            if label.synonym_of
            else label.model_label
            for label in resolved_labels.values()
            if label.model_label
        ]
    )
    return names | {
        concept: label.name for concept, label in resolved_labels.items() if label.is_renamed and label.name
    }
