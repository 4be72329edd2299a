"""Groupings by column, directory and cluster, and comparisons between their profiles."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from interp import Workspace
from interp.profiles.groupings import fit_clusters, get_group_names, list_useful_groupings
from interp.profiles.nearest_groups import ProfileIndex
from interp.stats import profile_differences as compare
from interp.stats.profile_differences import find_common_concepts, find_exclusive_concepts
from interp.workspace.store import Store
from sae.errors import UserError

RECORDS = pd.DataFrame(
    {"path": ["a/x/1.jpg", "a/x/2.jpg", "a/y/3.jpg", "a/y/4.jpg", "5.jpg", "6.jpg"], "kind": "unknown", "group": "mine"}
).assign(mood=["calm", "calm", "wild", "wild", None, None], serial=list("abcdef"))


def build_profile(*rows):
    return pd.DataFrame(rows, columns=["concept", "mean", "presence"]).assign(n_images=10)


def test_get_group_names_uses_directories_and_columns():
    assert get_group_names(RECORDS, "folder").tolist() == [*["a/x"] * 2, *["a/y"] * 2, *["(no subfolder)"] * 2]
    assert get_group_names(RECORDS, "top_folder").tolist() == [*["a"] * 4, *["(no subfolder)"] * 2]
    assert get_group_names(RECORDS.assign(folder=RECORDS.mood), "folder").dropna().tolist() == [
        "calm",
        "calm",
        "wild",
        "wild",
    ]
    with pytest.raises(UserError, match=r"nothing called 'mod' to group by\. Use one of: kind, mood, .*cluster"):
        get_group_names(RECORDS, "mod")


def test_list_useful_groupings_omits_redundant_ones():
    assert list(list_useful_groupings(RECORDS, 6)) == ["mood", "top_folder", "folder"]
    assert list(list_useful_groupings(RECORDS.assign(group=list("xxyyzz")), 36)) == ["mood", "top_folder", "cluster"]


def test_grouping_profiles_equal_mean_codes(workspace_copy, tmp_path):
    records = Store(workspace_copy.path).get_records_table(next(iter(workspace_copy.status().sources)))
    table = records.read().assign(shelf=lambda rows: np.resize(["low", "high", None], len(rows)))
    records.write(pd.concat([table, table.head(1).assign(path="a second record.png")]))
    workspace_copy.export("codes", tmp_path / "codes.parquet")
    codes = pd.read_parquet(tmp_path / "codes.parquet")
    grouping = workspace_copy.grouping("shelf")
    assert list(grouping.members) == workspace_copy.groupings()["shelf"] == ["high", "low"]
    for name, members in grouping.members.items():
        image_ids = sorted(set(table.image_id[table.shelf == name]))
        activations_by_concept = codes[codes.image_id.isin(image_ids)].groupby("concept").activation
        group_profile = grouping.profile(name).set_index("concept")
        assert list(members) == image_ids and group_profile.index.tolist() == list(activations_by_concept.groups)
        np.testing.assert_allclose(group_profile["mean"], activations_by_concept.sum() / len(image_ids), rtol=1e-5)
        np.testing.assert_allclose(group_profile.presence, activations_by_concept.size() / len(image_ids))


def test_fit_clusters_recovers_styles_at_any_scale():
    rng = np.random.default_rng(0)
    styles = np.repeat([0, 1, 2], [20, 50, 30])
    codes = (np.eye(3).repeat(4, axis=1)[styles] + 0.4 * rng.random((100, 12))) * rng.lognormal(size=(100, 1))
    clusters = fit_clusters(sparse.csr_array(codes), 3)(sparse.csr_array(codes))
    assert adjusted_rand_score(styles, clusters) == 1 and np.bincount(clusters).tolist() == [50, 30, 20]


def test_cluster_grouping_partitions_images_deterministically(finished_workspace):
    first_members, second_members = (
        {name: list(image_ids) for name, image_ids in finished_workspace.grouping("cluster", 4).members.items()}
        for _ in "12"
    )
    assert first_members == second_members and list(first_members) == [
        f"Cluster {cluster_number}" for cluster_number in (1, 2, 3, 4)
    ]
    assert sorted(image for image_ids in first_members.values() for image in image_ids) == sorted(
        set(finished_workspace.read().images.image_id)
    )
    with pytest.raises(UserError, match="Cannot make 1 clusters"):
        finished_workspace.grouping("cluster", 1)


def test_distinct_and_shared_concepts_consider_every_profile():
    profile_a = build_profile((0, 2.0, 0.8), (1, 3.0, 0.9), (2, 3.0, 0.9), (3, 1.0, 0.5))
    profile_b = build_profile((0, 1.8, 0.7), (1, 0.2, 0.2), (3, 1.4, 0.5))
    profile_c = build_profile((0, 1.7, 0.7), (2, 2.9, 0.9), (3, 1.9, 0.5))
    assert find_exclusive_concepts(profile_a, [profile_b, profile_c]).concept.tolist() == [1]
    assert find_common_concepts([profile_a, profile_b, profile_c]).concept.tolist() == [0]
    assert find_exclusive_concepts(profile_a, [profile_b]).equals(compare.find_distinct_concepts(profile_a, profile_b))


def test_profile_index_uses_masked_cosine_and_layout_preserves_neighbours():
    means = np.array([[1, 0.1, 0, 9], [0, 1, 1, 0], [1, 0.2, 0, 0], [0, 1, 0.8, 9], [0, 0, 0, 9]])
    names = pd.DataFrame({"group": list("abcde"), "n_images": 5})
    profile_index = ProfileIndex(names, sparse.csr_array(means), np.array([True, True, True, False]))
    similarities = (
        profile_index.find_nearest_groups(pd.Series([0, 3]), pd.Series([2.0, 50.0])).set_index("group").similarity
    )
    assert similarities.to_dict() == pytest.approx({"a": 1.01**-0.5, "c": 1.04**-0.5, "b": 0, "d": 0, "e": 0})
    assert profile_index.find_nearest_groups(pd.Series([3]), pd.Series([1.0])).empty
    coordinates = profile_index.compute_layout(names.group != "e")[["x", "y"]].to_numpy()
    distances = np.linalg.norm(coordinates[:, None] - coordinates, axis=2)
    assert distances.argsort()[:, 1].tolist() == [2, 3, 0, 1]


def test_picture_with_changed_file_falls_back_to_thumbnail(tiny_settings, tmp_path):
    from PIL import Image

    (tmp_path / "mine").mkdir()
    Image.new("RGB", (900, 600), "red").save(file := tmp_path / "mine" / "red.png")
    workspace = Workspace(tmp_path / "workspace", **tiny_settings)
    workspace.add(file.parent)
    image_id = workspace.read().images.image_id[0]
    assert workspace.picture(image_id).size == (900, 600)
    Image.new("RGB", (900, 600), "blue").save(file)
    assert workspace.picture(image_id).size == (336, 224)
    shutil.rmtree(file.parent)
    assert workspace.picture(image_id).getpixel((5, 5))[0] > 240
    with pytest.raises(UserError, match="Image 'other' has no original file or thumbnail"):
        workspace.picture("other")


def test_encode_image_and_heat_maps_match_stored_codes(finished_workspace):
    reader = finished_workspace.read()
    image_id = reader.images.image_id[0]
    stored_activations, image = reader.read_activations([image_id]).head(3), finished_workspace.picture(image_id)
    codes = finished_workspace.encode_image(image).codes.set_index("concept").activation
    maps = finished_workspace.heat_maps(image, stored_activations.concept.tolist())
    np.testing.assert_allclose(codes[stored_activations.concept], stored_activations.activation, rtol=0.05)
    np.testing.assert_allclose(maps.values.mean(axis=(1, 2)), codes[stored_activations.concept], rtol=1e-3)
