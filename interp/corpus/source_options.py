"""Combining the options of an `add` with those that its source was added with before."""

from typing import Any

from interp.workspace.manifest import ImageColumnOptions, Source
from interp.workspace.parquet import TableFile

_REPORTED_OPTIONS = ("kind", "group", "group_level", "group_column", "catalog", "match_names")


def merge_source_options(stored_source: Source, overrides: dict[str, Any], stored_records: TableFile) -> Source:
    """Return `stored_source` with `overrides`. Another `image_column` is added beside the earlier ones."""
    source, requested_column = stored_source.model_copy(update=overrides), overrides.get("image_column")
    column_overrides = {name: overrides[name] for name in ImageColumnOptions.model_fields if name in overrides}
    first_column = _read_image_column(stored_source, stored_records) if requested_column else None
    columns = dict(stored_source.image_columns)
    if not columns and (not first_column or first_column == requested_column):
        return source
    if not columns and first_column:
        columns[first_column] = ImageColumnOptions.model_validate(stored_source, from_attributes=True)
    for column in [requested_column] if requested_column else list(columns):
        options = columns.get(column, ImageColumnOptions(kind=source.kind))
        columns[column] = options.model_copy(update=column_overrides)
    return source.model_copy(update={"image_column": next(iter(columns)), "image_columns": columns})


def _read_image_column(source: Source, stored_records: TableFile) -> str | None:
    """Return the Parquet column that the usable `stored_records` of `source` were read from, or None."""
    if source.form == "list" or not stored_records.exists() or "at_column" not in stored_records.read_column_names():
        return None
    return next(iter(stored_records.read(["at_column"], status="ok").at_column.dropna()), None)


def format_option_notes(
    stored_source: Source, source: Source, *, has_new_images: bool, overrides: dict[str, Any]
) -> list[str]:
    """Report the options of `stored_source` that `source` replaces, and those that it applies to new images."""
    if source.image_columns:
        return [f"It has the image columns {', '.join(source.image_columns)}, each with its own kind and group."]
    stored_options = {
        name: value
        for name in _REPORTED_OPTIONS
        if (value := getattr(stored_source, name)) not in (None, "") and value is not False
    }
    replaced_flags = [
        _format_flag(name, value) for name, value in stored_options.items() if getattr(source, name) != value
    ]
    reused_flags = [_format_flag(name, value) for name, value in stored_options.items() if name not in overrides]
    notes = [f"No longer applied to any of its images: {' '.join(replaced_flags)}."] if replaced_flags else []
    if reused_flags and has_new_images:
        notes.append(f"Applied to the new images too, as stored with the source: {' '.join(reused_flags)}.")
    return notes


def _format_flag(name: str, value: Any) -> str:
    return "--" + name.replace("_", "-") + ("" if value is True else f" {value}")
