"""The layout around every page. Streamlit reruns this script for each view."""

from pathlib import Path

import streamlit as st

from dashboards import navigation
from dashboards.markup import show_html
from dashboards.server_options import parse_server_options
from dashboards.session import open_session
from sae.errors import LouvreError

PACKAGE_DIRECTORY = Path(__file__).parent

# Streamlit's navigation bar would drop the `dictionary` parameter from the URL.
page = st.navigation(
    [st.Page(item.script, title=item.name.capitalize(), default=item.name == "overview") for item in navigation.PAGES],
    position="hidden",
)
# Without a title of its own, a page would keep that of the last concept or group.
st.set_page_config(page_title=page.title, page_icon="🏛️", layout="wide")
stylesheets = "\n".join(path.read_text(encoding="utf-8") for path in sorted(PACKAGE_DIRECTORY.glob("styles/*.css")))
st.html(f"<style>{stylesheets}</style>")
st.html(
    f"<script>{(PACKAGE_DIRECTORY / 'links.js').read_text(encoding='utf-8')}</script>", unsafe_allow_javascript=True
)
session = None
try:
    header, notice = st.container(key="top"), st.empty()
    with notice, st.spinner("Opening the workspace…"):
        session = open_session()
        navigation_bar = navigation.render_navigation_bar(session, page.url_path or "overview")
    with header:
        show_html(navigation_bar)
    if session.status.synthetic:
        notice.caption(
            "**This is the synthetic sample.** Its artists and generators are procedural styles on a few photographs."
        )
    page.run()
except (FileNotFoundError, LouvreError) as error:
    if isinstance(error, FileNotFoundError) and session and session.workspace.version() != session.version:
        st.rerun()  # A job deleted the file while this view was rendering.
    if not isinstance(error, LouvreError):
        raise
    st.error("This cannot be shown.")
    st.text(parse_server_options().redact_workspace_path(str(error)))
