"""Default families and release dates of well-known generators, for records whose catalog has none.

In `generators.csv`, a row without a date is an unversioned family name. `evidence` is "reported" (by the developer or a
reference work), "diffusers" (the month in which diffusers gained support) or "recalled"; only the first is confirmed.
"""

import csv
import re
import unicodedata
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

_ABBREVIATIONS = {"stablediffusion": "sd", "midjourney": "mj", "α": "alpha", "σ": "sigma", "diffusers": ""}  # noqa: RUF001
_VENDOR_PREFIX_PATTERN = r"^(openai|google|stabilityai|blackforestlabs|bfl|bytedance)"


class KnownGenerator(NamedTuple):
    generator: str
    family: str
    release_date: str | None
    """YYYY-MM, or None if the name does not specify a version."""
    confirmed: bool


def normalize_generator_name(name: str) -> str:
    """Return a lookup key that is equal for "Stable Diffusion 1.5", "sd15" and "runwayml/stable-diffusion-v1-5"."""
    text = unicodedata.normalize("NFKC", name).casefold().rpartition("/")[2]
    text = re.sub(r"(?<=\d)[._-]0(?!\d)", "", text)
    text = re.sub(r"(version|v)(?=\d)|[\W_]", "", re.sub(r"(?<=v)\W+(?=\d)|(?<=version)\W+", "", text))
    for long_form, short_form in _ABBREVIATIONS.items():
        text = text.replace(long_form, short_form)
    return re.sub(_VENDOR_PREFIX_PATTERN, "", text)


@cache
def load_known_generators() -> dict[str, KnownGenerator]:
    """Return the rows of `generators.csv`, keyed by each normalized spelling."""
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        return {
            normalize_generator_name(spelling): KnownGenerator(
                row["generator"], row["family"], row["release_date"] or None, row["evidence"] == "reported"
            )
            for row in csv.DictReader(file)
            for spelling in [row["generator"], *row["spellings"].split("|")]
            if spelling
        }


def find_generator(name: str) -> KnownGenerator | None:
    """Look up the generator `name`, or return None. An unlisted version of a known family has no release date."""
    generators_by_key, key = load_known_generators(), normalize_generator_name(name)
    if key in generators_by_key:
        return generators_by_key[key]
    family_entry = generators_by_key.get(key.rstrip("0123456789"))
    return KnownGenerator(name, family_entry.family, None, False) if family_entry else None


def fill_generator_metadata(records: pd.DataFrame) -> pd.DataFrame:
    """Fill `family` and `release_date` of generated `records`, and add `date_source` with the origin of each date.

    A catalog value in any row of a generator takes precedence over the built-in table.
    """
    generator_names = records["group"].where(records["kind"].eq("generated"))
    catalog_values = records[["family", "release_date"]].astype("str")
    catalog_values = catalog_values.fillna(
        catalog_values.groupby(generator_names).first().reindex(generator_names).set_axis(catalog_values.index)
    )
    matches = {name: match for name in generator_names.dropna().unique() if (match := find_generator(name))}
    # "Flux" in a catalog and "FLUX" in the table are one family.
    catalog_families = {
        normalize_generator_name(family): family for family in catalog_values["family"].dropna().unique()
    }
    families = {
        name: catalog_families.get(normalize_generator_name(match.family), match.family)
        for name, match in matches.items()
    }
    dated_matches = {name: match for name, match in matches.items() if match.release_date}
    dates = {name: match.release_date for name, match in dated_matches.items()}
    date_sources = {name: "table" if match.confirmed else "table, unconfirmed" for name, match in dated_matches.items()}
    return records.assign(
        family=catalog_values["family"].fillna(generator_names.map(families).astype("str")),
        release_date=catalog_values["release_date"].fillna(generator_names.map(dates).astype("str")),
        date_source=generator_names.map(date_sources)
        .astype("str")
        .mask(catalog_values["release_date"].notna(), "catalog"),
    )
