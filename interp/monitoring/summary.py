"""A run's summary text and overview table, for the command line and the dashboards."""

import pandas as pd

from interp.monitoring.run_tables import RunTables
from interp.text import format_count, format_table

ERROR_CONTROL_NOTE = (
    "Intervals are 95%, paired over prompts and unadjusted. A concept has moved where an exact test gives q < 0.05, "
    "adjusted over all of the run's concepts and checkpoints. With the same seeds, even a slight change can be "
    "shown: go by its size, and by the drift."
)
_MAX_LISTED_CONCEPTS = 6


def _format_number(number: float, format_spec: str = ".4f") -> str:
    return "–" if pd.isna(number) else format(number, format_spec)


def _format_change(row: pd.Series, name: str) -> str:
    change, low, high = (row[f"{name}_change{suffix}"] for suffix in ("", "_low", "_high"))
    return "–" if pd.isna(change) else f"{change:+.4f} [{_format_number(low, '+.4f')}, {_format_number(high, '+.4f')}]"


def format_overview_rows(run: RunTables) -> list[dict[str, str]]:
    """Return one row of formatted cells per checkpoint of `run`."""
    rows = []
    for _, row in run.checkpoints.iterrows():
        cells = {
            "checkpoint": row["checkpoint"],
            "samples": f"{row['n_images']} of {row['n_images'] + row['n_failed']}",
        }
        cells |= {"margin": _format_number(row["margin"], "+.4f"), "margin change": _format_change(row, "margin")}
        if run.summary["target"]:
            cells |= {"target": _format_number(row["target"]), "target change": _format_change(row, "target")}
        cells["CLIP score"] = _format_number(row["clip_score"]) if run.summary["clip"] else "unavailable"
        cells |= {"drift": _format_number(row["drift"]), "noise": _format_number(row["drift_floor"])}
        cells["moved"] = _format_number(row["n_moved"], "d")
        if row["checkpoint"] == run.summary["against"]:
            cells |= {name: "" for name in cells if name.endswith(("change", "drift", "noise", "moved"))}
        rows.append(cells)
    return rows


def format_concept_name(row: pd.Series) -> str:
    """Return the label in `row` with its concept id, because labels are not unique."""
    name = row["label"] if row["label"] == f"concept {row['concept']}" else f"{row['label']} #{row['concept']}"
    return f"{name} (weak)" if row["weak"] else name


def explain_unmoved_concepts(run: RunTables, checkpoint: str) -> str:
    concept_rows = run.concepts[run.concepts["checkpoint"].eq(checkpoint)]
    if concept_rows["p"].isna().all():
        return f"No concept of {checkpoint} could be tested: there are too few usable prompts."
    return f"No concept of {checkpoint} is shown to have moved, which is not proof that none has."


def format_run_summary(run: RunTables, checkpoint: str, new_count: int) -> str:
    """Return the report of `run` at `checkpoint`. `new_count` is the number of newly sampled checkpoints."""
    summary, rows = run.summary, format_overview_rows(run)
    lines = [
        f"{run.name} has {format_count(len(summary['samples']), 'checkpoint')}, {new_count:,} newly profiled, "
        f"over {summary['vocabulary']}. Changes are from {summary['against']}.",
        "",
        format_table(rows, list(rows[0])),
        "",
    ]
    moved_concepts = run.moved(checkpoint)
    for title, concept_rows in (
        ("Rose", moved_concepts[moved_concepts["effect"] > 0]),
        ("Fell", moved_concepts[moved_concepts["effect"] < 0]),
    ):
        descriptions = [
            f"{format_concept_name(row)} {row['before']:.2f} → {row['after']:.2f}"
            for _, row in concept_rows[:_MAX_LISTED_CONCEPTS].iterrows()
        ]
        if descriptions:
            lines.append(
                f"{title} at {checkpoint}: {'; '.join(descriptions)}"
                + (
                    f"; and {len(concept_rows) - _MAX_LISTED_CONCEPTS} more."
                    if len(concept_rows) > _MAX_LISTED_CONCEPTS
                    else "."
                )
            )
    if moved_concepts.empty and checkpoint != summary["against"]:
        lines.append(explain_unmoved_concepts(run, checkpoint))
    lines.append("The margin is the similarity to photographs minus that to artworks. " + ERROR_CONTROL_NOTE)
    if summary["no_clip"]:
        lines.append(f"The CLIP score is unavailable: {summary['no_clip']}.")
    return "\n".join([*lines, *summary["notes"]])
