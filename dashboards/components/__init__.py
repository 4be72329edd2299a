"""Interface components that pages share."""
