"""Artists, and every other kind of group but generators."""

from dashboards.group_pages import show_group_page
from dashboards.session import current_session

show_group_page(current_session(), "artists")
