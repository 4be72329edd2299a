"""How `add` combines catalogs, generation parameters and file names."""

import numpy as np
import pandas as pd
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from interp import Workspace
from interp.corpus.metadata.layouts import DUPLICATE_WORK_STATUS
from interp.tabular.tables import write_table


def write_image(path, seed, model=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    png_info = PngInfo()
    if model:
        png_info.add_text(
            "parameters", f"a duck\nSteps: 20, Sampler: Euler, CFG scale: 7, Seed: {seed}, Model: {model}"
        )
    pixels = np.random.default_rng(seed).integers(0, 256, (32 + 8 * seed, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, pnginfo=png_info)


def read_sorted_rows(workspace, *columns):
    return workspace.read().images.sort_values("path")[list(columns)].fillna("").to_numpy().tolist()


def test_add_fills_blank_catalog_cells_from_generation_parameters(tmp_path, tiny_settings):
    workspace, source_directory = Workspace(tmp_path / "w", **tiny_settings), tmp_path / "mixed"
    for seed, (name, model) in enumerate({"a": "x", "b": "y", "c": None}.items()):
        write_image(source_directory / f"{name}.png", seed, model)
    columns = ("kind", "group", "prompt", "seed")
    expected = [["generated", "x", "a duck", "0"], ["generated", "y", "a duck", "1"], ["unknown", "mixed", "", ""]]
    for _ in range(2):  # The second add reads no file.
        workspace.add(source_directory)
        assert read_sorted_rows(workspace, *columns) == expected
    write_table(
        pd.DataFrame({"Path": ["C:\\me\\mixed\\a.png"], "Generator": ["mine"]}), source_directory / "catalog.xlsx"
    )
    workspace.add(source_directory)
    expected[0][1] = "mine"
    assert read_sorted_rows(workspace, *columns) == expected
    assert "No seed is known for 1 image" in workspace.add(source_directory, group_column="seed")[0].message
    assert read_sorted_rows(workspace, "group") == [["0"], ["1"], ["mixed"]]
    workspace.add(source_directory, group="all")
    assert read_sorted_rows(workspace, "group") == [["mine"], ["all"], ["all"]]


def test_add_wikiart_layout_groups_by_artist(tmp_path, tiny_settings):
    workspace, source_directory = Workspace(tmp_path / "w", **tiny_settings), tmp_path / "art"
    for seed, path in enumerate(("Cubism/juan-gris_jug", "Realism/juan-gris_jug", "Realism/ilya-repin_tsar")):
        write_image(source_directory / f"{path}.jpg", seed)
    assert "If they are artworks, add --kind artwork" in workspace.add(source_directory)[0].message
    assert read_sorted_rows(workspace, "kind", "status") == [["unknown", "ok"]] * 3
    for _ in range(2):
        workspace.add(source_directory, kind="artwork")
        assert read_sorted_rows(workspace, "kind", "group", "movement", "status") == [
            ["artwork", "Juan Gris", "Cubism", "ok"],
            ["artwork", "Ilya Repin", "Realism", "ok"],
            ["artwork", "Juan Gris", "Realism", DUPLICATE_WORK_STATUS],
        ]
    workspace.add(source_directory, group_column="movement")
    assert read_sorted_rows(workspace, "group") == [["Cubism"], ["Realism"], ["Realism"]]


def test_add_reads_catalogs_in_subdirectories(tmp_path, tiny_settings):
    workspace, source_directory = Workspace(tmp_path / "w", **tiny_settings), tmp_path / "set"
    for seed, (split, name) in enumerate({"test": "metadata.csv", "data/train": "catalog.csv"}.items()):
        write_image(source_directory / split / "a.png", seed)
        (source_directory / split / name).write_text(f"file_name,artist\na.png,painter {seed}\n")
    (source_directory / "shop").mkdir()
    (source_directory / "shop" / "catalog.csv").write_text("item,price\n")
    expected = [["data/train/a.png", "painter 1"], ["test/a.png", "painter 0"]]
    workspace.add(source_directory)
    assert read_sorted_rows(workspace, "path", "group") == expected
    workspace.catalog(source_directory)  # The new catalog supersedes the nested ones.
    workspace.add(source_directory)
    assert read_sorted_rows(workspace, "path", "group") == expected
