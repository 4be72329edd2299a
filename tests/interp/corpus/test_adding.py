import io
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from interp import Workspace
from interp.workspace.parquet import TableFile
from sae.errors import LouvreError, UserError


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize((64, 48)).save(path, "PNG")


@pytest.fixture
def source_directory(tmp_path):
    for seed, name in enumerate(["oil/a.png", "oil/b.PNG", "ink/c.png"]):
        write_image(tmp_path / "in" / name, seed)
    return tmp_path / "in"


@pytest.fixture
def workspace(tmp_path, tiny_settings):
    return Workspace(tmp_path / "w", **tiny_settings)


def read_column_by_path(workspace, name):
    return workspace.read().images.set_index("path")[name].to_dict()


def test_add_without_catalog_groups_by_directory_with_unknown_kind(workspace, source_directory):
    workspace.add(source_directory)
    assert read_column_by_path(workspace, "group") == {"oil/a.png": "oil", "oil/b.PNG": "oil", "ink/c.png": "ink"}
    assert set(read_column_by_path(workspace, "kind").values()) == {"unknown"}


def test_add_with_catalog_uses_options_only_for_blank_cells(workspace, source_directory):
    rows = [
        "path,kind,group,mood",
        "OIL/A.png,artwork,007,calm",
        f"{source_directory}/ink/c.png,,,",
        "lost.png,photo,x,",
    ]
    (source_directory / "catalog.csv").write_text("\n".join(rows))
    (outcome,) = workspace.add(source_directory, kind="photo", group="rest")
    images = workspace.read().images.set_index("path")
    assert images.loc["oil/a.png", ["kind", "group", "mood"]].tolist() == ["artwork", "007", "calm"]
    assert images.loc["ink/c.png", ["kind", "group", "status"]].tolist() == ["photo", "rest", "ok"]
    assert images.status["lost.png"] == "no image file at this path"
    assert (outcome.details["uncatalogued"], outcome.details["skipped"]) == (1, 1)


def test_add_with_unrelated_catalog_raises_before_creating_workspace(workspace, source_directory):
    (source_directory / "catalog.csv").write_text("path\nelsewhere/a.png\n")
    with pytest.raises(UserError, match="No path in"):
        workspace.add(source_directory)
    assert not workspace.path.exists()


def test_add_with_edited_catalog_regroups_without_embedding(workspace, source_directory):
    workspace.add(source_directory)
    (source_directory / "catalog.csv").write_text("path,group\noil/a.png,one\noil/a.png,two\n")
    assert workspace.add(source_directory)[0].details["embedded"] == 0
    images = workspace.read().images
    assert sorted(images.group[images.path == "oil/a.png"]) == ["one", "two"]


def test_add_without_options_keeps_stored_options(workspace, source_directory):
    workspace.add(source_directory, kind="artwork")
    workspace.add(source_directory)
    assert set(read_column_by_path(workspace, "kind").values()) == {"artwork"}


def test_add_with_unreadable_files_skips_them_with_reasons(workspace, source_directory):
    (source_directory / "empty.jpg").touch()
    (source_directory / "text.jpg").write_text("hello")
    (source_directory / "cut.png").write_bytes((source_directory / "oil/a.png").read_bytes()[:300])
    (source_directory / "._a.png").write_text("resource fork")
    (source_directory / "dangling.png").symlink_to("nowhere")
    (source_directory / "oil/loop").symlink_to(source_directory)
    for _ in range(2):
        (outcome,) = workspace.add(source_directory)
        status_by_path = {
            path: text.partition(":")[0]
            for path, text in read_column_by_path(workspace, "status").items()
            if text != "ok"
        }
        expected_reasons = ["empty file", "not an image", "damaged", "cannot be read"]
        assert status_by_path == dict(
            zip(["empty.jpg", "text.jpg", "cut.png", "dangling.png"], expected_reasons, strict=True)
        )
        assert outcome.details["images"] == workspace.status().images == 3
        assert "Skipped text.jpg: not an image" in outcome.message


def test_add_with_non_utf8_and_decomposed_names_reads_files(workspace, source_directory):
    write_image(source_directory / os.fsdecode(b"caf\xe9.png"), 7)
    write_image(source_directory / "e\u0301t\u00e9 [1].png", 8)
    assert workspace.add(source_directory)[0].details["images"] == 5
    assert "été [1].png" in read_column_by_path(workspace, "status")


def test_add_with_identical_files_embeds_once(workspace, source_directory):
    shutil.copy(source_directory / "oil/a.png", source_directory / "ink/copy.png")
    assert workspace.add(source_directory)[0].details["embedded"] == 3
    image_ids = read_column_by_path(workspace, "image_id")
    assert image_ids["oil/a.png"] == image_ids["ink/copy.png"]


def test_add_drops_deleted_file_and_replaces_changed_file(workspace, source_directory, tmp_path):
    workspace.add(source_directory)
    original_ids = read_column_by_path(workspace, "image_id")
    (source_directory / "ink/c.png").unlink()
    write_image(source_directory / "oil/a.png", 99)
    (outcome,) = workspace.add(source_directory)
    updated_ids = read_column_by_path(workspace, "image_id")
    assert (outcome.details["embedded"], outcome.details["offline"], workspace.status().images) == (1, 0, 2)
    assert "dropped from results: 1 image" in outcome.message
    assert "ink/c.png" not in updated_ids and updated_ids["oil/a.png"] != original_ids["oil/a.png"]
    workspace.export("embeddings", tmp_path / "e.parquet")
    assert set(pd.read_parquet(tmp_path / "e.parquet").image_id) == set(updated_ids.values())
    write_image(source_directory / "ink/c.png", 2)
    assert workspace.add(source_directory)[0].details["embedded"] == 0
    assert Image.open(io.BytesIO(workspace.read().read_thumbnail(original_ids["ink/c.png"]))).size == (64, 48)


@pytest.mark.parametrize(
    "failure", ["empty root", "dangling link", "unmounted directory", "unrecorded mount points", "empty bind mount"]
)
def test_add_with_unplugged_drive_keeps_records(workspace, source_directory, tmp_path, monkeypatch, failure):
    drive = source_directory if failure == "empty root" else source_directory / "oil"
    if failure == "dangling link":
        drive.symlink_to(drive.rename(tmp_path / "drive"))
    with monkeypatch.context() as patch:
        if failure in ("unmounted directory", "empty bind mount"):
            patch.setattr("os.path.ismount", lambda path: str(path) in ("/", str(drive)))
        workspace.add(source_directory)
    if failure == "empty bind mount":
        monkeypatch.setattr("os.path.ismount", lambda path: str(path) in ("/", str(drive)))
    if failure == "unrecorded mount points":
        with workspace._store.update_manifest() as manifest:
            manifest.sources[str(source_directory)].mount_points = None
    shutil.rmtree(drive.resolve())
    if failure != "dangling link":
        drive.mkdir()
    for _ in range(2):
        details = workspace.add(source_directory)[0].details
        assert (details["images"], details["offline"]) == (3, 3 if failure == "empty root" else 2)


def test_add_new_source_reads_no_other_records(workspace, source_directory, monkeypatch):
    workspace.add(source_directory / "oil")
    read_paths, read_table = set(), TableFile.read
    monkeypatch.setattr(
        TableFile,
        "read",
        lambda table, *args, **kwargs: read_paths.add(table.path) or read_table(table, *args, **kwargs),
    )
    stored_paths = set(workspace.path.glob("*/*.parquet"))
    workspace.add(source_directory / "ink")
    assert stored_paths and read_paths.isdisjoint(stored_paths) and workspace.status().images == 3


def test_remove_erases_thumbnails_in_shared_shard_and_add_restores_them(workspace, source_directory):
    workspace.add(source_directory)
    workspace.add(source_directory / "ink")
    reader, image_ids = workspace.read(), read_column_by_path(workspace, "image_id")
    thumbnails = {path: reader.read_thumbnail(image_id) for path, image_id in image_ids.items()}
    workspace.remove(source_directory)
    [thumbnails_path] = workspace.path.glob("shards/*.thumbnails.npy")
    assert np.load(thumbnails_path).tobytes() == thumbnails["c.png"]
    assert workspace.read().read_thumbnail(image_ids["c.png"]) == thumbnails["c.png"]
    assert workspace.add(source_directory)[0].details["embedded"] == 0
    assert {path: workspace.read().read_thumbnail(image_id) for path, image_id in image_ids.items()} == thumbnails


def test_status_after_nested_catalog_edit_is_stale(workspace, source_directory, tmp_path):
    for directory, name in (("oil", "a.png"), ("ink", "c.png")):
        (source_directory / directory / "catalog.csv").write_text(f"path,group\n{name},old\n")
    workspace.add(source_directory)
    (source_directory / "ink/catalog.csv").unlink()
    assert workspace.status().get_stage_state("add") == "done"
    (source_directory / "oil/catalog.csv").write_text("path,group\na.png,new\n")
    assert workspace.status().get_stage_state("add") == "stale"
    workspace.export("images", tmp_path / "images.csv")
    assert (
        read_column_by_path(workspace, "group")["oil/a.png"] == "new"
        and workspace.status().get_stage_state("add") == "done"
    )


def test_add_with_same_named_directories_keeps_groups_separate_after_move(workspace, tmp_path):
    write_image(tmp_path / "x/outputs/1.png", 1)
    write_image(tmp_path / "y/outputs/2.png", 2)
    workspace.add(tmp_path / "x", tmp_path / "y", kind="generated")
    assert read_column_by_path(workspace, "group") == {"outputs/1.png": "x/outputs", "outputs/2.png": "y/outputs"}
    assert workspace.add((tmp_path / "y").rename(tmp_path / "z"))[0].details["embedded"] == 0
    assert sorted(workspace.read().images.group) == ["x/outputs", "z/outputs"]


def test_add_moved_source_with_missing_file_keeps_options(workspace, source_directory, tmp_path):
    (source_directory / "about.csv").write_text("path,group\noil/a.png,mine\n")
    workspace.add(source_directory, kind="artwork", catalog=source_directory / "about.csv")
    original_images = workspace.read().images
    (source_directory / "ink/c.png").unlink()
    assert "has moved here" in workspace.add(source_directory.rename(tmp_path / "elsewhere"))[0].message
    moved_images = workspace.read().images
    assert (
        moved_images[["path", "kind", "group"]].equals(original_images[["path", "kind", "group"]])
        and moved_images.offline.sum() == 1
    )


def test_add_copy_without_catalog_does_not_replace_missing_source(workspace, source_directory, tmp_path):
    shutil.copytree(source_directory, tmp_path / "copy")
    (source_directory / "catalog.csv").write_text("path,group,folder\noil/a.png,mine,box 3\n")
    workspace.add(source_directory)
    shutil.rmtree(source_directory)
    workspace.add(tmp_path / "copy")
    assert workspace.read().images.set_index("group").folder["mine"] == "box 3"


def test_add_after_moving_file_updates_its_group(workspace, source_directory):
    workspace.add(source_directory)
    (source_directory / "oil/b.PNG").rename(source_directory / "ink/b.png")
    (source_directory / "oil").rename(source_directory / "oils")
    assert workspace.add(source_directory)[0].details["embedded"] == 0
    assert read_column_by_path(workspace, "group") == {"oils/a.png": "oils", "ink/b.png": "ink", "ink/c.png": "ink"}


def test_add_after_deleting_directory_keeps_only_copies(workspace, source_directory):
    shutil.copytree(source_directory / "oil", source_directory / "favourites")
    workspace.add(source_directory)
    shutil.rmtree(source_directory / "oil")
    workspace.add(source_directory)
    assert set(read_column_by_path(workspace, "group").values()) == {"favourites", "ink"}


def test_add_mostly_different_directory_is_not_detected_as_move(workspace, source_directory, tmp_path):
    workspace.add(source_directory / "oil", kind="artwork")
    other_directory = (source_directory / "oil").rename(tmp_path / "other")
    for seed in (11, 12, 13):
        write_image(other_directory / f"{seed}.png", seed)
    workspace.add(other_directory)
    assert workspace.read().images.kind.value_counts().to_dict() == {"unknown": 5, "artwork": 2}


def test_add_sources_in_different_spaces_records_neither(workspace, tmp_path):
    for width in (2, 3):
        np.save(tmp_path / f"{width}.npy", np.ones((2, width)))
    with pytest.raises(UserError, match="not in one embedding space"):
        workspace.add(tmp_path / "2.npy", tmp_path / "3.npy", space="x")
    assert not workspace.status().sources


def test_add_nested_source_reports_overlap(workspace, source_directory):
    workspace.add(source_directory)
    assert f"overlaps the source {source_directory}" in workspace.add(source_directory / "oil")[0].message


def test_run_after_interrupted_add_resumes_unstarted_sources(workspace, source_directory, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("interp.corpus.image_ingestor.embed_files", raise_interrupt)
        workspace.add(source_directory / "oil", source_directory / "ink", kind="photo")
    with pytest.raises(UserError, match="Add more images"):
        Workspace(workspace.path).run()
    assert read_column_by_path(workspace, "kind") == {"a.png": "photo", "b.PNG": "photo", "c.png": "photo"}


def test_add_with_invalid_encoder_does_not_store_it(source_directory, tiny_encoder, tmp_path):
    with pytest.raises(UserError, match="no patch tokens"):
        Workspace(tmp_path / "w", encoder={"model": str(tiny_encoder), "layers": [99]}).add(source_directory)
    Workspace(tmp_path / "w", encoder={"model": str(tiny_encoder)}).add(source_directory)
    assert Workspace(tmp_path / "w").status().images == 3


def test_catalog_template_round_trips_and_is_not_overwritten(workspace, source_directory):
    write_image(source_directory / "=sum/d.png", 4)
    Workspace.catalog(source_directory, kind="Photo")
    assert "\n./=sum/d.png,photo,," in (source_directory / "catalog.csv").read_text()
    assert workspace.add(source_directory)[0].details["uncatalogued"] == 0
    assert set(read_column_by_path(workspace, "group").values()) == {"oil", "ink", "=sum"}
    (source_directory / "catalog.csv").write_text("path,group\noil/a.png,edited\n")
    with pytest.raises(UserError, match=r"catalog\.csv"):
        Workspace.catalog(source_directory)


def test_add_skips_nested_workspace_and_bundle(source_directory, tiny_settings):
    workspace = Workspace(source_directory / "w", **tiny_settings)
    workspace.add(source_directory)
    write_image(source_directory / "w/dictionaries/x/prototypes/00001.webp", 5)
    write_image(source_directory / "shared/prototypes/00001.webp", 6)
    (source_directory / "shared/bundle.json").touch()
    assert workspace.add(source_directory)[0].details["images"] == 3


def test_remove_deletes_records_and_keeps_source_files(workspace, source_directory):
    workspace.add(source_directory / "oil", source_directory / "ink")
    workspace.remove(source_directory / "oil")
    assert list(read_column_by_path(workspace, "status")) == ["c.png"]
    assert len(list(workspace.path.glob("shards/*.parquet"))) == workspace.status().images == 1
    assert (source_directory / "oil/a.png").exists()


def test_add_with_different_embedding_space_raises(workspace, source_directory, tiny_encoder, tmp_path):
    workspace.add(source_directory / "oil")
    with pytest.raises(UserError, match=r"contains embeddings of .*layers 2.* not .*layers 1"):
        Workspace(workspace.path, encoder={"layers": [1]}).add(source_directory / "ink")
    with pytest.raises(UserError, match="created with the local preset"):
        Workspace(workspace.path, preset="clip").add(source_directory / "ink")
    np.save(tmp_path / "e.npy", np.ones((2, 32), np.float32))
    with pytest.raises(UserError, match="contains embeddings of"):
        workspace.add(tmp_path / "e.npy", space="other")
    assert len(workspace.status().sources) == 1
    encoder_copy = shutil.copytree(tiny_encoder, tmp_path / "moved")
    reopened_workspace = Workspace(workspace.path, encoder={"model": str(encoder_copy)})
    assert reopened_workspace.add(source_directory / "ink")[0].details["embedded"] == 1


def test_add_embeddings_stores_exact_values_and_skips_non_finite_rows(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    vectors[1, 2], vectors[4] = np.nan, vectors[0]
    np.save(tmp_path / "e.npy", vectors)
    workspace = Workspace(tmp_path / "w")
    with pytest.raises(UserError, match="--space NAME"):
        workspace.add(tmp_path / "e.npy")
    assert workspace.add(tmp_path / "e.npy", space="mine")[0].details["embedded"] == 3
    assert workspace.add(tmp_path / "e.npy")[0].details["embedded"] == 0
    assert read_column_by_path(workspace, "status")["1"].startswith("not finite")
    assert np.array_equal(workspace.read().read_embedding(read_column_by_path(workspace, "image_id")["3"]), vectors[3])


def test_held_images_lock_rejects_add_and_allows_read(workspace, source_directory):
    workspace.add(source_directory)
    with workspace._store.lock_artefact("images"):
        with pytest.raises(LouvreError, match="Another louvre job is writing the images"):
            workspace.add(source_directory)
        assert len(workspace.read().images) == 3


def test_add_with_non_empty_workspace_directory_raises(source_directory, tiny_settings):
    with pytest.raises(UserError, match="neither a workspace nor an empty directory"):
        Workspace(source_directory / "oil", **tiny_settings).add(source_directory / "ink")


def test_workspace_rejects_mixing_sample_and_user_images(workspace, source_directory, tmp_path):
    workspace.add(source_directory)
    with pytest.raises(UserError, match="for your own images"):
        workspace.demo()
    sample_workspace = Workspace(tmp_path / "sample")
    sample_workspace._create_context().prepare_workspace(synthetic=True)
    with pytest.raises(UserError, match="contains the synthetic sample"):
        sample_workspace.run(source_directory)
