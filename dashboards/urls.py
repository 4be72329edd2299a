"""URL query parameters, which hold all page state: links write them, and widgets are set from them on each run."""

from collections.abc import Mapping, Sequence
from urllib.parse import urlencode

import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards.collection import GroupRef
from dashboards.markup import show_html, tag


def build_url(page: str, /, **parameters: object) -> str:
    """Return the URL of `page` in the displayed dictionary. A list repeats a parameter; None and "" omit it."""
    merged_parameters = {"dictionary": st.query_params.get("dictionary")} | parameters
    query = urlencode(
        {
            name: parameter_value
            for name, parameter_value in merged_parameters.items()
            if parameter_value not in (None, "")
        },
        doseq=True,
    )
    return ("./" if page == "overview" else page) + (f"?{query}" if query else "")


def build_updated_url(page: str, /, **parameters: object) -> str:
    """Return the URL of `page` with the current query parameters, overridden by `parameters`."""
    return build_url(page, **({name: st.query_params.get_all(name) for name in st.query_params} | parameters))


def build_concept_url(concept: int) -> str:
    return build_url("concept", id=concept)


def build_taxonomy_url(category: str, subcategory: str | None = None) -> str:
    return build_url("taxonomy", category=category, subcategory=subcategory if pd.notna(subcategory) else None)


def build_image_url(image_id: str) -> str:
    return build_url("image", id=image_id)


def build_group_url(group: GroupRef) -> str:
    return build_url("generators" if group.kind == "generated" else "artists", g=group.key)


def render_group_link(group: GroupRef) -> Markup:
    return tag("a", group.name, href=build_group_url(group), title=f"{group.name} ({group.role})")


def get_integer_parameter(name: str) -> int | None:
    """Return the query parameter `name` as a non-negative integer, or None if it is absent or invalid."""
    return parse_integer(st.query_params.get(name, ""))


def parse_integer(text: str) -> int | None:
    """Return `text` as a non-negative integer of at most 9 digits, or None."""
    return int(text) if text.isdecimal() and len(text) < 10 else None


def get_requested_concept(concepts: pd.DataFrame, default: int) -> int | None:
    """Return the concept in the `id` parameter, or `default`. If it is not in `concepts`, say so and return None."""
    requested_id = get_integer_parameter("id") if "id" in st.query_params else default
    if requested_id in concepts.index:
        return requested_id
    st.info(f"There is no such concept. They run from 0 to {len(concepts) - 1}.")
    show_html(tag("a", "All concepts", href=build_url("concepts")))
    return None


def _store_widget_value(name: str) -> None:
    st.query_params.pop("page", None)
    st.query_params[name] = st.session_state[name]
    if not st.session_state[name]:
        del st.query_params[name]


def show_selectbox(label: str, name: str, options: Mapping[str, str], default: str | None = None) -> str:
    """Show a select box over the keys of `options`, bound to the parameter `name`. An unknown value gives `default`."""
    requested_key = st.query_params.get(name)
    st.session_state[name] = requested_key if requested_key in options else default or next(iter(options))
    return st.selectbox(
        label, list(options), format_func=options.__getitem__, key=name, on_change=_store_widget_value, args=[name]
    )


def show_multiselect(label: str, name: str, options: Mapping[str, str], default: Sequence[str] = ()) -> list[str]:
    """Show a multiselect over the keys of `options`, bound to the parameter `name`."""
    requested_keys = [key for key in dict.fromkeys(st.query_params.get_all(name)) if key in options]
    st.session_state[name] = requested_keys or list(default)
    return st.multiselect(
        label,
        list(options),
        format_func=options.__getitem__,
        key=name,
        on_change=_store_widget_value,
        args=[name],
        placeholder="Choose, or type a name",
        select_all=False,
    )


def render_tabs(page: str, name: str, options: Mapping[str, str], reset_parameter: str = "page") -> tuple[str, Markup]:
    """Return the key of `options` that the parameter `name` selects, and tab links that clear `reset_parameter`."""
    requested_key = st.query_params.get(name, "")
    selected_key = requested_key if requested_key in options else next(iter(options))
    links = (
        tag(
            "a.here" if key == selected_key else "a",
            text,
            href=build_updated_url(page, **{name: key, reset_parameter: None}),
        )
        for key, text in options.items()
    )
    return selected_key, tag("nav.tabs.stay", *links)


def show_search_box(label: str, name: str, placeholder: str) -> str:
    """Show a text input bound to the parameter `name`, and return its value."""
    st.session_state[name] = st.query_params.get(name, "")
    return st.text_input(label, key=name, placeholder=placeholder, on_change=_store_widget_value, args=[name])


def paginate_items(page: str, item_count: int, page_size: int) -> tuple[slice, Markup]:
    """Return the slice of `item_count` items that the `page` parameter selects, and the pagination links."""
    last_page = max(1, -(-item_count // page_size))
    current_page = min(max(get_integer_parameter("page") or 1, 1), last_page)

    def render_page_link(text: str, page_number: int) -> Markup:
        target = build_updated_url(page, page=page_number)
        return tag("a", text, href=target) if 1 <= page_number <= last_page else tag("span.off", text)

    links = (
        render_page_link("← Previous", current_page - 1),
        tag("span", f"Page {current_page} of {last_page}"),
        render_page_link("Next →", current_page + 1),
    )
    return slice((current_page - 1) * page_size, current_page * page_size), tag(
        "nav.pager", *links
    ) if last_page > 1 else Markup()
