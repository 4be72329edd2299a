"""The sections of the Compare page, for any number of groups."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import pandas as pd
from markupsafe import Markup

from dashboards import groups, urls
from dashboards.charts import show_download_button
from dashboards.collection import Collection
from dashboards.components import model_panels
from dashboards.components.cards import (
    render_concept_chip,
    render_concept_images,
    render_concept_name,
    render_image_link,
    render_prototype,
)
from dashboards.components.label_hints import render_labelling_hint
from dashboards.components.nearest_groups import build_cohort_group_url
from dashboards.components.profile_cards import find_group_exemplars, join_concept_labels
from dashboards.groups import GroupView
from dashboards.markup import render_bar_row, render_grid, render_note, show_html, tag
from dashboards.session import Session
from interp.stats.profile_differences import compute_similarity, find_common_concepts, find_exclusive_concepts
from interp.text import format_count

MAX_TOP_CONCEPTS = 4
MAX_AESTHETIC_CONCEPTS = 3
IMAGES_PER_ROW = 5
MAX_STYLE_BARS = 8
PROMPTS_PER_PAGE = 6


def render_group_columns(group_columns: Iterable[Markup]) -> Markup:
    cells = [tag("div.side", group_column) for group_column in group_columns]
    return render_grid("sides.three" if len(cells) in (3, 5, 6) else "sides", cells)


def _render_group_link(group_view: GroupView) -> Markup:
    return tag("a", group_view.name, href=build_cohort_group_url(group_view.group, group_view.cohort))


def render_group_heading(group_view: GroupView, prefix: str = "") -> Markup:
    return tag("h3.who", prefix, _render_group_link(group_view))


def show_samples(session: Session, group_views: Sequence[GroupView]) -> None:
    group_columns = []
    for group_view in group_views:
        sample_ids = (
            group_view.image_ids[: IMAGES_PER_ROW * (2 if len(group_views) <= 2 else 1)] if session.has_images else []
        )
        size_text = groups.describe_size(session, group_view.group, group_view.image_ids)
        detail = f"{groups.get_group_role(group_view.group).capitalize()} · {size_text}"
        images = (render_image_link(session.collection, image_id) for image_id in sample_ids)
        group_columns.append(
            tag("div", render_group_heading(group_view), render_note(detail), render_grid("samples", images))
        )
    show_html(render_group_columns(group_columns))


def show_similarities(group_views: Sequence[GroupView], basis_text: str) -> None:
    pairs = [
        (view_a.name, view_b.name, compute_similarity(view_a.profile, view_b.profile))
        for view_a, view_b in combinations(group_views, 2)
    ]
    table = pd.DataFrame(pairs, columns=["a", "b", "similarity"])
    if len(group_views) == 2:
        show_html(render_note(f"{basis_text} Their similarity is {table.similarity[0]:.2f}, on a scale from 0 to 1."))
        return
    compare_urls = [
        urls.build_url("compare", a=view_a.group.key, b=view_b.group.key, cohort=view_a.cohort or view_b.cohort)
        for view_a, view_b in combinations(group_views, 2)
    ]
    rows = [
        render_bar_row(tag("a", f"{row.a} and {row.b}", href=row.address), row.similarity, f"{row.similarity:.2f}")
        for row in table.assign(address=compare_urls).sort_values("similarity", ascending=False).itertuples()
    ]
    show_html(
        tag("h2", "How alike they are"),
        render_note(f"{basis_text} Similarity runs from 0 to 1."),
        tag("div.ranking", *rows),
    )
    show_download_button(table, "similarities")


def _select_top_rows(collection: Collection, ranked_rows: pd.DataFrame) -> pd.DataFrame:
    """Return the first of `ranked_rows` and the first aesthetic ones, as top concepts are often unlabelled.

    Lower-ranked subject concepts are not added: their activations are too weak for the label to apply.
    """
    aesthetic_mask = ranked_rows.concept.isin(collection.concepts.index[collection.concepts.aesthetic.fillna(False)])
    return ranked_rows[
        (ranked_rows.index < MAX_TOP_CONCEPTS) | (aesthetic_mask & (aesthetic_mask.cumsum() <= MAX_AESTHETIC_CONCEPTS))
    ]


def _render_finding(session: Session, group_view: GroupView, concept: int, detail: str) -> Markup:
    """Return the prototype of `concept` and its strongest images in `group_view`.

    For a group without images, return the concept's exemplars with a note that says so.
    """
    collection, concept_href = session.collection, urls.build_concept_url(concept)
    heading = tag("div.heading", render_concept_name(collection, concept), tag("span.note", detail))
    if group_view.image_ids and session.has_images:
        prototype_links = (
            [tag("a.image", prototype_html, href=concept_href)]
            if (prototype_html := render_prototype(collection, concept))
            else []
        )
        group_images = (
            render_image_link(collection, image_id)
            for image_id in find_group_exemplars(collection, group_view, concept, IMAGES_PER_ROW - len(prototype_links))
        )
        return tag("div.finding", heading, render_grid("strip", [*prototype_links, *group_images]))
    concept_images = render_concept_images(collection, concept, IMAGES_PER_ROW)
    strip = [
        tag("a.grid.strip", *concept_images, href=concept_href),
        render_note("These show the concept, not this group."),
    ]
    return tag("div.finding", heading, *(strip if concept_images else []))


def show_distinct_concepts(session: Session, group_views: Sequence[GroupView]) -> None:
    collection, group_columns, tables, displayed_concepts = session.collection, [], [], []
    comparison_phrase = "against" if len(group_views) == 2 else "against at most"
    for group_view in group_views:
        ranked_rows = find_exclusive_concepts(
            group_view.profile, [other_view.profile for other_view in group_views if other_view is not group_view]
        )
        top_rows = _select_top_rows(collection, ranked_rows)
        displayed_concepts += top_rows.concept.tolist()
        rows = [
            _render_finding(
                session,
                group_view,
                row.concept,
                f"in {row.presence:.0%} of images, {comparison_phrase} {row.presence_other:.0%}",
            )
            for row in top_rows.itertuples()
        ]
        group_columns.append(
            tag("div", render_group_heading(group_view, "More in "), *(rows or [render_note("Nothing stands out.")]))
        )
        tables.append(ranked_rows.drop(columns=["recurs", "recurs_other"]).assign(group=group_view.name))
    advice = render_labelling_hint(session, displayed_concepts, (group_view.group for group_view in group_views))
    show_html(tag("h2", "What sets them apart"), render_group_columns(group_columns), advice)
    show_download_button(lambda: join_concept_labels(collection, pd.concat(tables)), "distinct-concepts")


def show_shared_concepts(session: Session, group_views: Sequence[GroupView]) -> None:
    ranked_rows = find_common_concepts([group_view.profile for group_view in group_views])
    presences = [group_view.profile.set_index("concept").presence for group_view in group_views]
    rows = [
        render_group_columns(
            _render_finding(session, group_view, concept, f"in {presence[concept]:.0%} of {group_view.name}")
            for group_view, presence in zip(group_views, presences, strict=True)
        )
        for concept in _select_top_rows(session.collection, ranked_rows).concept[
            : None if len(group_views) == 2 else MAX_TOP_CONCEPTS
        ]
    ]
    empty_note = render_note(
        f"No concept recurs about equally in {'both' if len(group_views) == 2 else 'all of them'}."
    )
    show_html(tag("h2", "What they share"), *(rows or [empty_note]))
    if rows:
        show_download_button(
            lambda: join_concept_labels(session.collection, _stack_profiles(group_views, ranked_rows.concept)),
            "shared-concepts",
        )


def _stack_profiles(group_views: Sequence[GroupView], concepts: pd.Series) -> pd.DataFrame:
    profile_rows = pd.concat(
        [
            group_view.profile[["concept", "mean", "presence"]].assign(group=group_view.name)
            for group_view in group_views
        ]
    )
    return concepts.to_frame().merge(profile_rows)


def show_style_profiles(session: Session, group_views: Sequence[GroupView]) -> None:
    collection = session.collection
    tables = [
        group_view.profile[group_view.profile.style_weight > 0].sort_values("style_weight", ascending=False)
        for group_view in group_views
    ]
    max_weight = pd.concat(tables).style_weight.max()
    group_columns = []
    for group_view, table in zip(group_views, tables, strict=True):
        rows = [
            render_bar_row(
                render_concept_chip(collection, row.concept), row.style_weight / max_weight, f"{row.style_weight:.1f}"
            )
            for row in table.head(MAX_STYLE_BARS).itertuples()
        ]
        if len(table) > MAX_STYLE_BARS:
            rows.append(render_note(f"The strongest {MAX_STYLE_BARS} of {len(table)}."))
        group_columns.append(
            tag(
                "div",
                render_group_heading(group_view),
                *(rows or [render_note("Empty: no concept is in enough of its images.")]),
            )
        )
    studio_link = tag(
        "a",
        "Mix them in the Studio" if len(group_views) > 1 else "Try it in the Studio",
        href=urls.build_url("studio", style=[group_view.group.key for group_view in group_views]),
    )
    heading = tag("h2", "Style profiles" if len(group_views) > 1 else "Style profile")
    legend = "The concepts in most of a group’s images, weighted by their usual strength: the recipe for its look. "
    show_html(
        heading,
        render_note(legend, studio_link if model_panels.can_run_models(session) else ""),
        render_group_columns(group_columns),
    )
    show_download_button(lambda: join_concept_labels(collection, pd.concat(tables)), "style-profiles")


def show_shared_prompts(session: Session, group_views: Sequence[GroupView], cohort: str) -> None:
    """Show a row for each prompt of `cohort` that all generators in `group_views` share."""
    collection = session.collection
    generators = {index: group_view for index, group_view in enumerate(group_views) if group_view.cohort}
    images_by_generator = {
        index: groups.get_images_by_prompt(session, group_view.group, cohort)
        for index, group_view in generators.items()
    }
    table = pd.concat(images_by_generator, axis=1, join="inner").sort_index()
    page_slice, pager = urls.paginate_items("compare", len(table), PROMPTS_PER_PAGE)
    rows = []
    for _, image_ids in table[page_slice].iterrows():
        text = collection.get_prompt_text(*image_ids)
        cells = (
            tag(
                f"div.by.n{index}",
                render_image_link(collection, image_id),
                tag("div.note.name", _render_group_link(generators[index])),
            )
            for index, image_id in image_ids.items()
        )
        images = tag("div.grid.alike", *cells, style=f"--n:{len(generators)}")
        rows.append(tag("figure", images, tag("figcaption.prompt", text, title=text)))
    prompt_grid = tag("div.grid.pairs", *rows, style=f"--cell:{150 * len(generators)}px")
    count_note = render_note(f"{format_count(len(table), 'prompt')} in common.")
    show_html(tag("h2", "The same prompts"), count_note, prompt_grid, tag("div.stay", pager))
