"""The concepts as a tree: categories, their subcategories, and the concepts in those."""

import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.charts import show_download_button
from dashboards.collection import Collection
from dashboards.components.cards import (
    render_concept_card,
    render_concept_images,
    render_marks,
    render_small_concept_card,
)
from dashboards.components.profile_cards import join_concept_labels
from dashboards.markup import render_grid, render_note, show_html, tag
from dashboards.session import Session, current_session
from interp.text import format_count

TREEMAP_SLOT_COUNT = 9
CARDS_PER_ROW = 5
ROWS_PER_PAGE = 8
PAGE_SIZE = 24
_OTHER_SUBCATEGORY = "other"


def _build_tree(collection: Collection) -> dict[str, dict[str, pd.Index]]:
    """Return the concept ids by category and subcategory, the largest first."""
    included_concepts = collection.concepts[~collection.concepts.excluded]
    tree: dict[str, dict[str, pd.Index]] = {category: {} for category in collection.categories.index}
    indices_by_branch = included_concepts.groupby(
        [included_concepts.category, included_concepts.subcategory.fillna(_OTHER_SUBCATEGORY)]
    ).indices
    for (category, name), indices in sorted(
        indices_by_branch.items(), key=lambda pair: (pair[0][1] == _OTHER_SUBCATEGORY, -len(pair[1]))
    ):
        if category in tree:
            tree[category][name] = included_concepts.index[indices]
    return {category: branches for category, branches in tree.items() if branches}


def _render_branch_row(name: str, detail: str, href: str, fraction: float, cards: Markup) -> Markup:
    bar = tag("span.bar", style=f"width:{fraction:.1%}")
    return tag(
        "div.branch",
        tag("div", tag("h3", tag("a", name, href=href)), render_note(tag("a", detail, href=href)), bar),
        cards,
    )


def _render_treemap(collection: Collection, category: str, branches: dict[str, pd.Index]) -> Markup:
    """Return a one-row treemap: each of `branches` gets one image, and larger ones get the remaining slots."""
    slot_counts = dict.fromkeys(list(branches)[:TREEMAP_SLOT_COUNT], 1)
    for _ in range(TREEMAP_SLOT_COUNT - len(slot_counts)):
        if unfilled_names := [name for name, slot_count in slot_counts.items() if slot_count < len(branches[name])]:
            slot_counts[max(unfilled_names, key=lambda name: len(branches[name]) / (slot_counts[name] + 1))] += 1
    blocks = [
        tag(
            "div.block",
            tag(
                "a.name",
                name,
                " ",
                tag("span.note", f"{len(branches[name]):,}"),
                href=urls.build_taxonomy_url(category, name),
                title=name,
            ),
            tag("div", *(_render_leaf(collection, concept) for concept in branches[name][:slot_count])),
            style=f"--slot-count:{slot_count}",
        )
        for name, slot_count in slot_counts.items()
    ]
    return tag("div.band", *blocks)


def _render_leaf(collection: Collection, concept: int) -> Markup:
    name = collection.concepts.name[concept]
    images = render_concept_images(collection, concept, 1)
    return tag(
        "a.image",
        *images,
        tag("div.note", name, title=name),
        render_marks(collection, concept),
        href=urls.build_concept_url(concept),
    )


def _render_root(collection: Collection, tree: dict[str, dict[str, pd.Index]]) -> list[Markup]:
    sizes = {category: sum(map(len, branches.values())) for category, branches in tree.items()}
    page_slice, pager = urls.paginate_items("taxonomy", len(tree), ROWS_PER_PAGE)
    rows = []
    for category, branches in list(tree.items())[page_slice]:
        category_row = collection.categories.loc[category]
        subcategory_text = f" in {len(branches)} parts" if len(branches) > 1 else ""
        detail = f"{format_count(sizes[category], 'concept')}{subcategory_text}" + (
            "" if category_row.aesthetic else " · not aesthetic"
        )
        cards = _render_treemap(collection, category, branches)
        fraction = sizes[category] / max(sizes.values())
        rows.append(
            _render_branch_row(category_row["name"], detail, urls.build_taxonomy_url(category), fraction, cards)
        )
    remaining_count = len(collection.concepts) - sum(sizes.values())
    remainder_text = f" The other {remaining_count:,} are unlabelled, unsorted or excluded." if remaining_count else ""
    return [
        render_note(f"{format_count(sum(sizes.values()), 'concept')}, sorted by what they are about.{remainder_text}"),
        *rows,
        pager,
    ]


def _render_category(collection: Collection, category: str, branches: dict[str, pd.Index]) -> list[Markup]:
    page_slice, pager = urls.paginate_items("taxonomy", len(branches), ROWS_PER_PAGE)
    rows = [
        _render_branch_row(
            name,
            format_count(len(concepts), "concept"),
            urls.build_taxonomy_url(category, name),
            len(concepts) / max(map(len, branches.values())),
            render_grid(
                "small", (render_small_concept_card(collection, concept) for concept in concepts[:CARDS_PER_ROW])
            ),
        )
        for name, concepts in list(branches.items())[page_slice]
    ]
    return [*rows, pager]


def _render_leaves(collection: Collection, concepts: pd.Index) -> list[Markup]:
    page_slice, pager = urls.paginate_items("taxonomy", len(concepts), PAGE_SIZE)
    cards = (
        render_concept_card(collection, concept, format_count(collection.concepts.n_images[concept], "image"))
        for concept in concepts[page_slice]
    )
    return [render_note(f"{format_count(len(concepts), 'concept')}."), render_grid("cards", cards), pager]


def show_taxonomy_page(session: Session) -> None:
    collection = session.collection
    tree = collection.get_cached_result("tree", lambda: _build_tree(collection)) if session.has_results("index") else {}
    category, name = (st.query_params.get(parameter, "") for parameter in ("category", "subcategory"))
    breadcrumbs = [("Taxonomy", urls.build_url("taxonomy"))]
    if category not in tree:
        elements = _render_root(collection, tree) if tree else []
    else:
        breadcrumbs.append((collection.categories.name[category], urls.build_taxonomy_url(category)))
        branches = tree[category]
        if name in branches:
            breadcrumbs.append((name, ""))
            elements = _render_leaves(collection, branches[name])
        else:
            has_one_subcategory = len(branches) == 1
            elements = (
                _render_leaves(collection, *branches.values())
                if has_one_subcategory
                else _render_category(collection, category, branches)
            )
    breadcrumb_links = [tag("span", tag("a", text, href=href), " / ") for text, href in breadcrumbs[:-1]]
    show_html(tag("h1.trail", *breadcrumb_links, breadcrumbs[-1][0]))
    if not session.require_stages("index", "label"):
        return
    session.show_stage_notice("label", "taxonomy")
    if tree:
        show_html(*elements)
        show_download_button(lambda: join_concept_labels(collection, collection.reader.taxonomy), "taxonomy")
    elif session.has_results("taxonomy"):
        session.suggest_command("No label has a category yet.", "taxonomy")


show_taxonomy_page(current_session())
