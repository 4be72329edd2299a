import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from scipy import sparse

from interp import Workspace
from interp.audit.reencoding import (
    ReencodingUnavailableError,
    compute_paired_shifts,
    is_explained_by_compression,
    run_reencoding_check,
)
from interp.profiles.image_filters import (
    BLANK,
    PLACEHOLDER,
    build_failure_table,
    build_format_table,
    find_failed_images,
    has_mixed_formats,
)


def create_noise_image(seed, size=(64, 64), max_value=256):
    return Image.fromarray(np.random.default_rng(seed).integers(0, max_value, (size[1], size[0], 3), dtype=np.uint8))


def save_image(path, image, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    image.save(path, **options)


def get_context_and_records(workspace):
    return workspace._create_context(), workspace.read().images


def test_find_failed_images_flags_placeholders_but_not_dark_or_minimal_images(tmp_path, tiny_settings):
    directory, dot_image = tmp_path / "g", Image.new("RGB", (1024, 1024), "white")
    ImageDraw.Draw(dot_image).ellipse((500, 500, 508, 508), "grey")
    dark_image = create_noise_image(0, (8, 8), max_value=12).resize((512, 512), Image.Resampling.BICUBIC)
    uniform_images = {
        "black.png": ("black", 512, 512),
        "grey.jpg": ("grey", 300, 300),
        "wide.png": ("#3a7", 2000, 1000),
    }
    for name, image in {
        "dot.png": dot_image,
        "dark.png": dark_image,
        **{f"card{index}.png": create_noise_image(1) for index in range(3)},
    }.items():
        save_image(directory / name, image)
    for name, (colour, *size) in uniform_images.items():
        save_image(directory / name, Image.new("RGB", size, colour))
    (directory / "broken.png").write_text("quota exceeded")
    rows = [f"{path.name},{path.stem}," for path in directory.iterdir()]
    (directory / "catalog.csv").write_text("\n".join(["path,prompt,failure", *rows, "never.png,never,policy"]))
    workspace = Workspace(tmp_path / "w", **tiny_settings)
    workspace.add(directory, kind="generated")
    shutil.rmtree(directory)
    context, records = get_context_and_records(workspace)
    failure_reasons = find_failed_images(context, records)
    assert set(records.path[records.image_id.map(failure_reasons).eq(BLANK)]) == set(uniform_images)
    expected_counts = {BLANK: 3, PLACEHOLDER: 3, "not an image": 1, "not generated: policy": 1}
    assert build_failure_table(records, failure_reasons).set_index("reason").n.to_dict() == expected_counts


def test_failure_table_merges_read_errors_without_urls():
    statuses = [f"cannot be read: 403, url='https://example.org/{index}.png?token=secret'" for index in range(2)]
    records = pd.DataFrame({"status": statuses, "image_id": None, "kind": "generated", "group": "g"}, dtype="str")
    assert build_failure_table(records, pd.Series(dtype="str")).set_index("reason").n.to_dict() == {"cannot be read": 2}


@pytest.fixture(scope="module")
def mixed_format_directory(tmp_path_factory, tiny_settings):
    root = tmp_path_factory.mktemp("mixed")
    for index in range(40):
        save_image(root / "images" / "lossless" / f"{index}.png", create_noise_image(index, (28, 28)))
        save_image(root / "images" / "lossy" / f"{index}.jpg", create_noise_image(100 + index, (56, 28)), quality=10)
    workspace = Workspace(root / "w", **tiny_settings)
    workspace.add(root / "images", kind="generated")
    workspace.train()
    return root


def test_format_table_reports_sizes_and_formats(mixed_format_directory):
    table = build_format_table(*get_context_and_records(Workspace(mixed_format_directory / "w")))
    assert table.drop(columns="kind").to_numpy().tolist() == [
        ["lossless", 40, 28, 28, 1, 1, 0, "PNG", "PNG 100%"],
        ["lossy", 40, 56, 28, 1, 2, 0.5, "JPEG", "JPEG 100%"],
    ]
    assert has_mixed_formats(table) and not has_mixed_formats(table[:1]) and not has_mixed_formats(table[:0])
    assert not has_mixed_formats(pd.DataFrame({"formats": ["PNG 100%", "PNG 98%, JPEG 2%"]}))


def test_reencoding_check_uses_group_quality_and_is_cached(mixed_format_directory, monkeypatch):
    context, records = get_context_and_records(Workspace(mixed_format_directory / "w"))
    check_table = run_reencoding_check(context, records)
    assert check_table[["codec", "quality", "n_images"]].iloc[0].tolist() == ["JPEG", 10, 40]
    assert check_table.moved.any()
    monkeypatch.setattr("interp.audit.reencoding.read_first_originals", None)
    pd.testing.assert_frame_equal(run_reencoding_check(context, records[::-1]), check_table)


def test_reencoding_check_with_lossless_codec_finds_no_shift(mixed_format_directory, monkeypatch):
    from interp.audit import reencoding

    encode_image = reencoding._encode_image
    monkeypatch.setattr(
        reencoding, "_find_lowest_quality", lambda context, jpegs: 75
    )  # The real one encodes JPEG files.
    monkeypatch.setattr(reencoding, "_encode_image", lambda image, codec, quality: encode_image(image, "PNG", quality))
    check_table = run_reencoding_check(*get_context_and_records(Workspace(mixed_format_directory / "w")), seed=2)
    assert not check_table.moved.any() and check_table["shift"].abs().max() < 0.01


def test_reencoding_check_with_missing_files_or_encoder_raises(mixed_format_directory, tmp_path):
    context, records = get_context_and_records(Workspace(mixed_format_directory / "w"))
    with pytest.raises(
        ReencodingUnavailableError, match="needs 20 of the image files, and 0 are where they were added"
    ):
        run_reencoding_check(context, records.assign(source=str(tmp_path)), seed=1)
    with pytest.raises(ReencodingUnavailableError, match="needs the encoder"):
        run_reencoding_check(
            *get_context_and_records(Workspace(mixed_format_directory / "w", encoder={"model": str(tmp_path)})), seed=1
        )


def test_precomputed_embeddings_have_no_formats(tmp_path):
    np.save(tmp_path / "e.npy", np.eye(4, dtype=np.float32))
    workspace = Workspace(tmp_path / "w")
    workspace.add(tmp_path / "e.npy", space="s", kind="generated")
    context, records = get_context_and_records(workspace)
    assert find_failed_images(context, records).empty and not has_mixed_formats(build_format_table(context, records))
    with pytest.raises(ReencodingUnavailableError, match="ready-made embeddings"):
        run_reencoding_check(context, records)


def simulate_code_pairs(seed, injected_shift=0.0):
    """Return two versions of the sparse, skewed codes of 100 images. The second has `injected_shift` on concept 0."""
    rng = np.random.default_rng(seed)
    level = rng.normal(-1.2, 1, (100, 30))
    original_codes, reencoded_codes = (level + rng.normal(0, 0.3, level.shape) for _ in range(2))
    reencoded_codes[:, 0] += injected_shift
    return [
        sparse.csr_array(np.where(latent_values > 0, np.exp(latent_values), 0))
        for latent_values in (original_codes, reencoded_codes)
    ]


def test_paired_shifts_under_null_rarely_finds_shift():
    assert sum(compute_paired_shifts(*simulate_code_pairs(seed)).moved.any() for seed in range(60)) <= 6


def test_paired_shifts_recovers_injected_shift_in_activation_units():
    original_codes, reencoded_codes = simulate_code_pairs(0, injected_shift=0.8)
    check_table = compute_paired_shifts(original_codes, reencoded_codes)
    assert check_table.concept[check_table.moved].tolist() == [0]
    shift = check_table["shift"][0]
    assert shift == pytest.approx((reencoded_codes - original_codes).toarray()[:, 0].mean())
    assert is_explained_by_compression(check_table, [0, 0, 1, 99], [-shift, 10 * shift, 0.0, 0.0]).tolist() == [
        True,
        False,
        False,
        False,
    ]
