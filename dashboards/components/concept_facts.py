"""The list of a concept's properties."""

import pandas as pd
from markupsafe import Markup

from dashboards import urls
from dashboards.markup import render_definitions, tag
from dashboards.session import Session
from interp.results.concept_names import PROTOTYPE_FLAG_MESSAGES, format_label_source
from interp.text import format_count


def render_score(row: pd.Series) -> str:
    if pd.isna(row.score):
        return "Not scored"
    weak_prefix = "weak, " if row.weak else ""
    return tag(
        "span", f"{row.score:.2f} ", tag("span.note", f"({weak_prefix}on unseen images: 0.5 is chance, 1 is perfect)")
    )


def render_concept_facts(session: Session, row: pd.Series) -> Markup:
    entries: dict[str, str] = {}
    if pd.isna(row.label):
        entries["Label"] = _render_missing_hint(session, "label", "Not labelled.")
    elif not row.named:
        entries["Label"] = "No name stood out."
    if pd.notna(row.category):
        category_path = " / ".join(row[["category_name", "subcategory"]].dropna())
        entries["Category"] = tag("a", category_path, href=urls.build_taxonomy_url(row.category, row.subcategory))
    if row.named and pd.notna(row.aesthetic) and not row.excluded:
        entries["About"] = "The look (aesthetic)" if row.aesthetic else "The subject (not aesthetic)"
    if pd.notna(row.label):
        entries |= {"Labelled by": format_label_source(row), "Score": render_score(row)}
        if pd.notna(row.runners_up) and row.runners_up:
            entries["Runners-up"] = row.runners_up.replace("; ", ", ")
    entries["Found in"] = f"{format_count(row.n_images, 'image')} of {session.status.images:,}"
    if pd.isna(row.prototype):
        entries["Prototype"] = _render_missing_hint(session, "render", "Not rendered.")
    elif row.prototype_flag in PROTOTYPE_FLAG_MESSAGES:
        entries["Prototype"] = f"{PROTOTYPE_FLAG_MESSAGES[row.prototype_flag]} Go by the images."
    return render_definitions(entries.items())


def _render_missing_hint(session: Session, stage: str, text: str) -> str:
    """Return `text`, with the command that runs `stage` for every concept unless the stage is skipped."""
    if session.status.get_stage_state(stage) == "skipped":
        return text
    return tag("span", f"{text} To do every concept:", tag("code", f"{session.get_stage_command(stage)} --top all"))
