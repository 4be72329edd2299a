"""A generator's deviations from the other generators of its cohort."""

from typing import Any

import pandas as pd
from markupsafe import Markup

from dashboards import groups
from dashboards.charts import show_download_button
from dashboards.components.cards import render_concept_card, render_concept_chip
from dashboards.components.comparison import render_group_heading
from dashboards.components.profile_cards import join_concept_labels, render_group_concept_card
from dashboards.groups import GroupView
from dashboards.markup import render_bar_legend, render_bar_row, render_grid, render_note, show_html, tag
from dashboards.session import Session
from interp.stats.profile_differences import DISCOVERY_Q, select_top_deviations
from interp.text import format_count
from sae.errors import UserError

MAX_CARDS = 4
MAX_BARS = 8
_COLUMNS = ["cohort", "group", "concept", "z", "effect", "ci_low", "ci_high", "q", "compression"]
_AUDIT_SOURCE_NOTE = "From the audit, on its concepts only."
_PROFILE_SOURCE_NOTE = (
    "From the profiles, on all concepts. An audit’s q would differ, since it counts all of its own tests."
)


def _load_deviations(session: Session) -> tuple[pd.DataFrame, str]:
    """Return the deviations and a note on their source: an up-to-date audit, so that pages agree, or else `profile`."""
    try:
        audit = session.workspace.read_audit()
    except UserError:
        audit = None
    if audit and not audit.stale:
        return audit["deviations"][_COLUMNS], _AUDIT_SOURCE_NOTE
    return session.collection.reader.deviations.assign(compression=False)[_COLUMNS], _PROFILE_SOURCE_NOTE


def _rank_deviations(session: Session, group_view: GroupView) -> tuple[pd.DataFrame, str]:
    def index_deviations() -> tuple[pd.DataFrame, dict, str]:
        table, source_note = _load_deviations(session)
        return table, table.groupby(["cohort", "group"]).indices, source_note

    table, indices_by_group, source_note = groups.get_cached_result(
        session, "deviations", session.version, index_deviations, max_entries=1
    )
    group_rows = table.iloc[indices_by_group.get((group_view.cohort, group_view.group.name), [])]
    return select_top_deviations(
        group_rows[~group_rows.concept.isin(groups.get_excluded_concepts(session))], group_view.profile
    ), source_note


def _get_file_name(source_note: str) -> str:
    return "audit-deviations" if source_note == _AUDIT_SOURCE_NOTE else "deviations"


def format_q_value(q_value: float) -> str:
    return "untested" if pd.isna(q_value) else "q < 0.001" if q_value < 0.001 else f"q {q_value:.3f}"


def _describe_discoveries(ranked_rows: pd.DataFrame) -> str:
    discovery_count = ranked_rows.discovery.sum()
    summary = (
        f"{format_count(discovery_count, 'concept')} beyond chance"
        if discovery_count
        else "No difference is beyond chance"
    )
    return f"{summary} (q < {DISCOVERY_Q})."


def show_deviation_cards(session: Session, group_view: GroupView) -> None:
    collection, (ranked_rows, source_note) = session.collection, _rank_deviations(session, group_view)
    positive_rows, negative_rows = (
        rows.head(MAX_CARDS) for rows in (ranked_rows[ranked_rows.effect > 0], ranked_rows[ranked_rows.effect < 0])
    )
    elements = [
        tag("h2", "How it departs from the other generators"),
        render_note(
            "The difference in mean strength on the same prompts, with its 95% interval. ",
            f"{_describe_discoveries(ranked_rows)} {source_note}",
        ),
    ]
    if len(positive_rows):
        cards = (
            render_group_concept_card(collection, group_view, row.concept, _render_effect(row))
            for row in positive_rows.itertuples()
        )
        elements += [tag("h3", "It has more of"), render_grid("cards", cards)]
    if len(negative_rows):
        cards = (
            render_concept_card(collection, row.concept, _render_effect(row)) for row in negative_rows.itertuples()
        )
        elements += [
            tag("h3.later", "It has less of"),
            render_note("These pictures show the concept, not this generator."),
            render_grid("cards", cards),
        ]
    show_html(*elements)
    show_download_button(lambda: join_concept_labels(collection, ranked_rows), _get_file_name(source_note))


def _render_effect(row: pd.Series) -> Markup:
    interval = f" ({row.ci_low:+.2f} to {row.ci_high:+.2f})" if pd.notna(row.ci_low) else ""
    verdict = tag("b", "beyond chance") if row.discovery else "may be chance"
    estimate_text = f"{row.effect:+.2f}{interval} · "
    return tag(
        "span",
        estimate_text,
        verdict,
        " ",
        render_compression_mark(row),
        title=f"z {row.z:+.1f}, {format_q_value(row.q)}",
    )


def render_compression_mark(row: Any) -> Markup:
    tooltip = "The generators’ files are stored differently, and that alone could cause much of this"
    return tag("span.badge", "may be compression", title=tooltip) if row.compression else Markup()


def show_deviation_bars(session: Session, group_views: list[GroupView]) -> None:
    collection = session.collection
    tables, source_notes = zip(*(_rank_deviations(session, group_view) for group_view in group_views), strict=True)
    max_effect = pd.concat([table.head(MAX_BARS) for table in tables]).effect.abs().max()
    columns = []
    for group_view, ranked_rows in zip(group_views, tables, strict=True):
        rows = [
            tag(
                "div.deviation" if row.discovery else "div.deviation.faint",
                render_bar_row(
                    render_concept_chip(collection, row.concept),
                    row.effect / max_effect,
                    f"{row.effect:+.1f} · {format_q_value(row.q)}",
                    signed=True,
                ),
                render_compression_mark(row),
                title=f"z {row.z:+.1f}",
            )
            for row in ranked_rows.head(MAX_BARS).itertuples()
        ]
        direction_labels = tag("div.deviation", render_bar_legend("less", "more")) if rows else Markup()
        columns.append(
            tag(
                "div.side",
                render_group_heading(group_view),
                render_note(_describe_discoveries(ranked_rows)),
                direction_labels,
                *rows,
            )
        )
    legend = "The difference in mean strength from all the others given these prompts. A faint bar may be chance."
    show_html(
        tag("h2", "How each departs from the other generators"),
        render_note(f"{legend} {source_notes[0]}"),
        render_grid("sides", columns),
    )
    show_download_button(lambda: join_concept_labels(collection, pd.concat(tables)), _get_file_name(source_notes[0]))
