"""Generators, one cohort at a time."""

from dashboards.group_pages import show_group_page
from dashboards.session import current_session

show_group_page(current_session(), "generators")
