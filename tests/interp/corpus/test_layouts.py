import pandas as pd
import pytest

from interp.corpus.catalog import CATALOG_COLUMNS
from interp.corpus.metadata.layouts import DUPLICATE_WORK_STATUS, fill_from_layout

MONET_PATH = "Impressionism/claude-monet_water-lilies-1916.jpg"


def fill_records(*paths, root="/data/wikiart", kind=None, group_by_artist=True, sizes=1, **cells):
    records = pd.DataFrame({"path": paths, **cells}).reindex(columns=[*CATALOG_COLUMNS, "status"]).astype("str")
    records["bytes"] = pd.Series(sizes, index=records.index, dtype="Int64")
    return fill_from_layout(records, str(root), kind=kind, group=group_by_artist).fillna(
        dict.fromkeys([*CATALOG_COLUMNS, "status"], "")
    )


@pytest.mark.parametrize(
    ("path", "artist", "movement"),
    [
        ("Post_Impressionism/vincent-van-gogh_not_detected_2.jpg", "Vincent van Gogh", "Post-Impressionism"),
        ("Art_Nouveau_Modern/m.c.-escher_no.-1.jpg", "M.C. Escher", "Art Nouveau"),
        ("Baroque/rembrandt_1642.JPG", "Rembrandt", "Baroque"),
        ("Symbolism/arnold-bã¶cklin_isle.jpg", "Arnold Böcklin", "Symbolism"),
        ("Realism/joaquã\xadn-sorolla_beach.jpg", "Joaquín Sorolla", "Realism"),
        ("Realism/joaqua╠â┬¡n-sorolla_beach.jpg", "Joaquín Sorolla", "Realism"),
        ("Cubism/joão-léger_city.jpg", "João Léger", "Cubism"),
        ("Magic_Realism/ivan-albright_door.jpg", "Ivan Albright", "Magic Realism"),
        ("train/ukiyo_e/utagawa-kuniyoshi_cats.jpg", "Utagawa Kuniyoshi", "Ukiyo-e"),
    ],
)
def test_fill_from_layout_parses_artist_and_movement(path, artist, movement):
    assert fill_records(MONET_PATH, path).loc[1, ["kind", "group", "movement"]].tolist() == [
        "artwork",
        artist,
        movement,
    ]


def test_fill_from_layout_accepts_style_directory_as_root():
    row = fill_records("claude-monet_water-lilies.jpg", root="/x/Impressionism", kind="artwork").loc[0]
    assert (row.group, row.movement, row.title) == ("Claude Monet", "Impressionism", "water lilies")


@pytest.mark.parametrize(
    "path",
    [
        "Trips/2019-paris_001.jpg",
        "Trips/new-york_central-park.jpg",
        "Baroque/IMG_0001.jpg",
        "Minimalism/living-room_001.jpg",
        "Minimalism/living-room_sofa.jpg",
        "Pop_Art/flux-dev_a-cat.png",
        "Realism/2019-paris_louvre.jpg",
    ],
)
def test_fill_from_layout_ignores_ordinary_directories(path):
    assert fill_records(path, root="/data/art")[["kind", "group", "movement"]].eq("").all(axis=None)


def test_fill_from_layout_with_mostly_unknown_styles_infers_nothing():
    room_paths = [f"{style}/living-room_sofa.jpg" for style in ("Minimalism", "Baroque", "Rustic", "Nordic", "Loft")]
    assert fill_records(*room_paths, root="/data/rooms")[["kind", "group", "movement"]].eq("").all(axis=None)


@pytest.mark.parametrize("root", ["/data/archive.zip", "/data/wikiart-sdxl", "/wikiart/copies"])
def test_fill_from_layout_with_unknown_root_sets_no_kind_or_status(root):
    records = fill_records(MONET_PATH, MONET_PATH.replace("Impressionism", "Realism"), root=root, sizes=[1, 2])
    assert records[["kind", "group", "status"]].to_numpy().tolist() == [["", "Claude Monet", ""]] * 2


def test_fill_from_layout_ignores_sibling_directory():
    assert fill_records(MONET_PATH, "mine/img_001.jpg", "cover.jpg").kind.tolist() == ["artwork", "", ""]


def test_fill_from_layout_keeps_catalog_cells_and_source_options():
    assert fill_records(MONET_PATH, group=["Monet"]).loc[0, ["group", "movement"]].tolist() == [
        "Monet",
        "Impressionism",
    ]
    assert fill_records(MONET_PATH, group_by_artist=False).loc[0, ["group", "movement"]].tolist() == [
        "",
        "Impressionism",
    ]
    assert fill_records(MONET_PATH, kind="generated").loc[0, ["group", "movement"]].tolist() == ["", ""]


def test_fill_from_layout_skips_duplicate_work_of_different_size():
    paths = [f"{style}/pablo-picasso_guitar.jpg" for style in ("Cubism", "Realism", "Symbolism")]
    records = fill_records(*paths, sizes=[5, 5, 6])
    assert records.status.tolist() == ["", "", DUPLICATE_WORK_STATUS]
    assert (set(records.group), records.movement.tolist()) == ({"Pablo Picasso"}, ["Cubism", "Realism", "Symbolism"])


def test_fill_from_layout_prefers_artbench_table(tmp_path):
    (tmp_path / "ArtBench-10.csv").write_text(
        "name,artist,is_public_domain,label\n12.jpg,katsushika-hokusai,True,ukiyo_e\na_b.jpg,peter-paul-rubens,True,baroque"
    )
    paths = ("train/ukiyo_e/12.jpg", "test/baroque/a_b.jpg", "test/baroque/frans-hals_boy.jpg", "test/ukiyo_e/13.jpg")
    records = fill_records(*paths, root=tmp_path / "images")
    assert records.group.tolist() == ["Katsushika Hokusai", "Peter Paul Rubens", "Frans Hals", ""]
    assert records.split.tolist() == ["train", "test", "test", "test"]
    assert records.movement.tolist() == ["Ukiyo-e", "Baroque", "Baroque", "Ukiyo-e"]
