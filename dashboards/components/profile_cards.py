"""A group's aesthetic profile as concept cards, and helpers shared by the group pages."""

import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.charts import show_download_button
from dashboards.collection import Collection
from dashboards.components.cards import render_concept_card
from dashboards.components.label_hints import render_labelling_hint
from dashboards.groups import GroupView
from dashboards.markup import render_grid, render_note, show_html, tag
from dashboards.session import Session

DEFAULT_CARD_COUNT = 8
EXPANDED_CARD_COUNT = 24
MAX_AESTHETIC_CARDS = 4
_UNLABELLED = "unlabelled"


def render_meter(
    estimate: float, max_value: float, text: str, low: float | None = None, high: float | None = None
) -> Markup:
    """Return a bar of `estimate` out of `max_value`, with an interval from `low` to `high` and `text` below it."""
    elements = [tag("span.bar", style=f"width:{100 * estimate / max_value:.1f}%")]
    if low is not None and high is not None and pd.notna(low):
        start = max(low, 0)
        elements.append(
            tag(
                "span.interval",
                style=f"left:{100 * start / max_value:.1f}%;width:{100 * (high - start) / max_value:.1f}%",
            )
        )
    return tag("span.meter", tag("span.scale", *elements), text)


def join_concept_labels(collection: Collection, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with each concept's label, weak flag and category, for a download."""
    labels = collection.concepts[["label", "weak", "category"]]
    return table.drop(columns=list(labels), errors="ignore").join(labels, on="concept")


def find_group_exemplars(collection: Collection, group_view: GroupView, concept: int, limit: int) -> list[str]:
    """Return the ids of the `limit` images of `group_view` with the largest activation of `concept`."""
    return (
        collection.reader.find_strongest_images(concept, group_view.image_ids, limit).image_id.tolist()
        if group_view.image_ids
        else []
    )


def render_group_concept_card(collection: Collection, group_view: GroupView, concept: int, detail: str) -> Markup:
    """Return a card of `concept` with the strongest images of `group_view`, or its exemplars if there are none."""
    images = collection.lookup.select_images(concept, 5, find_group_exemplars(collection, group_view, concept, 5))
    has_group_images = any(image.kind == "exemplar" for image in images)
    return render_concept_card(collection, concept, detail, images if has_group_images else None)


def show_profile_section(
    session: Session, group_view: GroupView, page: str, table: pd.DataFrame, notes: list[str]
) -> None:
    """Show `table`, the profile of `group_view` with `ci_low` and `ci_high`. `notes` describe the intervals."""
    collection = session.collection
    concept_rows = collection.concepts.loc[table.concept]
    table = table.assign(category=concept_rows.category.fillna(_UNLABELLED).to_numpy()).sort_values(
        "mean", ascending=False
    )
    category_names = dict(zip(concept_rows.category, concept_rows.category_name, strict=True)) | {
        _UNLABELLED: "No category"
    }
    category_fractions = (table.groupby("category")["mean"].sum() / table["mean"].sum()).sort_values(ascending=False)
    sorted_categories = (
        sorted(category_fractions.index, key=lambda category: category == _UNLABELLED)
        if len(category_fractions) > 1
        else []
    )
    options = {"": "All"} | {
        key: tag("span", category_names[key], tag("small", f" {category_fractions[key]:.0%}"))
        for key in sorted_categories
    }
    category, tabs = urls.render_tabs(page, "category", options)
    rows = table[table.category == category] if category else table
    is_expanded = st.query_params.get("more") == "1"
    displayed_rows = rows.head(EXPANDED_CARD_COUNT if is_expanded else DEFAULT_CARD_COUNT)
    max_value = table[["mean", "ci_high"]].max(axis=None)

    def render_cards(card_rows: pd.DataFrame) -> Markup:
        return render_grid(
            "cards",
            (
                render_group_concept_card(collection, group_view, row.concept, _render_card_detail(row, max_value))
                for row in card_rows.itertuples()
            ),
        )

    images_phrase = (
        ", each with its own pictures that show it most" if group_view.image_ids and session.has_images else ""
    )
    legend = [f"Its concepts by mean strength{images_phrase}. The line over a bar is a 95% interval.", *notes]
    if sorted_categories:
        legend.append("Each category shows its share of the total.")
    elements = [
        render_note(" ".join(legend)),
        tag("div.categories-bar", tabs) if sorted_categories else Markup(),
        render_cards(displayed_rows),
    ]
    if len(rows) > DEFAULT_CARD_COUNT:
        toggle_url = urls.build_updated_url(page, more=None if is_expanded else 1)
        elements.append(tag("nav.pager.stay", tag("a", "Show fewer" if is_expanded else "Show more", href=toggle_url)))
    # A group's top concepts are often too rare to have been labelled yet.
    if not category and 2 * (displayed_rows.category == _UNLABELLED).sum() > len(displayed_rows):
        aesthetic_mask = table.concept.isin(
            concept_rows.index[concept_rows.aesthetic.fillna(False)]
        ) & ~table.concept.isin(displayed_rows.concept)
        if aesthetic_mask.any():
            elements += [
                tag("h3.later", "Its strongest named traits"),
                render_cards(table[aesthetic_mask].head(MAX_AESTHETIC_CARDS)),
            ]
    show_html(
        tag("h2", "What its look is made of"),
        *elements,
        render_labelling_hint(session, displayed_rows.concept, [group_view.group]),
    )
    show_download_button(lambda: join_concept_labels(collection, table), "profile")


def _render_card_detail(row: pd.Series, max_value: float) -> Markup:
    interval = f" ({max(row.ci_low, 0):.2f} to {row.ci_high:.2f})" if pd.notna(row.ci_low) else ""
    text = f"In {row.presence:.0%} of images · mean {row.mean:.2f}{interval}"
    return render_meter(row.mean, max_value, text, row.ci_low, row.ci_high)
