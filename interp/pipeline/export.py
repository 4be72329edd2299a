"""Exporting a table as CSV or Parquet. Large tables are streamed one shard at a time."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from interp.audit.inputs import get_audit_state, read_audit
from interp.audit.tables import TABLE_NAMES
from interp.corpus.records import iter_live_shards
from interp.exemplars.indexing import iter_live_codes
from interp.monitoring.results import build_export_table
from interp.progress import Outcome
from interp.results.reader import Reader
from interp.runtime.context import Context
from interp.tabular.tables import escape_formulas, write_csv
from interp.text import format_count
from interp.workspace.atomic_files import write_file_atomically
from interp.workspace.scores import ScoreStore
from sae.errors import UserError

EXPORT_TABLE_STAGES: dict[str, str | None] = {
    "images": None,
    "embeddings": None,
    "codes": "index",
    "concepts": "index",
    "exemplars": "index",
    "taxonomy": "index",
    "profiles": "profile",
    "deviations": "profile",
    "references": "profile",
    "curve": None,
    "calls": None,
    "scores": None,
    "monitor": None,
    "monitor-concepts": None,
    **{f"audit-{name.replace('_', '-')}": "audit" for name in TABLE_NAMES},
}
"""Maps each table to the stage that must be refreshed before it is exported, if any."""
_DIFFERENCES_FROM_AUDIT = {
    "deviations": "Their q is not the audit's.",
    "references": "They have no intervals, and do not follow the audit's options.",
}


def export_table(context: Context, table: str, path: Path) -> Outcome:
    """Write `table` atomically to `path`, in the format of its suffix: .csv or .parquet."""
    suffix = path.suffix.lower()
    if table not in EXPORT_TABLE_STAGES:
        raise UserError(f"There is no table {table!r}. Choose from {', '.join(EXPORT_TABLE_STAGES)}.")
    if suffix not in (".csv", ".parquet") or path.is_dir():
        raise UserError(f"Cannot export to {path}. Give -o a file name ending in .csv or .parquet.")
    if table == "embeddings" and suffix == ".csv":
        raise UserError("Embeddings are exported as Parquet only. Give -o a file name ending in .parquet.")
    if context.store.is_managed_path(path):
        raise UserError(f"{path} is among the workspace's own files. Give -o another path.")
    chunks = _iter_table_chunks(context, table)
    first_chunk = next(chunks, None)
    if first_chunk is None:
        raise UserError("This workspace has no images. Run `louvre add DIR`.")
    row_count = 0
    with write_file_atomically(path) as temporary_path:
        if suffix == ".csv":
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                for chunk in chain([first_chunk], chunks):
                    write_csv(escape_formulas(chunk.to_pandas()), file, header=chunk is first_chunk)
                    row_count += len(chunk)
        else:
            with pq.ParquetWriter(temporary_path, first_chunk.schema) as writer:
                for chunk in chain([first_chunk], chunks):
                    writer.write_table(chunk)
                    row_count += len(chunk)
    message = f"{format_count(row_count, 'row')} written to {path}.{_get_export_note(context, table, row_count)}"
    return Outcome("export", message, {"rows": row_count, "path": str(path)})


def _get_export_note(context: Context, table: str, row_count: int) -> str:
    if table.startswith("audit-") and not row_count:
        return " `louvre audit` says why there are none."
    if table in _DIFFERENCES_FROM_AUDIT and get_audit_state(context) != "missing":
        return f" {_DIFFERENCES_FROM_AUDIT[table]} To quote the audit or its report, export audit-{table}."
    return ""


def _iter_table_chunks(context: Context, table: str) -> Iterator[pa.Table]:
    store, manifest = context.store, context.store.read_manifest()
    if table == "embeddings":
        store.verify_embedding_checksums(manifest.shards)
        for shard, shard_image_ids, rows in iter_live_shards(store, manifest):
            vectors = shard.read_embeddings()[rows].astype(np.float32)
            embedding_column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            yield pa.table({"image_id": pa.array(shard_image_ids, pa.string()), "embedding": embedding_column})
    elif table == "codes":
        for image_ids, codes in iter_live_codes(store, manifest, context.get_dictionary_store()):
            rows = np.repeat(np.arange(len(image_ids)), np.diff(codes.indptr))
            image_id_column = pa.array(image_ids, pa.string()).take(rows)
            yield pa.table(
                {"image_id": image_id_column, "concept": codes.indices.astype(np.int64), "activation": codes.data}
            )
    else:
        yield pa.Table.from_pandas(_read_full_table(context, table), preserve_index=False)


def _read_full_table(context: Context, table: str) -> pd.DataFrame:
    if table.startswith("audit-"):
        audit = read_audit(context)
        return audit.join_labels(audit[table.removeprefix("audit-").replace("-", "_")])
    if table.startswith("monitor"):
        return build_export_table(context, table)
    if table == "calls":
        return context.get_dictionary_store().request_log.read_table()
    if table == "scores":
        return ScoreStore(context.get_dictionary_store()).read_table()
    return getattr(Reader(context), table)
