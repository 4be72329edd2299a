"""Training, comparing, importing and exporting a workspace's dictionaries."""
