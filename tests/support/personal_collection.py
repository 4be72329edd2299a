"""A workspace of the sample laid out as a personal collection, with one generated image in it."""

import shutil

import pytest
from PIL import Image, PngImagePlugin

from interp import Workspace

IMAGE_COUNTS_BY_DIRECTORY = {
    "2023/Été à Nîmes": 24,
    "2023/Noël": 24,
    "2024/Noël": 24,
    "2024/Zoo": 12,
    "2025": 12,
    "2025/Lisboa": 24,
}


@pytest.fixture(scope="module")
def personal_workspace(tmp_path_factory, sample_directory, tiny_settings):
    home_directory = tmp_path_factory.mktemp("home")
    root, files = home_directory / "Mes Photos", sorted(sample_directory.glob("*/*.*"), key=lambda file: file.name)
    for directory, image_count in IMAGE_COUNTS_BY_DIRECTORY.items():
        (root / directory).mkdir(parents=True)
        for index in range(image_count):
            file = files.pop()
            shutil.copy(file, root / directory / f"{index}{file.suffix}")
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("parameters", "a cat\nSteps: 20, Sampler: Euler, CFG scale: 7, Seed: 1, Model: a-model")
    Image.new("RGB", (32, 32)).save(root / "saved.png", pnginfo=png_info)
    workspace = Workspace(home_directory / "workspace", **tiny_settings)
    workspace.add(root)
    workspace.train()
    workspace.profile()
    return workspace
