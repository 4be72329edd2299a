"""The audit's sentences, with the artists, generators and concepts that they name as links."""

import re
from collections.abc import Container, Iterable

from markupsafe import Markup

from dashboards import urls
from dashboards.collection import GroupRef
from dashboards.markup import tag
from dashboards.session import Session
from interp.audit.tables import Audit
from interp.display import report_sections
from interp.display.report_tables import GroupCell
from interp.stats.reporting import Sentence


def find_named_group(members: Container[GroupRef], cell: GroupCell) -> GroupRef | None:
    """Return the group in `members` that `cell` names, or None, for example for a bundle's artist.

    Directories without a catalog are audited as generators although their kind is "unknown".
    """
    return next((group for kind in (cell.kind, "unknown") if (group := GroupRef(kind, cell.text)) in members), None)


def render_code_spans(text: str) -> list[str]:
    return [tag("code", segment) if is_code else segment for segment, is_code in report_sections.split_code_spans(text)]


def render_sentences(session: Session, audit: Audit, audit_sentences: Iterable[Sentence]) -> Markup:
    """Return `audit_sentences` as paragraphs. Only findings get links: words quoted in a note are from prompts."""
    lines = (
        tag(
            f"p.said-{sentence.level}",
            *(
                _link_names(session, audit, sentence.text)
                if sentence.level == "finding"
                else render_code_spans(sentence.text)
            ),
        )
        for sentence in audit_sentences
    )
    return tag("div.audit", *lines)


def _link_names(session: Session, audit: Audit, text: str) -> list[str]:
    def collect_link_targets() -> dict[str, GroupRef | int]:
        members = session.collection.members
        artists = (group for group in members if group.kind == "artwork")
        named_groups = [*artists, *(find_named_group(members, GroupCell(name)) for name in audit["generators"].group)]
        labels = zip(audit["vocabulary"].label, audit["vocabulary"].concept, strict=True)
        return {group.name: group for group in named_groups if group} | {
            f"“{label}”": concept for label, concept in labels
        }

    link_targets = session.collection.get_cached_result("audit names", collect_link_targets)
    mentioned_names = sorted(
        (name for name in link_targets if name in text and not _is_ambiguous_name(name)), key=len, reverse=True
    )
    if not mentioned_names:
        return [text]
    segments = re.split(rf"(?<![\w.-])({'|'.join(map(re.escape, mentioned_names))})(?![\w-]|\.\w)", text)
    for index in range(1, len(segments), 2):
        target = link_targets[segments[index]]
        href = urls.build_group_url(target) if isinstance(target, GroupRef) else urls.build_concept_url(target)
        segments[index] = tag("a", segments[index], href=href)
    return segments


def _is_ambiguous_name(name: str) -> bool:
    """Return whether `name`, such as "a" or "2", would also match ordinary words or numbers."""
    return len(name) < 3 or name.replace(".", "").isdecimal()
