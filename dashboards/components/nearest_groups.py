"""The groups nearest to a profile or an image, and the map of groups."""

import pandas as pd
from markupsafe import Markup

from dashboards import groups, urls
from dashboards.charts import show_chart, show_download_button
from dashboards.collection import GroupRef
from dashboards.components.cards import render_images
from dashboards.groups import GroupView
from dashboards.markup import render_bar_row, render_note, show_html, tag
from dashboards.session import Session
from interp.figures.groups import build_group_map_figure
from interp.profiles.nearest_groups import MAX_MAPPED_GROUPS

MAX_NEIGHBOURS = 6
MIN_MAP_GROUPS = 4
MAX_GROUPS_WITH_IMAGES = 16
_COLUMNS = ["kind", "group", "cohort", "n_images"]


def select_cohort(session: Session, page: str, default: str | None = None) -> tuple[str | None, Markup]:
    """Return the cohort that the URL selects, or else `default`, and links to the other cohorts."""
    options = groups.get_shared_cohorts(session)
    if default in options:
        options = {default: options[default]} | options
    if len(options) < 2:
        return next(iter(options), None), Markup()
    cohort, links = urls.render_tabs(page, "cohort", options)
    return cohort, tag("div.cohorts", tag("span.note", "Prompt set"), links)


def show_nearest_groups(
    session: Session,
    concepts: pd.Series,
    activations: pd.Series,
    cohort: str | None,
    links: Markup,
    subject: GroupView | None = None,
) -> bool:
    """Show the groups and the generators of `cohort` nearest to the profile of `concepts` and `activations`.

    `subject` is omitted from the lists. Return whether any group was shown.
    """
    table = groups.get_neighbour_index(session).find_nearest_groups(concepts, activations)
    table = table[table.used]
    non_generators = table[table.kind != "generated"]
    artists = non_generators[non_generators.kind == "artwork"]
    tables_by_heading = {
        "Nearest artists": artists,
        "Nearest other groups": non_generators[non_generators.kind != "artwork"],
    }
    if artists.empty:
        tables_by_heading = {"Nearest groups": non_generators}
    tables_by_heading["Nearest generators"] = table[table.among == cohort]
    if subject and not groups.is_stored_group(session, subject.group):
        same_grouping_rows = groups.get_neighbour_index(session, subject.group.kind).find_nearest_groups(
            concepts, activations
        )
        tables_by_heading.pop("Nearest other groups", None)
        tables_by_heading = {
            f"Nearest by {groups.get_grouping_title(subject.group.kind).lower()}": same_grouping_rows
        } | tables_by_heading
    if subject:
        tables_by_heading = {
            heading: rows[(rows.kind != subject.group.kind) | (rows.group != subject.group.name)]
            for heading, rows in tables_by_heading.items()
        }
    tables_by_heading = {heading: rows for heading, rows in tables_by_heading.items() if len(rows)}
    if not tables_by_heading:
        return False
    sections = [
        tag(
            "section",
            tag("h3", heading),
            *(_render_neighbour_row(session, row, subject) for _, row in rows.head(MAX_NEIGHBOURS).iterrows()),
            links if heading == "Nearest generators" else "",
        )
        for heading, rows in sorted(tables_by_heading.items(), key=lambda pair: pair[0] == "Nearest other groups")
    ]
    show_html(
        tag("h2", "Neighbours"),
        render_note("Similarity over all concepts, from 0 to 1. A shared subject raises it as well as a shared look."),
        tag("div.grid.neighbours", *sections),
    )
    show_download_button(
        lambda: pd.concat(tables_by_heading.values()).reindex(columns=[*_COLUMNS, "similarity"]), "neighbours"
    )
    return True


def _render_neighbour_row(session: Session, neighbour: pd.Series, subject: GroupView | None) -> Markup:
    group = GroupRef(neighbour.kind, neighbour.group)
    name = groups.get_group_title(group)
    images = render_images(session.collection.lookup.load_thumbnails(groups.select_cover_images(session, group)[:1]))
    cohort = neighbour.among if isinstance(neighbour.among, str) else (subject.cohort if subject else None)
    chip = tag("a.chip", *images, tag("span", name), href=build_cohort_group_url(group, cohort), title=name)
    bar = render_bar_row(chip, neighbour.similarity, f"{neighbour.similarity:.2f}")
    if subject is None:
        return bar
    compare_url = urls.build_url("compare", a=subject.group.key, b=group.key, cohort=cohort)
    return tag("div.neighbour", bar, tag("a.note", "Compare", href=compare_url))


def build_cohort_group_url(group: GroupRef, cohort: str | None) -> str:
    """Return the URL of `group`. A generator's page opens on `cohort`."""
    return (
        urls.build_url("generators", g=group.key, cohort=cohort)
        if group.kind == "generated"
        else urls.build_group_url(group)
    )


def show_group_map(
    session: Session,
    page: str,
    column: str | None,
    cohort: str | None,
    links: Markup,
    highlighted_group: GroupRef | None = None,
) -> None:
    """Show the map of the grouping `column`, or if it is None of the stored groups and the generators of `cohort`."""
    neighbour_index = groups.get_neighbour_index(session, column)
    generator_mask = neighbour_index.names.used & (neighbour_index.names.among == cohort)
    group_mask, map_scope = generator_mask | (neighbour_index.names.kind != "generated"), "all"
    # On a map with artists, the generators are too close together to distinguish.
    if page == "generators" and MIN_MAP_GROUPS <= generator_mask.sum() < group_mask.sum():
        map_scope, tabs = urls.render_tabs(page, "map", {"": "These generators", "all": "All groups"})
        group_mask, links = (group_mask if map_scope else generator_mask), tag("div.cohorts", tabs)
    if group_mask.sum() < MIN_MAP_GROUPS:
        return
    key = (column, cohort, map_scope, groups.get_excluded_concepts(session))
    points = groups.get_cached_result(
        session, "map", key, lambda: neighbour_index.compute_layout(group_mask), max_entries=8
    )
    displayed_groups = pd.Series(list(map(GroupRef, points.kind, points.group, strict=True)), points.index, object)
    figure = build_group_map_figure(
        points.assign(group=displayed_groups.map(groups.get_group_title)),
        displayed_groups.map(lambda group: build_cohort_group_url(group, cohort)),
        displayed_groups.map(lambda group: group == highlighted_group).astype(bool),
        displayed_groups.map(lambda group: _read_cover_thumbnail(session, group))
        if len(points) <= MAX_GROUPS_WITH_IMAGES
        else None,
    )
    text = "Groups with similar profiles lie together, as far as a flat map allows. Click one to open it."
    if group_mask.sum() > MAX_MAPPED_GROUPS:
        text += f" These are the {MAX_MAPPED_GROUPS} with the most images."
    show_html(tag("h2", "Map of the groups"), render_note(text), links if column is None else "")
    show_chart(figure, points.reindex(columns=[*_COLUMNS, "x", "y"]), "group-map")


def _read_cover_thumbnail(session: Session, group: GroupRef) -> bytes | None:
    return next(map(session.collection.reader.read_thumbnail, groups.select_cover_images(session, group)), None)
