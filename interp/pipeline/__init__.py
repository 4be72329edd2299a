"""The stage table and its users: run, status, export, verify and repair."""
