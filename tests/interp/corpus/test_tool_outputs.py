"""Sources as generators, benchmarks, network drives and data sets write them."""

import io
import json
import zipfile

import pandas as pd
import pytest
from PIL import Image, PngImagePlugin

from interp import Workspace
from interp.corpus.listing import list_source
from interp.corpus.metadata.generation_parameters import parse_generation_parameters, parse_sidecar_parameters
from interp.corpus.metadata.prompts import parse_sidecar
from interp.workspace.store import Store
from tests.support.containers import create_image_bytes, create_parquet, write_directory

JOB_ID = "Job ID: 0f8b1c2d-1111-2222-3333-444455556666"
WEB_UI_TEXT = "a cat <lora:ink:0.8>\nSteps: 20, Sampler: Euler, CFG scale: 7, Seed: 5, Size: 8x8, Model: base"
SWARM_TEXT = json.dumps({"sui_image_params": {"prompt": "a cat", "seed": 5, "model": "base.sft", "loras": ["ink"]}})
EXPECTED_PARAMETERS = {"prompt": "a cat", "seed": "5", "model": "base", "loras": "ink"}
MIDJOURNEY_PARAMETERS = {"prompt": "a cat", "seed": "5", "model": "midjourney v6.1"}


@pytest.fixture
def workspace(tmp_path, tiny_settings):
    return Workspace(tmp_path / "w", **tiny_settings)


@pytest.fixture
def list_files(tmp_path):
    """A function that writes `paths` as images, and `other_files`, and returns the listing of that source."""

    def write_and_list(paths, other_files=None, **options):
        files = {path: create_image_bytes(seed) for seed, path in enumerate(paths)} | (other_files or {})
        return list_source(Store(tmp_path / "w"), write_directory(tmp_path / "in", files), **options)

    return write_and_list


@pytest.mark.parametrize(
    ("text", "expected_parameters"),
    [
        (WEB_UI_TEXT, EXPECTED_PARAMETERS),
        (SWARM_TEXT, EXPECTED_PARAMETERS),
        ("Prompt: a cat\nSeed: 5\nStable Diffusion model: base\nLoRA model: ink", EXPECTED_PARAMETERS),
        ('{"prompt": "a cat", "seed": 5, "model": "base", "lora_paths": ["x/ink.safetensors"]}', EXPECTED_PARAMETERS),
        ("a cat --ar 3:2 --seed 5 --v 6.1", MIDJOURNEY_PARAMETERS),
    ],
)
def test_sidecar_with_settings_gives_prompt_and_parameters(text, expected_parameters):
    assert parse_sidecar(text.encode()) == "a cat"
    assert json.loads(parse_sidecar_parameters(text)) == expected_parameters


@pytest.mark.parametrize("text", ["Prompt: a word on a sign", "a cat --sleeping", "{red|blue} cat", "42"])
def test_sidecar_without_settings_is_whole_prompt(text):
    assert parse_sidecar(text.encode()) == text and parse_sidecar_parameters(text) is None


@pytest.mark.parametrize(
    ("chunks", "expected_parameters"),
    [
        ({"parameters": SWARM_TEXT}, EXPECTED_PARAMETERS),
        (
            {"prompt": "a cat", "seed": "5", "use_stable_diffusion_model": "base", "use_lora_model": "ink"},
            EXPECTED_PARAMETERS,
        ),
        ({"Description": f"a cat --seed 5 --v 6.1 {JOB_ID}"}, MIDJOURNEY_PARAMETERS),
        ({"Description": "our cat --v 2"}, None),
    ],
)
def test_png_text_chunks_give_parameters(chunks, expected_parameters):
    png_info, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    for key, text in chunks.items():
        png_info.add_text(key, text)
    Image.new("RGB", (8, 8)).save(buffer, "PNG", pnginfo=png_info)
    assert json.loads(parse_generation_parameters(buffer.getvalue()) or "null") == expected_parameters


def test_add_with_settings_only_in_sidecars_groups_by_model(workspace, tmp_path):
    files = {f"{index}.png": create_image_bytes(index) for index in range(3)}
    files |= {"0.txt": WEB_UI_TEXT.replace(" <lora:ink:0.8>", "").encode(), "1.swarm.json": SWARM_TEXT.encode()}
    workspace.add(write_directory(tmp_path / "outputs", files | {"2.json": b'{"width": 8}'}), kind="generated")
    rows = workspace.read().images[["group", "prompt"]].fillna("").to_numpy().tolist()
    assert rows == [["base", "a cat"], ["base + ink", "a cat"], ["outputs", ""]]


def test_listing_omits_system_directories_and_derived_images(list_files):
    originals = ["a/IMG_1.png", "a/grid.png", "b/0.png", "c/samples/0.png", "thumbnails/sketch.png"]
    originals += ["txt2img-images/1.png"]
    derived_paths = ["a/thumbs/IMG_1.png", "a/IMG_1_thumb.png", "b/grid.png", "c/grid-0001.png", "txt2img-grids/7.png"]
    system_paths = ["a/@eaDir/IMG_1.png/T.png", "#recycle/x.png", "$RECYCLE.BIN/x.png", "A Previews.lrdata/x.png"]
    records = list_files(originals + derived_paths + system_paths).records
    assert set(records.path[records.status.isna()]) == set(originals)
    assert set(records.path[records.status.notna()]) == set(derived_paths)


def test_listing_keeps_contact_sheet_that_catalog_lists(list_files):
    records = list_files(["0.png", "grid.png"], {"catalog.csv": b"path\n0.png\ngrid.png\n"}).records
    assert records.status.isna().all()


@pytest.mark.parametrize("is_archive", [False, True])
def test_add_with_prompt_directories_groups_by_generator(workspace, tmp_path, is_archive):
    files = {}
    for index, (model, prompt) in enumerate([("a", "a cat"), ("a", "a dog"), ("b", "a cat")]):
        files[f"{model}/0000{index}/metadata.jsonl"] = json.dumps({"prompt": prompt}).encode()
        files[f"{model}/0000{index}/samples/0.png"] = create_image_bytes(index)
        files[f"{model}/0000{index}/grid.png"] = create_image_bytes(index + 10)
    with zipfile.ZipFile(tmp_path / "out.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    workspace.add(tmp_path / "out.zip" if is_archive else write_directory(tmp_path / "out", files))
    rows = workspace.read().images.query("status == 'ok'")[["group", "prompt", "kind"]].to_numpy().tolist()
    assert rows == [["a", "a cat", "generated"], ["a", "a dog", "generated"], ["b", "a cat", "generated"]]
    assert workspace.status().images == 3


def test_listing_distinguishes_prompt_directories_from_generator_directories(list_files):
    prompt_files = {"sdxl/prompt.txt": b"a cat", "flux/1_a_cat/prompt.txt": b"a cat, asleep"}
    records = list_files(["sdxl/0.png", "flux/1_a_cat/0.png"], prompt_files, match_names=True).records
    assert records[["at_folder", "prompt_id"]].fillna("").to_numpy().tolist() == [["flux", "1_a_cat"], ["", ""]]


def test_listing_counts_unsupported_images_and_containers(list_files):
    [note] = list_files(["0.png"], {"1.jxl": b"x", "2.JXL": b"x", "more.7z": b"x"}).notes
    assert "image formats: 2 .jxl." in note and "containers: 1 .7z." in note


@pytest.mark.parametrize(
    ("tables", "expected_group"),
    [
        ({"labels.csv": b"Image Name,artist\n0.png,Klee\n"}, "Klee"),
        ({"metadata.jsonl": b'{"image": "0.png", "artist": "Klee"}', "budget.csv": b"item\npaint\n"}, "Klee"),
        ({"a.csv": b"file,artist\n0.png,Klee\n", "b.csv": b"file,artist\n0.png,Marc\n"}, ""),
        ({"images.csv": b"image_id,path,group,status\nab,0.png,old,ok\n"}, ""),
    ],
)
def test_listing_reads_only_table_that_lists_images(list_files, tables, expected_group):
    listing = list_files(["0.png"], tables)
    assert listing.records.group.fillna("").tolist() == [expected_group]
    assert ("read as the catalog" if expected_group else "give it with --catalog") in listing.notes[0]


def test_add_with_second_image_column_keeps_first(workspace, tmp_path):
    columns = {"jpg_0": [create_image_bytes(0)], "jpg_1": [create_image_bytes(1)], "jpg_2": [create_image_bytes(2)]}
    source = write_directory(tmp_path / "in", {"p.parquet": create_parquet(columns | {"m0": ["a"], "m1": ["b"]})})
    workspace.add(source, kind="photo", image_column="jpg_0", group_column="m0")
    workspace.add(source, kind="generated", image_column="jpg_1", group_column="m1")
    workspace.add(source, image_column="jpg_2")
    assert workspace.add(source)[0].details["embedded"] == 0
    assert workspace.read().images[["path", "group", "kind"]].to_numpy().tolist() == [
        ["p.parquet/0", "a", "photo"],
        ["p.parquet/0.jpg_1", "b", "generated"],
        ["p.parquet/0.jpg_2", "jpg_2", "generated"],
    ]
    pd.DataFrame({"path": [f"{source}/p.parquet/0.jpg_1"]}).to_csv(tmp_path / "picks.csv", index=False)
    details = workspace.add(tmp_path / "picks.csv", image_column="jpg_0")[0].details
    assert (details["images"], details["embedded"]) == (1, 0)


def test_add_reports_replaced_and_reused_options(workspace, tmp_path):
    source = write_directory(tmp_path / "in", {"0.png": create_image_bytes(0)})
    workspace.add(source, kind="photo", group="sdxl")
    write_directory(source, {"1.png": create_image_bytes(1)})
    message = workspace.add(source, group="flux")[0].message
    assert "any of its images: --group sdxl." in message and "stored with the source: --kind photo." in message


def test_listing_keeps_images_that_only_resemble_derived_ones(list_files):
    paths = ["monet/0001.png", "sdxl/previews/0001.png", "trip/IMG_1.png", "trip/montage.png"]
    records = list_files(paths).records
    assert sorted(records.path[records.status.isna()]) == paths


def test_listing_ignores_table_that_repeats_paths(list_files):
    table = b"image,group\na/0.png,train\na/0.png,train\na/1.png,test\n"
    assert list_files(["a/0.png", "a/1.png"], {"boxes.csv": table}).records.group.isna().all()


def test_add_after_source_grows_keeps_selected_catalog(workspace, tmp_path):
    directory = tmp_path / "growing"
    directory.mkdir()
    (directory / "labels.csv").write_text("path,group\n0.png,Ann\n")
    for indices in (range(1), range(1, 4)):
        for index in indices:
            (directory / f"{index}.png").write_bytes(create_image_bytes(index))
        workspace.add(directory)
    assert workspace.read().images.set_index("path").group["0.png"] == "Ann"
