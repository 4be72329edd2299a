"""The audit's sentences about its data and their limits."""

from collections.abc import Iterator, Mapping

import pandas as pd

from interp.audit.data_loading import AuditInputs
from interp.audit.formatting import format_concept_label, format_range
from interp.audit.inputs import AuditOptions
from interp.autointerp.vocabulary import Vocabulary
from interp.profiles.image_filters import has_mixed_formats
from interp.stats.reference_similarity import REFERENCE_KINDS
from interp.stats.reporting import Sentence
from interp.stats.shifts import iterate_successive_releases
from interp.text import format_count, format_list

Tables = Mapping[str, pd.DataFrame]
_POOR_FIT_RATIO = 1.5  # a multiple of the median generator's unexplained variance
_MAX_SIZE_RATIO, _MAX_CROP_DIFFERENCE = 1.4, 0.1


def get_reference_names(options: AuditOptions) -> dict[str, str]:
    """Return the display name of each reference: the groups that `options` names, or the default."""
    default_names = {"photo": "the photographs", "artwork": "the artworks"}
    return {
        reference_kind: format_list(getattr(options, reference_kind), 3) or default_names[reference_kind]
        for reference_kind in REFERENCE_KINDS
    }


def describe_scope(audit_inputs: AuditInputs, vocabulary: Vocabulary, tables: Tables) -> Iterator[Sentence]:
    """Yield the sentences on what was audited, and on the dictionary's fit and origin."""
    records, fit = audit_inputs.data.records, tables["fit"]
    fit = fit[
        fit["group"].isin(records["group"])
        & fit["kind"].isin(["generated", "unknown"] if audit_inputs.assumes_generated else ["generated"])
    ]
    text = (
        f"{format_count(len(records), 'image')} from {format_count(len(fit), 'generator')}, measured on "
        f"{vocabulary.description}."
    )
    if len(vocabulary_fractions := fit["vocabulary_share"].dropna()):
        text += f" These hold {format_range(vocabulary_fractions, '.0%')} of a generator's activation."
    if len(r2_values := fit.dropna(subset="r2").set_index("group")["r2"]):
        text += f" The dictionary reconstructs {format_range(r2_values, '.0%')} of a generator's variance."
    reference_groups = [rows[["kind", "group"]].drop_duplicates() for rows in audit_inputs.references.values()]
    if reference_groups and len(r2_values := tables["fit"].merge(pd.concat(reference_groups))["r2"].dropna()):
        text += f" For the references' groups it is {format_range(r2_values, '.0%')}."
    yield Sentence("scope", None, "finding", text)
    notes = [vocabulary.caveat]
    unexplained_variance = 1 - fit.set_index("group")["r2"]
    if len(poor_fits := unexplained_variance[unexplained_variance > _POOR_FIT_RATIO * unexplained_variance.median()]):
        notes.append(
            f"The dictionary fits {format_list(poor_fits.index)} worse than the rest, so it misses more of their look."
        )
    if audit_inputs.unknown_groups and audit_inputs.assumes_generated:
        notes.append(
            f"No image has the kind `generated`, so the groups of unknown kind are taken for generators: "
            f"{format_list(audit_inputs.unknown_groups)}. `--kind generated` says so when adding them."
        )
    elif audit_inputs.unknown_groups:
        notes.append(
            f"Groups of unknown kind are left out: {format_list(audit_inputs.unknown_groups)}. Add them again with "
            "`--kind`."
        )
    if match_count := audit_inputs.training_image_count:
        training_data = (
            "the audited images"
            if match_count == len(records)
            else f"a collection that holds {match_count:,} of the audited images"
        )
        has_only_generators = len(tables["fit"]) == len(fit)
        notes.append(
            f"The dictionary was trained on {training_data}. It saw no generator's name, so the tests hold, but its "
            "fit to them is flattering and its concepts are partly their own."
            + (
                " To measure them on independent concepts, use a bundle: `louvre run FOLDER --dictionary BUNDLE` in a "
                "new workspace."
                if has_only_generators
                else ""
            )
        )
    if audit_inputs.origin != "trained":
        notes.append(
            "The dictionary was made elsewhere, and louvre cannot tell whether it was trained on these images or on "
            "these generators. If so, the tests hold, but its fit to them is flattering."
        )
    prompted_records = records.dropna(subset=["prompt_id", "prompt"])
    if match_count := (
        prompted_records.groupby(["prompt_set", "prompt_id"], dropna=False)["prompt"].nunique() > 1
    ).sum():
        notes.append(
            f"The text differs between images under {format_count(match_count, 'prompt id')}. They are matched by id, "
            "which is right if a service reworded them; if they come from different banks, give each bank its own "
            "`prompt_set`."
        )
    if len(tables["cohorts"]) > 1:
        notes.append("Each cohort is audited on its own prompts. Numbers from two cohorts cannot be compared.")
    yield from (Sentence("scope", None, "note", note) for note in notes if note)
    if tables["cohorts"].empty:
        text = "No generators are compared: that needs two with prompts in common, or two with no prompts at all."
        yield Sentence("deviations", None, "missing", text)


def describe_limits(audit_inputs: AuditInputs, tables: Tables) -> Iterator[Sentence]:
    """Yield the sentences on missing references, categories and release dates."""
    references, records = audit_inputs.data.references, audit_inputs.data.records
    if missing_kinds := [reference_kind for reference_kind in REFERENCE_KINDS if reference_kind not in references]:
        add_commands = " and ".join(f"`louvre add FOLDER --kind {reference_kind}`" for reference_kind in missing_kinds)
        text = (
            f"There is no {' or '.join(missing_kinds)} reference, so there is no "
            f"margin{' and no nearest artist' if audit_inputs.data.artists is None else ''}. Add references with "
            f"{add_commands}, name any group with `--{missing_kinds[0]} GROUP`, or use a bundle that brings its own: "
            "`louvre run FOLDER --dictionary BUNDLE` in a new workspace."
        )
        yield Sentence("references", None, "missing", text)
    if not references:
        yield Sentence("drift", None, "missing", "Drift is measured against the references, and there are none.")
    else:
        text = "References differ from the generators' images in subject and in file history, as well as in style."
        if audit_inputs.reference_groups["bundled"].any():
            text += (
                " Those from the bundle are mean profiles without images, so their files are not checked and no "
                "margin is matched by subject."
            )
        if single_group_kinds := [
            reference_kind for reference_kind, reference in references.items() if len(reference.names) == 1
        ]:
            text += (
                f" The intervals take the {' and '.join(single_group_kinds)} reference as exact, since it is a single "
                "group."
            )
        if reference_generators := sorted({name for reference in references.values() for name in reference.generators}):
            text += (
                " A generator is not measured against a reference that it is part of: "
                f"{format_list(reference_generators)}."
            )
        yield Sentence("references", None, "note", text)
    if tables["vocabulary"]["category"].isna().all():
        yield Sentence("categories", None, "missing", "No concept has a category yet. Run `louvre label`.")

    compared_generators = tables["generators"].dropna(subset="cohort").drop_duplicates("group")
    if len(undated_names := compared_generators["group"][compared_generators[["family", "year"]].isna().any(axis=1)]):
        text = (
            "Without both a `family` and a `release_date` in the catalog, these are in no trend and no pair of "
            f"releases: {format_list(undated_names)}. One of a generator's rows is enough; then add its source again."
        )
        yield Sentence("drift", None, "note", text)
    all_generators = tables["generators"]
    cohorts = {name: set(rows["cohort"].dropna()) for name, rows in all_generators.groupby("group")}
    uncompared_pairs = [
        f"{earlier_release} with {later_release}"
        for _, earlier_release, later_release in iterate_successive_releases(all_generators.drop_duplicates("group"))
        if not cohorts[earlier_release] & cohorts[later_release]
    ]
    if uncompared_pairs:
        text = (
            f"Not compared, since they share no cohort: {format_list(uncompared_pairs)}. `louvre compare` takes any "
            "two."
        )
        yield Sentence("releases", None, "missing", text)
    if len(unconfirmed_names := records["group"][records["date_source"].eq("table, unconfirmed")].unique()):
        text = (
            f"Check the release dates of {format_list(unconfirmed_names)}: they are from louvre's own table, and "
            "unconfirmed."
        )
        yield Sentence("drift", None, "note", text)
    for name, value_counts in records.groupby("group")[["family", "release_date"]].nunique().iterrows():
        if value_counts.max() > 1:
            text = f"The catalog gives {name} more than one family or release date. The first is used."
            yield Sentence("drift", None, "note", text)


def describe_file_confounds(tables: Tables) -> Iterator[Sentence]:
    """Yield the sentences on excluded images, and on differences in file format, size and shape."""
    exclusion_counts = [f"{row.n:,} of {row.group} ({row.reason})" for row in tables["failed"].itertuples()]
    text = (
        f"Left out as blank, failed or copied: {format_list(exclusion_counts)}. Refusals change what a generator is "
        "judged on."
    )
    yield Sentence("confounds", None, "note", text if exclusion_counts else "No image was left out as blank or failed.")
    formats = tables["formats"][tables["formats"]["kind"].eq("generated")]
    if formats.empty:
        yield Sentence("confounds", None, "missing", "Ready-made embeddings carry no size or format to check.")
        return
    for cohort, members in tables["generators"].groupby("cohort"):
        rows = formats[formats["group"].isin(members["group"])]
        shorter_sides, differences = rows[["width", "height"]].min(axis=1), []
        if has_mixed_formats(rows):
            differences.append(f"format ({format_list(sorted(set(rows['formats'])), 4)})")
        if shorter_sides.max() > _MAX_SIZE_RATIO * shorter_sides.min():
            differences.append(f"size (shorter side {format_range(shorter_sides, ',.0f')} px)")
        if rows["cropped"].max() - rows["cropped"].min() > _MAX_CROP_DIFFERENCE:
            differences.append(
                f"shape ({format_range(rows['cropped'], '.0%')} of an image lies outside the central square)"
            )
        metadata_classifier = tables["classifier"].query(
            "cohort == @cohort and inputs == 'file metadata' and ci_low > 1"
        )
        if len(metadata_classifier) and not differences:
            differences.append(
                f"exact size, which alone names a generator at {metadata_classifier['multiple'].iloc[0]:.1f} times "
                "chance"
            )
        text = (
            f"The generators' files differ in {format_list(differences)}. Concepts of grain, sharpness or framing may "
            "show that."
        )
        no_difference_text = "The generators' files are alike in format, size and shape."
        yield Sentence("confounds", cohort, "note", text if differences else no_difference_text)


def describe_compression(tables: Tables) -> Sentence:
    """Return the sentence that reports the re-encoding check."""
    check_table, vocabulary, deviations = tables["reencoding"], tables["vocabulary"], tables["deviations"]
    moved_concepts = vocabulary[vocabulary["compression"]].drop(columns="compression").merge(check_table, on="concept")
    moved_concepts = moved_concepts.sort_values("shift", key=abs, ascending=False)
    check_description = (
        f"{format_count(check_table['n_images'].max(), 'image')} again as {check_table['codec'].max()} of quality "
        f"{check_table['quality'].max()}"
    )
    if moved_concepts.empty:
        return Sentence(
            "confounds", None, "note", f"Saving {check_description} moved no concept of the vocabulary detectably."
        )
    text = (
        f"Saving {check_description} moved {format_count(len(moved_concepts), 'concept')} of the vocabulary: "
        f"{format_list(map(format_concept_label, moved_concepts.itertuples()), 4)}. Between generators whose formats "
        "differ, that could be half or more of the effect in "
        f"{(deviations['compression'] & deviations['discovery']).sum():,} of the {deviations['discovery'].sum():,} "
        "discoveries. The check cannot see compression from before a file was saved."
    )
    return Sentence("confounds", None, "note", text)
