"""The Monitor page: the margin, prompt adherence, shifted concepts and samples across a run's checkpoints."""

import numpy as np
import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.charts import show_download_button
from dashboards.components.sentences import render_code_spans
from dashboards.markup import render_image, render_note, render_table, show_html, tag
from dashboards.session import Session, current_session
from interp.figures.audit_marks import Chart
from interp.monitoring.charts import build_concept_dot_chart, build_concept_line_chart, build_metric_charts
from interp.monitoring.results import MonitoredRun
from interp.monitoring.summary import (
    ERROR_CONTROL_NOTE,
    explain_unmoved_concepts,
    format_concept_name,
    format_overview_rows,
)
from interp.text import format_count

_PROMPTS_PER_PAGE = 6
_MAX_SAMPLE_COLUMNS = 8
_MAX_CONCEPTS = 24
_MAX_TABLE_ROWS = 20


def _show_charts(charts: list[Chart]) -> None:
    for start in range(0, len(charts), 2):
        for column, chart in zip(st.columns(2, gap="large"), charts[start : start + 2], strict=False):
            with column:
                show_html(tag("h3.exhibit", chart.title))
                st.vega_lite_chart(spec=chart.spec | {"background": "transparent"}, width="stretch")
                show_html(render_note(chart.caption))


def _show_overview(run: MonitoredRun) -> None:
    summary, rows = run.summary, format_overview_rows(run)
    gate = summary["gate"]
    verdict = tag("p.gate.passed" if gate["passed"] else "p.gate", gate["text"]) if gate else ""
    target_text = f" The target is {summary['target']}." if summary["target"] else ""
    scope_text = (
        f"Over {summary['vocabulary']}. Changes are from {summary['against']}.{target_text} Reload to follow a "
        "running job."
    )
    clip_text = (
        f"The CLIP score is unavailable: {summary['no_clip']}."
        if summary["no_clip"]
        else f"CLIP scores are by {summary['clip']}."
    )
    if (excess_count := len(rows) - _MAX_TABLE_ROWS) > 0:
        rows = [rows[0], *rows[excess_count + 1 :]]
        scope_text += f" The table has the first checkpoint and the last {_MAX_TABLE_ROWS - 1}; its download has all."
    table_html = render_table([name[0].upper() + name[1:] for name in rows[0]], [list(row.values()) for row in rows])
    remarks = (
        tag("p.note.audit", *render_code_spans(text)) for text in (ERROR_CONTROL_NOTE, clip_text, *summary["notes"])
    )
    show_html(verdict, render_note(scope_text), tag("div.checkpoints", table_html), *remarks)
    show_download_button(run.checkpoints, "monitor")
    _show_charts(build_metric_charts(run))


def _show_shifted_concepts(run: MonitoredRun) -> None:
    names = run.concepts["checkpoint"].unique().tolist()
    if not names:
        return
    show_html(tag("h2", "Concepts"))
    checkpoint = urls.show_selectbox("Checkpoint", "checkpoint", dict(zip(names, names, strict=True)), names[-1])
    if (shifted_concepts := run.moved(checkpoint)).empty:
        show_html(render_note(explain_unmoved_concepts(run, checkpoint)))
    else:
        _show_charts(
            [
                chart
                for chart in (build_concept_dot_chart(run, checkpoint), build_concept_line_chart(run, checkpoint))
                if chart
            ]
        )
        links = (
            tag(
                "a",
                f"{'↑' if row['effect'] > 0 else '↓'} {format_concept_name(row)}",
                href=urls.build_concept_url(row["concept"]),
            )
            for _, row in shifted_concepts[:_MAX_CONCEPTS].iterrows()
        )
        show_html(tag("p.moved", *links))
    show_download_button(run.concepts, "monitor-concepts")


def _render_sample(sample: pd.Series | None, description: str) -> Markup:
    if sample is None:
        return tag("div.pending", "no sample")
    if pd.notna(sample["failure"]):  # Filtered images are hidden, and an error message may contain a path.
        return tag("div.pending", sample["failure"].partition(":")[0])
    return render_image(sample["thumbnail"], description)


def _show_samples(session: Session, run: MonitoredRun) -> None:
    names = list(run.summary["samples"])
    displayed_checkpoints = [
        names[index] for index in np.unique(np.linspace(0, len(names) - 1, _MAX_SAMPLE_COLUMNS).round().astype(int))
    ]
    show_html(tag("h2", "Samples"))
    if len(names) > _MAX_SAMPLE_COLUMNS:
        displayed_checkpoints = urls.show_multiselect(
            "Checkpoints", "shown", dict(zip(names, names, strict=True)), displayed_checkpoints
        )
    tables = {
        name: session.workspace.monitor_samples(run, name).set_index(["prompt_id", "seed"])
        for name in displayed_checkpoints
    }
    prompts = pd.concat(tables.values())["prompt"].groupby(level=[0, 1], sort=False).first()
    page_slice, pager = urls.paginate_items("monitor", len(prompts), _PROMPTS_PER_PAGE)
    cells = [tag("b.name", name, title=name) for name in displayed_checkpoints]
    for key, prompt in prompts.iloc[page_slice].items():
        text = key[0] if pd.isna(prompt) else prompt
        cells.append(tag("p.note", text))
        cells += [
            _render_sample(samples.loc[key] if key in samples.index else None, f"{name}: {text}")
            for name, samples in tables.items()
        ]
    legend = f"{format_count(len(prompts), 'sample')} a checkpoint. Along a row, the prompt and seed stay the same."
    show_html(
        render_note(legend),
        tag("div.pan", tag("div.by-checkpoint", *cells, style=f"--n:{len(displayed_checkpoints)}")),
        pager,
    )


def show_monitor_page(session: Session) -> None:
    show_html(tag("h1", "Monitor"))
    if not session.require_stages("index"):
        return
    if not (names := session.workspace.monitored_runs()):
        session.suggest_command("No checkpoints have been profiled with this dictionary yet.", "monitor CHECKPOINTS")
        return
    run = session.workspace.read_monitor(urls.show_selectbox("Run", "run", dict(zip(names, names, strict=True))))
    _show_overview(run)
    _show_shifted_concepts(run)
    _show_samples(session, run)


show_monitor_page(current_session())
