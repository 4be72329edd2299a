import numpy as np
import pytest
from PIL import Image

from interp import Workspace
from interp.stats.cohorts import select_cohort_rows, select_prompted_rows

PROMPTS = ["a café", "two goats", "a kettle"]


@pytest.fixture
def workspace(tmp_path, tiny_settings):
    return Workspace(tmp_path / "w", **tiny_settings)


def write_source_directory(path, names, sidecars=None):
    path.mkdir(parents=True)
    for name in names:
        rng = np.random.default_rng(list(f"{path.name}{name}".encode()))
        Image.fromarray(rng.integers(0, 256, (28, 28, 3), dtype=np.uint8)).save(path / name)
    for name, text in (sidecars or {}).items():
        (path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def summarize_cohorts(workspace):
    rows = select_cohort_rows(select_prompted_rows(workspace.read().images))
    return {
        name: (cohort.group.nunique(), cohort.prompt.nunique(), len(cohort)) for name, cohort in rows.groupby("cohort")
    }


def test_add_with_sidecar_variants_forms_one_cohort(workspace, tmp_path):
    sidecar_templates = [
        ("{}.txt", "{}"),
        ("{}.TXT", "{}\r\n"),
        ("{}.png.txt", "\ufeff{}"),
        ("{}.txt", "  {}\n\n"),
        ("{}.txt", "{}\nNegative prompt: mud\nSteps: 20, Seed: 7"),
        ("{}.txt", "{}\r\nSteps: 30, Sampler: Euler"),
    ]
    for group_index, (name, text) in enumerate(sidecar_templates):
        stems = [f"{group_index}.{index}" for index in range(3)]
        sidecars = {name.format(stem): text.format(prompt) for stem, prompt in zip(stems, PROMPTS, strict=True)}
        write_source_directory(tmp_path / "all" / f"g{group_index}", [f"{stem}.png" for stem in stems], sidecars)
    workspace.add(*sorted((tmp_path / "all").iterdir()), kind="generated")
    assert summarize_cohorts(workspace) == {"default": (6, 3, 18)}


def test_add_uses_sidecars_only_for_generated_images_without_prompt(workspace, tmp_path):
    catalog = "path,kind,prompt\na.png,generated,as  stated\nb.png,generated,\nc.png,photo,\n"
    sidecars = {"a.txt": "x", "b.txt": "y", "c.txt": "a caption", "catalog.csv": catalog}
    workspace.add(write_source_directory(tmp_path / "g", ["a.png", "b.png", "c.png"], sidecars))
    assert workspace.read().images.prompt.fillna("").tolist() == ["as stated", "y", ""]


def test_add_updates_edited_sidecar_and_keeps_offline_prompt(workspace, tmp_path):
    catalog = {"catalog.csv": "path\na.png\nb.png\n"}
    source_directory = write_source_directory(
        tmp_path / "g", ["a.png", "b.png"], {"a.txt": "one", "b.txt": "two"} | catalog
    )
    workspace.add(source_directory, kind="generated")
    (source_directory / "a.txt").write_text("edited")
    for name in ("b.png", "b.txt"):
        (source_directory / name).unlink()
    (source_directory / "b.png").symlink_to("unplugged/b.png")
    workspace.add(source_directory)
    assert workspace.read().images.prompt.tolist() == ["edited", "two"]


def test_add_reports_invalid_sidecars_and_missing_prompts(workspace, tmp_path):
    sidecars = {"a.txt": "café".encode("cp1252"), "b.txt": "x" * 70_000}
    message = workspace.add(
        write_source_directory(tmp_path / "g", ["a.png", "b.png", "c.png"], sidecars), kind="generated"
    )[0].message
    assert "No prompt is known for 3 generated images" in message
    assert "Not read: 2 prompt files, such as a.txt" in message


def test_sidecar_prompts_join_set_that_contains_most_of_them(workspace, tmp_path):
    names = ["a.png", "b.png", "c.png"]
    rows = [f"{name},mine,{index},{prompt}" for index, (name, prompt) in enumerate(zip(names, PROMPTS, strict=True))]
    catalog_source = write_source_directory(
        tmp_path / "listed", names, {"catalog.csv": "\n".join(["path,prompt_set,prompt_id,prompt", *rows])}
    )
    sidecar_source = write_source_directory(
        tmp_path / "bare", names, dict(zip(["a.txt", "b.txt", "c.txt"], PROMPTS[::-1], strict=True))
    )
    workspace.add(catalog_source, sidecar_source, kind="generated")
    assert summarize_cohorts(workspace) == {"mine": (2, 3, 6)}
    for name in ("a.txt", "b.txt"):
        (sidecar_source / name).write_text(f"something else, {name}")
    workspace.add(sidecar_source)
    assert summarize_cohorts(workspace) == {}


def test_catalog_path_with_other_extension_matches_only_unique_file(workspace, tmp_path):
    catalog = "path,prompt_id\na.png,1\nb.png,2\nc.png,3\nc.jpg,4\n"
    workspace.add(
        write_source_directory(tmp_path / "g", ["a.webp", "b.jpg", "b.webp", "c.jpg"], {"catalog.csv": catalog})
    )
    images = workspace.read().images.query("status == 'ok'").dropna(subset="prompt_id")
    assert images.set_index("path").prompt_id.to_dict() == {"a.webp": "1", "c.jpg": "4"}


def test_match_names_option_is_opt_in_and_stored(louvre, workspace, tmp_path):
    first_source = write_source_directory(tmp_path / "first", ["Cat.png", "v1.2.png"])
    second_source = write_source_directory(tmp_path / "second", ["cat.JPG", "v1.2.webp", "v1.3.png"])
    workspace.add(first_source, second_source, kind="generated")
    assert summarize_cohorts(workspace) == {}
    initial_hash = workspace._store.read_manifest().content_hash
    assert louvre("add", first_source, second_source, "--match-names", "-w", workspace.path)[0] == 0
    assert (
        summarize_cohorts(workspace) == {"default": (2, 2, 4)}
        and workspace._store.read_manifest().content_hash != initial_hash
    )
    Image.effect_noise((28, 28), 60).save(first_source / "v1.3.png")
    workspace.add(first_source)
    assert summarize_cohorts(workspace) == {"default": (2, 3, 6)}
    assert louvre("add", first_source, "--no-match-names", "-w", workspace.path)[0] == 0
    assert summarize_cohorts(workspace) == {}


@pytest.mark.parametrize("command", ["add", "run"])
def test_match_names_without_generated_images_fails(louvre, tmp_path, command):
    exit_code, _, stderr = louvre(
        command, write_source_directory(tmp_path / "g", ["a.png"]), "--match-names", "-w", tmp_path / "w"
    )
    assert exit_code == 2 and "Add --kind generated" in stderr
