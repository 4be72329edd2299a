"""The methods of an audit, as data and as a paragraph for a paper. It describes only the analyses that ran."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version

import pandas as pd

from interp.audit.data_loading import AuditInputs
from interp.audit.inputs import AuditOptions
from interp.autointerp.vocabulary import Vocabulary
from interp.stats.cells import MAX_BLOCKS
from interp.stats.classifier import FOLD_COUNT
from interp.stats.deviations import MIN_ACTIVE_PROMPTS
from interp.stats.distances import PERMUTATION_COUNT
from interp.stats.permutation import MIN_CELLS, MIN_PROMPTS
from interp.stats.reference_similarity import REFERENCE_KINDS
from interp.stats.reporting import DISCOVERY_Q
from interp.stats.stability import SPLIT_COUNT
from interp.tabular.tables import to_json_rows
from interp.text import format_count, format_list
from interp.workspace.labels import strip_source_path
from interp.workspace.manifest import Manifest

Tables = Mapping[str, pd.DataFrame]
_REFERENCE_TITLES = dict(zip(REFERENCE_KINDS, ("photographic", "art-historical"), strict=True))


def describe_methods(
    manifest: Manifest,
    options: AuditOptions,
    vocabulary: Vocabulary,
    labels: pd.DataFrame,
    audit_inputs: AuditInputs,
    tables: Tables,
    input_hashes: dict[str, str | None],
) -> dict[str, object]:
    """Return the methods of an audit, with the prose in "paragraph". `labels` has every concept of the dictionary."""
    records, reference_sets = audit_inputs.data.records, audit_inputs.data.references
    references = {
        reference_kind: format_list(reference_sets[reference_kind].names) if reference_kind in reference_sets else None
        for reference_kind in REFERENCE_KINDS
    }
    versions = {name: version(name) for name in ("louvre-interp", "numpy", "scipy")}
    audited_labels = labels[labels["concept"].isin(vocabulary.table["concept"])]
    labellers = sorted(
        {strip_source_path(source) for source in audited_labels["label_source"].dropna() if ":" in source}
    )
    sentences = [
        f"We audited {format_count(len(records), 'image')} from "
        f"{format_count(records['group'].nunique(), 'generator')} with louvre {versions['louvre-interp']}, over "
        f"{vocabulary.description}. Blank, failed and copied images were left out.",
        f"Images were embedded in the space {input_hashes['space']}, "
        f"{manifest.space and manifest.space.without_local_path()}, and encoded by the sparse dictionary "
        f"{input_hashes['dictionary']}, {_describe_origin(audit_inputs)}.",
        _describe_labelling(labels, audited_labels, labellers),
        *_describe_tests(tables),
        *_describe_references(audit_inputs.reference_groups),
        *_describe_trends(tables),
        f"The seed was {options.seed}, the hash of the images {input_hashes['images']}, and that of the vocabulary "
        f"{input_hashes['vocabulary']}.",
    ]
    methods = {"paragraph": " ".join(sentences), "seed": options.seed, "vocabulary": vocabulary.description}
    groups = to_json_rows(audit_inputs.reference_groups[["side", "group", "n_images", "bundled"]])
    return methods | {
        "references": references,
        "reference_groups": groups,
        "labellers": labellers,
        "versions": versions,
    }


def _describe_origin(audit_inputs: AuditInputs) -> str:
    if audit_inputs.origin != "trained":
        return "which was trained elsewhere"
    quantifier = f"{audit_inputs.training_image_count:,}" if audit_inputs.training_image_count else "none"
    return f"which was trained on a collection that held {quantifier} of them"


def _describe_labelling(labels: pd.DataFrame, audited_labels: pd.DataFrame, labellers: list[str]) -> str:
    text = f"Of its {format_count(len(labels), 'concept')}, {labels['name'].count():,} had a label."
    if labellers:
        text += f" Labels and aesthetic flags are model-labelled ({format_list(labellers)})."
    if audited_labels["name"].count():
        text += (
            f" Of the audited concepts, {audited_labels['score'].count():,} had their label tested on unseen images, "
            f"and {audited_labels['edited'].sum():,} were edited."
        )
    return text


def _describe_tests(tables: Tables) -> Iterator[str]:
    cohorts = tables["cohorts"]
    yield "A generator's aesthetic profile is its mean activation, with seeds averaged within a prompt."
    if cohorts.empty:
        return
    if len(paired_cohorts := cohorts[cohorts["paired"]]):
        sizes = (
            f"{row.n_generators:,} generators on {format_count(row.n_prompts, 'prompt')}"
            for row in paired_cohorts.itertuples()
        )
        yield (
            f"Generators were compared only within a prompt set, on the prompts that they share ({format_list(sizes)})."
        )
    if len(paired_cohorts) < len(cohorts):
        yield "Images without prompts were dealt at random into stand-in prompts, and are reported as unpaired."
    yield (
        "A concept's test sums the square roots of its activations, each prompt's scaled by their spread, and its "
        "p-value comes from the exact null of permuting generator labels within prompts, for concepts active in at "
        f"least {MIN_CELLS} generator-prompt cells and {MIN_PROMPTS} prompts whatever the labels. The "
        "Benjamini-Hochberg procedure was applied to each kind of claim in each cohort, at fixed shares of one "
        f"false-discovery rate of {DISCOVERY_Q} for the whole audit. Intervals of effects are unadjusted 95% t "
        "intervals over prompts, widened where a generator's variance is under its cohort's, and given from "
        f"{MIN_ACTIVE_PROMPTS} active prompts."
    )
    if len(tables["stability"]):
        yield f"Split-half agreement averages {SPLIT_COUNT} random halvings of the prompts."
    if len(tables["classifier"]):
        yield f"The ridge classifier has {FOLD_COUNT} folds split by prompt."


def _describe_references(groups: pd.DataFrame) -> Iterator[str]:
    for reference_kind, rows in groups.groupby("side", sort=False):
        text = (
            f"The {_REFERENCE_TITLES[str(reference_kind)]} reference is the mean over "
            f"{format_count(rows['n_images'].sum(), 'image')} in {format_count(len(rows), 'group')} "
            f"({format_list(rows['group'])})"
        )
        bundled_count = rows["bundled"].sum()
        quantifier = "which" if bundled_count == len(rows) else f"{bundled_count:,} of which"
        yield f"{text}, {quantifier} came with the dictionary as profiles." if bundled_count else f"{text}."
    if len(groups):
        yield (
            "A similarity is the cosine between a profile and a reference. Its interval adds a jackknife over prompts "
            "to one over the groups of a reference that has several."
        )


def _describe_trends(tables: Tables) -> Iterator[str]:
    if len(tables["releases"]) or len(tables["convergence"]):
        yield (
            f"Cosine distances are corrected for sampling noise by a jackknife over up to {MAX_BLOCKS} blocks of "
            "prompts."
        )
    if len(tables["releases"]):
        yield (
            f"Those between successive releases are tested by {PERMUTATION_COUNT:,} label swaps, and concepts shed "
            "and gained count only in pairs that differ overall (Benjamini-Bogomolov)."
        )
    if tested_names := [name for name in ("drift", "convergence") if tables[name]["ci_low"].notna().any()]:
        yield f"The t intervals of {format_list(tested_names)} come from leaving out one family at a time."
