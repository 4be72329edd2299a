import io
import os
import shutil
import tarfile
import zipfile

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL.PngImagePlugin import PngInfo

from interp import Workspace
from interp.corpus.directory_scan import compute_image_id
from interp.corpus.original_images import get_image_uris, locate_images, read_first_originals, read_originals
from interp.corpus.scanning.archives import scan_tar, scan_zip
from interp.corpus.scanning.scan import inspect_image
from interp.corpus.sources import container_readers
from interp.corpus.sources.locations import close_cached_container, escape_path, read_locations, unescape_path
from sae.errors import UserError
from tests.support.containers import (
    compute_image_ids,
    create_hub_parquet,
    create_image_bytes,
    create_img2dataset_shard,
    create_parquet,
    create_tar,
    create_zip,
    read_column_by_path,
    write_directory,
)

IMAGE_FILES = {
    "oil/a.png": create_image_bytes(0),
    "oil/b.PNG": create_image_bytes(1),
    "ink/été 100%.png": create_image_bytes(2),
}
ARCHIVES = {
    "art.zip": create_zip(IMAGE_FILES),
    "art.tar": create_tar(IMAGE_FILES),
    "ART.TGZ": create_tar(IMAGE_FILES, "gz"),
}
ARCHIVES |= {f"art.tar.{method}": create_tar(IMAGE_FILES, method) for method in ("bz2", "xz", "zst")}


@pytest.fixture
def workspace(tmp_path, tiny_settings):
    return Workspace(tmp_path / "w", **tiny_settings)


@pytest.fixture
def write_source(tmp_path):
    def write_content(name, content):
        files = {f"{name}/{path}": data for path, data in content.items()} if isinstance(content, dict) else None
        return write_directory(tmp_path, files or {name: content}) / name

    return write_content


def forbid_reading(monkeypatch):
    for name in (
        "scanning.scan.scan_container",
        "image_ingestor.read_locations",
        "image_ingestor.read_file",
        "image_ingestor.embed_files",
    ):
        monkeypatch.setattr(f"interp.corpus.{name}", None)


@pytest.mark.parametrize("name", ARCHIVES)
def test_add_archive_groups_by_directory_and_reads_it_once(workspace, write_source, name, monkeypatch):
    archive = write_source(name, ARCHIVES[name])
    assert workspace.add(archive)[0].details["embedded"] == 3
    assert read_column_by_path(workspace, "image_id") == compute_image_ids(IMAGE_FILES)
    assert read_column_by_path(workspace, "group") == {path: path[:3] for path in IMAGE_FILES}
    records = workspace.read().images
    assert {records.path[index]: data for index, data in read_originals(workspace._store, records)} == IMAGE_FILES
    content_hash = workspace._store.read_manifest().content_hash
    forbid_reading(monkeypatch)
    assert workspace.add(archive)[0].details["images"] == 3
    assert workspace._store.read_manifest().content_hash == content_hash


def test_add_identical_images_in_different_containers_embeds_once(workspace, write_source):
    sources = (
        write_source("loose", IMAGE_FILES),
        write_source("a.zip", ARCHIVES["art.zip"]),
        write_source("b.parquet", create_hub_parquet(IMAGE_FILES)),
    )
    assert [outcome.details["embedded"] for outcome in workspace.add(*sources)] == [3, 0, 0]
    assert set(workspace.read().images.group) == {"loose/oil", "loose/ink", "a/oil", "a/ink", "b"}


def test_add_directory_of_archives_reads_only_changed_members(workspace, write_source, monkeypatch):
    root = write_source(
        "in",
        {
            "sdxl.zip": create_zip({"1.png": create_image_bytes(1)}),
            "flux.tar": create_tar({"1.png": create_image_bytes(2)}),
        },
    )
    workspace.add(root)
    assert read_column_by_path(workspace, "group") == {"sdxl.zip/1.png": "sdxl", "flux.tar/1.png": "flux"}
    (root / "sdxl.zip").write_bytes(create_zip({"0.png": create_image_bytes(3), "1.png": create_image_bytes(1)}))
    hashed_data = []
    monkeypatch.setattr(
        "interp.corpus.image_ingestor.inspect_image", lambda data: hashed_data.append(data) or inspect_image(data)
    )
    assert workspace.add(root)[0].details["embedded"] == 1 and hashed_data == [create_image_bytes(3)]
    (root / "flux.tar").write_bytes(b"")
    assert workspace.add(root)[0].details["offline"] == 1
    assert read_column_by_path(workspace, "group")["flux.tar/1.png"] == "flux"
    (root / "flux.tar").unlink()
    (root / "sdxl.zip").write_bytes(create_zip({"0.png": create_image_bytes(3)}))
    workspace.add(root)
    assert read_column_by_path(workspace, "group") == {"sdxl.zip/0.png": "sdxl"}


def test_add_image_directory_reports_archives_without_reading_them(workspace, write_source):
    root = write_source(
        "photos",
        IMAGE_FILES
        | {
            "backup-00001.zip": create_zip({"x.png": create_image_bytes(9)}),
            "t.parquet": create_hub_parquet(IMAGE_FILES),
        },
    )
    (outcome,) = workspace.add(root)
    assert outcome.details["images"] == 3 and f"louvre add '{root}/*.zip'" in outcome.message
    assert workspace.add(root / "*.zip")[0].details["embedded"] == 1
    for name in IMAGE_FILES:
        (root / name).unlink()
    assert workspace.add(root)[0].details["offline"] == 3
    workspace.remove(root / "*.zip")
    assert workspace.status().images == 3 and not list(workspace.path.glob("scans/*.parquet"))


def test_add_shard_directory_ignores_standalone_image(workspace, write_source):
    (outcome,) = workspace.add(
        write_source("laion", create_img2dataset_shard(range(20)) | {"preview.png": create_image_bytes(99)})
    )
    assert outcome.details["images"] == 20 and "Not read: 1 loose image" in outcome.message


@pytest.mark.parametrize("output_format", ["webdataset", "files"])
def test_add_img2dataset_shards_forms_one_group_without_failed_rows(
    workspace, write_source, output_format, monkeypatch
):
    first_source = write_source(
        "one",
        create_img2dataset_shard([1, None, 2], output_format) | create_img2dataset_shard([3], output_format, "00001"),
    )
    outcomes = workspace.add(first_source, write_source("two", create_img2dataset_shard([4, 5], output_format)))
    assert "could not download them: 1 row" in outcomes[0].message and not outcomes[0].details["skipped"]
    images = workspace.read().images
    assert images.groupby("group").image_id.nunique().to_dict() == {"one": 3, "two": 2}
    assert images.caption.tolist() == [f"scene {seed}" for seed in range(1, 6)] and images.prompt.isna().all()
    assert "exif" not in images and images.key[0] == images.key[3] == "000000000"
    forbid_reading(monkeypatch)
    workspace.add(first_source, kind="generated")
    assert workspace.read().images.prompt.dropna().tolist() == ["scene 1", "scene 2", "scene 3"]


def test_add_webdataset_reads_sample_metadata(workspace, write_source):
    members = [("0.jpg", create_image_bytes(1)), ("0.json", b'{"Artist": "Klee", "kind": "oil", "tags": [1]}')]
    members += [
        ("0.jpg", create_image_bytes(2)),
        ("1.view.png", create_image_bytes(3)),
        ("1.json", b"{"),
        ("1.cls", b"7"),
    ]
    workspace.add(write_source("set/shard-000000.tar", create_tar(members)))
    images = workspace.read().images.set_index("path")
    assert images.group.to_dict() == {"0 (2).jpg": "set", "0.jpg": "Klee", "1.view.png": "set"}
    assert images.catalog_kind["0.jpg"] == "oil" and images.label["1.view.png"] == "7"


def test_add_hub_parquet_maps_class_labels_to_names(workspace, write_source):
    labels = {"artist": ["monet", "klee"], "style": ["Post_Impressionism", "Cubism"], "genre": ["landscape"]}
    shard = create_hub_parquet(IMAGE_FILES, labels, artist=[1, 0, -1], style=[1, 0, 0], genre=[0, 0, 0])
    root = write_source("wikiart", {"data/train-00000-of-00001.parquet": shard, "README.md": b""})
    workspace.add(root)
    images = workspace.read().images
    assert images.group.tolist() == ["klee", "monet", "wikiart"] and set(images.kind) == {"artwork"}
    assert images.movement[1] == "Post Impressionism" and images.file_name.tolist() == list(IMAGE_FILES)
    assert workspace.add(root, group_column="Style")[0].details["embedded"] == 0
    assert workspace.read().images.group[0] == "Cubism"
    workspace.add(root, group="all")
    assert set(workspace.read().images.group) == {"all"}
    with pytest.raises(UserError, match=r"no column 'mood' to group by. Choose from .*artist"):
        workspace.add(root, group_column="mood")


def test_add_parquet_with_several_image_columns_requires_option(workspace, write_source, monkeypatch):
    parquet_path = write_source(
        "pairs.parquet",
        create_parquet({"jpg": [create_image_bytes(1), None, b"text"], "png": [create_image_bytes(2)] * 3}),
    )
    with pytest.raises(UserError, match=r"several image columns. Give --image-column jpg or png"):
        workspace.add(parquet_path)
    workspace.add(parquet_path, image_column="jpg")
    forbid_reading(monkeypatch)
    workspace.add(parquet_path)
    assert read_column_by_path(workspace, "status") == {"0": "ok", "1": "no image in this row", "2": "not an image"}


def test_add_archive_uses_its_catalog_unless_overridden(workspace, write_source, monkeypatch):
    files = IMAGE_FILES | {"catalog.csv": b"path,artist\noil/a.png,Klee\nlost.png,Klee\n"}
    archive = write_source("art.tar.gz", create_tar({f"wrap/{name}": data for name, data in files.items()}, "gz"))
    details = workspace.add(archive)[0].details
    assert (details["without_file"], details["uncatalogued"]) == (1, 2)
    forbid_reading(monkeypatch)
    workspace.add(archive)
    assert read_column_by_path(workspace, "group")["wrap/oil/a.png"] == "Klee"
    workspace.add(archive, catalog=write_source("c.csv", b"path,group\noil/b.PNG,x\nart.tar.gz/wrap/oil/a.png,y\n"))
    assert read_column_by_path(workspace, "group") == {
        "wrap/oil/a.png": "y",
        "wrap/oil/b.PNG": "x",
        "wrap/ink/été 100%.png": "ink",
    }


def test_add_takes_prompts_from_sidecars_but_not_catalog_captions(workspace, write_source):
    png_info = PngInfo()
    png_info.add_text("parameters", "a barn\nSteps: 20, Sampler: Euler, CFG scale: 7, Seed: 5, Model: sd15")
    files = {
        "a.png": create_image_bytes(1),
        "a.txt": b"a  cat",
        "b.png": create_image_bytes(2),
        "c.png": create_image_bytes(3, pnginfo=png_info),
    }
    files |= {"catalog.csv": b"path,caption\nb.png,about it\n", "d.png": create_image_bytes(4), "d.txt": b"\xff"}
    archive = write_source("run.zip", create_zip(files))
    for _ in range(2):
        assert "1 prompt file" in workspace.add(archive, kind="generated")[0].message
        assert workspace.read().images.set_index("path").prompt.dropna().to_dict() == {
            "a.png": "a cat",
            "c.png": "a barn",
        }


def test_add_zip_normalizes_unsafe_names_and_extracts_nothing(workspace, write_source, tmp_path):
    files = {
        "../../up.png": create_image_bytes(1),
        "/abs.png": create_image_bytes(2),
        "win\\x.JPG": create_image_bytes(3),
        "caf##.png": create_image_bytes(4),
    }
    files |= {"__MACOSX/up.png": b"fork", "._up.png": b"fork", "w/louvre.json": b"", "w/p.webp": create_image_bytes(5)}
    files |= {"inner.zip": b"", "empty.png": b""}
    workspace.add(
        write_source("deep/er/odd.zip", create_zip(files).replace(b"caf##", "café".encode()))
    )  # UTF-8 without its flag
    status_by_path = {path: text.partition(":")[0] for path, text in read_column_by_path(workspace, "status").items()}
    expected_skips = {"inner.zip": "an archive inside an archive", "empty.png": "empty file"}
    assert status_by_path == dict.fromkeys(["up.png", "abs.png", "win/x.JPG", "café.png"], "ok") | expected_skips
    assert not list(tmp_path.rglob("*.png"))


def test_scan_archive_skips_oversized_and_encrypted_members(monkeypatch):
    monkeypatch.setattr("interp.corpus.scanning.archives._MIN_ZIP_BOMB_MB", 1)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("bomb.bmp", bytes(2 * 10**6), zipfile.ZIP_DEFLATED)
        archive.writestr("other.png", create_image_bytes(1), zipfile.ZIP_BZIP2)
        archive.writestr("locked.png", create_image_bytes(1))
        archive.getinfo("locked.png").flag_bits |= 1
    expected_reasons = [
        "unpacks to over 200 times its size",
        "not packed with Deflate: zip it again",
        "locked with a password",
    ]
    assert scan_zip(file).to_table().status.tolist() == expected_reasons
    oversized_member = tarfile.TarInfo("huge.png")
    oversized_member.size = 3 * 10**9
    archive_index = scan_tar(io.BytesIO(oversized_member.tobuf()), 0, None, is_remote=False, read_sample_fields=False)
    assert archive_index.to_table().status.tolist() == ["larger than 2 GB"] and archive_index.corruption


def test_add_tar_resolves_hard_links_and_skips_symlinks(workspace, write_source, tmp_path):
    root = write_source("in", {"a/1.png": create_image_bytes(1), "b/2.png": create_image_bytes(2)})
    os.link(root / "a/1.png", root / "b/1.png")
    (root / "b/3.png").symlink_to(root / "a/1.png")
    workspace.add(shutil.make_archive(tmp_path / "links", "gztar", root))
    image_ids = read_column_by_path(workspace, "image_id")
    assert (
        image_ids["b/1.png"] == image_ids["a/1.png"]
        and read_column_by_path(workspace, "status")["b/3.png"] == "a link inside an archive"
    )


@given(st.sampled_from(list(ARCHIVES)), st.floats(0, 1))
def test_scan_truncated_archive_reports_corruption(name, length_fraction):
    file = io.BytesIO(ARCHIVES[name][: int(length_fraction * len(ARCHIVES[name]))])
    archive_index = (
        scan_zip(file)
        if name == "art.zip"
        else scan_tar(file, 0, inspect_image, is_remote=True, read_sample_fields=True)
    )
    image_ids = archive_index.to_table().set_index("path").image_id
    assert image_ids.dropna().to_dict().items() <= compute_image_ids(IMAGE_FILES).items() and (
        archive_index.corruption or len(image_ids) == 3
    )


def test_add_truncated_archives_keeps_complete_images(workspace, write_source):
    truncated_tar = ARCHIVES["art.tar"][: ARCHIVES["art.tar"].index(b"oil/b.PNG") + 100]
    root = write_source(
        "in", {"a.tar": truncated_tar, "b.zip": ARCHIVES["art.zip"][:900], "c.parquet": b"", "d.tgz": b""}
    )
    (outcome,) = workspace.add(root)
    assert outcome.details["images"] == 1 and outcome.details["reasons"] == {"damaged archive": 4}
    assert "4 skipped in all (damaged archive: 4)" in outcome.message
    with pytest.raises(UserError, match=r"no images in .*b.zip.*cut short or not a zip file"):
        workspace.add(root / "b.zip")
    (root / "a.tar").write_bytes(ARCHIVES["art.tar"])
    assert workspace.add(root)[0].details["embedded"] == 2


def test_add_parquet_with_corrupt_row_group_skips_only_its_rows(workspace, write_source):
    data = bytearray(
        create_parquet(
            {"image": [create_image_bytes(1), create_image_bytes(2), create_image_bytes(3)]}, row_group_size=1
        )
    )
    start = pq.read_metadata(io.BytesIO(data)).row_group(1).column(0).dictionary_page_offset
    data[start : start + 16] = b"\xff" * 16
    workspace.add(write_source("t.parquet", bytes(data)))
    assert list(read_column_by_path(workspace, "status").values()) == [
        "ok",
        "damaged: its row group cannot be decoded",
        "ok",
    ]


@pytest.mark.parametrize("name", ["many.tar.gz", "many.parquet"])
def test_read_locations_in_consecutive_calls_opens_container_once(workspace, write_source, name, monkeypatch):
    files = {f"{99 - seed}.png": create_image_bytes(seed) for seed in range(12)}
    workspace.add(
        write_source(
            name, create_tar(files, "gz") if "tar" in name else create_parquet({"image": list(files.values())})
        )
    )
    store, open_calls = workspace._store, []
    locations = list(locate_images(store, store.read_manifest(), compute_image_ids(files).values()).values())
    monkeypatch.setattr(
        "interp.corpus.sources.locations.create_container_reader",
        lambda *arguments: open_calls.append(1) or container_readers.create_container_reader(*arguments),
    )
    contents = [data for start in range(0, 12, 3) for _, data in read_locations(locations[start : start + 3][::-1])]
    assert contents == list(files.values()) and len(open_calls) == 1
    assert dict(read_locations(locations[:1])) == {0: create_image_bytes(0)}
    close_cached_container()


def test_add_renamed_archive_is_detected_as_move(workspace, write_source, tmp_path):
    workspace.add(write_source("art.tgz", ARCHIVES["ART.TGZ"]), kind="artwork")
    (outcome,) = workspace.add((tmp_path / "art.tgz").rename(tmp_path / "new.tar.gz"))
    assert "has moved here" in outcome.message and len(workspace.status().sources) == 1
    assert workspace.read().images.kind.tolist() == ["artwork"] * 3


def test_add_catalog_as_source_ingests_only_listed_images(workspace, write_source, tiny_settings, tmp_path):
    rows = {"x.png": create_image_bytes(5), "y.png": create_image_bytes(6)}
    workspace.add(
        write_source("art.zip", ARCHIVES["art.zip"]),
        write_source("t.parquet", create_hub_parquet(rows)),
        write_source("in", {"z.png": create_image_bytes(7)}),
    )
    records = workspace.read().images
    records = records.assign(path=get_image_uris(workspace._store, records)).iloc[[0, 1, 4, 5]]
    selection_path, other_workspace = tmp_path / "picks.parquet", Workspace(tmp_path / "other", **tiny_settings)
    for selected_records in (records, records[1:]):
        selected_records[["path", "group"]].to_parquet(selection_path)
        other_workspace.add(selection_path)
        assert read_column_by_path(other_workspace, "image_id") == selected_records.set_index("path").image_id.to_dict()
    assert all(data for _, data in read_originals(other_workspace._store, other_workspace.read().images))
    with pytest.raises(UserError, match=r"No path in .* names an image"):
        other_workspace.add(write_source("none.csv", b"path\nnowhere.png\n"))


def test_add_source_without_images_reports_cause(workspace, write_source, tmp_path):
    with pytest.raises(UserError, match=r"holds no images.*download those with img2dataset"):
        workspace.add(write_source("laion.parquet", create_parquet({"URL": ["a"]})))
    with pytest.raises(UserError, match="No image, archive or Parquet file matches"):
        workspace.add(tmp_path / "*.tar")
    assert not workspace.path.exists()


def test_add_with_group_level_groups_by_that_directory(workspace, write_source):
    root = write_source(
        "runs",
        {
            f"p{prompt_index}/{model}/x/0.png": create_image_bytes(prompt_index + len(model))
            for prompt_index in (1, 9)
            for model in ("sd", "flux")
        },
    )
    assert "separate groups: 4 directories named x" in workspace.add(root)[0].message
    assert workspace.read().images.group.nunique() == 4
    for level, groups in ((2, {"sd", "flux"}), (1, {"p1", "p9"}), (0, {"runs"}), (9, {"x"}), (-2, {"sd", "flux"})):
        (outcome,) = workspace.add(root, group_level=level)
        assert set(workspace.read().images.group) == groups
    assert "are one group, as --group-level asks: 2 directories named flux" in outcome.message
    workspace.add(write_source("later", {"p1/sd/0.png": create_image_bytes(50)}), group_level=2)
    assert set(workspace.read().images.group) == {"runs/sd", "later/sd", "flux"}
    with pytest.raises(UserError, match="--group and --group-level are mutually exclusive"):
        workspace.add(root, group="a", group_level=1)


def test_add_skips_cyclic_and_ancestor_symlinks(workspace, write_source):
    root = write_source(
        "in", {"a/1.png": create_image_bytes(1), "b/2.png": create_image_bytes(2), "__MACOSX/3.png": b""}
    )
    write_source("beside/4.png", create_image_bytes(4))
    for link, target in {"a/b": "../b", "b/a": "../a", "up": "..", "self": "self"}.items():
        (root / link).symlink_to(target)
    workspace.add(root)
    assert set(read_column_by_path(workspace, "status")) == {"a/1.png", "b/2.png", "a/b/2.png", "b/a/1.png"}


def test_read_originals_handles_escaped_names_and_omits_changed_files(workspace, write_source):
    files = {
        os.fsdecode(b"caf\xe9%41.png"): create_image_bytes(1),
        "e\u0301.png": create_image_bytes(2),
        "%41.png": create_image_bytes(3),
    }
    archive = write_source("a.zip", create_zip({"1.png": create_image_bytes(4)}))
    workspace.add(archive, write_source("in", files))
    store, records = workspace._store, workspace.read().images
    assert workspace.files_of(compute_image_id(create_image_bytes(4)))[0].packing == "zip"
    assert workspace.picture(compute_image_id(create_image_bytes(4))).info["format"] == "PNG"
    archive.write_bytes(create_zip({"1.png": create_image_bytes(5)}))
    assert {data for _, data in read_originals(store, records)} == {None, *files.values()}
    assert [position for position, _ in read_first_originals(store, records, 2)] == [1, 2]


@given(st.binary())
def test_escape_path_round_trips_arbitrary_bytes(name):
    assert os.fsencode(unescape_path(escape_path(os.fsdecode(name)).encode().decode())) == name


def test_add_source_stored_without_layout_regroups_without_embedding(workspace, write_source, monkeypatch):
    root = write_source("wikiart", {"Cubism/paul-klee_red-balloon.jpg": create_image_bytes(1)})
    with monkeypatch.context() as patch:  # Sources of formats 1 and 2 were stored without layout inference.
        patch.setattr("interp.corpus.catalog_inference.fill_from_layout", lambda records, *_, **__: records)
        workspace.add(root)
    assert workspace.read().images.group.tolist() == ["Cubism"]
    forbid_reading(monkeypatch)
    assert workspace.add(root)[0].details["embedded"] == 0
    assert workspace.read().images.group.tolist() == ["Paul Klee"]
    workspace.add(root, group_level=-1)
    assert workspace.read().images.group.tolist() == ["Cubism"]


def test_add_parquet_with_artist_and_style_leaves_kind_unknown(workspace, write_source):
    metadata_columns = {
        "artist": ["monet"] * 3,
        "style": ["oil"] * 3,
        "genre": ["sea"] * 3,
        "generator": ["sdxl", "flux", None],
    }
    workspace.add(write_source("wikiart-fakes.parquet", create_hub_parquet(IMAGE_FILES, **metadata_columns)))
    images = workspace.read().images
    assert (set(images.kind), images.group.tolist()) == ({"unknown"}, ["sdxl", "flux", "monet"])


@pytest.mark.parametrize("leftover", ["an empty directory", "a link"])
def test_add_detects_move_that_leaves_empty_directory_or_symlink(workspace, write_source, tmp_path, leftover):
    old_path = write_source("art", IMAGE_FILES)
    workspace.add(old_path, kind="photo")
    new_path = old_path.rename(tmp_path / "new")
    old_path.symlink_to(new_path) if leftover == "a link" else old_path.mkdir()
    assert f"moved here from {old_path}" in workspace.add(new_path)[0].message
    assert workspace.read().images.kind.tolist() == ["photo"] * 3


def test_add_directory_containing_moved_source_reports_shared_images(workspace, write_source, tmp_path):
    old_path, parent_source = write_source("art", IMAGE_FILES), write_source("all", {"x.png": create_image_bytes(9)})
    workspace.add(old_path)
    old_path.symlink_to(old_path.rename(parent_source / "art"))
    assert f"shares 3 images with {old_path}, which is gone" in workspace.add(parent_source)[0].message
    workspace.remove(old_path)
    assert list(workspace.status().sources) == [str(parent_source)]


def test_add_after_extracting_archives_reuses_embeddings(workspace, write_source):
    root = write_source("art", {"all.zip": create_zip(IMAGE_FILES)})
    workspace.add(root)
    (write_directory(root, IMAGE_FILES) / "all.zip").unlink()
    assert workspace.add(root)[0].details["embedded"] == 0
    assert read_column_by_path(workspace, "image_id") == compute_image_ids(IMAGE_FILES)


def test_add_with_equivalent_unicode_names_matches_catalog_template(workspace, write_source):
    files = {
        "\xe9.png": create_image_bytes(1),
        "e\u0301.png": create_image_bytes(2),
        " a.png": create_image_bytes(3),
        "b\\c.png": create_image_bytes(4),
    }
    if len(list((root := write_source("art", files)).iterdir())) < len(files):
        pytest.skip("This file system has one name for both accents.")
    workspace.catalog(root)
    details = workspace.add(root)[0].details
    assert (details["images"], details["uncatalogued"], details["without_file"]) == (4, 0, 0)
