"""The `audit` job: load the data, analyse it, check the confounds, write the findings, and store the result."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

import pandas as pd

from interp.audit import caveats, findings
from interp.audit.analysis import AuditAnalysis
from interp.audit.data_loading import AuditInputs, load_audit_inputs
from interp.audit.inputs import AuditOptions, compute_audit_hash, compute_input_hashes, load_vocabulary
from interp.audit.methods import describe_methods
from interp.audit.tables import SECTIONS, conform_to_schema
from interp.autointerp.label_table import build_label_table
from interp.autointerp.vocabulary import Vocabulary
from interp.profiles.image_filters import build_format_table, has_mixed_formats
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.stats.reporting import Sentence
from interp.tabular.tables import to_json_rows
from interp.text import format_count
from interp.workspace.audits import AuditStore
from interp.workspace.errors import ReadOnlyWorkspaceError
from interp.workspace.manifest import Manifest

_REENCODING_COLUMNS = {"concept": "int64", "shift": "float64", "moved": "bool"}


def run_audit(context: Context, options: AuditOptions) -> Outcome:
    """Run and store the audit with `options`, unless the stored one has the same inputs, and return its findings."""
    audit_store = AuditStore(context.get_dictionary_store())
    stored_methods = audit_store.read_methods() if audit_store.has_audit() else {}
    manifest, vocabulary = context.store.read_manifest(), load_vocabulary(context, options.all_concepts)
    if stored_methods.get("inputs") != compute_audit_hash(compute_input_hashes(context, manifest, vocabulary), options):
        _store_new_audit(context, options)
    elif stored_methods["reencoding"] == "unavailable":
        # Retry the re-encoding check, whose files or encoder may have been restored, if the result can be stored.
        with suppress(ReadOnlyWorkspaceError):
            _store_new_audit(context, options)
    tables, methods = audit_store.read_audit(["findings", "cohorts", "generators"])
    headline = (
        f"{format_count(tables['generators']['group'].nunique(), 'generator')} in "
        f"{format_count(len(tables['cohorts']), 'cohort')}"
    )
    details = {name: to_json_rows(tables[name]) for name in ("cohorts", "findings")} | {"methods": methods}
    return Outcome("audit", f"{headline}, over {methods['vocabulary']}.\n{_format_findings(tables)}", details)


def _store_new_audit(context: Context, options: AuditOptions) -> None:
    """Compute and store the audit with `options`. Its inputs are read under the lock, which keeps their shards."""
    dictionary_store = context.get_dictionary_store()
    with dictionary_store.lock_artefact("audit"):
        manifest, vocabulary = context.store.read_manifest(), load_vocabulary(context, options.all_concepts)
        input_hashes = compute_input_hashes(context, manifest, vocabulary)
        tables, methods = _compute_audit(context, manifest, options, vocabulary, input_hashes)
        audit_hash = compute_audit_hash(input_hashes, options)
        AuditStore(dictionary_store).write_audit(
            tables, methods | {"inputs": audit_hash, "hashes": input_hashes, "options": asdict(options)}
        )


def _compute_audit(
    context: Context,
    manifest: Manifest,
    options: AuditOptions,
    vocabulary: Vocabulary,
    input_hashes: dict[str, str | None],
) -> tuple[dict[str, pd.DataFrame], dict[str, object]]:
    """Return the tables and the methods of an audit, without storing them."""
    audit_inputs = load_audit_inputs(context, manifest, options, vocabulary)
    analysis = AuditAnalysis(audit_inputs.data, options.seed, context.progress)
    analysis.run_tests()
    tables = analysis.build_tables() | {
        "fit": conform_to_schema("fit", [audit_inputs.fit]),
        "failed": audit_inputs.failures,
    }
    reencoding_state, confound_sentences = _check_confounds(context, options, audit_inputs, tables)
    sentences = [
        *caveats.describe_scope(audit_inputs, vocabulary, tables),
        *findings.describe_findings(tables, caveats.get_reference_names(options)),
        *analysis.notes,
        *caveats.describe_limits(audit_inputs, tables),
        *confound_sentences,
    ]
    order = {name: index for index, name in enumerate(tables["cohorts"]["cohort"], 1)}
    sentences.sort(key=lambda sentence: (list(SECTIONS).index(sentence.section), order.get(sentence.cohort, 0)))
    tables["findings"] = conform_to_schema("findings", [pd.DataFrame(sentences)])
    labels = build_label_table(context.get_dictionary_store())
    methods = describe_methods(manifest, options, vocabulary, labels, audit_inputs, tables, input_hashes)
    return tables, methods | {"reencoding": reencoding_state}


def _check_confounds(
    context: Context, options: AuditOptions, audit_inputs: AuditInputs, tables: dict[str, pd.DataFrame]
) -> tuple[str, list[Sentence]]:
    """Add `formats`, `reencoding` and the `compression` flags to `tables`; return the check's state and sentences."""
    from interp.audit.reencoding import ReencodingUnavailableError, is_explained_by_compression, run_reencoding_check

    records = pd.concat([audit_inputs.data.records, *audit_inputs.references.values()], ignore_index=True)
    records = records.dropna(subset="image_id")
    tables["formats"] = formats = build_format_table(context, records)
    tables["reencoding"] = pd.DataFrame(columns=list(_REENCODING_COLUMNS)).astype(_REENCODING_COLUMNS)
    sentences = list(caveats.describe_file_confounds(tables))
    formats_are_mixed = has_mixed_formats(formats)
    if not (formats_are_mixed if options.reencode is None else options.reencode):
        if formats_are_mixed:
            text = "File formats differ and the re-encoding check was turned off, so a finding may be compression."
            sentences.append(Sentence("confounds", None, "missing", text))
        return "not run", sentences
    try:
        tables["reencoding"] = check_table = run_reencoding_check(context, records, seed=options.seed)
    except ReencodingUnavailableError as error:
        text = f"{error} Until it has run, a finding may be compression and not style."
        return "unavailable", [*sentences, Sentence("confounds", None, "missing", text)]
    tables["vocabulary"]["compression"] = tables["vocabulary"]["concept"].isin(
        check_table["concept"][check_table["moved"]]
    )
    generated_formats = formats[formats["kind"].eq("generated")]
    mixed_cohorts = [
        cohort
        for cohort, members in tables["generators"].groupby("cohort")
        if options.reencode or has_mixed_formats(generated_formats[generated_formats["group"].isin(members["group"])])
    ]
    for table in (tables["deviations"], tables["shifts"]):
        table["compression"] = is_explained_by_compression(check_table, table["concept"], table["effect"]) & table[
            "cohort"
        ].isin(mixed_cohorts)
    return "done", [*sentences, caveats.describe_compression(tables)]


def _format_findings(tables: Mapping[str, pd.DataFrame]) -> str:
    lines, has_several_cohorts = [], len(tables["cohorts"]) > 1
    for section, rows in tables["findings"].groupby("section", sort=False):
        lines += ["", SECTIONS[section]]
        lines += [
            f"  {f'[{row.cohort}] ' if has_several_cohorts and pd.notna(row.cohort) else ''}{row.text}"
            for row in rows.itertuples()
        ]
    return "\n".join(lines)
