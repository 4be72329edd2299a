"""Comparisons and profiles computed on demand, for groups of a workspace given by name."""

import pandas as pd

from interp.autointerp.vocabulary import select_vocabulary
from interp.profiles.comparison import Comparison, GroupProfile, compare_selections, compute_group_profile
from interp.profiles.computation import COMPARISON_POLICY, select_images
from interp.profiles.image_filters import build_format_table, has_mixed_formats
from interp.profiles.selectors import GroupSelection, Selector, load_selectable_records, resolve_group
from interp.results.reader import Reader
from interp.runtime.context import Context
from interp.text import format_count
from sae.errors import UserError


def compare_groups(
    context: Context, selector_a: Selector, selector_b: Selector, profile: str, all_concepts: bool, cohort: str | None
) -> Comparison:
    """Resolve the selectors `selector_a` and `selector_b`, and compare their groups as `compare_selections` does."""
    reader = Reader(context)
    vocabulary = select_vocabulary(reader.concepts, all_concepts)
    (selection_a, selection_b), notes = _resolve_selections(context, reader, selector_a, selector_b)
    comparison = compare_selections(
        selection_a, selection_b, reader.read_codes, vocabulary.table, profile, cohort, context.settings.profile
    )
    combined_records = pd.concat(
        [
            selection.records.assign(kind="", group=str(index))
            for index, selection in enumerate((selection_a, selection_b))
        ]
    )
    if len(formats := build_format_table(context, combined_records)) == 2 and has_mixed_formats(formats):
        notes.append(f"The files differ ({' against '.join(formats['formats'])}), and compression moves some concepts.")
    comparison.notes[:0] = [f"Measured on {vocabulary.description}. {vocabulary.caveat or ''}".strip(), *notes]
    return comparison


def profile_group(context: Context, group: Selector, all_concepts: bool, cohort: str | None) -> GroupProfile:
    """Resolve the selector `group`, and return its profile with intervals."""
    reader = Reader(context)
    vocabulary = select_vocabulary(reader.concepts, all_concepts)
    (selection,), notes = _resolve_selections(context, reader, group)
    group_profile = compute_group_profile(
        selection, reader.read_codes, vocabulary.table, cohort, context.settings.profile
    )
    group_profile.notes[:0] = [f"Measured on {vocabulary.description}. {vocabulary.caveat or ''}".strip(), *notes]
    return group_profile


def _resolve_selections(
    context: Context, reader: Reader, *selectors: Selector
) -> tuple[list[GroupSelection], list[str]]:
    """Return the images of each of `selectors` under `COMPARISON_POLICY`, and notes on those that were dropped."""
    records, bundle_profiles = load_selectable_records(context, reader.images)
    selections, notes = [], []
    for selection in (resolve_group(records, selector) for selector in selectors):
        if selection.records["image_id"].isna().all():
            selections.append(selection._replace(profiles=bundle_profiles.merge(selection.records[["kind", "group"]])))
            continue
        rows = selection.records.dropna(subset="image_id")
        # Groups of unknown kind may be generators, as in the audit, so their prompts are used.
        rows = rows.assign(kind=rows["kind"].replace("unknown", "generated"))
        images = select_images(rows, COMPARISON_POLICY, context, reader.record_index.image_lookup)
        if images.records.empty:
            raise UserError(f"Every image of {selection.name} is blank or failed. Name another group.")
        for image_count, reason in (
            (images.failed_count, "blank or failed"),
            (images.duplicate_count, "near-duplicates"),
        ):
            if image_count:
                notes.append(f"{format_count(image_count, 'image')} of {selection.name} left out as {reason}.")
        selections.append(selection._replace(records=images.records))
    return selections, notes
