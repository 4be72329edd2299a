"""The output files of an evaluation: CSV tables, image grids and an HTML page."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from PIL import Image

from interp.evaluation.grids import MAX_GRID_ROWS
from interp.evaluation.table_formatting import TITLES, format_cells, format_unavailable_reasons
from interp.tabular.tables import escape_formulas, to_json_rows
from interp.workspace.atomic_files import write_bytes, write_file_atomically
from interp.workspace.evaluations import FIGURES, TABLES, EvaluationStore


def write_results(
    evaluation_store: EvaluationStore,
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, Image.Image],
    unavailable_reasons: Mapping[str, str],
    **template_variables: Any,
) -> None:
    """Write `tables`, `figures` and the page to `evaluation_store`.

    Files of an earlier evaluation that this one does not produce are deleted, so that all files are from one run.
    """
    for name in TABLES:
        if name in tables:
            write_bytes(
                evaluation_store.get_table_path(name), escape_formulas(tables[name]).to_csv(index=False).encode()
            )
        else:
            evaluation_store.get_table_path(name).unlink(missing_ok=True)
    for name in FIGURES:
        if name in figures:
            with write_file_atomically(evaluation_store.get_figure_path(name)) as temporary_path:
                figures[name].save(temporary_path, compress_level=1)
        else:
            evaluation_store.get_figure_path(name).unlink(missing_ok=True)
    template = jinja2.Template(files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        tables={
            name: format_cells(to_json_rows(tables[name]), unavailable_reasons) for name in TITLES if name in tables
        },
        titles=TITLES,
        figures=figures,
        reasons=format_unavailable_reasons(unavailable_reasons),
        max_grid_rows=MAX_GRID_ROWS,
        **template_variables,
    )
    write_bytes(evaluation_store.page_path, page.encode())
