"""HTML builders that escape all text.

Workspace text must reach a page only through these, never through Markdown, which turns even an escaped URL into a
link.
"""

from collections.abc import Iterable, Sequence

import streamlit as st
from markupsafe import Markup, escape

from interp.display.cards import get_card_macros
from interp.results.data_urls import to_data_url


def tag(name: str, *children: str, **attributes: str | None) -> Markup:
    """Return an element, escaping `children` unless they are `Markup`. `name` includes classes: "div.card.wide"."""
    element, *classes = name.split(".")
    attributes["class"] = " ".join(classes) or None
    # `str` makes `escape` treat even `Markup` as text, which an attribute's value always is.
    attribute_html = "".join(
        f' {key}="{escape(str(attribute_value))}"'
        for key, attribute_value in attributes.items()
        if attribute_value is not None
    )
    inner_html = "".join(map(escape, children))
    return Markup(f"<{element}{attribute_html}>{inner_html}</{element}>")


def show_html(*fragments: str) -> None:
    """Write `fragments` to the page, escaping those that are not `Markup`."""
    st.html(str(tag("div.louvre", *fragments)))


def render_note(*fragments: str) -> Markup:
    return tag("p.note", *fragments)


def render_image(webp: bytes | None, description: str, css_class: str | None = None) -> Markup:
    """Return an `<img>` element that embeds `webp`, or empty markup if `webp` is None or empty."""
    if not webp:
        return Markup()
    return get_card_macros().render_image(to_data_url(webp), description, description, css_class)


def render_grid(css_class: str, cells: Iterable[str]) -> Markup:
    return tag(f"div.grid.{css_class}", *cells)


def render_definitions(pairs: Iterable[tuple[str, str]]) -> Markup:
    return tag("dl", *(element for term, text in pairs for element in (tag("dt", term), tag("dd", text))))


def render_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> Markup:
    """Return a table whose first `text_column_count` columns are text and whose other columns are numeric."""

    def render_row(element: str, texts: Sequence[str]) -> Markup:
        return tag(
            "tr",
            *(
                tag(element if index < text_column_count else f"{element}.number", text)
                for index, text in enumerate(texts)
            ),
        )

    return tag("div.pan", tag("table", render_row("th", headings), *(render_row("td", texts) for texts in rows)))


def render_bar_row(label: Markup, fraction: float, value_text: str, *, signed: bool = False) -> Markup:
    """Return a `label`, a bar and `value_text`. `fraction` is of the longest bar; `signed` bars start at the centre."""
    width = abs(fraction) * (50 if signed else 100)
    start = 0.0
    if signed:
        start = 50 - width if fraction < 0 else 50
    bar = tag("span.bar.negative" if fraction < 0 else "span.bar", style=f"margin-left:{start:.1f}%;width:{width:.1f}%")
    track = tag("span.track.signed" if signed else "span.track", bar)
    return tag("div.bar-row", tag("span.name", label), track, tag("span.figure", value_text))


def render_bar_legend(negative_label: str, positive_label: str) -> Markup:
    """Return the labels of the two directions of signed bars."""
    return tag("div.ends", tag("div", tag("span", f"← {negative_label}"), tag("span", f"{positive_label} →")))
