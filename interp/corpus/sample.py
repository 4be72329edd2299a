"""The built-in sample: crops of the photographs in `photographs/`, in procedural styles. Nothing is downloaded."""

import zlib
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from interp.corpus.sample_styles import SAMPLE_IMAGE_SIDE, SAMPLE_STYLES
from interp.workspace.atomic_files import write_file_atomically
from sae.errors import UserError

_MARKER_FILE_NAME = ".louvre-sample"  # Written first, so that a partially built sample is recognised.
_CATALOG_FILE_NAME = "catalog.csv"

# Description, photograph name, and the square crop: centre x, centre y and side, in pixels.
_SUBJECTS = (
    ("a cat's face", "chelsea", 235, 150, 290),
    ("a cup of coffee on a saucer", "coffee", 295, 185, 400),
    ("an astronaut beside a flag", "astronaut", 240, 215, 490),
    ("a motorcycle in a garage", "motorcycle_left", 420, 250, 490),
    ("a motorcycle's seat and exhaust", "motorcycle_left", 200, 260, 260),
    ("a man with a camera on a tripod", "camera", 235, 245, 490),
    ("a smiling woman", "astronaut", 225, 125, 230),
    ("the front wheel of a motorcycle", "motorcycle_left", 570, 340, 290),
    ("a spoon on a saucer", "coffee", 360, 260, 250),
    ("a cat's eye", "chelsea", 165, 120, 190),
    ("a model of a space shuttle", "astronaut", 400, 140, 250),
    ("rows of old coins", "coins", 190, 160, 250),
    ("boxes on shelves", "motorcycle_left", 590, 130, 250),
    ("a tripod on a lawn", "camera", 320, 370, 270),
    ("an espresso", "coffee", 290, 135, 260),
    ("a helmet", "astronaut", 370, 390, 250),
    ("an engine and a fuel tank", "motorcycle_left", 390, 260, 260),
    ("a man looking through a camera", "camera", 235, 165, 240),
    ("a cat's nose and whiskers", "chelsea", 270, 200, 200),
    ("a flight suit with badges", "astronaut", 180, 340, 290),
    ("a field of galaxies", "hubble_deep_field", 380, 220, 380),
    ("a bench behind a motorcycle", "motorcycle_left", 180, 230, 340),
    ("cells under a microscope", "ihc", 300, 300, 380),
    ("a flag with stars and stripes", "astronaut", 100, 130, 200),
)


def build_sample(directory: Path, per_style: int = 48) -> Path:
    """Write `per_style` images per style and a catalog into `directory`, and return it. Existing images are kept."""
    if per_style < 1:
        raise UserError(f"The sample needs at least 1 image per style, not {per_style}.")
    views = {
        f"{group}/{view_index:03}.webp": (group, view_index)
        for group in SAMPLE_STYLES
        for view_index in range(per_style)
    }
    _initialize_directory(directory)
    existing_paths = {
        f"{group}/{file.name}" for group in SAMPLE_STYLES for file in (directory / group).glob("[0-9][0-9][0-9]*.webp")
    }
    if existing_paths == views.keys() and (directory / _CATALOG_FILE_NAME).exists():
        return directory

    _reject_unexpected_files(directory, existing_paths)
    (directory / _CATALOG_FILE_NAME).unlink(missing_ok=True)
    for path in existing_paths - views.keys():
        (directory / path).unlink()
    photographs = {name: load_photograph(name) for name in {subject[1] for subject in _SUBJECTS}}
    for path, (group, view_index) in views.items():
        if path not in existing_paths:
            with write_file_atomically(directory / path) as temporary_path:
                _render_image(photographs, group, view_index).save(temporary_path, quality=92, method=0)
    with write_file_atomically(directory / _CATALOG_FILE_NAME) as temporary_path:
        pd.DataFrame([_build_catalog_row(path, *views[path]) for path in views]).to_csv(temporary_path, index=False)
    return directory


def load_subject_photographs() -> dict[str, Image.Image]:
    """Return the unstyled square crop of each subject, by its description."""
    photographs = {name: load_photograph(name) for name in {subject[1] for subject in _SUBJECTS}}
    return {
        description: photographs[name].crop((x - side // 2, y - side // 2, x + side // 2, y + side // 2))
        for description, name, x, y, side in _SUBJECTS
    }


def _initialize_directory(directory: Path) -> None:
    """Create `directory` and its marker file. Raise `UserError` if it is neither empty nor already marked."""
    if (directory / _MARKER_FILE_NAME).exists():
        return
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise UserError(f"{directory} holds files that are not the sample's. Choose a new or empty directory.")
        (directory / _MARKER_FILE_NAME).touch()
    except OSError as error:
        raise UserError(
            f"The sample cannot be written to {directory} ({error.strerror}). Choose another directory."
        ) from None


def _reject_unexpected_files(directory: Path, image_paths: set[str]) -> None:
    """Raise if `directory` has files other than the sample's, since the user may have added them to its catalog."""
    expected_paths = {*image_paths, *SAMPLE_STYLES, _CATALOG_FILE_NAME}
    for file in directory.rglob("[!.]*"):
        if file.relative_to(directory).as_posix() not in expected_paths:
            raise UserError(f"{file} is not one of the sample's files. Move it, or choose an empty directory.")


def load_photograph(name: str) -> Image.Image:
    """Return the packaged photograph `name`, such as "coffee". `docs/methods/papers.md` gives each one's terms."""
    with (files(__package__) / "photographs" / f"{name}.webp").open("rb") as file:
        return Image.open(file).convert("RGB")


def _render_image(photographs: dict[str, Image.Image], group: str, view_index: int) -> Image.Image:
    style, seed = SAMPLE_STYLES[group], zlib.crc32(group.encode())
    # Generated groups share their prompts and therefore their crops. Every other group has its own crops.
    crop_rng = np.random.default_rng([0 if style.kind == "generated" else seed, view_index, 0])
    repetition, subject_index = divmod(view_index, len(_SUBJECTS))
    _, name, x, y, max_side = _SUBJECTS[subject_index]
    photograph = photographs[name]
    side = min(max_side, *photograph.size) * crop_rng.uniform(0.78, 1)
    corner = np.array([x, y]) + side * (crop_rng.uniform([-0.12, -0.1], [0.12, 0.05]) - 0.5)
    left, top = np.clip(corner, 0, np.array(photograph.size) - side)
    crop = photograph.resize(
        (SAMPLE_IMAGE_SIDE, SAMPLE_IMAGE_SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
    )
    return style.render(ImageOps.mirror(crop) if repetition % 2 else crop, np.random.default_rng([seed, view_index, 1]))


def _build_catalog_row(path: str, group: str, view_index: int) -> dict[str, str | None]:
    style = SAMPLE_STYLES[group]
    repetition, subject_index = divmod(view_index, len(_SUBJECTS))
    prompt_columns = {
        "prompt_set": "synthetic-crops",
        "prompt_id": f"crop-{view_index:03}",
        "prompt": f"{_SUBJECTS[subject_index][0]}, view {repetition + 1}",
    }
    return {
        "path": path,
        "kind": style.kind,
        "group": group,
        "movement": style.movement,
        "family": style.family,
        "release_date": style.release_date,
        **(prompt_columns if style.kind == "generated" else {}),
    }
