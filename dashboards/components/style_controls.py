"""The Studio's controls. The styles, mix weights, concept weights and strength are all URL parameters."""

import math
from collections.abc import Iterable, Sequence

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dashboards import groups, urls
from dashboards.components.cards import render_concept_chip, render_concept_images, render_marks
from dashboards.components.filters import find_matching_concepts
from dashboards.components.label_hints import render_labelling_hint
from dashboards.markup import render_note, show_html, tag
from dashboards.session import Session
from interp.text import format_count
from sae.errors import UserError
from steering.profiles import EmptyProfileError
from steering.styles import StyleProfile

SAVED_STYLE_PREFIX = "@"
"""The prefix of a saved style's key. Any other key is a group's."""
MAX_STYLES = 6
MAX_ADDED_CONCEPTS = 48
MAX_DEFAULT_SLIDERS = 12
MAX_SEARCH_RESULTS = 5
_MAX_PARAMETER_MAGNITUDE = 1e5
_ADDED_WEIGHT_FACTOR = 2.0
"""An added concept's weight, as a multiple of its largest activation. A group's weights are about as large."""
_STYLE_PARAMETERS = ("style", "presence", "share", "strength", "concept", "w")
_PRESENCE_OPTIONS = {
    "": "most of its images",
    **{f"0.{tenths}": f"{tenths}0% of its images" for tenths in range(8, 0, -1)},
}


def list_style_options(session: Session) -> dict[str, str]:
    requested_groups = (groups.find_group(session, key) for key in st.query_params.get_all("style")[:MAX_STYLES])
    groupings = groups.list_groupings(session)
    derived_groups = (
        groups.find_group(session, f"{column}:{name}")
        for column in ("movement", "cluster")
        for name in groupings.get(column, [])[:60]
    )
    offered_groups = [*groups.list_stored_groups(session), *filter(None, [*derived_groups, *requested_groups])]
    saved_options = {
        f"{SAVED_STYLE_PREFIX}{path.stem}": f"{path.stem} (saved)" for path in session.workspace.saved_styles()
    }
    return saved_options | {
        group.key: f"{groups.get_group_title(group)} ({groups.get_group_role(group)})" for group in offered_groups
    }


def _load_style(session: Session, key: str, min_presence: float | None) -> StyleProfile:
    workspace = session.workspace
    if key.startswith(SAVED_STYLE_PREFIX):
        paths = {f"{SAVED_STYLE_PREFIX}{path.stem}": path for path in workspace.saved_styles()}
        return workspace.style_profile(paths[key])
    group = groups.find_group(session, key)
    assert group

    def compute_style() -> StyleProfile:
        if image_ids := groups.get_members(session, group):
            return workspace.style_profile(
                image_ids=image_ids, name=groups.get_group_title(group), min_presence=min_presence
            )
        return workspace.style_profile(key, min_presence=min_presence)

    # The version covers excluded concepts, and the settings of louvre.toml.
    return groups.get_cached_result(
        session, "style", (key, min_presence, session.version), compute_style, max_entries=32
    )


def _load_nonempty_style(session: Session, key: str, min_presence: float | None) -> StyleProfile:
    """Return the style `key`. If it is empty and `min_presence` is None, lower the threshold until it is not.

    A directory of unrelated photographs has few concepts in common.
    """
    try:
        return _load_style(session, key, min_presence)
    except EmptyProfileError as error:
        if min_presence is not None or not error.min_presence:
            raise
        style, fallback_presence = _load_style(session, key, error.min_presence), error.min_presence
    cause = f"The images of {style.name} have little in common"
    show_html(render_note(f"{cause}, so these are the concepts in {fallback_presence:.0%} of them."))
    return style


def _parse_number(text: str) -> float | None:
    try:
        return number if abs(number := float(text)) <= _MAX_PARAMETER_MAGNITUDE else None
    except ValueError:
        return None


def _parse_named_numbers(parameter: str) -> dict[str, float]:
    """Parse the repeated URL `parameter`, whose values are NAME:NUMBER or NUMBER."""
    pairs = (text.rpartition(":") for text in st.query_params.get_all(parameter))
    return {name: number for name, _, text in pairs if (number := _parse_number(text)) is not None}


def _show_slider(
    label: str, parameter: str, name: str, default: float, bounds: tuple[float, float], step: float
) -> float:
    """Show a slider bound to the entry `name` of `parameter`, and return its value.

    `label` is Markdown for screen readers only, so it must not contain workspace text.
    """
    key = f"{parameter}-{name}" if name else parameter
    # Widen the range to keep a weight that was set on a larger scale, before a style was removed.
    st.session_state[key] = slider_value = float(_parse_named_numbers(parameter).get(name, default))
    low, high = float(min(slider_value, bounds[0])), float(max(slider_value, bounds[1]))

    def store_value() -> None:
        slider_values = _parse_named_numbers(parameter) | {name: st.session_state[key]}
        st.query_params[parameter] = [
            f"{entry_name}:{number:.4g}".removeprefix(":") for entry_name, number in slider_values.items()
        ]

    number_format = "%.1f" if step >= 0.1 else "%.2f"
    st.slider(
        label, low, high, step=step, format=number_format, key=key, on_change=store_value, label_visibility="collapsed"
    )
    return slider_value


def _show_slider_label(label: str) -> DeltaGenerator:
    """Show `label`, and return the container for its slider."""
    left_column, right_column = st.columns([5, 6], vertical_alignment="center")
    with left_column:
        show_html(label)
    return right_column


def _mix_styles(session: Session, keys: Sequence[str], min_presence: float | None) -> StyleProfile:
    weighted_styles = []
    for index, key in enumerate(keys):
        try:
            style = _load_nonempty_style(session, key, min_presence)
        except EmptyProfileError as error:
            cause = str(error).partition(" Try --")[0]  # The rest names the command line's flag.
            show_html(tag("p.note.refusal", f"{cause} Choose a smaller share of its images below."))
            continue
        except UserError as error:
            show_html(tag("p.note.refusal", str(error)))
            continue
        mix_weight = 1.0
        if len(keys) > 1:
            group = groups.find_group(session, key)
            with _show_slider_label(
                tag("b.name", tag("a", style.name, href=urls.build_group_url(group)) if group else style.name)
            ):
                mix_weight = _show_slider(
                    f"Share of style {index + 1}", "share", key, round(1 / len(keys), 2), (0, 1), 0.01
                )
        weighted_styles.append((style, mix_weight))
    return (
        StyleProfile.mix(weighted_styles)
        if weighted_styles
        else StyleProfile(dictionary=session.status.dictionary or "")
    )


def _parse_concept_ids(session: Session, texts: Iterable[str]) -> list[int]:
    """Return the distinct concept ids in `texts` whose maximum activation is not zero."""
    max_activations = session.collection.concepts.max_activation
    return [
        concept
        for concept in dict.fromkeys(map(urls.parse_integer, texts))
        if concept is not None and max_activations.get(concept, 0)
    ]


def _get_added_concepts(session: Session) -> list[int]:
    return _parse_concept_ids(session, st.query_params.get_all("concept")[:MAX_ADDED_CONCEPTS])


def _show_search_results(session: Session, query: str, existing_concepts: Sequence[int]) -> None:
    collection = session.collection
    concepts = collection.concepts.loc[find_matching_concepts(collection, query)]
    matches = concepts.index[(concepts.n_images > 0) & ~concepts.excluded & ~concepts.index.isin(existing_concepts)]
    links = (
        tag(
            "a.chip",
            *render_concept_images(collection, concept, 1),
            tag("span", f"+ {concepts.name[concept]}"),
            render_marks(collection, concept),
            href=urls.build_updated_url("studio", concept=[*_get_added_concepts(session), concept], q=None),
        )
        for concept in matches[:MAX_SEARCH_RESULTS]
    )
    show_html(tag("div.stay.found", *links) if len(matches) else render_note("No other concept matches."))


def get_last_style_parameters() -> dict[str, list[str]]:
    """Return this session's latest Studio parameters, so that choosing an image on another page keeps them."""
    return st.session_state.get("recipe", {})


def _show_weight_sliders(session: Session, style: StyleProfile) -> tuple[dict[int, float], list[int]]:
    """Show the sliders of `style`. Return every concept's weight, and the concepts that have a slider."""
    collection, max_activations = session.collection, session.collection.concepts.max_activation
    base_weights = dict(sorted(style.weights.items(), key=lambda pair: -abs(pair[1])))
    added_weights = {
        concept: base_weights.get(concept, _ADDED_WEIGHT_FACTOR * max_activations[concept])
        for concept in _get_added_concepts(session)
    }
    # A slider that has been moved stays, even when another mixture ranks its concept lower.
    adjusted_weights = {
        concept: base_weights[concept]
        for concept in _parse_concept_ids(session, _parse_named_numbers("w"))
        if concept in base_weights
    }
    slider_defaults, weights = (
        dict(list(base_weights.items())[:MAX_DEFAULT_SLIDERS]) | adjusted_weights | added_weights,
        base_weights | added_weights,
    )
    if not slider_defaults:
        return {}, []
    with _show_slider_label(tag("b", "Overall strength")):
        strength = _show_slider("Strength", "strength", "", 1, (0, 3), 0.05)
    # One scale for all, so that the sliders can be read as bars.
    slider_limit = math.ceil(max(1, *(2.5 * abs(weight) for weight in slider_defaults.values())))
    step = 0.1 if slider_limit > 4 else 0.01
    for concept, default in slider_defaults.items():
        with _show_slider_label(render_concept_chip(collection, concept)):
            weights[concept] = _show_slider(
                f"Weight of concept {concept}", "w", str(concept), default, (-slider_limit, slider_limit), step
            )
    hidden_count = len(weights) - len(slider_defaults)
    hidden_text = f"It also has {format_count(hidden_count, 'weaker concept')}. " if hidden_count else ""
    reset_link = tag("a", "Reset the sliders", href=urls.build_updated_url("studio", w=None, share=None, strength=None))
    show_html(tag("div.stay", render_note(f"Left of the middle steers away from a concept. {hidden_text}", reset_link)))
    return {concept: strength * weight for concept, weight in weights.items()}, list(slider_defaults)


def show_style_editor(session: Session) -> StyleProfile:
    """Show the controls, and return the profile that they define, which may be empty."""
    options = list_style_options(session)
    keys = urls.show_multiselect("Styles to mix", "style", options)[:MAX_STYLES]
    if any(key not in options for key in st.query_params.get_all("style")):
        st.info("This address names a style that is not in this workspace, so it is left out.")
    sliders, (left_column, right_column) = st.container(), st.columns([3, 2])
    with left_column:
        query = urls.show_search_box("Add a concept", "q", "A word such as ink, or a number")
    with right_column:
        min_presence = _parse_number(urls.show_selectbox("Keep concepts found in", "presence", _PRESENCE_OPTIONS))
    with sliders:
        style = _mix_styles(session, keys, min_presence)
        weights, slider_concepts = _show_weight_sliders(session, style)
    if query.strip():
        _show_search_results(session, query, slider_concepts)
    if hint := render_labelling_hint(
        session, slider_concepts, filter(None, (groups.find_group(session, key) for key in keys))
    ):
        show_html(hint)
    st.session_state["recipe"] = {name: st.query_params.get_all(name) for name in _STYLE_PARAMETERS}
    return style.with_weights(weights)
