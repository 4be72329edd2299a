"""Hints with the commands that label a group's unlabelled concepts."""

import shlex
from collections.abc import Iterable

from markupsafe import Markup

from dashboards import groups
from dashboards.collection import GroupRef
from dashboards.markup import render_note, tag
from dashboards.session import Session


def render_labelling_hint(session: Session, concepts: Iterable[int], displayed_groups: Iterable[GroupRef]) -> Markup:
    """Return the commands that label `concepts`, or empty markup if they all have labels."""
    labels = session.collection.concepts.label
    if not session.has_images or labels[list(concepts)].notna().all():
        return Markup()
    if session.read_only:
        return tag("div.advice", render_note("A numbered concept has no label yet."))
    flags = " ".join(
        f"--like {shlex.quote(group.key)}"
        for group in displayed_groups
        if _has_unlabelled_style_concepts(session, group)
    )
    scope_text = "those of the style (or all, with --top all)" if flags else "them all"
    commands = (
        tag("code", f"{session.get_stage_command(stage)} {flags or '--top all'}") for stage in ("render", "label")
    )
    return tag(
        "div.advice", render_note(f"A numbered concept has no label yet. To draw and name {scope_text}:"), *commands
    )


def _has_unlabelled_style_concepts(session: Session, group: GroupRef) -> bool:
    """Return whether `--like` accepts `group` and its style has an unlabelled concept.

    `--like` takes stored groups and movements, and rejects one whose style is empty.
    """
    if not (groups.is_stored_group(session, group) or group.kind == "movement"):
        return False
    profile = groups.build_group_view(session, group).profile
    return bool(session.collection.concepts.label[profile.concept[profile.style_weight > 0]].isna().any())
