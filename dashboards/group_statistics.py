"""Statistics that need a group's codes, not only its stored profile: intervals, and the test of differences."""

import numpy as np
import pandas as pd
from markupsafe import Markup

from dashboards import groups
from dashboards.charts import show_download_button
from dashboards.collection import GroupRef
from dashboards.components import model_panels as panels
from dashboards.components.cards import render_concept_chip
from dashboards.components.comparison import render_group_columns, render_group_heading
from dashboards.components.deviations import format_q_value
from dashboards.components.profile_cards import join_concept_labels
from dashboards.groups import GroupView
from dashboards.markup import render_bar_row, render_note, show_html, tag
from dashboards.session import Session
from dashboards.workers import polling as waiting
from interp.autointerp.vocabulary import select_vocabulary
from interp.profiles import selectors as sides
from interp.profiles.comparison import compute_group_profile
from interp.profiles.computation import DASHBOARD_POLICY
from interp.profiles.groupings import CLUSTER
from interp.stats.profile_differences import DISCOVERY_Q
from interp.text import format_count

MAX_DISPLAYED_CONCEPTS = 8
_COLUMNS = ["image_id", "kind", "group", "prompt_set", "prompt_id", "prompt"]


def _build_selection(session: Session, group_view: GroupView) -> sides.GroupSelection:
    records = session.collection.reader.record_index.get_first_records(
        group_view.image_ids[: DASHBOARD_POLICY.max_images]
    )
    records = records[_COLUMNS].astype("str").reset_index(drop=True)
    # An image's first record may belong to another group, and a cluster's units are images, not artists.
    if groups.is_stored_group(session, group_view.group) or group_view.group.kind == CLUSTER:
        records = records.assign(kind=group_view.group.kind, group=group_view.name)
    return sides.GroupSelection(group_view.name, records)


def compute_profile_intervals(session: Session, group_view: GroupView) -> tuple[pd.DataFrame, list[str]]:
    """Return concept, mean, ci_low, ci_high and presence for `group_view`, and notes on how they were computed."""
    stored_profile = group_view.profile[["concept", "mean", "presence"]]
    if not group_view.image_ids or session.status.get_stage_state("index") != "done":
        return stored_profile.assign(ci_low=np.nan, ci_high=np.nan), [
            "There are no intervals without its images’ codes."
        ]

    def compute_intervals() -> tuple[pd.DataFrame, list[str]]:
        reader = session.collection.reader
        vocabulary = select_vocabulary(reader.concepts, all_concepts=True).table
        profile = compute_group_profile(
            _build_selection(session, group_view), reader.read_codes, vocabulary, policy=DASHBOARD_POLICY
        )
        return profile.concepts[["concept", "mean", "ci_low", "ci_high"]], profile.notes

    table, notes = groups.get_cached_result(
        session,
        "intervals",
        (group_view.group, group_view.cohort, groups.get_excluded_concepts(session)),
        compute_intervals,
        32,
    )
    max_images = DASHBOARD_POLICY.max_images
    if max_images is not None and len(group_view.image_ids) > max_images:
        notes = [*notes, f"Means and intervals are from a fair sample of {max_images:,} of its images."]
    return table.merge(stored_profile[["concept", "presence"]]), notes


def _build_selector(session: Session, group: GroupRef) -> dict[str, str]:
    return (
        {"kind": group.kind, "group": group.name}
        if groups.is_stored_group(session, group)
        else {group.kind: group.name}
    )


def render_difference_test(session: Session, view_a: GroupView, view_b: GroupView) -> None:
    """Render the test of `view_a` against `view_b`. It takes seconds, so it runs on request.

    Clusters are not tested, since they were fitted to differ in these same codes.
    """
    if session.status.get_stage_state("index") != "done" or any(
        group_view.group.kind == CLUSTER or not group_view.image_ids for group_view in (view_a, view_b)
    ):
        return
    legend = render_note(
        "The lists above describe the images at hand. A test asks whether others like them would differ too."
    )
    show_html(tag("h2", "Is it more than chance?"), legend)
    if not panels.show_opt_in_button("test", "Test the differences"):
        return
    cohort = view_a.cohort if view_b.cohort and groups.has_shared_prompts(view_a.cohort) else None
    comparison = waiting.poll_comparison(
        session, _build_selector(session, view_a.group), _build_selector(session, view_b.group), cohort
    )
    if comparison is None:
        return
    table = pd.DataFrame(comparison["concepts"]).set_index("concept", drop=False)
    group_columns, max_effect = [], table.effect[table.discovery].abs().max()
    for group_view, discovered_concepts in zip((view_a, view_b), comparison["more"], strict=True):
        rows = (
            render_bar_row(
                render_concept_chip(session.collection, row.concept), abs(row.effect) / max_effect, _format_effect(row)
            )
            for row in table.loc[discovered_concepts[:MAX_DISPLAYED_CONCEPTS]].itertuples()
        )
        count_note = render_note(
            f"{format_count(len(discovered_concepts), 'concept')} beyond chance (q < {DISCOVERY_Q})."
        )
        group_columns.append(tag("div.tested", render_group_heading(group_view, "More in "), count_note, *rows))
    if (q_value := comparison["q"]) is not None:
        verdict = "they differ beyond chance" if q_value < DISCOVERY_Q else "they are not shown to differ"
        show_html(tag("p", f"Taken as a whole, {verdict} ({format_q_value(q_value)})."))
    if any(comparison["more"]):
        show_html(
            render_group_columns(group_columns),
            render_note("The figures are differences in mean strength, with their 95% intervals."),
        )
    elif table.p.notna().any():
        show_html(tag("p", "No single concept differs beyond chance."))
    show_html(render_note(" ".join(comparison["notes"])))
    show_download_button(
        lambda: join_concept_labels(session.collection, table.reset_index(drop=True)), "tested-differences"
    )


def _format_effect(row: pd.Series) -> Markup:
    ci_low, ci_high = sorted(np.sign(row.effect) * np.array([row.ci_low, row.ci_high], float))
    interval = f" ({ci_low:.1f} to {ci_high:.1f})" if pd.notna(ci_low) else ""
    return tag("span", f"{abs(row.effect):.1f}{interval}", title=format_q_value(row.q))
