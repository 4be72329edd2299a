"""Resolving a name to images: a group, movement, family, kind or directory, `KIND:NAME`, or `COLUMN=VALUE`.

Every command accepts the same names. A `Precedence` only decides between two meanings of one name, such as the family
FLUX and the group "FLUX.1 dev".
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from interp.corpus.directory_groups import match_directory
from interp.corpus.metadata.generators import fill_generator_metadata
from interp.profiles.groupings import DIRECTORY_GROUPING, TOP_DIRECTORY_GROUPING, get_group_names
from interp.runtime.context import Context
from interp.text import split_words, suggest_name
from sae.errors import UserError

Selector = str | Mapping[str, str]
"""A name, or the value that each of some columns must have."""
GroupKey = tuple[str, str]
"""A kind and a group, or "movement" and a movement."""
_NAME_COLUMNS = ("group", "movement", "family", "kind")
_MAX_LISTED_CANDIDATES = 6
_MIN_SUGGESTION_SIMILARITY = 0.6


class GroupSelection(NamedTuple):
    """The records that a selector matched, and the name to display for them."""

    name: str
    records: pd.DataFrame
    profiles: pd.DataFrame | None = None
    """Rows of the profiles table, for groups that a bundle provides without their images."""


Precedence = Sequence[Callable[[pd.DataFrame, str], GroupSelection | None]]
"""Matchers, in the order in which they are tried. Each returns None for no match, and raises for an ambiguous name."""


class UnknownGroupError(UserError):
    """A name matches no image. `suggestion` is the most similar valid name, if there is one."""

    def __init__(self, problem: str, suggestion: str | None = None) -> None:
        hint = f"Did you mean {suggestion!r}?" if suggestion else "`louvre export images -o images.csv` lists them all."
        super().__init__(f"{problem} {hint}")
        self.suggestion = suggestion


def load_selectable_records(context: Context, records: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the usable `records` plus a row with no image for each bundle-only group, and those groups' profiles."""
    records = fill_generator_metadata(records[records["status"].eq("ok")])
    table, keys = context.get_dictionary_store().bundle_profiles, ["kind", "group"]
    if not table.exists():
        return records, pd.DataFrame(columns=[*keys, "concept", "mean", "presence", "n_images"])
    profiles = table.read()
    has_local_images = pd.MultiIndex.from_frame(profiles[keys]).isin(
        pd.MultiIndex.from_frame(records[keys].drop_duplicates())
    )
    profiles = profiles[~has_local_images & profiles["cohort"].isna()]
    return pd.concat([records, profiles[keys].drop_duplicates()], ignore_index=True), profiles


def resolve_group(records: pd.DataFrame, selector: Selector, precedence: Precedence | None = None) -> GroupSelection:
    """Return the `records` that `selector` names. `precedence` is `DEFAULT_PRECEDENCE` if None.

    Raises `UnknownGroupError` if nothing matches, and a `UserError` that lists the candidates for an ambiguous name.
    """
    if not isinstance(selector, str):
        for column, column_value in selector.items():
            if (matches := _filter_by_value(records, column, column_value)).empty:
                raise _build_unknown_value_error(records, column, column_value)
            records = matches
        return GroupSelection(selector.get("group") or ", ".join(selector.values()), records)
    for matcher in precedence or DEFAULT_PRECEDENCE:
        if selection := matcher(records, selector):
            return selection
    kind, colon, name = selector.partition(":")
    if colon and len(kind_records := _filter_by_value(records, "kind", kind)):
        raise _build_unknown_value_error(kind_records, "group", name)
    if "=" in selector:
        raise _build_unknown_value_error(records, *_parse_assignment(selector))
    names = [name for column in _NAME_COLUMNS for name in _list_values(records, column)]
    raise UnknownGroupError(
        f"No group, movement, family or kind is called {selector!r}.", _suggest_value(selector, names)
    )


def match_exact_name(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match the group or movement whose name, or whose `KIND:NAME`, is exactly `text`."""
    return _select_unique_group(records, text, [key for key in _list_keys(records) if text in (key[1], ":".join(key))])


def find_equivalent_keys(records: pd.DataFrame, text: str) -> list[GroupKey]:
    """Return the groups and movements whose name is `text`, ignoring case, accents and punctuation."""
    words = split_words(text)
    return [key for key in _list_keys(records) if split_words(key[1]) == words]


def _match_equivalent_name(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match as `match_exact_name`, ignoring case, accents and punctuation. A `text` with a slash is left to paths."""
    if "/" in text:
        return None
    return _select_unique_group(
        records, text, _find_qualified_keys(records, text) or find_equivalent_keys(records, text)
    )


def _match_partial_name(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match the one group or movement whose name is, or else contains, the words of `text`."""
    return _select_unique_group(
        records, text, _find_qualified_keys(records, text) or _filter_keys(_list_keys(records), text)
    )


def _match_group_name(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match the one group whose name is `text`, or else has its words. Movements are not considered."""
    return _select_unique_group(records, text, _filter_keys(_list_group_keys(records), text))


def _match_column_value(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match a value of the first of `_NAME_COLUMNS` that has it, in any letter case."""
    for column in _NAME_COLUMNS:
        if len(matches := _filter_by_value(records, column, text)):
            if column == "group" and matches["kind"].nunique() > 1:
                raise _build_ambiguity_error(text, _list_group_keys(matches))
            return GroupSelection(matches[column].iloc[0], matches)
    return None


def _match_kind_prefix(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match `KIND:NAME`, where NAME may be partial."""
    kind, colon, name = text.partition(":")
    if not colon:
        return None
    kind_records = _filter_by_value(records, "kind", kind)
    if len(matches := _filter_by_value(kind_records, "group", name)):
        return GroupSelection(name.strip(), matches)
    return _match_group_name(kind_records, name)


def _match_assignment(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match `COLUMN=VALUE`. VALUE may be partial only in `_NAME_COLUMNS`: `score=1` must not match -1 or 1.5."""
    if "=" not in text:
        return None
    column, column_value = _parse_assignment(text)
    if len(matches := _filter_by_value(records, column, column_value)):
        return GroupSelection(column_value.strip(), matches)
    if column not in _NAME_COLUMNS:
        return None
    keys = _filter_keys([(column, name) for name in _list_values(records, column)], column_value)
    if len(keys) > 1:
        raise _build_ambiguity_error(text, keys)
    return GroupSelection(keys[0][1], _filter_by_value(records, *keys[0])) if keys else None


def _match_directory(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match the images under a directory. If they are all of one group, the selection has that group's name."""
    if not (selection := _find_directory(records, text)):
        return None
    groups = selection.records["group"].unique()
    return selection._replace(name=groups[0]) if len(groups) == 1 else selection


def _match_directory_or_its_group(records: pd.DataFrame, text: str) -> GroupSelection | None:
    """Match the images under a directory, or the whole group if they are all of one whose name matches `text`.

    The directory monet stands for its group Claude Monet, but 2023 is more than the group 2023/Christmas.
    """
    if not (selection := _find_directory(records, text)):
        return None
    groups = selection.records["group"].unique().tolist()
    keys = [key for key in _filter_keys(_list_keys(records), text, prefer_exact=False) if groups == [key[1]]]
    return _select_unique_group(records, text, _find_qualified_keys(records, text) or keys) if keys else selection


DEFAULT_PRECEDENCE: Precedence = (
    _match_column_value,
    _match_kind_prefix,
    _match_assignment,
    _match_directory,
    match_exact_name,
    _match_partial_name,
)
"""A family, a kind or a directory takes precedence over a group whose name only resembles it."""
STYLE_PRECEDENCE: Precedence = (
    match_exact_name,
    _match_equivalent_name,
    _match_directory_or_its_group,
    _match_partial_name,
    *DEFAULT_PRECEDENCE,
)
"""For styles: a group or a movement takes precedence over a family or a kind."""
ARTIST_PRECEDENCE: Precedence = (_match_group_name, *DEFAULT_PRECEDENCE)
"""For the artists of an evaluation: a group takes precedence over everything else."""


def _find_directory(records: pd.DataFrame, text: str) -> GroupSelection | None:
    if directory := match_directory(records, text):
        name, mask = directory
        return GroupSelection(name, records[mask])
    return None


def _list_group_keys(records: pd.DataFrame) -> list[GroupKey]:
    return sorted(records[["kind", "group"]].dropna().drop_duplicates().itertuples(index=False, name=None))


def _list_keys(records: pd.DataFrame) -> list[GroupKey]:
    return [*_list_group_keys(records), *(("movement", name) for name in sorted(_list_values(records, "movement")))]


def _find_qualified_keys(records: pd.DataFrame, text: str) -> list[GroupKey]:
    """Return the keys whose kind and name, in that order, are the words of `text`."""
    words = split_words(text)
    return [key for key in _list_keys(records) if split_words(key[1]) and split_words(" ".join(key)) == words]


def _filter_keys(keys: Sequence[GroupKey], text: str, *, prefer_exact: bool = True) -> list[GroupKey]:
    """Return the `keys` whose name is `text` (if `prefer_exact`), else has the same words, else contains them."""
    if prefer_exact and (exact_keys := [key for key in keys if key[1] == text]):
        return exact_keys
    if not (phrase := " ".join(split_words(text))):
        return []
    phrases = {key: " ".join(split_words(key[1])) for key in keys}
    equivalent_keys = [key for key in keys if phrases[key] == phrase]
    return equivalent_keys or [key for key in keys if f" {phrase} " in f" {phrases[key]} "]


def _select_unique_group(records: pd.DataFrame, text: str, keys: Sequence[GroupKey]) -> GroupSelection | None:
    """Return the records of the only one of `keys`, or None if there is none. Several make `text` ambiguous."""
    if len(keys) > 1:
        raise _build_ambiguity_error(text, keys)
    if not keys:
        return None
    [(kind, name)] = keys
    if kind == "movement":
        return GroupSelection(name, records[records["movement"].eq(name)])
    return GroupSelection(name, records[records["kind"].eq(kind) & records["group"].eq(name)])


def _parse_assignment(text: str) -> tuple[str, str]:
    column, _, column_value = text.partition("=")
    return "_".join(column.lower().split()), column_value


def _get_column(records: pd.DataFrame, column: str) -> pd.Series | None:
    if column in (DIRECTORY_GROUPING, TOP_DIRECTORY_GROUPING):
        return get_group_names(records, column).astype("str")
    return records[column].astype("str") if column in records else None


def _list_values(records: pd.DataFrame, column: str) -> list[str]:
    column_values = _get_column(records, column)
    return [] if column_values is None else column_values.dropna().unique().tolist()


def _filter_by_value(records: pd.DataFrame, column: str, column_value: str) -> pd.DataFrame:
    """Return the `records` whose `column` is exactly `column_value`, or else is `column_value` in any letter case."""
    if (column_values := _get_column(records, column)) is None:
        return records.head(0)
    is_exact = column_values.eq(column_value.strip())
    return records[is_exact if is_exact.any() else column_values.str.casefold().eq(column_value.strip().casefold())]


def _suggest_value(text: str, column_values: Iterable[str]) -> str | None:
    return suggest_name(text, column_values, min_similarity=_MIN_SUGGESTION_SIMILARITY)


def _build_unknown_value_error(records: pd.DataFrame, column: str, column_value: str) -> UnknownGroupError:
    if _get_column(records, column) is None:
        return UnknownGroupError(f"The catalog has no column {column!r}.", _suggest_value(column, records.columns))
    suggestion = _suggest_value(column_value, _list_values(records, column))
    return UnknownGroupError(f"No image has the {column} {column_value!r}.", suggestion)


def _build_ambiguity_error(text: str, keys: Sequence[GroupKey]) -> UserError:
    has_unique_names = len({name for _, name in keys}) == len(keys)
    candidates = [repr(key[1]) if has_unique_names else ":".join(key) for key in keys[:_MAX_LISTED_CANDIDATES]]
    suffix = " and more" if len(keys) > _MAX_LISTED_CANDIDATES else ""
    return UserError(f"{text!r} could be {', '.join(candidates)}{suffix}. Give one of these.")
