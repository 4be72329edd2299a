"""The Runs page: training metrics, labelling progress and costs."""

import re

import pandas as pd
import streamlit as st

from dashboards import urls
from dashboards.charts import show_chart, show_download_button
from dashboards.markup import render_bar_row, render_note, render_table, show_html, tag
from dashboards.navigation import describe_dictionary
from dashboards.session import Session, current_session
from interp.figures.runs import build_frontier_figure, build_scores_figure, curves_figure
from interp.text import format_count

_METRIC_COLUMNS = {
    "concepts": ("Concepts", "{:,.0f}"),
    "l0": ("Active in an image", "{:.1f}"),
    "r2": ("Held-out R²", "{:.3f}"),
    "stable_rank": ("Stable rank", "{:.1f}"),
    "dead_share": ("Unused", "{:.1%}"),
    "steps": ("Steps", "{:,.0f}"),
}
_STATUS_LABELS = {"ok": "answered", "sent": "waiting"}


def _show_labelling_progress(session: Session) -> None:
    concepts = session.collection.concepts
    active_concepts = concepts[concepts.n_images > 0]
    completed_counts = {
        "Prototypes": active_concepts.prototype.count(),
        "Labels": active_concepts.label.count(),
        "Categories": active_concepts.category.count(),
        "Scores": active_concepts.score.count(),
        "Reviewed": (active_concepts.verified | active_concepts.excluded | active_concepts.edited).sum(),
    }
    left_column, right_column = st.columns(2, gap="large")
    with left_column:
        bars = (
            render_bar_row(tag("span", name), completed_count / max(len(active_concepts), 1), f"{completed_count:,}")
            for name, completed_count in completed_counts.items()
        )
        total_text = format_count(len(active_concepts), "concept")
        legend = f"Of the {total_text} that some image shows. Reload to follow a running job."
        show_html(tag("h2", "Labelling"), render_note(legend), tag("div.progress", *bars))
        show_download_button(
            pd.DataFrame(
                {
                    "stage": list(completed_counts),
                    "done": list(completed_counts.values()),
                    "concepts": len(active_concepts),
                }
            ),
            "progress",
        )
    with right_column:
        show_html(tag("h2", "How well the labels hold"))
        if concepts.score.count():
            score_histogram, weak_threshold = session.collection.reader.score_distribution
            show_html(render_note(f"On unseen images: 0.5 is chance, and under {weak_threshold} is weak."))
            show_chart(build_scores_figure(score_histogram, weak_threshold), score_histogram, "scores")
        elif session.has_results("label"):
            session.suggest_command("No label has been tested yet.", "score")
        else:
            session.show_stage_notice("label")


def _show_costs(session: Session) -> None:
    calls = session.collection.reader.shareable_spend
    show_html(tag("h2", "Spend"))
    if calls.empty:
        show_html(render_note("No hosted model has been called for this dictionary. Local models cost nothing."))
        return
    rows = [
        (
            *(row.job, row.source, _STATUS_LABELS.get(row.status, row.status)),
            *(f"{total:,.0f}" for total in (row.subjects, row.calls, row.input_tokens, row.output_tokens)),
            _format_cost(row.cost),
        )
        for row in calls.itertuples()
    ]
    legend = (
        f"{_format_cost(calls.cost.sum())} for this dictionary, at the prices that louvre was given; the "
        "provider’s bill decides. A call that is waiting counts at the most that it could cost."
    )
    headings = ["Job", "Model", "State", "Items now", "Calls", "Tokens in", "Tokens out", "Cost"]
    show_html(render_note(legend), render_table(headings, rows, text_column_count=3))
    show_download_button(calls, "spend")


def _format_cost(cost: float) -> str:
    return "under $0.01" if 0 < cost < 0.005 else f"${cost:,.2f}"


def _show_dictionaries(session: Session) -> None:
    dictionaries = pd.DataFrame(session.dictionaries[::-1])
    rows = [
        (
            tag(
                "span.marked",
                tag("a", row["id"], href=urls.build_url("runs", dictionary=row["id"])),
                tag("span.badge", "current") if row["current"] else "",
                tag("span.badge", "shown") if row["id"] == session.dictionary else "",
            ),
            *(
                template.format(row[name]) if pd.notna(row.get(name)) else "–"
                for name, (_, template) in _METRIC_COLUMNS.items()
            ),
        )
        for row in dictionaries.to_dict("records")
    ]
    legend = "R² is how much of an unseen image the concepts explain. Stable rank is higher where they differ more."
    headings = ["Dictionary", *(heading for heading, _ in _METRIC_COLUMNS.values())]
    show_html(tag("h2", "Dictionaries"), render_note(legend), render_table(headings, rows))
    # The `origin` and `mixture` columns contain local paths.
    show_download_button(
        dictionaries.drop(columns=["origin", "mixture"] if session.read_only else [], errors="ignore"), "dictionaries"
    )


def _show_training_curves(session: Session) -> None:
    show_html(tag("h2", "Training"))
    selected_ids = [session.status.dictionary or ""]
    if len(session.dictionaries) > 1:
        options = {row["id"]: f"{row['id'][:6]} · {describe_dictionary(row)}" for row in session.dictionaries}
        selected_ids = urls.show_multiselect("Dictionaries", "curves", options, selected_ids)
    curves = session.collection.reader.curves(selected_ids)
    if not curves:
        show_html(render_note("There is no curve: this dictionary was trained elsewhere."))
        return
    all_curves = pd.concat(curves, names=["dictionary"]).reset_index(level=0)
    for column, metric in zip(st.columns(2, gap="large"), ("mse", "dead"), strict=True):
        with column:
            show_chart(curves_figure(curves, metric), all_curves[["dictionary", "step", metric]], f"training-{metric}")


def _show_sweeps(session: Session) -> None:
    sweeps = session.collection.reader.sweeps
    show_html(tag("h2", "Sweep"))
    if not sweeps:
        session.suggest_command(
            "No sweep has compared dictionaries yet.", "sweep --axis k=16,32,64", include_dictionary=False
        )
        return
    if session.read_only:  # The name of a source's weight contains its path.
        sweeps = {name: runs.rename(columns=lambda key: re.sub("/.*/", "", key)) for name, runs in sweeps.items()}
    # A sweep's table has the settings columns first, then the metrics.
    settings = {name: list(runs.loc[:, :"stable_rank"])[:-1] for name, runs in sweeps.items()}
    options = {
        name: f"{format_count(len(runs), 'run')}: {', '.join(key for key in settings[name] if runs[key].nunique() > 1)}"
        for name, runs in sweeps.items()
    }
    name = urls.show_selectbox("Sweep", "sweep", options) if len(sweeps) > 1 else next(iter(sweeps))
    divergence_text = (
        f" {format_count(diverged_count, 'run')} diverged." if (diverged_count := sweeps[name].id.isna().sum()) else ""
    )
    show_html(
        render_note(f"A point a dictionary. None beats those on the frontier in both ways at once.{divergence_text}")
    )
    show_chart(build_frontier_figure(sweeps[name], settings[name]), sweeps[name], "sweep")


def show_runs_page(session: Session) -> None:
    show_html(tag("h1", "Runs"))
    if not session.require_stages():
        return
    if session.has_results("index") and session.has_images:
        _show_labelling_progress(session)
        _show_costs(session)
    _show_dictionaries(session)
    _show_training_curves(session)
    _show_sweeps(session)


show_runs_page(current_session())
