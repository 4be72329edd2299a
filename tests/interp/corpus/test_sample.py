from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from interp.corpus.catalog import read_catalog
from interp.corpus.sample import build_sample
from interp.corpus.sample_styles import SAMPLE_STYLES
from sae.errors import UserError


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    return build_sample(tmp_path_factory.mktemp("sample"), per_style=2)


def read_directory_contents(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_sample_catalog_lists_every_image_as_synthetic(sample_directory):
    catalog = read_catalog(sample_directory / "catalog.csv")
    assert {sample_directory / path for path in catalog["path"]} == set(sample_directory.rglob("*.webp"))
    assert catalog["group"].str.startswith("synthetic-").all()
    assert catalog.groupby("kind")["group"].nunique().to_dict() == {"artwork": 6, "generated": 6, "photo": 1}


def test_sample_generators_have_dates_and_shared_prompts(sample_directory):
    generated_rows = read_catalog(sample_directory / "catalog.csv").query("kind == 'generated'")
    assert generated_rows.groupby(["prompt_set", "prompt_id", "prompt"]).size().tolist() == [6, 6]
    assert generated_rows.groupby("family")["release_date"].nunique().tolist() == [2, 2, 2]


def test_sample_styles_render_distinct_images(sample_directory):
    with Image.open(sample_directory / "synthetic-untouched-crops" / "001.webp") as photo:
        styled_images = [
            np.asarray(style.render(photo, np.random.default_rng(0)), float) for style in SAMPLE_STYLES.values()
        ]
    assert {image.shape for image in styled_images} == {(224, 224, 3)}
    assert (
        min(np.abs(first_image - second_image).mean() for first_image, second_image in combinations(styled_images, 2))
        > 10
    )


def test_build_sample_after_interruption_writes_identical_bytes(sample_directory, tmp_path, monkeypatch):
    def raise_interrupt(image, rng):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(
            SAMPLE_STYLES, "synthetic-low-poly", SAMPLE_STYLES["synthetic-low-poly"]._replace(render=raise_interrupt)
        )
        build_sample(tmp_path, per_style=2)
    assert not (tmp_path / "catalog.csv").exists()
    assert read_directory_contents(build_sample(tmp_path, per_style=2)) == read_directory_contents(sample_directory)


def test_build_sample_when_complete_writes_nothing(sample_directory):
    initial_mtimes = {file: file.stat().st_mtime_ns for file in sample_directory.rglob("*")}
    build_sample(sample_directory, per_style=2)
    assert {file: file.stat().st_mtime_ns for file in sample_directory.rglob("*")} == initial_mtimes


def test_build_sample_with_smaller_size_deletes_extra_images(sample_directory, tmp_path):
    build_sample(tmp_path, per_style=3)
    assert read_directory_contents(build_sample(tmp_path, per_style=2)) == read_directory_contents(sample_directory)


def test_build_sample_in_non_empty_directory_raises(tmp_path):
    (tmp_path / "catalog.csv").write_text("path\n")
    initial_contents = read_directory_contents(tmp_path)
    with pytest.raises(UserError, match="holds files that are not the sample's"):
        build_sample(tmp_path, per_style=1)
    assert read_directory_contents(tmp_path) == initial_contents


def test_build_sample_with_added_user_file_raises(tmp_path):
    (build_sample(tmp_path, per_style=1) / "mine.png").touch()
    with pytest.raises(UserError, match=r"mine\.png is not one of the sample's files"):
        build_sample(tmp_path, per_style=2)
