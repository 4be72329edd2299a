"""The Artists and Generators pages: a list of groups, or the group in the `g` parameter."""

from collections.abc import Sequence

import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import group_statistics, groups, urls
from dashboards.collection import GroupRef
from dashboards.components import deviations, model_panels, nearest_groups
from dashboards.components.cards import render_card, render_image_link
from dashboards.components.profile_cards import show_profile_section
from dashboards.groups import GroupView
from dashboards.markup import render_grid, render_note, show_html, tag
from dashboards.navigation import get_page_title as page_title
from dashboards.session import Session
from interp.profiles.groupings import CLUSTER
from interp.text import format_count

GROUPS_PER_PAGE = 28
IMAGES_PER_PAGE = 16
MAX_METADATA_RECORDS = 200
_METADATA_COLUMNS = ("movement", "family", "release_date")


def show_group_page(session: Session, page: str) -> None:
    key = st.query_params.get("g")
    if key and (group := groups.find_group(session, key)):
        _show_group_detail(session, page, group)
        return
    show_html(tag("h1", page_title(session, page)))
    if key:
        st.info("There is no such group in this workspace.")
    has_profiles = session.require_stages("index", "profile")
    if has_profiles:
        session.show_stage_notice("index", "profile")
    if page == "generators":
        _show_generator_list(session, has_profiles=has_profiles)
    else:
        _show_artist_list(session, has_profiles=has_profiles)


def _show_group_cards(
    session: Session, page: str, candidate_groups: Sequence[GroupRef], query: str, cohort: str | None = None
) -> None:
    words = query.casefold().split()
    spellings = (
        (group, f"{groups.get_group_title(group).casefold()} {groups.normalize_name(groups.get_group_title(group))}")
        for group in candidate_groups
    )
    matching_groups = (
        [group for group, text in spellings if all(word in text for word in words)] if words else candidate_groups
    )
    page_slice, pager = urls.paginate_items(page, len(matching_groups), GROUPS_PER_PAGE)
    cards = []
    for group in matching_groups[page_slice]:
        image_ids = groups.get_image_ids(session, group, cohort)
        detail = f"{groups.get_group_role(group).capitalize()} · {groups.describe_size(session, group, image_ids)}"
        if group.kind == CLUSTER:
            detail = " · ".join([format_count(len(image_ids), "image"), *_get_top_labels(session, group)])
        images = session.collection.lookup.load_thumbnails(groups.select_cover_images(session, group, cohort))
        cards.append(
            render_card(
                images, groups.get_group_title(group), detail, nearest_groups.build_cohort_group_url(group, cohort)
            )
        )
    show_html(render_grid("cards", cards) if cards else render_note("No name matches."), pager)


def _get_top_labels(session: Session, group: GroupRef) -> list[str]:
    """Return a list with the label of the strongest labelled concept of `group`, if any, to describe a cluster."""
    concepts, profile = session.collection.concepts, groups.build_group_view(session, group).profile
    labelled_rows = profile[profile.concept.isin(concepts.index[concepts.named & ~concepts.weak])]
    return concepts.name[labelled_rows.nlargest(1, "mean").concept].tolist()


def _show_artist_list(session: Session, *, has_profiles: bool) -> None:
    stored_groups = [group for group in groups.list_stored_groups(session) if group.kind != "generated"]
    groupings = groups.list_groupings(session)
    options = (
        {"group": "Artist or collection" if any(group.kind == "artwork" for group in stored_groups) else "Group"}
        if stored_groups
        else {}
    )
    options |= {column: f"{groups.get_grouping_title(column)} ({len(names):,})" for column, names in groupings.items()}
    if not options:
        if groups.list_stored_groups(session):
            show_html(
                render_note(
                    "Every image here is generated. ", tag("a", "See the generators", href=urls.build_url("generators"))
                )
            )
        return
    left_column, right_column = st.columns(2, gap="medium")
    with left_column:
        # A single directory is a single group, so default to its clusters.
        column = urls.show_selectbox(
            "Group by", "by", options, CLUSTER if len(stored_groups) < 2 and CLUSTER in groupings else None
        )
    with right_column:
        query = urls.show_search_box("Search", "q", "Part of a name")
    if column == CLUSTER:
        show_html(
            render_note("Images with similar concepts, grouped automatically. Subject plays a part as well as style.")
        )
    _show_group_cards(
        session,
        "artists",
        stored_groups if column == "group" else [GroupRef(column, name) for name in groupings[column]],
        query,
    )
    if has_profiles:
        nearest_groups.show_group_map(
            session, "artists", None if column == "group" else column, *nearest_groups.select_cohort(session, "artists")
        )


def _show_generator_list(session: Session, *, has_profiles: bool) -> None:
    generators = [group for group in groups.list_stored_groups(session) if group.kind == "generated"]
    if not generators:
        if session.has_results("add"):
            st.info("There are no generated images here. Add some with `--kind generated`, or run `louvre generate`.")
        return
    cohort, links = nearest_groups.select_cohort(session, "generators") if has_profiles else (None, Markup())
    if cohort:
        names = groups.get_comparable_profiles(session)
        cohort_members = set(names.group[names.used & (names.among == cohort)])
        # Generators added after `profile` ran are in no cohort yet.
        generators = [
            group for group in generators if group.name in cohort_members or group.name not in set(names.group)
        ]
        show_html(links, render_note(f"{format_count(len(generators), 'generator')}. {_describe_cohort(cohort)}"))
    query = urls.show_search_box("Search", "q", "Part of a name") if len(generators) > GROUPS_PER_PAGE else ""
    _show_group_cards(session, "generators", generators, query, cohort)
    if has_profiles:
        nearest_groups.show_group_map(session, "generators", None, cohort, Markup())


def _describe_cohort(cohort: str) -> str:
    if groups.is_unpaired(cohort):
        return "Their images are not matched by prompt, so what differs may be the subject as much as the look."
    return "They were given the same prompts, and are compared only with each other."


def _show_group_detail(session: Session, page: str, group: GroupRef) -> None:
    cohorts = groups.get_shared_cohorts(session, group) if group.kind == "generated" else {}
    cohort, links = urls.render_tabs(page, "cohort", cohorts) if cohorts else (None, Markup())
    group_view = groups.build_group_view(session, group, cohort)
    st.set_page_config(page_title=group_view.name)
    column = None if groups.is_stored_group(session, group) else group.kind
    back_link = tag(
        "a",
        "All generators" if page == "generators" else "All groups",
        href=urls.build_url(page, by=column, cohort=cohort),
    )
    actions = [tag("a", "Compare", href=urls.build_url("compare", a=group.key, cohort=cohort))]
    if model_panels.can_run_models(session):
        actions.append(tag("a", "Use its style in the Studio", href=urls.build_url("studio", style=group.key)))
    summary = [
        groups.get_group_role(group).capitalize(),
        groups.describe_size(session, group, group_view.image_ids),
        *_collect_metadata(session, group_view),
    ]
    if cohort and groups.has_shared_prompts(cohort):
        summary.append(f"Prompt set “{cohort}”")
    page_slice, pager = urls.paginate_items(
        page, len(group_view.image_ids) if session.has_images else 0, IMAGES_PER_PAGE
    )
    images = [render_image_link(session.collection, image_id) for image_id in group_view.image_ids[page_slice]]
    heading = tag("div", tag("h1", group_view.name), tag("p.note.dotted", *(tag("span", fact) for fact in summary)))
    show_html(
        tag("nav.steps", back_link),
        tag("div.masthead.group", heading, tag("nav.actions", *actions)),
        tag("div.cohorts", tag("span.note", "Prompt set"), links) if len(cohorts) > 1 else "",
        render_grid("wall", images) if session.has_images else "",
        tag("div.stay", pager),
    )
    if not session.require_stages("index", "profile"):
        return
    session.show_stage_notice("index", "profile")
    if group_view.profile.empty:
        show_html(render_note(f"There is no profile of {group_view.name}."))
        return
    show_profile_section(session, group_view, page, *group_statistics.compute_profile_intervals(session, group_view))
    if groups.has_shared_prompts(cohort):
        deviations.show_deviation_cards(session, group_view)
    neighbour_cohort, links = (cohort, Markup()) if cohort else nearest_groups.select_cohort(session, page)
    nearest_groups.show_nearest_groups(
        session, group_view.profile.concept, group_view.profile["mean"], neighbour_cohort, links, group_view
    )
    nearest_groups.show_group_map(session, page, column, neighbour_cohort, Markup(), group)


def _collect_metadata(session: Session, group_view: GroupView) -> list[str]:
    """Return the catalog values that the first images of `group_view` all share, as links where they are groups."""
    records = session.collection.reader.record_index.get_first_records(group_view.image_ids[:MAX_METADATA_RECORDS])
    metadata: list[str] = []
    for column in _METADATA_COLUMNS:
        unique_values = records[column].unique()
        if column != group_view.group.kind and len(unique_values) == 1 and pd.notna(unique_values[0]):
            text = {"family": "{} family", "release_date": "Released {}"}.get(column, "{}").format(unique_values[0])
            metadata.append(groups.link_catalog_value(session, column, unique_values[0], text))
    return metadata
