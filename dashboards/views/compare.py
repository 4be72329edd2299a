"""The Compare page: two or more groups side by side."""

import streamlit as st

from dashboards import group_statistics, groups, urls
from dashboards.collection import GroupRef
from dashboards.components import comparison, deviations
from dashboards.groups import GroupView
from dashboards.markup import render_note, show_html, tag
from dashboards.session import Session, current_session
from interp.profiles.groupings import CLUSTER

MAX_COMPARED_GROUPS = 6
# A grouping with more groups than this is listed only when the URL names one of them.
MAX_LISTED_GROUPS = 60
_PROMPT_COLUMNS = ("prompt", "prompt_id", "seed")


def _list_group_choices(session: Session) -> dict[str, GroupRef]:
    requested_groups = (
        groups.find_group(session, key) for name in "abc" for key in st.query_params.get_all(name)[:MAX_COMPARED_GROUPS]
    )
    requested_kinds = {group.kind for group in requested_groups if group}
    derived_groups = [
        GroupRef(column, name)
        for column, names in groups.list_groupings(session).items()
        if column in requested_kinds or (len(names) <= MAX_LISTED_GROUPS and column not in _PROMPT_COLUMNS)
        for name in names
    ]
    return {group.key: group for group in [*groups.list_stored_groups(session), *derived_groups]}


def _choose_default_partner(session: Session, first_group: GroupRef, choices: list[GroupRef]) -> GroupRef:
    """Return the next of `choices` of the same kind as `first_group`, and for a generator of the same cohort."""
    peers = set()
    if first_group.kind == "generated" and (cohorts := groups.get_shared_cohorts(session, first_group)):
        names = groups.get_comparable_profiles(session)
        requested_cohort = st.query_params.get("cohort")
        peers = set(
            names.group[
                names.used & (names.among == (requested_cohort if requested_cohort in cohorts else next(iter(cohorts))))
            ]
        )
    return min(
        choices,
        key=lambda group: (
            group == first_group,
            group.kind != first_group.kind,
            group.name not in peers,
            group < first_group,
        ),
    )


def _show_group_selectors(session: Session, choices: dict[str, GroupRef]) -> list[GroupRef]:
    options = {
        key: f"{groups.get_group_title(group)} ({groups.get_group_role(group)})" for key, group in choices.items()
    }
    # A single directory is a single group, so default to comparing its clusters.
    clusters = [key for key, group in choices.items() if group.kind == CLUSTER]
    # A bundle's groups have no images, so the workspace's own come first.
    keys_with_images = [key for key, group in choices.items() if group in session.collection.members]
    keys_with_images.sort(key=lambda key: groups.is_too_small(session, choices[key]))
    default_key = next(
        iter(clusters if clusters and len(groups.list_stored_groups(session)) == 1 else keys_with_images), None
    )
    left_column, middle_column, right_column = st.columns(3, gap="medium")
    with left_column:
        first_key = urls.show_selectbox("First group", "a", options, default_key)
    with middle_column:
        second_key = urls.show_selectbox(
            "Second group",
            "b",
            options,
            _choose_default_partner(session, choices[first_key], list(choices.values())).key,
        )
    with right_column:
        extra_keys = urls.show_multiselect("More groups", "c", options)
    selected_groups = [choices[key] for key in dict.fromkeys([first_key, second_key, *extra_keys])]
    if any(key not in choices for name in "abc" for key in st.query_params.get_all(name)):
        st.info("This address names a group that is not in this workspace, so it is not among those below.")
    if len(selected_groups) > MAX_COMPARED_GROUPS:
        st.info(f"Only the first {MAX_COMPARED_GROUPS} groups are compared.")
    return selected_groups[:MAX_COMPARED_GROUPS]


def _describe_basis(group_views: list[GroupView], cohort: str | None) -> str:
    generator_count = sum(group_view.group.kind == "generated" for group_view in group_views)
    subject_caveat = "so what differs may be the subject as much as the look."
    if cohort is None or groups.is_unpaired(cohort):
        unpaired_caveat = "These generators’ images are not matched by prompt. " if generator_count > 1 else ""
        return f"{unpaired_caveat}Compared as whole groups, {subject_caveat}"
    cohort_name = groups.get_cohort_title(cohort)
    if generator_count == len(group_views):
        return f"Compared on the prompt set “{cohort_name}” only, so that all were asked for the same subjects."
    cohort_note = f"Generators are shown on the prompt set “{cohort_name}”."
    return f"{cohort_note} The other groups have their own subjects, {subject_caveat}"


def _show_disjoint_cohorts(session: Session, generators: list[GroupRef]) -> None:
    st.info("These generators were not given the same prompts, so comparing them would mostly compare the prompts.")
    lines = []
    for group in generators:
        for cohort, text in groups.get_shared_cohorts(session, group).items():
            peers_link = tag("a", "its peers", href=urls.build_url("generators", cohort=cohort))
            membership_text = (
                "shares too few prompts with any set" if groups.is_unpaired(cohort) else f"is in the set “{text}”"
            )
            lines.append(render_note(f"{group.name} {membership_text}: see ", peers_link, "."))
    show_html(*lines)


def show_compare_page(session: Session) -> None:
    show_html(tag("h1", "Compare"))
    if has_profiles := session.require_stages("index", "profile"):
        session.show_stage_notice("index", "profile")
    if not (choices := _list_group_choices(session)):
        return
    selected_groups = _show_group_selectors(session, choices)
    generators = [group for group in selected_groups if group.kind == "generated"]
    cohorts = groups.get_shared_cohorts(session, *generators) if generators and has_profiles else {}
    cohort = urls.show_selectbox("Prompt set", "cohort", cohorts) if len(cohorts) > 1 else next(iter(cohorts), None)
    group_views = [groups.build_group_view(session, group, cohort) for group in selected_groups]
    if len(choices) == 1:
        st.info("There is only one group. Add another folder, or a catalog with a `group` column, to compare.")
    elif len(group_views) == 1:
        st.info("Choose two different groups to compare.")
    comparison.show_samples(session, group_views)
    if not has_profiles:
        return
    if names_without_profile := [group_view.name for group_view in group_views if group_view.profile.empty]:
        show_html(render_note(f"There is no profile of {' or '.join(names_without_profile)} to compare."))
        return
    if generators and cohort is None:
        _show_disjoint_cohorts(session, generators)
        return
    if len(group_views) > 1:
        comparison.show_similarities(group_views, _describe_basis(group_views, cohort))
        paired_cohort = cohort if len(generators) > 1 and groups.has_shared_prompts(cohort) else None
        if paired_cohort and session.has_images:
            comparison.show_shared_prompts(session, group_views, paired_cohort)
        comparison.show_distinct_concepts(session, group_views)
        comparison.show_shared_concepts(session, group_views)
        if len(group_views) == 2:
            group_statistics.render_difference_test(session, *group_views)
        if paired_cohort:
            deviations.show_deviation_bars(session, [group_view for group_view in group_views if group_view.cohort])
    comparison.show_style_profiles(session, group_views)


show_compare_page(current_session())
