"""The data that the report and the dashboards' Audit page display."""
