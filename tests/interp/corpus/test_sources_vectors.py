import io

import numpy as np
import pandas as pd
import pytest

from interp import Workspace
from interp.corpus.precomputed.embedding_source import read_source_embeddings
from sae.errors import UserError
from tests.support.containers import create_parquet, read_column_by_path, write_directory

RAW_VECTORS = np.random.default_rng(0).normal(size=(24, 16)).astype(np.float32)
UNIT_VECTORS = (RAW_VECTORS / np.linalg.norm(RAW_VECTORS, axis=1, keepdims=True)).astype(np.float16)


def to_npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "w")


@pytest.fixture
def clip_retrieval_directory(tmp_path):
    """Twelve embedding files in clip-retrieval's layout, with numbers that are not zero-padded."""
    files = {}
    for file_index in range(12):
        paths = [f"/data/{'oil' if row < 4 else 'ink'}/{row}.jpg" for row in (2 * file_index, 2 * file_index + 1)]
        files[f"img_emb/img_emb_{file_index}.npy"] = to_npy_bytes(UNIT_VECTORS[2 * file_index : 2 * file_index + 2])
        files[f"text_emb/text_emb_{file_index}.npy"] = to_npy_bytes(-UNIT_VECTORS[:2])
        files[f"metadata/metadata_{file_index}.parquet"] = create_parquet({"image_path": paths, "caption": ["a", "b"]})
    return write_directory(tmp_path / "clip", files)


def test_add_clip_retrieval_output_joins_files_in_numeric_order(workspace, clip_retrieval_directory):
    with pytest.raises(UserError, match="--space NAME"):
        workspace.add(clip_retrieval_directory)
    assert "unit length" in workspace.add(clip_retrieval_directory, space="clip")[0].message
    reader = workspace.read()
    assert np.array_equal([reader.read_embedding(image_id) for image_id in reader.images.image_id], UNIT_VECTORS)
    assert reader.images.path[20] == "/data/ink/20.jpg" and reader.images.prompt.isna().all()
    assert reader.images.group.value_counts().to_dict() == {"ink": 20, "oil": 4}
    assert len(workspace._store.read_manifest().shards) == 1


def test_add_embeddings_skips_unchanged_files_and_drops_deleted_ones(
    workspace, clip_retrieval_directory, tmp_path, monkeypatch
):
    workspace.add(clip_retrieval_directory, space="clip")
    monkeypatch.setattr("interp.corpus.precomputed.embedding_source._compute_row_ids", None)
    (clip_retrieval_directory / "img_emb/img_emb_3.npy").unlink()
    (tmp_path / "c.csv").write_text("path,group\n0.jpg,mine\n")
    details = workspace.add(clip_retrieval_directory, catalog=tmp_path / "c.csv")[0].details
    assert (details["images"], details["offline"]) == (22, 0)
    assert read_column_by_path(workspace, "group")["/data/oil/0.jpg"] == "mine"


@pytest.mark.parametrize(
    ("first_vectors", "second_vectors"), [(UNIT_VECTORS, RAW_VECTORS), (RAW_VECTORS, UNIT_VECTORS)]
)
def test_add_embeddings_with_mixed_normalisation_raises(workspace, tmp_path, first_vectors, second_vectors):
    files = {
        "a/1.npy": to_npy_bytes(first_vectors),
        "a/2.npy": to_npy_bytes(second_vectors),
        "both.npy": to_npy_bytes(np.concatenate([first_vectors, second_vectors])),
    }
    write_directory(tmp_path, files)
    for name, message in (("a", "one has unit length"), ("both.npy", "have unit length and others do not")):
        with pytest.raises(UserError, match=message):
            workspace.add(tmp_path / name, space="clip")
    workspace.add(tmp_path / "a/1.npy", space="clip")
    with pytest.raises(UserError, match="No dictionary serves both"):
        workspace.add(tmp_path / "a/2.npy", space="clip")


def test_import_dictionary_by_model_name_rejects_normalised_space(workspace, clip_retrieval_directory):
    workspace.add(clip_retrieval_directory, space="clip")
    with pytest.raises(UserError, match="a dictionary of raw ones would misread them"):
        workspace.import_dictionary(clip_retrieval_directory, space="clip")


def test_add_unit_vectors_with_unrecorded_normalisation_keeps_space(workspace, clip_retrieval_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("interp.corpus.precomputed.embedding_files._has_unit_length", lambda embedding_file: False)
        workspace.add(clip_retrieval_directory, space="clip")
    assert workspace.add(clip_retrieval_directory)[0].details["images"] == 24


def test_add_moved_embeddings_detects_move_and_reads_rows(workspace, tmp_path):
    np.save(tmp_path / "e.npy", np.asfortranarray(RAW_VECTORS.astype(">f8")))
    workspace.add(tmp_path / "e.npy", space="x", kind="photo")
    assert "has moved here" in workspace.add((tmp_path / "e.npy").rename(tmp_path / "f.npy"))[0].message
    images, store = workspace.read().images, workspace._store
    assert set(images.kind) == {"photo"} and set(images.group) == {"f"}
    assert np.array_equal(
        read_source_embeddings(store, store.read_manifest(), [images.image_id[5]])[images.image_id[5]], RAW_VECTORS[5]
    )


def test_add_mismatched_or_truncated_embedding_file_raises(workspace, clip_retrieval_directory):
    (clip_retrieval_directory / "img_emb/img_emb_1.npy").write_bytes(to_npy_bytes(UNIT_VECTORS[:3]))
    with pytest.raises(UserError, match=r"metadata_1.parquet has 2 rows and img_emb/img_emb_1.npy has 3"):
        workspace.add(clip_retrieval_directory, space="clip")
    (clip_retrieval_directory / "img_emb/img_emb_1.npy").write_bytes(to_npy_bytes(UNIT_VECTORS[:2])[:-4])
    with pytest.raises(UserError, match="is truncated"):
        workspace.add(clip_retrieval_directory, space="clip")


def test_add_embeddings_with_reordered_catalog_raises(workspace, tmp_path):
    root = write_directory(
        tmp_path / "e", {"a.npy": to_npy_bytes(RAW_VECTORS[:2]), "catalog.csv": b"path,group\nz,Z\ny,Y\n"}
    )
    workspace.add(root, space="m")
    assert read_column_by_path(workspace, "group") == {"z": "Z", "y": "Y"}
    (root / "catalog.csv").write_text("path,group\ny,Y\nz,Z\n")
    with pytest.raises(UserError, match=r"y has changed its row .* by position"):
        workspace.add(root)
    (root / "catalog.csv").write_text("path,group\nz,Z\nrenamed,Z\n")
    workspace.add(root)
    assert read_column_by_path(workspace, "group") == {"z": "Z", "renamed": "Z"}


def test_add_selection_of_embeddings_ingests_selected_rows(clip_retrieval_directory, tmp_path):
    first_workspace = Workspace(tmp_path / "first", train={"steps": 5, "concepts": 8, "k": 2})
    rows = np.random.default_rng(1).normal(1, size=(192, 16))
    np.save(extra_path := tmp_path / "more.npy", rows / np.linalg.norm(rows, axis=1, keepdims=True))
    first_workspace.add(clip_retrieval_directory, extra_path, space="m")
    first_workspace.train()
    first_workspace.select("more", 5, selection_path := tmp_path / "picks.csv")
    selected_rows, second_workspace = pd.read_csv(selection_path), Workspace(tmp_path / "second")
    second_workspace.add(selection_path, space="m")
    assert read_column_by_path(second_workspace, "image_id") == dict(
        zip(selected_rows.path, selected_rows.image_id, strict=True)
    )
    store = second_workspace._store
    assert sum(store.read_manifest().shards.values()) == len(selected_rows) == 5
    assert set(read_source_embeddings(store, store.read_manifest(), selected_rows.image_id)) == set(
        selected_rows.image_id
    )
    selection_path.write_text("path\nmore.npy/192\n")
    with pytest.raises(UserError, match="names precomputed embeddings"):
        Workspace(tmp_path / "third").add(selection_path)
    with pytest.raises(UserError, match=r"more\.npy has no row 192"):
        second_workspace.add(selection_path)
