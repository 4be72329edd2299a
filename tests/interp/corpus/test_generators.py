import csv
from pathlib import Path

import pandas as pd
import pytest

from interp.corpus.dates import parse_iso_date
from interp.corpus.metadata import generators
from interp.corpus.metadata.generators import fill_generator_metadata, find_generator, normalize_generator_name


@pytest.mark.parametrize(
    ("generator", "spellings"),
    [
        ("Stable Diffusion 1.5", ["sd15", "SD v1.5", "stable-diffusion-v1-5/stable-diffusion-v1-5", "sd_1_5"]),
        ("Stable Diffusion 2.0", ["sd2", "stabilityai/stable-diffusion-2"]),
        ("SDXL 1.0", ["SDXL", "stable-diffusion-xl-base-1.0"]),
        ("Stable Diffusion 3 Medium", ["stable-diffusion-3-medium-diffusers"]),
        ("DALL·E 3", ["dalle3", "DALL-E 3", "openai_dall-e-3"]),
        ("DALL·E mini", ["dalle-mini"]),
        ("Midjourney V6", ["mj6", "Midjourney v. 6", "midjourney-v6.0", "Midjourney version 6"]),
        ("Midjourney V6.1", ["MJ v6.1"]),
        ("FLUX.1", ["black-forest-labs/FLUX.1-dev", "flux1_schnell"]),
        ("FLUX 1.1 pro", ["flux-pro-1.1", "FLUX1.1 [pro]"]),
        ("PixArt-Σ", ["pixart-sigma"]),
    ],
)
def test_find_generator_matches_common_spellings(generator, spellings):
    assert {find_generator(name).generator for name in spellings} == {generator}


@pytest.mark.parametrize("name", ["midjourney", "mj-v6.5", "flux-dev", "dalle", "sd3", "sd-1", "sdxl-0.9", "imagen 9"])
def test_find_generator_with_unlisted_version_returns_family_without_date(name):
    assert find_generator(name).family and find_generator(name).release_date is None


@pytest.mark.parametrize("name", ["sdxl-my-lora", "fluxus", "outputs", "3", ""])
def test_find_generator_with_unknown_name_returns_none(name):
    assert find_generator(name) is None


def test_generator_table_has_valid_dates_and_unique_spellings():
    with Path(generators.__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        assert row["evidence"] in (("reported", "diffusers", "recalled") if row["release_date"] else ("",))
        assert not row["release_date"] or parse_iso_date(row["release_date"]) == row["release_date"]
        for spelling in filter(None, [row["generator"], *row["spellings"].split("|")]):
            assert generators.load_known_generators()[normalize_generator_name(spelling)].generator == row["generator"]


def test_fill_generator_metadata_prefers_catalog_values():
    rows = [
        ("generated", "dalle3", None, None, "OpenAI", "2023-10", "table"),
        ("generated", "sd-3.5-large", None, None, "Stable Diffusion", "2024-10", "table, unconfirmed"),
        ("generated", "flux.1-dev", "Flux", "2024-08-02", "Flux", "2024-08-02", "catalog"),
        ("generated", "flux.1-dev", None, None, "Flux", "2024-08-02", "catalog"),
        ("generated", "flux.2-dev", None, None, "Flux", "2025-11", "table"),
        ("generated", "mine", None, None, "", "", ""),
        ("artwork", "Kandinsky", None, None, "", "", ""),
    ]
    records = pd.DataFrame([row[:4] for row in rows], columns=["kind", "group", "family", "release_date"], dtype="str")
    filled_records = fill_generator_metadata(records)[["family", "release_date", "date_source"]].fillna("")
    assert list(filled_records.itertuples(index=False, name=None)) == [row[4:] for row in rows]
    assert fill_generator_metadata(records[:0]).empty
    assert fill_generator_metadata(records[-1:])["family"].isna().all()  # no record is generated
