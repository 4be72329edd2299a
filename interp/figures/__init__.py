"""Figures, shared by the dashboards and the report: Plotly, and Vega-Lite for the audit's."""
