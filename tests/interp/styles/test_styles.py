import json
import shutil
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image

from interp import Workspace
from interp.progress import Progress
from interp.workspace.paths import get_control_path
from sae.errors import UserError
from steering.profiles import compute_mean_and_presence
from steering.scenes import to_images
from steering.styles import StyleProfile


class TintingDecoder:
    """A fake decoder that halves the red channel and records the residuals that it receives."""

    alpha, batch_size = 1.0, 4

    def __init__(self):
        self.residuals = []

    def stylize(self, image, residual, readout, report_progress):
        self.residuals.append(residual)
        report_progress(1)
        return Image.fromarray(np.asarray(image) // np.uint8([2, 1, 1]))

    def decode(self, scene, residuals, readout):
        self.residuals += list(residuals)
        return to_images(scene(torch.ones(len(residuals), 3, 32, 32)))


@pytest.fixture
def decoder(monkeypatch):
    fake_decoder = TintingDecoder()
    fake_decoder.load_count = 0

    def load_decoder(name, encoder, typical=None):
        fake_decoder.space, fake_decoder.load_count = encoder.space, fake_decoder.load_count + 1
        return fake_decoder

    monkeypatch.setattr("steering.decoders.load_decoder", load_decoder)
    return fake_decoder


@pytest.fixture(scope="module")
def finished_workspace(finished_workspace, tmp_path_factory):
    """The shared workspace, with a `min_presence` that a random encoder's concepts reach."""
    path = shutil.copytree(finished_workspace.path, tmp_path_factory.mktemp("styles") / "w")
    (path / "louvre.toml").write_text("[profile]\nmin_presence = 0.2\n")
    return Workspace(path)


@pytest.fixture(scope="module")
def files_by_artist(finished_workspace):
    """The files of two artists, by name."""
    images = finished_workspace.read().images
    artworks = images[images.kind == "artwork"]
    return {group: (rows.source + "/" + rows.path).tolist() for group, rows in list(artworks.groupby("group"))[:2]}


@pytest.fixture(scope="module")
def artist(files_by_artist):
    return next(iter(files_by_artist))


@pytest.fixture
def photo_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/trip").mkdir(parents=True)
    for name, colour in {"a.jpg": "red", "a.png": "orange", "trip/b.webp": "white"}.items():
        Image.new("RGB", (60, 40), colour).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("[!.]*.*")}


def test_style_profile_of_group_equals_equation_two(finished_workspace, artist):
    reader = finished_workspace.read()
    members = reader.record_index.image_lookup.select_distinct_ids(reader.get_members("artwork", artist), 99)
    codes = reader.read_codes(members).toarray()
    shared_concepts = np.flatnonzero((codes > 0).mean(0) >= 0.5)
    expected = {concept: 3 * codes[codes[:, concept] > 0, concept].mean() for concept in shared_concepts}
    assert finished_workspace.style_profile(artist, min_presence=0.5, strength=3).weights == pytest.approx(expected)


def test_style_profile_of_reference_files_matches_their_group(finished_workspace, files_by_artist, artist):
    assert finished_workspace.style_profile(files_by_artist[artist]).weights == pytest.approx(
        finished_workspace.style_profile(artist).weights, 0.05
    )


def test_style_profile_with_near_duplicates_counts_them_once(workspace_copy, files_by_artist, tmp_path):
    (tmp_path / "twins").mkdir()
    first_file, second_file = (files[0] for files in files_by_artist.values())
    shutil.copy(second_file, tmp_path / "twins")
    for quality in (90, 93, 96):
        Image.open(first_file).save(tmp_path / f"twins/{quality}.jpg", quality=quality)
    directory_style = workspace_copy.style_profile(tmp_path / "twins", min_presence=0.5)
    workspace_copy.add(tmp_path / "twins", kind="artwork", group="Twins")
    for style in (directory_style, workspace_copy.style_profile("Twins", min_presence=0.5)):
        assert style.origin.endswith("on 2 images, with P 0.5 and S 5. Near-duplicates left out: 2.")
        assert {concept_weight.presence for concept_weight in style.concepts} <= {0.5, 1}


def test_style_profile_ignores_case_and_suggests_name_for_typo(finished_workspace, artist):
    assert finished_workspace.style_profile(artist.upper()) == finished_workspace.style_profile(f"artwork:{artist}")
    with pytest.raises(UserError, match=f"is no group, saved style, file or directory. Did you mean {artist}"):
        finished_workspace.style_profile(artist + "x")


def test_style_profile_with_ambiguous_group_raises(workspace_copy, files_by_artist, artist, tmp_path):
    (tmp_path / "one").mkdir()
    shutil.copy(files_by_artist[artist][0], tmp_path / "one")
    workspace_copy.add(tmp_path / "one", kind="photo", group=artist)
    with pytest.raises(UserError, match=f"could be artwork:{artist}, photo:{artist}"):
        workspace_copy.style_profile(artist)


def test_style_profile_uses_current_labels_and_exclusions(workspace_copy, artist):
    style = workspace_copy.style_profile(artist)
    labelled_concept, excluded_concept, *_ = style.weights
    workspace_copy.edit(labelled_concept, name="my word", category="colour")
    workspace_copy.edit(excluded_concept, excluded=True)
    assert workspace_copy.style_profile(style, only="Color").concepts[0].name == "my word"
    assert labelled_concept not in workspace_copy.style_profile(style, without=["colour"]).weights
    assert excluded_concept not in workspace_copy.style_profile(artist).weights
    with pytest.raises(UserError, match=r"no category 'hue'\. Choose from style, texture"):
        workspace_copy.style_profile(style, only=["hue"])


def test_save_style_writes_inside_workspace_and_resolves_by_name(workspace_copy, artist):
    style = workspace_copy.style_profile(artist, name="../Mine")
    path = workspace_copy.save_style(style)
    assert workspace_copy.saved_styles() == [path] and path.name == "mine.toml"
    assert workspace_copy.style_profile("mine").weights == pytest.approx(style.weights, 1e-5)
    with pytest.raises(UserError, match=r"mine\.toml exists"):
        workspace_copy.save_style(style.with_weights({0: 99}))


def test_style_profile_with_name_of_saved_style_and_group_raises(workspace_copy, artist):
    style = workspace_copy.style_profile(artist)
    path = workspace_copy.save_style(style.with_weights({0: 99}))
    for selector in (artist, artist.upper()):
        with pytest.raises(UserError, match=f"both a group and a saved style. Give 'artwork:{artist}', or .*toml"):
            workspace_copy.style_profile(selector)
    assert workspace_copy.style_profile(f"artwork:{artist}") == style
    assert workspace_copy.style_profile(str(path)).weights[0] == 99


def test_save_style_with_replace_overwrites_only_style_files(finished_workspace, artist, tmp_path):
    style, path = finished_workspace.style_profile(artist), tmp_path / "louvre.toml"
    path.write_text("[train]\nconcepts = 64\n")
    with pytest.raises(UserError, match="exists, and is no style profile"):
        finished_workspace.save_style(style, path, replace=True)
    path.write_text(style.to_toml().replace("},", "}"))
    assert finished_workspace.save_style(style, path, replace=True).read_text() == style.to_toml()


def test_style_profile_with_unused_presence_or_strength_raises(finished_workspace, artist):
    style = finished_workspace.style_profile(artist)
    for option in ({"strength": 10}, {"min_presence": 0.1}):
        with pytest.raises(UserError, match=r"would change nothing here.*--alpha"):
            finished_workspace.style_profile(style, **option)
        assert finished_workspace.style_profile(style, artist, **option).weights != style.weights
    with pytest.raises(UserError, match=r"An S of 1e\+30 makes weights over"):
        finished_workspace.style_profile(artist, strength=1e30)


def test_category_filter_on_toml_profile_ignores_case():
    text = "dictionary='d'\nconcepts=[{concept=1, weight=1, category='Subject'}, {concept=2, weight=1}]"
    style = StyleProfile.from_toml(text)
    assert (
        style.filter_categories(only=["subject"]).weights,
        style.filter_categories(without=["subject"]).weights,
    ) == ({1: 1}, {2: 1})


def test_style_commands_with_broken_symlink_report_it(louvre, finished_workspace, artist, photo_directory, decoder):
    (photo_directory / "lost.jpg").symlink_to("nowhere.jpg")
    for command in (["style", "photos"], ["stylize", "photos", "-s", artist, "--size", 60]):
        code, _, stderr = louvre(*command, "-w", finished_workspace.path)
        assert code == 0 and "lost.jpg: cannot be read" in stderr


def test_style_profile_with_only_bundle_uses_bundled_profiles(
    workspace_copy, artist, tmp_path, decoder, photo_directory, tiny_settings
):
    workspace_copy.export_dictionary(tmp_path / "bundle")
    new_workspace = Workspace(tmp_path / "fresh", encoder=tiny_settings["encoder"], profile={"min_presence": 0.2})
    new_workspace.import_dictionary(tmp_path / "bundle")
    stored_rows = workspace_copy.read().profiles.query("group == @artist and style_weight > 0")
    assert new_workspace.style_profile(artist).weights == pytest.approx(
        dict(zip(stored_rows.concept, stored_rows.style_weight, strict=True))
    )
    artworks = workspace_copy.read().images.query("kind == 'artwork'")
    mean, presence = compute_mean_and_presence(workspace_copy.read().read_codes(artworks.image_id.tolist()))
    expected = {concept: 5 * mean[concept] / presence[concept] for concept in np.flatnonzero(presence)}
    assert new_workspace.style_profile("artwork", min_presence=0).weights == pytest.approx(expected)
    assert new_workspace.steer(photo_directory / "a.png", artist, size=60).size == (60, 40)


def test_style_command_writes_and_mixes_edited_files(louvre, finished_workspace, files_by_artist, photo_directory):
    first_artist, second_artist = files_by_artist
    assert "survival" in louvre("style", first_artist, "-o", "one.toml", "-w", finished_workspace.path)[1]
    edited_style = StyleProfile.load("one.toml").with_weights({31: 8})
    (photo_directory.parent / "one.toml").write_text(edited_style.to_toml())
    code, _, stderr = louvre("style", first_artist, "-o", "one.toml", "-w", finished_workspace.path)
    assert code == 2 and "one.toml has changed since louvre wrote it" in stderr

    json_output = json.loads(
        louvre("style", "one.toml=0.25", f"{second_artist}=2", "--json", "-w", finished_workspace.path)[1]
    )
    expected = (pd.Series(edited_style.weights) / 4).add(
        2 * pd.Series(finished_workspace.style_profile(second_artist).weights), fill_value=0
    )
    assert {
        concept_weight["concept"]: concept_weight["weight"] for concept_weight in json_output["concepts"]
    } == pytest.approx(expected.to_dict())


def test_style_command_with_image_files_builds_one_profile(louvre, finished_workspace, files_by_artist, artist):
    assert "Equation 2 on 3 images" in louvre("style", *files_by_artist[artist][:3], "-w", finished_workspace.path)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["style"], "No style was given"),
        (["style", "gone.toml"], "no style profile gone.toml"),
        (["style", "gone.jpg"], "Cannot read gone.jpg: No such file"),
        (["style", "a=0,5"], "takes numbers such as 0.5, not '0,5'"),
        (["style", "--concept", "999"], "no concept 999"),
        (["style", "--concept", "1", "-o", "photos/a.jpg"], "ending in .toml"),
        (["stylize", "gone.jpg", "--concept", "1"], "no image or directory gone.jpg"),
        (["stylize", "photos/a.jpg", "--concept", "1", "-o", "a.gif"], "ending in .png, .jpg or .webp"),
        (["stylize", "photos/a.jpg", "--concept", "1", "--size", "99999"], "Give --size from 32 to 2048"),
        (
            ["stylize", "photos/a.jpg", "--concept", "1", "-o", "photos/a.png"],
            "a.png exists, and is not a recorded output",
        ),
        (["stylize", "photos/a.jpg", "--concept", "1", "-o", "photos/trip/../a.jpg", "--redo"], "is an input"),
        (["stylize", "photos/a.jpg", "-s", "photos/a.png", "-o", "photos/a.png", "--redo"], "not a recorded output"),
        (["stylize", "photos", "--concept", "1", "-o", "photos", "--redo"], "holds the inputs"),
        (["stylize", "photos", "--concept", "1", "-o", "photos/trip", "--redo"], "holds some of the inputs"),
        (["strengths", "1", "--image", "photos/a.png", "-o", "photos/a.png", "--redo"], "is an input"),
        (["strengths", "1", "--alphas", "1,1"], "1 to 24 different strengths"),
    ],
)
def test_style_commands_with_invalid_arguments_fail_without_writing(
    louvre, finished_workspace, photo_directory, arguments, message
):
    files_before = read_files(photo_directory.parent)
    code, _, stderr = louvre(*arguments, "-w", finished_workspace.path)
    assert code == 2 and message in stderr
    assert read_files(photo_directory.parent) == files_before


def test_stylize_applies_orientation_keeps_aspect_and_strips_exif(
    louvre, workspace_copy, artist, photo_directory, decoder
):
    exif, landscape_image = Image.Exif(), Image.new("RGB", (80, 40), "black")
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "private"
    landscape_image.paste("white", (0, 0, 40, 40))
    landscape_image.save("turned.jpg", exif=exif)
    assert louvre("stylize", "turned.jpg", "-s", artist, "-o", "out.jpg", "-w", workspace_copy.path)[0] == 0
    for image in (Image.open("out.jpg"), workspace_copy.steer(Image.open("turned.jpg"), artist)):
        assert image.size == (256, 512)
        assert image.getpixel((128, 50))[1] > 200 > 50 > image.getpixel((128, 460))[1]
        assert set(image.getexif()) <= {ExifTags.Base.Software}


def test_stylize_directory_resumes_and_skips_unreadable_files(workspace_copy, artist, photo_directory, decoder):
    (photo_directory / "broken.jpg").write_bytes(b"no picture")
    files_before, output = read_files(photo_directory), photo_directory / "styled"
    outcome = workspace_copy.stylize(photo_directory, artist, output, size=60)
    assert set(read_files(output)) == {"a.jpg.png", "a.png.png", "trip/b.png"}
    assert list(outcome.details["skipped"]) == [str(photo_directory / "broken.jpg")]
    (output / "trip/b.png").unlink()
    assert workspace_copy.stylize(photo_directory, artist, output, size=60).details["stylised"] == 1
    assert len(decoder.residuals) == 4 and len(read_files(output)) == 3
    assert files_before.items() <= read_files(photo_directory).items()


def test_stylize_with_changed_style_or_image_renders_again(workspace_copy, files_by_artist, photo_directory, decoder):
    first_artist, second_artist = files_by_artist
    workspace_copy.stylize(photo_directory, first_artist, "out", size=60)
    assert workspace_copy.stylize(photo_directory, second_artist, "out", size=60).details["stylised"] == 3
    Image.new("RGB", (60, 40), "blue").save(photo_directory / "a.png")
    assert workspace_copy.stylize(photo_directory, second_artist, "out", size=60).details["stylised"] == 1
    assert workspace_copy.stylize(photo_directory, second_artist, "out", size=60, redo=True).details["stylised"] == 3
    assert decoder.load_count == 1


def test_strength_sweep_scales_by_max_activation(workspace_copy, photo_directory, decoder):
    row = workspace_copy.read().concepts.max_activation[3] * workspace_copy.dictionary().decoder[3]
    assert list(workspace_copy.strength_sweep(3, [0, 2, -1])) == [0, 2, -1]
    assert workspace_copy.strength_sweep(3, [0.5], image=photo_directory / "a.png", size=90)[0.5].size == (90, 60)
    np.testing.assert_allclose(decoder.residuals, np.outer([0, 2, -1, 0.5], row), rtol=1e-5)


def test_stylize_with_single_concept_uses_twice_max_activation(louvre, finished_workspace, photo_directory, decoder):
    assert louvre("stylize", "photos/a.png", "--concept", "3", "-w", finished_workspace.path)[1].endswith(
        ": a-concept-3.png\n"
    )
    max_activation = finished_workspace.read().concepts.max_activation[3]
    np.testing.assert_allclose(
        decoder.residuals, [2 * max_activation * finished_workspace.dictionary().decoder[3]], rtol=1e-5
    )


def test_contact_sheet_has_row_per_concept_and_column_per_strength(
    louvre, finished_workspace, photo_directory, decoder
):
    for _ in range(2):
        louvre(
            "strengths",
            3,
            5,
            "--image",
            "photos/a.png",
            "--alphas",
            "1,2,3",
            "--size",
            60,
            "-w",
            finished_workspace.path,
        )
    is_tinted = (np.asarray(Image.open("strengths-3-5.png")) == [127, 165, 0]).all(axis=2)
    assert (is_tinted.any(axis=1).sum(), is_tinted.any(axis=0).sum()) == (2 * 40, 3 * 60)
    assert len(decoder.residuals) == 6


def test_steer_with_inversion_decoder_reports_progress(finished_workspace, artist, photo_directory):
    steps, progress = [], Progress()
    progress.task = lambda name, total: nullcontext(lambda completed_count: steps.append(completed_count / total))
    image = Workspace(finished_workspace.path, progress=progress).steer(
        (photo_directory / "a.png").read_bytes(), artist, size=48
    )
    assert image.size == (48, 32) and image.getpixel((24, 16)) != (255, 165, 0)
    assert len(steps) > 10 and steps[-1] == 1


def test_render_with_other_decoder_reports_retained_prototypes(workspace_copy, decoder):
    assert "Kept" not in workspace_copy.render(3).message
    other_workspace = Workspace(workspace_copy.path, decoder="kandinsky")
    assert (
        "Kept: 3 that inversion drew. `louvre render --redo --decoder kandinsky`" in other_workspace.render(3).message
    )
    assert not decoder.residuals
    assert other_workspace.render(3, redo=True).details["of_other_decoders"] == 0


def test_render_when_interrupted_records_replaced_prototypes(workspace_copy, decoder):
    def raise_interrupt(completed_count):
        raise KeyboardInterrupt

    progress = Progress()
    progress.task = lambda name, total: nullcontext(
        raise_interrupt if name == "Rendering" else lambda completed_count: None
    )
    with pytest.raises(KeyboardInterrupt):
        Workspace(workspace_copy.path, decoder="kandinsky", progress=progress).render(8, redo=True)
    rows = workspace_copy._create_context().get_dictionary_store().prototypes.read_rows()
    assert sum(row["decoder"] == "kandinsky" for row in rows) == decoder.batch_size


def test_render_with_old_table_adds_control_and_flags(workspace_copy, decoder):
    dictionary_store = workspace_copy._create_context().get_dictionary_store()
    dictionary_store.prototypes.write(dictionary_store.prototypes.read(["concept", "decoder", "rise_rank"]))
    get_control_path(dictionary_store, "inversion").unlink()
    outcome = workspace_copy.render(10)
    assert [row["flag"] for row in dictionary_store.prototypes.read_rows()] == [None] * 8 + ["unchanged"] * 2
    assert outcome.message.endswith("Flagged: 0 blank, 2 unchanged.")
    assert Image.open(get_control_path(dictionary_store, "inversion")).size == (32, 32)
