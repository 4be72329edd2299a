import json
import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from interp import Workspace
from interp.corpus.directory_scan import compute_image_id
from interp.evaluation import scoring, stylization
from interp.evaluation.content_images import read_captions, select_content_images
from interp.evaluation.names import format_artist_name, make_unique_names, to_file_name
from sae.errors import UserError
from sae.images import read_image
from steering.paper_results import METRICS
from steering.profiles import compute_style_weights

ARTISTS = {"Ada Rød": (200, 60, 60), "<b>Béa</b>": (60, 200, 60), "=../cy": (60, 60, 200)}
ARTIST_DIRECTORIES = ["b-bea-b", "cy", "ada-rød"]
SMALL_OPTIONS = {"n_content": 2, "size": 64}
ALL_NETWORKS = ["vgg", "lpips", "clip", "judge"]


def make_random_image(rng, colour, standard_deviation):
    coarse_pixels = np.clip(rng.normal(colour, standard_deviation, (8, 12, 3)), 0, 255).astype(np.uint8)
    return Image.fromarray(coarse_pixels).resize((96, 64), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    """Three artists of distinct colours with 52 works each, one artist with 12, and five photographs, two captioned."""
    directory, rng, rows = tmp_path_factory.mktemp("gallery"), np.random.default_rng(0), []
    groups = [("artwork", name, colour, 52) for name, colour in ARTISTS.items()]
    for kind, group, colour, image_count in [
        *groups,
        ("artwork", "Few", (200, 200, 60), 12),
        ("photo", "snaps", (128,) * 3, 5),
    ]:
        for index in range(image_count):
            path = f"{len(rows)}.png"
            make_random_image(rng, colour, 30).save(directory / path)
            caption = f"-photo {'abcde'[index]}" if kind == "photo" and index < 2 else None
            rows.append({"path": path, "kind": kind, "group": group, "caption": caption})
    pd.DataFrame(rows).to_csv(directory / "catalog.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, corpus_directory, tiny_settings):
    """A workspace with two dictionaries. Evaluations are written outside it, so it is never modified."""
    new_workspace = Workspace(tmp_path_factory.mktemp("workspace"), **tiny_settings)
    new_workspace.add(corpus_directory)
    new_workspace.train(steps=40)
    new_workspace.train(steps=40, seed=1)
    return Workspace(new_workspace.path)


class FakeTintDecoder:
    """A fake decoder that tints the image, and records each residual."""

    alpha, stop_after = 2.0, None

    def __init__(self):
        self.residuals = []

    def bind_context(self, context):
        self.space = context.store.read_manifest().space
        return self

    def stylize(self, image, residual, readout):
        if len(self.residuals) == self.stop_after:
            raise KeyboardInterrupt
        self.residuals.append(residual)
        return Image.fromarray(np.clip(np.asarray(image) + 40 * np.tanh(residual[:3]), 0, 255).astype(np.uint8))


@pytest.fixture
def decoder(monkeypatch):
    fake_decoder = FakeTintDecoder()
    monkeypatch.setattr(stylization, "get_cached_decoder", fake_decoder.bind_context)
    return fake_decoder


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def write_tinted_outputs(inputs, directory, shift=0):
    """Write an external method's outputs to `directory`: each content image in the references' mean colour."""
    names = pd.read_csv(inputs / "artists.csv").folder.tolist()
    for name, source in zip(names, np.roll(names, shift), strict=True):
        colour = np.mean([np.mean(Image.open(file), (0, 1)) for file in (inputs / "references" / source).iterdir()], 0)
        (directory / name).mkdir(parents=True, exist_ok=True)
        for file in (inputs / "content").glob("*.png"):
            tinted_pixels = np.clip(np.asarray(Image.open(file)) - 128.0 + colour, 0, 255)
            Image.fromarray(tinted_pixels.astype(np.uint8)).save(directory / name / file.name)
    return directory


def test_inputs_with_50_works_split_into_40_references_and_10_held_out(workspace, output_directory):
    outcome = workspace.evaluate(output_directory, inputs_only=True)
    assert "3 artists (40 works to build a style and 10 to test it) on 4 content images" in outcome.message
    for name in ARTIST_DIRECTORIES:
        reference_ids, held_out_ids = (
            {compute_image_id(file.read_bytes()) for file in (output_directory / "inputs" / part / name).iterdir()}
            for part in ("references", "held-out")
        )
        assert (len(reference_ids), len(held_out_ids), len(reference_ids | held_out_ids)) == (40, 10, 50)
    artist_table = pd.read_csv(output_directory / "inputs/artists.csv").set_index("folder")
    assert artist_table.prompt["ada-rød"] == "A painting in Ada Rød signature style."
    assert artist_table.artist["cy"] == "'=../cy"


def test_inputs_exclude_duplicates_and_report_small_collection(tmp_path, tiny_settings, output_directory):
    rng = np.random.default_rng(1)
    (tmp_path / "one").mkdir()
    for index in range(15):
        image = make_random_image(rng, (128,) * 3, 50)
        image.save(tmp_path / "one" / f"{index}.png"), image.save(tmp_path / "one" / f"{index}.bmp")
    small_workspace = Workspace(tmp_path / "w", **tiny_settings)
    small_workspace.add(tmp_path / "one", kind="artwork")
    with pytest.raises(UserError, match=r"no photographs to stylise. Give --content"):
        small_workspace.evaluate(output_directory, inputs_only=True)
    outcome = small_workspace.evaluate(output_directory, content=tmp_path / "one", n_content=1, inputs_only=True)
    assert "12 works to build a style and 3 to test it; the paper has 40 and 10" in outcome.message
    shutil.rmtree(tmp_path / "one")
    with pytest.raises(UserError, match="There are no images in"):
        small_workspace.evaluate(tmp_path / "again", content=tmp_path / "one", inputs_only=True)


def test_inputs_depend_on_seed_and_reject_later_change(workspace, tmp_path):
    def list_held_out_names(name, **options):
        workspace.evaluate(tmp_path / name, inputs_only=True, **options)
        return sorted(file.name for file in (tmp_path / name).glob("inputs/held-out/*/*"))

    assert (
        list_held_out_names("a", seed=1)
        == list_held_out_names("b", seed=1)
        == list_held_out_names("a")
        != list_held_out_names("c")
    )
    with pytest.raises(UserError, match=r"chosen with another --seed. Omit it"):
        list_held_out_names("a", seed=2)


def test_residual_equals_equation_2_over_references(workspace, decoder, output_directory):
    workspace.evaluate(
        output_directory, artists=["ada"], skip=ALL_NETWORKS, min_presence=0.5, strength=3, **SMALL_OPTIONS
    )
    ids = [compute_image_id(file.read_bytes()) for file in output_directory.glob("inputs/references/*/*")]
    reader, dictionary = workspace.read(), workspace.dictionary()
    codes = dictionary.encode(np.stack([reader.read_embedding(image_id) for image_id in ids])).toarray()
    expected = 2 * compute_style_weights(codes.mean(0), (codes > 0).mean(0), 0.5, 3) @ dictionary.decoder
    assert np.linalg.norm(decoder.residuals[0] - expected) < 0.01 * np.linalg.norm(expected)


def test_evaluate_command_scores_all_methods_and_caches_results(
    workspace,
    decoder,
    output_directory,
    tmp_path,
    louvre,
    vgg19_file,
    vgg16_file,
    full_clip_directory,
    tiny_judge,
    monkeypatch,
):
    workspace.evaluate(output_directory, inputs_only=True, works=10, artists=list(ARTISTS), **SMALL_OPTIONS)
    first_id, second_id = (row["id"] for row in workspace.dictionaries())
    matching_directory, mismatched_directory = (
        write_tinted_outputs(output_directory / "inputs", tmp_path / str(shift), shift) for shift in (0, 1)
    )
    command = [
        "evaluate",
        "-w",
        workspace.path,
        "-o",
        output_directory,
        "--against",
        second_id[:6],
        "--judge",
        tiny_judge,
    ]
    command += ["--method", f"<i>right={matching_directory}", "--method", f"wrong={mismatched_directory}"]
    command += ["--vgg19", vgg19_file, "--vgg16", vgg16_file, "--clip", full_clip_directory]
    for name in ("VggLosses", "Lpips", "ClipScores"):
        monkeypatch.setattr(scoring, name, cache(getattr(scoring, name)))
    exit_code, text, _ = louvre(*command, "--json")
    details = json.loads(text)["details"]
    assert (exit_code, details["unavailable"]) == (0, {})
    assert details["checksums"]["VGG19"].startswith(compute_image_id(vgg19_file.read_bytes()))

    table = pd.read_csv(output_directory / "table1.csv").set_index("method")
    measured_rows = table[table.source == "measured"]
    assert measured_rows.index.tolist() == [
        "Unchanged content",
        "<i>right",
        "wrong",
        f"louvre {first_id}",
        f"louvre {second_id}",
    ]
    assert measured_rows[list(METRICS)].notna().all(axis=None)
    assert measured_rows.loc["Unchanged content", ["vgg_content", "lpips"]].tolist() == [0, 0]
    assert measured_rows.vgg_style.idxmin() == "<i>right"
    assert table.loc["LouvreSAE, Kandinsky 2.2", list(METRICS)].tolist() == [1.73e-5, 35.04, 0.73, 0.27, 0.26]
    movement_table = pd.read_csv(output_directory / "movement.csv").set_index("method")
    assert movement_table.advantage_low["<i>right"] > 0 > movement_table.advantage["wrong"]
    timing = pd.read_csv(output_directory / "timing.csv")
    assert timing.generation_seconds.notna().all() and timing.extraction_seconds.iloc[-1] == 6
    assert [read_image(output_directory / f"figure{index}.png").width for index in (4, 6, 11)] == [
        150 + 230 * index for index in (3, 6, 7)
    ]
    page = (output_directory / "index.html").read_text()
    assert "&lt;i&gt;right" in page and "<i>" not in page

    # A second run measures only what has changed.
    Image.new("RGB", (40, 40)).save(next(mismatched_directory.glob("cy/*")))
    calls, lpips = [], scoring.Lpips(vgg16_file, scoring.find_device())
    monkeypatch.setattr(lpips, "compute_distance", lambda *images: calls.append(images) or 6.0)
    exit_code, text, _ = louvre(*command)
    assert (exit_code, len(calls), len(decoder.residuals)) == (0, 1, 12)
    assert pd.read_csv(output_directory / "scores.csv").lpips.max() == 6
    assert "1.73e-05" in text and "unavailable" not in text


def test_evaluate_with_failed_download_marks_metrics_unavailable(
    workspace, decoder, output_directory, louvre, monkeypatch
):
    def fail_download(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail_download)
    exit_code, text, _ = louvre(
        "evaluate", "-w", workspace.path, "-o", output_directory, "--size", 64, "--n-content", 1
    )
    assert exit_code == 0
    for output in (text, (output_directory / "index.html").read_text()):
        assert "Unavailable: VGG style and VGG content. Could not download timm/vgg19.tv_in1k (no route)" in output
        assert all(f"or give --{flag}" in output for flag in ("vgg19", "vgg16", "clip", "judge"))
    table = pd.read_csv(output_directory / "table1.csv")
    assert table[table.source == "measured"][list(METRICS)].isna().all(axis=None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("captions.csv", "path,caption\na.png,'-a  dog\n"),
        ("catalog.tsv", "path\tcaption\na.png\t-a dog\n"),
        ("metadata.jsonl", '{"file_name": "a.png", "caption": "-a dog"}\n'),
    ],
)
def test_content_captions_are_read_from_each_catalog_format(tmp_path, name, text):
    for file in ("a.png", "b.png"):
        Image.new("RGB", (64, 64)).save(tmp_path / file)
    (tmp_path / name).write_text(text)
    assert [content.caption for content in select_content_images(None, str(tmp_path), None, 0)] == ["-a dog", None]


def test_evaluate_reads_captions_added_after_first_run(workspace, decoder, output_directory, full_clip_directory):
    options = {
        "skip": ["vgg", "lpips", "judge"],
        "clip": full_clip_directory,
        "n_artists": 1,
        "n_content": 3,
        "size": 64,
    }
    assert (
        "1 of the 3 content images have no"
        in workspace.evaluate(output_directory, **options).details["unavailable"]["clip_content"]
    )
    captions = pd.read_csv(output_directory / "inputs/content/captions.csv")
    captions.fillna("a dog").to_csv(
        output_directory / "inputs/content/captions.csv", index=False, sep=";", encoding="utf-8-sig"
    )
    assert workspace.evaluate(output_directory, **options).details["tables"]["table1"][0]["clip_content"] is not None
    stored_captions = read_captions(output_directory / "inputs/content/captions.csv", captions.path.tolist())
    assert sorted(stored_captions.values()) == ["-photo a", "-photo b", "a dog"]


def test_ablation_evaluates_each_published_threshold(workspace, decoder, output_directory, monkeypatch):
    monkeypatch.setattr(stylization, "compute_mean_and_presence", lambda codes: (np.ones(11), np.arange(11) / 10))
    tables = workspace.evaluate(output_directory, skip=ALL_NETWORKS, ablate=True, n_artists=1, **SMALL_OPTIONS).details[
        "tables"
    ]
    rows = pd.DataFrame(tables["presence"])
    measured_rows, published_rows = rows[rows.source == "measured"], rows[rows.source == "published"]
    assert measured_rows.P.tolist() == published_rows.P.tolist() == [0.4, 0.5, 0.6, 0.7, 0.8]
    assert measured_rows.concepts.tolist() == [7, 6, 5, 4, 3]
    assert len(decoder.residuals) == 10
    workspace.evaluate(output_directory, skip=ALL_NETWORKS)
    assert not (output_directory / "presence.csv").exists()


def test_evaluate_with_empty_profile_applies_zero_residual(workspace, decoder, output_directory, monkeypatch):
    monkeypatch.setattr(stylization, "compute_mean_and_presence", lambda codes: (np.ones(32), np.full(32, 0.1)))
    row = workspace.evaluate(output_directory, skip=ALL_NETWORKS, **SMALL_OPTIONS).details["tables"]["table1"][1]
    assert row["empty_profiles"] == 3 and not np.any(decoder.residuals)


def test_evaluate_resumes_after_interrupt_and_restarts_with_new_settings(workspace, decoder, output_directory):
    decoder.stop_after = 4
    with pytest.raises(KeyboardInterrupt):
        workspace.evaluate(output_directory, skip=ALL_NETWORKS, **SMALL_OPTIONS)
    decoder.stop_after = None
    workspace.evaluate(output_directory, skip=ALL_NETWORKS)
    assert len(decoder.residuals) == 6
    workspace.evaluate(output_directory, skip=ALL_NETWORKS, alpha=1)
    np.testing.assert_allclose(decoder.residuals[6:], np.divide(decoder.residuals[:6], 2), atol=1e-6)


def test_evaluate_with_replaced_input_regenerates_its_images(workspace, decoder, output_directory):
    workspace.evaluate(output_directory, skip=ALL_NETWORKS, **SMALL_OPTIONS)
    Image.new("RGB", (64, 48), "red").save(next(output_directory.glob("inputs/content/*.png")))
    workspace.evaluate(output_directory, skip=ALL_NETWORKS)
    assert len(decoder.residuals) == 6 + 3
    assert sum(read_image(file).size == (64, 48) for file in output_directory.glob("images/*/*/*.png")) == 3
    Image.new("RGB", (64, 48), "white").save(next(output_directory.glob("inputs/references/cy/*")))
    workspace.evaluate(output_directory, skip=ALL_NETWORKS)
    assert len(decoder.residuals) == 9 + 2
    assert not any(
        np.array_equal(decoder.residuals[-1], earlier_residual) for earlier_residual in decoder.residuals[:9]
    )


def test_evaluate_omits_excluded_concept_from_profile(workspace, decoder, output_directory, tmp_path):
    edited_workspace = Workspace(shutil.copytree(workspace.path, tmp_path / "edited"))
    options = {"skip": ALL_NETWORKS, "artists": "cy", "n_content": 1, "size": 64}
    row_before = edited_workspace.evaluate(output_directory, **options).details["tables"]["table1"][1]
    edited_workspace.edit(edited_workspace.style_profile("artwork:=../cy").concepts[0].concept, excluded=True)
    row_after = edited_workspace.evaluate(output_directory, **options).details["tables"]["table1"][1]
    assert (row_after["concepts"], len(decoder.residuals)) == (row_before["concepts"] - 1, 2)


def test_evaluate_with_inversion_decoder_changes_image(workspace, output_directory):
    workspace.evaluate(output_directory, skip=ALL_NETWORKS, n_artists=1, n_content=1, size=64)
    (output_file,), (content,) = (
        output_directory.glob("images/*/*/*.png"),
        output_directory.glob("inputs/content/*.png"),
    )
    assert np.abs(np.asarray(read_image(output_file), int) - read_image(content)).mean() > 1


def test_external_method_averages_images_per_pair_and_rejects_missing_pair(
    workspace, decoder, output_directory, tmp_path, tiny_judge
):
    workspace.evaluate(output_directory, inputs_only=True, **SMALL_OPTIONS)
    first_directory, second_directory = (
        write_tinted_outputs(output_directory / "inputs", tmp_path / str(shift), shift) for shift in (0, 1)
    )
    for source in (first_directory, second_directory):
        for file in source.glob("*/*.png"):
            pair_directory = tmp_path / "both" / file.parent.name.upper().replace("-", " ") / file.stem
            pair_directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, pair_directory / f"{source.name}.PNG")
    options = {"skip": ALL_NETWORKS[:3], "judge": str(tiny_judge)}
    methods = {"one": first_directory, "other": second_directory, "both": tmp_path / "both"}
    rows = workspace.evaluate(output_directory, methods=methods, **options).details["tables"]["movement"]
    assert rows[2]["advantage"] == pytest.approx((rows[0]["advantage"] + rows[1]["advantage"]) / 2)
    next(first_directory.glob("cy/*")).write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"Cannot read .*cy.*: not an image"):
        workspace.evaluate(output_directory, methods=methods, **options)
    next(first_directory.glob("cy/*")).unlink()
    with pytest.raises(UserError, match=r"one lacks 1 of its 6 images, such as .*cy"):
        workspace.evaluate(output_directory, methods=methods, **options)


def test_evaluate_into_unrelated_directory_raises(workspace, output_directory):
    output_directory.mkdir()
    (output_directory / "table1.csv").write_text("mine")
    with pytest.raises(UserError, match="neither an evaluation nor an empty directory"):
        workspace.evaluate(output_directory)
    assert [file.name for file in output_directory.iterdir()] == ["table1.csv"]


def test_evaluate_with_workspace_encoder_as_judge_raises(corpus_directory, tiny_judge, output_directory, tmp_path):
    judge_workspace = Workspace(tmp_path / "w", encoder={"model": str(tiny_judge), "library": "timm"})
    judge_workspace.add(corpus_directory)
    judge_workspace.train(steps=2, concepts=8, k=2)
    with pytest.raises(UserError, match=r"is this workspace's own encoder. Give --judge another"):
        judge_workspace.evaluate(output_directory, skip=ALL_NETWORKS[:3], judge=str(tiny_judge))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--artist Few --artist cy --works 50", "Few has 12 distinct works, and 50 are needed. Give --works 12."),
        ("--works 60", "the artist with most, has 52 distinct works"),
        ("--artist nobody", "no artist 'nobody' here. Use a group's name"),
        ("--artist Fews", "no artist 'Fews' here. Did you mean Few?"),
        ("--n-artists 4", "only 3 artists with 50 works"),
        ("--n-content 9", "Found only 5 content images"),
        ("--works 2", "--works: it should be greater than or equal to 10."),
        ("--skip vg", "no measure 'vg' to skip"),
        ("--alpha nan", "alpha of nan"),
        ("--method a=x --method a=y", "a unique name"),
        ("--method a=nowhere", "There is no directory"),
        ("--vgg19 nowhere.pth", "There is no file"),
        ("--against zz", "names 0 dictionaries"),
    ],
)
def test_evaluate_with_invalid_flags_fails_before_stylizing(
    workspace, decoder, output_directory, louvre, flags, message
):
    exit_code, _, error = louvre("evaluate", "-w", workspace.path, "-o", output_directory, *flags.split())
    assert (exit_code, decoder.residuals) == (2, []) and message in error


def test_file_names_are_unique_and_idempotent():
    names = make_unique_names(["Dürer", "durer", "DURER-2", "../..", "葛飾北斎", "x" * 47 + " y", "x" * 300])
    assert names == ["durer", "durer-2", "durer-2-2", "unnamed", "葛飾北斎", "x" * 47, "x" * 48]
    assert [to_file_name(name) for name in names] == names
    assert [format_artist_name(name) for name in ("claude-monet", "Pierre-Auguste Renoir")] == [
        "Claude Monet",
        "Pierre-Auguste Renoir",
    ]
