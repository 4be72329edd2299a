"""The list of pages, the conditions under which each is listed, and the navigation bar."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from dashboards.markup import tag
from dashboards.session import Session
from dashboards.urls import build_url
from interp.text import format_count

VIEWS_DIRECTORY = Path(__file__).with_name("views")


@dataclass(frozen=True)
class Page:
    name: str
    is_listed: Callable[[Session], object]
    """Whether the navigation bar lists the page. Its URL always works, and the page then reports what is missing."""

    @property
    def script(self) -> Path:
        return VIEWS_DIRECTORY / f"{self.name}.py"


def _is_indexed(session: Session) -> bool:
    return session.has_results("index")


def _has_generators(session: Session) -> bool:
    return "generated" in session.collection.kinds


PAGES = (
    Page("overview", lambda session: True),
    Page("concepts", _is_indexed),
    Page("concept", lambda session: False),
    Page("taxonomy", lambda session: _is_indexed(session) and session.collection.concepts.category.count()),
    Page("artists", _is_indexed),
    Page("generators", lambda session: _is_indexed(session) and _has_generators(session)),
    Page("compare", _is_indexed),
    Page("audit", lambda session: _is_indexed(session) and (_has_generators(session) or session.has_results("audit"))),
    Page("monitor", lambda session: _is_indexed(session) and session.collection.reader.has_monitor_runs()),
    Page("image", _is_indexed),
    Page("review", lambda session: _is_indexed(session) and not session.read_only),
    Page("studio", lambda session: _is_indexed(session) and session.has_images and not session.read_only),
    Page("runs", lambda session: session.has_results("train")),
)


def get_page_title(session: Session, name: str) -> str:
    return "Groups" if name == "artists" and "artwork" not in session.collection.kinds else name.capitalize()


def render_navigation_bar(session: Session, current_page: str) -> Markup:
    section = "concepts" if current_page == "concept" else current_page
    links = [
        tag("a.here" if page.name == section else "a", get_page_title(session, page.name), href=build_url(page.name))
        for page in PAGES
        if page.is_listed(session) or page.name == section
    ]
    read_only_badge = (
        tag("span.badge", "Read-only", title="No edits, uploads or model work") if session.read_only else ""
    )
    brand = tag("a.brand", "louvre", href=build_url("overview"))
    collapsed_menu = tag(
        "details.switch.folded", tag("summary", get_page_title(session, section)), tag("div.menu", *links)
    )
    return tag(
        "header.top",
        brand,
        tag("nav.pages", *links),
        collapsed_menu,
        read_only_badge,
        _render_dictionary_menu(session, section),
    )


def _render_dictionary_menu(session: Session, page: str) -> Markup:
    """Return links to `page` in each dictionary, without parameters: concept ids differ between them."""
    if len(session.dictionaries) < 2:
        return Markup()
    links = [
        tag(
            "a.here" if row["id"] == session.status.dictionary else "a",
            tag("b", row["id"]),
            tag("span.note", describe_dictionary(row)),
            href=build_url(page, dictionary=row["id"]),
        )
        for row in reversed(session.dictionaries)
    ]
    summary = tag("summary", tag("span.wide", "Dictionary "), (session.status.dictionary or "")[:6])
    return tag("details.switch", summary, tag("div.menu", *links))


def describe_dictionary(dictionary: dict) -> str:
    """Return a one-line summary of `dictionary`, a row of `Workspace.dictionaries`."""
    facts = [format_count(dictionary["concepts"], "concept")]
    facts.append(f"k {dictionary['k']}" if "k" in dictionary else "imported")
    if "r2" in dictionary:
        facts.append(f"R² {dictionary['r2']:.3f}")
    if dictionary["current"]:
        facts.append("current")
    return " · ".join(facts)
