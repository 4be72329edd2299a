"""The `report` job: an HTML page, with its tables, figures and methods as separate files."""

import json
import re
from dataclasses import replace
from pathlib import Path, PurePath

import pandas as pd

from interp.audit.inputs import read_audit
from interp.audit.report.view import views
from interp.audit.tables import TABLE_NAMES, TABLES, Audit
from interp.display import report_page, report_sections
from interp.display.report_output import ReportDestination
from interp.figures.audit_marks import as_svg
from interp.progress import Outcome
from interp.results.reader import Reader
from interp.runtime.context import Context
from interp.tabular.tables import escape_formulas
from interp.text import format_count
from interp.workspace.audits import get_report_directory
from sae.errors import UserError


def resolve_report_destination(context: Context, output: Path | None, *, force: bool = False) -> ReportDestination:
    """Return the destination for `output`, by default the workspace's report directory."""
    default_directory = get_report_directory(context.store, context.get_dictionary_store())
    if output and context.store.is_managed_path(output):
        raise UserError(f"{output} is among the workspace's own files. Pass another path to -o.")
    return ReportDestination(output or default_directory, force=force)


def write_report(context: Context, destination: ReportDestination) -> Outcome:
    """Write the stored audit's report to `destination`."""
    audit = _redact_paths(read_audit(context), context)
    chapters = [
        report_page.build_chapter(_build_chapter_key(number, view.cohort), view)
        for number, view in enumerate(views(audit), 1)
    ]
    charts = report_page.collect_charts(chapters, report_sections.build_confounds_section(audit))
    svgs = {}
    with context.progress.task("Drawing figures", len(charts)) as advance:
        for name, chart in charts.items():
            svgs[name] = as_svg(chart)
            advance(len(svgs))
    html = report_page.render_report(
        audit, Reader(context), chapters, svgs, synthetic=context.store.read_manifest().synthetic
    )

    captions = [(f"{name}.svg", chart.title, chart.caption) for name, chart in charts.items()]
    columns = [
        (name, table.rows, column, column_description.meaning)
        for name, table in TABLES.items()
        for column, column_description in table.columns.items()
    ]
    companion_files = {f"tables/{name}.csv": _encode_csv(audit.join_labels(audit[name])) for name in TABLE_NAMES}
    companion_files |= {f"figures/{name}.svg": svg.encode() for name, svg in svgs.items()}
    companion_files |= {
        "figures/captions.csv": _encode_csv(pd.DataFrame(captions, columns=["file", "title", "caption"], dtype="str")),
        "tables/columns.csv": _encode_csv(pd.DataFrame(columns, columns=["table", "a_row_is", "column", "meaning"])),
        "methods.txt": f"{audit.methods['paragraph']}\n".encode(),
        "methods.json": json.dumps(audit.methods, indent=2).encode(),
    }
    destination.write_files(html.encode(), companion_files)
    message = (
        f"Open {destination.page_path} ({len(html) / 1e6:.1f} MB). {format_count(len(TABLE_NAMES), 'table')} and "
        f"{format_count(len(svgs), 'figure')} are in {destination.directory}."
    )
    details = {
        "path": str(destination.page_path),
        "folder": str(destination.directory),
        "files": sorted(companion_files),
    }
    return Outcome("report", message, details)


def _build_chapter_key(number: int, cohort: str | None) -> str:
    """Return a key that is safe in a file name. `number` distinguishes cohorts whose sanitised names are equal."""
    return "-".join([str(number), *re.findall("[a-z0-9]+", (cohort or "").lower()[:40])])


def _encode_csv(table: pd.DataFrame) -> bytes:
    return escape_formulas(table).to_csv(index=False).encode()


def _redact_paths(audit: Audit, context: Context) -> Audit:
    """Return `audit` with local paths reduced to their last component, since reports are shared.

    Its sentences can contain paths such as a local encoder's directory.
    """
    store, manifest = context.store, context.store.read_manifest()
    candidate_paths = [str(store.root), *manifest.sources, manifest.space.model if manifest.space else ""]
    paths = sorted((path for path in candidate_paths if PurePath(path).is_absolute()), key=len, reverse=True)

    def redact_text(text: str) -> str:
        for path in paths:
            text = text.replace(path, PurePath(path).name)
        return text

    findings = audit["findings"].assign(text=audit["findings"]["text"].map(redact_text))
    methods = {**audit.methods, "paragraph": redact_text(audit.methods["paragraph"])}
    return replace(audit, tables={**audit.tables, "findings": findings}, methods=methods)
