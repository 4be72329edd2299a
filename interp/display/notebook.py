"""Notebook displays: the choice of a template for each result, and its variables. Templates escape all text."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import pandas as pd
from PIL import Image

from interp.audit.inputs import read_audit
from interp.audit.report.view import views
from interp.audit.tables import SECTIONS, Audit
from interp.autointerp.label_resolution import read_tree_summary
from interp.display import NO_MATHJAX_CLASSES, formatting, report_page, report_sections
from interp.display.cards import LABEL_MARKS, CardImage, ConceptCard, encode_square_thumbnail
from interp.display.environment import ENVIRONMENT
from interp.figures.audit_marks import as_svg
from interp.pipeline.status import Status
from interp.profiles.comparison import Comparison, GroupProfile
from interp.progress import Outcome
from interp.results.concept_names import PROTOTYPE_FLAG_MESSAGES, build_category_table, format_label_source
from interp.results.reader import Reader
from interp.runtime.context import Context
from sae.dictionary import Dictionary
from sae.errors import UserError
from steering.styles import StyleProfile

_DISPLAY_NAMES_BY_TYPE = {Status: "status", Comparison: "comparison", GroupProfile: "group_profile"}


@dataclass(frozen=True)
class Display:
    """An HTML fragment with embedded styles and images, and no script."""

    name: str
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return self.html


def get_dictionary_id(displayed_object: Any) -> str | None:
    """Return the id of the dictionary that `displayed_object` belongs to, or None if it does not record one."""
    return (
        displayed_object.id
        if isinstance(displayed_object, Dictionary)
        else displayed_object.dictionary
        if isinstance(displayed_object, StyleProfile)
        else None
    )


def build_display(displayed_object: Any, context: Context | None, limit: int = 12) -> Display:
    """Return a display of at most `limit` items of `displayed_object`. Without a `context` it has no images."""
    if limit < 1:
        raise UserError(f"Cannot show {limit} items: n must be at least 1.")
    display_name, *arguments = _select_display(displayed_object, context)
    return _render_display(context, display_name, arguments, limit)


def _select_display(displayed_object: Any, context: Context | None) -> tuple[Any, ...]:
    """Return the name of the display for `displayed_object`, followed by the arguments of its macro."""
    if type(displayed_object) in _DISPLAY_NAMES_BY_TYPE:
        return _DISPLAY_NAMES_BY_TYPE[type(displayed_object)], displayed_object
    match displayed_object:
        case Outcome():
            return "outcomes", [displayed_object]
        case Audit():
            return "findings", displayed_object, views(displayed_object)
        case StyleProfile():
            return (
                "style",
                displayed_object,
                pd.DataFrame([element.model_dump() for element in displayed_object.concepts]),
            )
        case Dictionary():
            return "dictionary", displayed_object, context.get_dictionary_store().get_summary() if context else {}
        case Integral() if context:
            return "concept", context.get_dictionary_store().validate_concept_id(int(displayed_object))
        case pd.DataFrame() if "image_id" in displayed_object:
            return "images", displayed_object
        case pd.DataFrame() if "concept" in displayed_object and context:
            _validate_concept_ids(displayed_object["concept"], context)
            return "concept_table", displayed_object
        case Mapping() if all(isinstance(image, Image.Image) for image in displayed_object.values()):
            return "captioned", displayed_object
        case Iterable() if not isinstance(displayed_object, str | bytes | Mapping | pd.DataFrame):
            elements = list(displayed_object)
            if all(isinstance(element, Outcome) for element in elements):
                return "outcomes", elements
            if context and all(isinstance(element, Integral) for element in elements):
                return "concepts", _validate_concept_ids(elements, context)
    raise UserError(
        f"Cannot show this {type(displayed_object).__name__}. Expected concept ids, a table with an image_id or a "
        "concept column, a dictionary, a profile, a comparison, or a mapping from captions to images."
    )


def _validate_concept_ids(concepts: Iterable[int], context: Context) -> list[int]:
    return list(map(context.get_dictionary_store().validate_concept_id, concepts))


def build_taxonomy_display(context: Context, limit: int) -> Display:
    """Return a display of the categories, with at most `limit` concepts in each."""
    return _render_display(context, "taxonomy", [read_tree_summary(context.get_dictionary_store())], limit)


def validate_section_names(section_names: Sequence[str]) -> None:
    """Raise `UserError` if any of `section_names` is not a section of an audit."""
    if unknown_names := [name for name in section_names if name not in SECTIONS]:
        raise UserError(f"An audit has no section {unknown_names[0]!r}. Choose among {', '.join(SECTIONS)}.")


def build_audit_display(context: Context, section_names: Sequence[str]) -> Display:
    """Return a display of the stored audit's `section_names`, or of its findings if there are none."""
    audit = read_audit(context)
    if not section_names:
        return build_display(audit, context)
    chapters = [
        report_page.build_chapter(str(number), view, section_names) for number, view in enumerate(views(audit), 1)
    ]
    confounds_section = report_sections.build_confounds_section(audit) if "confounds" in section_names else None
    svgs = {name: as_svg(chart) for name, chart in report_page.collect_charts(chapters, confounds_section).items()}
    return _render_display(context, "sections", [audit, section_names, chapters, confounds_section], svgs=svgs)


def _render_display(
    context: Context | None,
    display_name: str,
    arguments: Sequence[Any],
    limit: int = 0,
    svgs: Mapping[str, str] | None = None,
) -> Display:
    reader = Reader(context) if context else None
    variables = report_page.build_template_context(reader, svgs or {}) | {
        "reader": reader,
        "synthetic": context and context.store.read_manifest().synthetic,
        "limit": limit,
        "formatting": formatting,
        "quote": shlex.quote,
        "CardImage": CardImage,
        "build_card_from_row": _build_card_from_row,
        "encode_square_thumbnail": encode_square_thumbnail,
        "build_category_table": build_category_table,
        "format_label_source": format_label_source,
        "PROTOTYPE_FLAG_MESSAGES": PROTOTYPE_FLAG_MESSAGES,
        "NO_MATHJAX_CLASSES": NO_MATHJAX_CLASSES,
    }
    template = ENVIRONMENT.get_template("notebook.html")
    return Display(display_name, template.render(variables, display_name=display_name, arguments=arguments))


def _build_card_from_row(row: Mapping[str, Any]) -> ConceptCard:
    """Return a card without images from a result's own `row`, for a display that has no workspace."""
    label = formatting.format_value(row.get("label", row.get("name")))
    marks = [mark for column, mark in LABEL_MARKS.items() if row.get(column) is True]
    return ConceptCard(row["concept"], label, marks, [])
