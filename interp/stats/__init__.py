"""Statistics as pure functions of records and codes. Reads no files."""
