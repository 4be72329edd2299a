"""Parsing free-form dates to ISO 8601. Unlike date libraries, this never fills in components or guesses their order."""

import re
from datetime import date

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)}
_TIME_PATTERN = re.compile(r"(t|,?\s+)\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\s*([ap]m)?\s*(z|utc|gmt|[+-]\d\d(:?\d\d)?)?$")
_WEEKDAY_PATTERN = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+")
_ORDINAL_SUFFIX_PATTERN = re.compile(r"(?<=\d)(st|nd|rd|th)\b")


def parse_iso_date(date_text: str) -> str:
    """Return `date_text` as YYYY, YYYY-MM or YYYY-MM-DD, keeping its precision.

    Raise `ValueError` with a message that completes the clause "which ...".
    """
    text = _ORDINAL_SUFFIX_PATTERN.sub("", _WEEKDAY_PATTERN.sub("", _TIME_PATTERN.sub("", date_text.lower())))
    text = re.sub(r"^(\d{4})\.0$", r"\1", text)  # A year that was stored as a float.
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    if text.endswith(".1") and len(text) == 6:
        raise ValueError("is ambiguous (January, or October without its zero)")
    components = re.split(r"[\s,./-]+", text.rstrip("."))
    date_format = "".join(map(_classify_component, components))
    numbers = [_MONTHS.get(component) or int(component) for component in components] if "?" not in date_format else []

    if date_format in ("Y", "Yn", "YM", "Ynn", "YMn"):
        year_month_day = numbers
    elif date_format in ("nY", "MY", "nMY"):
        year_month_day = numbers[::-1]
    elif date_format == "MnY":
        year_month_day = [numbers[2], numbers[0], numbers[1]]
    elif date_format == "nnY":
        month, day = sorted(numbers[:2])
        if 0 < month < day <= 12:
            raise ValueError("is ambiguous (day or month first)")
        year_month_day = [numbers[2], month, day]
    elif date_format in ("nnn", "nMn", "Mnn", "Mn", "nM"):
        raise ValueError("is ambiguous (no four-digit year)")
    else:
        raise ValueError("is not a date")

    try:
        return date(*[*year_month_day, 1, 1][:3]).isoformat()[: 1 + 3 * len(year_month_day)]
    except ValueError:
        raise ValueError("is not in the calendar") from None


def _classify_component(component: str) -> str:
    """Return "Y" for a year, "M" for a month name, "n" for a day or month number, and "?" otherwise."""
    if component.isdecimal():
        return {1: "n", 2: "n", 4: "Y"}.get(len(component), "?")
    return "M" if component in _MONTHS else "?"
