"""The reader's indexed lookups agree with the whole tables."""

import shutil

import numpy as np
import pandas as pd
import pytest

from interp import Workspace
from interp.exemplars.concept_map import compute_concept_map
from interp.workspace.store import Store
from tests.support.audit_workspace import compute_references


@pytest.fixture(scope="module")
def workspace_with_removed_images(tmp_path_factory):
    """A workspace and its exported codes: three shards, half of the first removed, codes sorted in several blocks."""
    root, vectors = tmp_path_factory.mktemp("holed"), np.random.default_rng(0).normal(size=(600, 16))
    workspace = Workspace(root / "workspace", train={"steps": 20, "concepts": 24, "k": 4})
    for name, rows in {"a": vectors[:200], "b": vectors[100:400], "c": vectors[400:]}.items():
        np.save(root / f"{name}.npy", rows.astype(np.float32))
        workspace.add(root / f"{name}.npy", space="random", group=name, kind="photo" if name == "b" else "artwork")
    workspace.train()
    workspace.remove(root / "a.npy")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("interp.exemplars.indexing.CODES_PER_BLOCK", 300)
        workspace.profile()
    workspace.export("codes", root / "codes.parquet")
    return workspace, pd.read_parquet(root / "codes.parquet").sort_values("activation", ascending=False)


def get_activation_pairs(table):
    return table[["image_id", "activation"]].to_numpy().tolist()


@pytest.mark.parametrize("concepts", [[9, 2], None])
def test_activations_equal_exported_codes(workspace_with_removed_images, concepts):
    workspace, codes = workspace_with_removed_images
    ids = codes.image_id.unique()[::3].tolist()
    expected = codes[codes.image_id.isin(ids) & codes.concept.isin(concepts or range(24))]
    actual = workspace.read().read_activations([*ids, ids[0], ids[1] + "0", "é"], concepts)
    assert len(actual) and actual.to_numpy().tolist() == expected[list(actual)].to_numpy().tolist()


@pytest.mark.parametrize("has_sorted_codes", [True, False])
def test_strongest_images_are_exact_with_or_without_sorted_codes(
    workspace_with_removed_images, tmp_path, has_sorted_codes
):
    workspace, codes = (
        Workspace(shutil.copytree(workspace_with_removed_images[0].path, tmp_path / "copy")),
        workspace_with_removed_images[1],
    )
    [directory] = workspace.path.glob("dictionaries/*/by-concept")
    shutil.rmtree(directory.with_name("codes") if has_sorted_codes else directory)
    reader = workspace.read()
    members = reader.get_members("photo", "b")
    assert list(members) == sorted(reader.images.image_id[reader.images.group == "b"])
    for concept in range(24):
        expected = codes[(codes.concept == concept) & codes.image_id.isin(list(members))]
        assert get_activation_pairs(reader.find_strongest_images(concept, members, 1000)) == get_activation_pairs(
            expected
        )


def test_quantile_images_have_expected_ranks(workspace_with_removed_images):
    workspace, codes = workspace_with_removed_images
    concept = codes.concept.mode()[0]
    ascending_rows = codes[codes.concept == concept][::-1]
    actual = workspace.read().find_quantile_images(concept, [1, 0.5, 0], 1)
    assert get_activation_pairs(actual) == get_activation_pairs(
        ascending_rows.iloc[[-1, (len(ascending_rows) - 1) // 2, 0]]
    )


def test_profile_queries_equal_stored_table(finished_workspace):
    reader, stored_profiles = (
        finished_workspace.read(),
        Store(finished_workspace.path).list_dictionaries()[0].profiles.read().assign(bundled=False),
    )
    kind, group = stored_profiles.dropna(subset="cohort").iloc[0][["kind", "group"]]
    for actual, expected in (
        (reader.profiles, stored_profiles),
        (reader.profile_table.get_concept_rows(3), stored_profiles[stored_profiles.concept == 3]),
        (reader.profile_table.get_group_rows(kind, group), stored_profiles[stored_profiles.group == group]),
        (reader.profile_table.get_group_rows(kind, "nobody"), stored_profiles[:0]),
        (reader.references.drop(columns="basis"), compute_references(stored_profiles)),
    ):
        pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True))


def test_signature_has_largest_presence_difference(workspace_with_removed_images):
    workspace, codes = workspace_with_removed_images
    reader = workspace.read()
    group_b_mask = codes.image_id.isin(list(reader.get_members("photo", "b")))
    presence_differences = (codes[group_b_mask].concept.value_counts() / 300).sub(
        codes[~group_b_mask].concept.value_counts() / 200, fill_value=0
    )
    actual = reader.signatures.set_index("group")
    assert (actual.concept["b"], actual.concept["c"]) == (presence_differences.idxmax(), presence_differences.idxmin())
    assert actual.presence["b"] - actual.elsewhere["b"] == pytest.approx(presence_differences.max())


def test_readers_share_unchanged_tables(workspace_copy):
    first_reader = workspace_copy.read()
    workspace_copy.edit(0, name="new")
    second_reader = workspace_copy.read()
    assert second_reader.concepts.label[0] == "new"
    assert (
        second_reader.record_index is first_reader.record_index
        and second_reader.profile_table is first_reader.profile_table
    )
    Workspace(workspace_copy.path, profile={"min_presence": 0.1}).profile()
    third_reader = workspace_copy.read()
    assert (
        third_reader.record_index is first_reader.record_index
        and third_reader.profile_table is not first_reader.profile_table
    )


def test_thumbnail_of_deleted_shard_is_none(workspace_copy):
    reader, store = workspace_copy.read(), Store(workspace_copy.path)
    [image_id] = reader.top_ids(0, 1)
    assert reader.read_thumbnail(image_id).startswith(b"RIFF")
    for name in store.read_manifest().shards:
        store.get_shard(name).delete()
    assert reader.read_thumbnail(image_id) is None


def test_layout_keeps_similar_concepts_adjacent():
    random_generator, family = np.random.default_rng(0), np.arange(240) % 12
    table = compute_concept_map(
        (random_generator.normal(size=(12, 64))[family] + 0.7 * random_generator.normal(size=(240, 64))).astype(
            np.float32
        )
    )
    assert (family[np.stack(table.related)] == family[:, None]).all()
    points = (table.x + 1j * table.y).to_numpy()
    nearest = np.abs(points[:, None] - points).argsort(axis=1)[:, 1]
    assert (family[nearest] == family).mean() > 0.95


@pytest.mark.parametrize("decoder", [np.ones((1, 4)), np.ones((3, 1)), np.zeros((2, 4))])
def test_layout_of_degenerate_dictionary_is_finite(decoder):
    assert np.isfinite(compute_concept_map(decoder.astype(np.float32))[["x", "y"]]).all(axis=None)
