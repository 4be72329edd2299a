"""`louvre audit` and `louvre compare` on small workspaces."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from interp import Workspace
from interp.audit.tables import TABLE_NAMES, TABLES
from interp.autointerp.vocabulary import select_vocabulary
from sae.errors import UserError

TINTS = {
    "red": (90, 0, 0),
    "green": (0, 90, 0),
    "blue": (0, 0, 90),
    "dark": (-70,) * 3,
    "one": (0,) * 3,
    "two": (0,) * 3,
}
PROMPT_COUNT = 16


def write_tinted_images(directory, tint, seed, image_count=PROMPT_COUNT, suffix="png"):
    """Write `image_count` images with `tint`. Image i is the same scene in every directory, with noise from `seed`."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for image_index in range(image_count):
        scene = np.random.default_rng(image_index).integers(80, 160, (4, 4, 3)).repeat(8, axis=0).repeat(8, axis=1)
        pixels = np.clip(scene + tint + rng.normal(0, 12, scene.shape), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{image_index}.{suffix}")
    return directory


def read_findings_text(workspace, **column_values):
    table = workspace.read_audit()["findings"]
    return " ".join(table[(table[list(column_values)] == pd.Series(column_values, dtype=object)).all(axis=1)]["text"])


@pytest.fixture(scope="module")
def generator_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("outputs")
    return [write_tinted_images(root / name, tint, seed) for seed, (name, tint) in enumerate(TINTS.items())]


@pytest.fixture(scope="module")
def uncatalogued_workspace(tmp_path_factory, generator_directories, tiny_settings):
    """An audited workspace of six directories, with no catalog and no kind. Treat it as read-only."""
    workspace = Workspace(tmp_path_factory.mktemp("bare"), **tiny_settings)
    workspace.add(*generator_directories)
    workspace.train()
    workspace.audit()
    return Workspace(workspace.path)


@pytest.fixture(scope="module")
def catalogued_workspace(tmp_path_factory, generator_directories, uncatalogued_workspace):
    """The same images with prompts, a family, a blank image, three artists and photographs. Treat it as read-only."""
    root = tmp_path_factory.mktemp("catalogued")
    workspace, rows = Workspace(shutil.copytree(uncatalogued_workspace.path, root / "w")), []
    for generator_index, directory in enumerate(generator_directories):
        workspace.remove(directory)
        shutil.copytree(directory, root / "images" / directory.name)
        shared_fields = {
            "kind": "generated",
            "group": directory.name,
            "family": "tints",
            "release_date": 2020 + generator_index,
        }
        rows += [
            shared_fields | {"path": f"{directory.name}/{index}.png", "prompt_id": index}
            for index in range(PROMPT_COUNT)
        ]
    Image.new("RGB", (32, 32)).save(root / "images/two/0.png")
    artists = {"Ann": ("artwork", "Warm", (80, 0, 0)), "Bo": ("artwork", "Warm", (80, 40, 0))}
    artists |= {"Cy": ("artwork", "Cool", (0, 0, 80)), "snaps": ("photo", None, (0, 0, 0))}
    for seed, (name, (kind, movement, tint)) in enumerate(artists.items(), 10):
        write_tinted_images(root / "images" / name, tint, seed, image_count=20)
        rows += [
            {"path": f"{name}/{index}.png", "kind": kind, "group": name, "movement": movement} for index in range(20)
        ]
    pd.DataFrame(rows, dtype=object).to_csv(root / "images/catalog.csv", index=False)
    workspace.add(root / "images")
    workspace.audit()
    return workspace


def copy_workspace(workspace, tmp_path):
    return Workspace(shutil.copytree(workspace.path, tmp_path / "copy"))


def test_audit_without_catalog_runs_all_analyses_without_references(uncatalogued_workspace):
    audit = uncatalogued_workspace.read_audit()
    assert audit["cohorts"][["cohort", "paired", "n_generators"]].to_numpy().tolist() == [["unpaired", False, 6]]
    assert all(len(audit[name]) for name in ("profiles", "deviations", "stability", "classifier", "fit", "formats"))
    assert "red" in set(audit["deviations"].query("discovery")["group"])
    assert audit["references"].empty and audit["drift"].empty
    for phrase in ("An unpaired analysis", "trained on the audited images", "taken for generators", "Too few concepts"):
        assert phrase in read_findings_text(uncatalogued_workspace, section="scope")
    assert "--kind photo" in read_findings_text(
        uncatalogued_workspace, level="missing"
    ) and "--dictionary BUNDLE" in read_findings_text(uncatalogued_workspace, level="missing")


def test_refresh_audit_after_adding_references_computes_margins(uncatalogued_workspace, tmp_path):
    workspace = copy_workspace(uncatalogued_workspace, tmp_path)
    workspace.add(write_tinted_images(tmp_path / "snaps", (0, 0, 80), 20), kind="photo")
    workspace.add(write_tinted_images(tmp_path / "Ann", (80, 0, 0), 21), kind="artwork")
    assert workspace.read_audit().stale
    workspace.refresh_audit()
    audit = workspace.read_audit()
    margins = audit["references"].set_index("group")
    assert not audit.stale and margins.loc["blue", "margin_low"] > 0 > margins.loc["red", "margin_high"]


def test_audit_with_bundle_uses_bundled_references(
    catalogued_workspace, generator_directories, tiny_settings, tmp_path
):
    catalogued_workspace.export_dictionary(tmp_path / "bundle")
    workspace = Workspace(tmp_path / "w", encoder=tiny_settings["encoder"])
    workspace.import_dictionary(tmp_path / "bundle")
    workspace.add(*generator_directories, kind="generated")
    workspace.audit()
    references, expected = (
        audited_workspace.read_audit()["references"].set_index("group")
        for audited_workspace in (workspace, catalogued_workspace)
    )
    np.testing.assert_allclose(references.loc["red", "margin"], expected.loc["red", "margin"], atol=0.01)
    assert workspace.read_audit()["nearest"].query("group == 'blue'")["artist"].iloc[0] == "Cy"
    assert "The dictionary was trained on" not in read_findings_text(workspace, section="scope")
    comparison = workspace.compare("Ann", "red")
    assert comparison.summary["q"] is None and any("came with the bundle" in note for note in comparison.notes)


def test_audit_tables_match_declared_schemas(uncatalogued_workspace, catalogued_workspace):
    for audit in (uncatalogued_workspace.read_audit(), catalogued_workspace.read_audit()):
        assert set(audit.tables) == set(TABLE_NAMES)
        for name, table in TABLES.items():
            assert audit[name].dtypes.astype(str).to_dict() == {
                key: column_schema.dtype for key, column_schema in table.columns.items()
            }


def test_manual_lists_every_audit_table():
    manual = (Path(__file__).parents[3] / "docs/reference/audit.md").read_text(encoding="utf-8")
    assert [name for name in TABLE_NAMES if f"`{name}`" not in manual] == []


def test_audit_with_blank_image_excludes_and_counts_only_that_image(catalogued_workspace):
    audit = catalogued_workspace.read_audit()
    assert audit["failed"][["group", "reason", "n"]].to_numpy().tolist() == [["two", "blank", 1]]
    assert audit["generators"].set_index("group")["n_prompts"].to_dict() == dict.fromkeys(TINTS, 16) | {"two": 15}
    assert "1 of two (blank)" in read_findings_text(catalogued_workspace, section="confounds")


def test_exported_deviations_differ_from_audit_only_in_q_columns(catalogued_workspace, tmp_path):
    workspace = copy_workspace(catalogued_workspace, tmp_path)
    for name in ("deviations", "audit-deviations"):
        workspace.export(name, tmp_path / f"{name}.parquet")
    exported_table, audit_table = (
        pd.read_parquet(tmp_path / f"{name}.parquet").sort_values(["group", "concept"], ignore_index=True)
        for name in ("deviations", "audit-deviations")
    )
    compared_columns = exported_table.columns.drop(["q", "q_covers"])
    pd.testing.assert_frame_equal(exported_table[compared_columns], audit_table[compared_columns], rtol=1e-4)
    assert ({*exported_table["q_covers"]}, {*audit_table["q_covers"]}) == ({"this table alone"}, {"the whole audit"})


def test_audit_with_file_in_two_generators_counts_it_once(uncatalogued_workspace, generator_directories, tmp_path):
    workspace = copy_workspace(uncatalogued_workspace, tmp_path)
    workspace.add(shutil.copytree(generator_directories[0], tmp_path / "red again"))
    workspace.audit()
    assert "16 of red again (the same file as another generator's)" in read_findings_text(
        workspace, section="confounds"
    )
    pd.testing.assert_frame_equal(
        workspace.read_audit()["deviations"], uncatalogued_workspace.read_audit()["deviations"]
    )


def test_audit_with_identifying_image_sizes_reports_confound(uncatalogued_workspace, tmp_path):
    workspace = copy_workspace(uncatalogued_workspace, tmp_path)
    for path in write_tinted_images(tmp_path / "larger", (0, 0, 0), 50).iterdir():
        Image.open(path).resize((34, 34)).save(path)
    workspace.add(tmp_path / "larger")
    workspace.audit()
    assert "differ in exact size" in read_findings_text(workspace, section="confounds")
    assert "The generators' files are alike" in read_findings_text(uncatalogued_workspace, section="confounds")


def test_compare_with_family_lists_paired_generators(catalogued_workspace):
    assert any(
        "On these prompts tints is blue, dark, green, one and two," in note
        for note in catalogued_workspace.compare("tints", "red").notes
    )


def test_audit_fit_and_references_match_direct_computation(catalogued_workspace):
    reader, audit = catalogued_workspace.read(), catalogued_workspace.read_audit()
    image_ids = reader.images.query("group == 'red'")["image_id"].tolist()
    codes, embeddings = (
        reader.read_codes(image_ids),
        np.stack([reader.read_embedding(image) for image in image_ids]).astype(float),
    )
    error = ((catalogued_workspace.dictionary().decode(codes) - embeddings) ** 2).mean()
    fit = audit["fit"].set_index("group").loc["red"]
    assert (fit["r2"], fit["l0"]) == pytest.approx(
        (1 - error / embeddings.var(axis=0).mean(), codes.nnz / 16), rel=1e-3
    )
    generator_sum, artwork_sum = (
        codes.sum(axis=0),
        reader.read_codes(reader.images.query("kind == 'artwork'")["image_id"].tolist()).sum(axis=0),
    )
    cosine = generator_sum @ artwork_sum / np.linalg.norm(generator_sum) / np.linalg.norm(artwork_sum)
    assert audit["references"].set_index("group").loc["red", "artwork"] == pytest.approx(cosine, rel=1e-4)


def test_refresh_audit_after_edit_reuses_stored_options(catalogued_workspace, tmp_path):
    workspace = copy_workspace(catalogued_workspace, tmp_path)
    workspace.audit(photo="blue", artwork=["movement=Warm"], seed=3)
    previous_version = workspace.version()
    workspace.audit(photo="blue", artwork=["movement=Warm"], seed=3)
    assert workspace.version() == previous_version
    workspace.edit(4, excluded=True)
    assert workspace.read_audit().stale
    workspace.refresh_audit()
    audit = workspace.read_audit()
    assert 4 not in {*audit["vocabulary"]["concept"], *audit["deviations"]["concept"]}
    assert (audit.methods["seed"], audit.methods["references"]) == (3, {"photo": "blue", "artwork": "Ann and Bo"})
    assert audit.methods["hashes"]["vocabulary"] in audit.methods["paragraph"]
    assert audit["references"].set_index("group")["photo"].isna().to_dict() == {name: name == "blue" for name in TINTS}


def test_vocabulary_with_enough_aesthetic_concepts_uses_only_those():
    concepts = pd.DataFrame({"concept": range(30), "excluded": np.arange(30) == 0, "weak": False})
    concepts = concepts.assign(**dict.fromkeys(["label", "category", "category_name"], pd.Series(dtype="str")))
    few_aesthetic, enough_aesthetic = (
        concepts.assign(aesthetic=pd.array(np.arange(30) < aesthetic_count, "boolean")) for aesthetic_count in (16, 17)
    )
    assert select_vocabulary(enough_aesthetic).table["concept"].tolist() == list(range(1, 17))
    assert (
        select_vocabulary(enough_aesthetic, all_concepts=True).description
        == select_vocabulary(few_aesthetic).description
        == "all 29 concepts"
    )
    assert "Too few concepts are labelled as aesthetic (15" in select_vocabulary(few_aesthetic).caveat


def test_audit_with_mixed_formats_runs_reencoding_check_unless_disabled(uncatalogued_workspace, tmp_path):
    workspace = copy_workspace(uncatalogued_workspace, tmp_path)
    workspace.add(write_tinted_images(tmp_path / "jpegs", (0, 0, 0), 30, suffix="jpg"))
    workspace.audit(reencode=False)
    assert "a finding may be compression" in read_findings_text(workspace, level="missing")
    workspace.audit()
    assert len(workspace.read_audit()["reencoding"]) and "again as JPEG" in read_findings_text(
        workspace, section="confounds"
    )
    assert uncatalogued_workspace.read_audit()["reencoding"].empty


def test_compare_generators_pairs_by_prompt_and_returns_examples(catalogued_workspace):
    comparison = catalogued_workspace.compare("two", "red")
    assert (
        comparison.paired,
        comparison.summary["n_a"],
        comparison.summary["n_b"],
        comparison.summary["discovery"],
    ) == (
        True,
        15,
        15,
        True,
    )
    images = catalogued_workspace.read().images.set_index("image_id")
    images_a, images_b = (images.loc[comparison.examples[column]] for column in ("image_a", "image_b"))
    assert images_a["prompt_id"].tolist() == images_b["prompt_id"].tolist() != []
    assert (set(images_a["group"]), set(images_b["group"])) == ({"two"}, {"red"})
    assert set(comparison.gained["concept"]) == set(catalogued_workspace.compare("red", "two").shed["concept"])
    assert not catalogued_workspace.compare("one", "two").concepts["discovery"].any()


@pytest.mark.parametrize(("profile", "column"), [("aesthetic", "mean"), ("style", "style_weight")])
def test_compare_artist_with_generator_uses_same_profile_type(catalogued_workspace, profile, column):
    comparison = catalogued_workspace.compare("cy", {"kind": "generated", "group": "red"}, profile=profile)
    for column_name, name in (("a", "Cy"), ("b", "red")):
        expected = catalogued_workspace.group_profile(name).concepts.set_index("concept")[column]
        np.testing.assert_allclose(
            comparison.concepts[column_name], expected.reindex(comparison.concepts["concept"], fill_value=0)
        )
    assert not comparison.paired and comparison.concepts["q"].notna().any() == (profile == "aesthetic")


def test_compare_with_directory_selectors_matches_groups(catalogued_workspace):
    assert (
        catalogued_workspace.compare("folder=Ann", "top_folder=Cy").summary
        == catalogued_workspace.compare("Ann", "Cy").summary
    )


def test_compare_and_style_with_partial_unaccented_name_select_the_same_group(catalogued_workspace, louvre, tmp_path):
    workspace = copy_workspace(catalogued_workspace, tmp_path)
    workspace.add(write_tinted_images(tmp_path / "scans", (40, 0, 40), 60), kind="artwork", group="Paul Cézanne")
    code, output, _ = louvre("compare", "cezanne", "red", "-w", workspace.path)
    assert code == 0 and "Paul Cézanne" in output
    assert workspace.compare("cezanne", "red").summary == workspace.compare("Paul Cézanne", "red").summary
    expected = workspace.style_profile("Paul Cézanne", min_presence=0)
    for selector in ("cezanne", "artwork:cezanne", "group=paul cezanne"):
        assert workspace.style_profile(selector, min_presence=0) == expected


def test_compare_movements_with_few_artists_skips_tests(catalogued_workspace):
    comparison = catalogued_workspace.compare("Warm", "Cool")
    assert comparison.concepts["q"].isna().all() and len(comparison.shed)
    assert any("All of Cool here is by Cy" in note for note in comparison.notes)
    assert (
        catalogued_workspace.compare("Ann", "Warm").summary["n_b"]
        == catalogued_workspace.compare("Ann", "Bo").summary["n_b"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "gren", "red"], "Did you mean 'green'"),
        (["compare", "red", "RED"], "are the same images"),
        (["compare", "red", "blue", "--cohort", "other"], "share no prompts in the set 'other'. Try default"),
        (["compare", "red", "blue", "--profile", "mean"], "Choose aesthetic"),
        (["audit", "--photo", "era=old"], "no column 'era'"),
        (["audit", "--seed", "-1"], "The seed must be"),
    ],
)
def test_audit_commands_with_invalid_arguments_report_cause(catalogued_workspace, louvre, arguments, message):
    code, _, error = louvre(*arguments, "-w", catalogued_workspace.path)
    assert code == 2 and message in error


def test_missing_audit_or_generators_raises_with_hint(catalogued_workspace, tmp_path):
    workspace = copy_workspace(catalogued_workspace, tmp_path)
    workspace.train(seed=5)
    with pytest.raises(UserError, match="Run `louvre audit`"):
        Workspace(workspace.path, dictionary=workspace.dictionaries()[-1]["id"]).read_audit()
    workspace.add(write_tinted_images(tmp_path / "Di", (0, 0, 0), 40), kind="artwork")
    workspace.remove(catalogued_workspace.path.parent / "images")
    with pytest.raises(UserError, match="no usable generated images"):
        workspace.audit()


@pytest.mark.parametrize(
    "arguments", [["audit"], ["compare", "Ann"], ["compare", "Warm", "red"], ["compare", "one", "red"]]
)
def test_audit_commands_print_text_or_strict_json(catalogued_workspace, louvre, arguments):
    code, text, _ = louvre(*arguments, "-w", catalogued_workspace.path)
    assert code == 0 and "nan" not in text.split()
    assert json.loads(louvre(*arguments, "-w", catalogued_workspace.path, "--json")[1], parse_constant=pytest.fail)


def test_audit_and_compare_do_not_import_torch(catalogued_workspace, tmp_path):
    script = (
        "import sys, interp; w = interp.Workspace(sys.argv[1]); w.audit(seed=1); w.read_audit(); w.compare('Ann', "
        "'red');sys.exit('torch' in sys.modules)"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", script, copy_workspace(catalogued_workspace, tmp_path).path], check=False
        ).returncode
        == 0
    )


def test_profile_with_outdated_deviations_rebuilds_them(catalogued_workspace, tmp_path):
    workspace = copy_workspace(catalogued_workspace, tmp_path)
    workspace.profile()
    table_file = workspace._create_context().get_dictionary_store().deviations
    table_file.write(table_file.read().drop(columns=["p", "q_covers"]), table_file.read_input_hash())
    workspace.profile()
    assert "q_covers" in workspace.read().deviations
