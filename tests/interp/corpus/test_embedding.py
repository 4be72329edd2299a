"""Shard embedding, padding detection and near-duplicate filtering."""

import io
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from interp import Workspace
from interp.corpus import embedding
from interp.corpus.directory_scan import compute_image_id
from interp.corpus.embedding import embed_shard, embed_shards
from interp.corpus.padding import count_padded_images, format_padding_warning
from interp.corpus.sample import load_photograph
from interp.corpus.sources.locations import Location
from interp.exemplars.image_lookup import ImageLookup, select_distinct_hashes
from interp.workspace.store import Store
from sae.encoders import PretrainedEncoder, embed_images
from sae.images import read_image
from sae.imaging.padding import detect_padding
from sae.space import EncoderSpec

TIMEOUT_SECONDS = 60
"""Only a failing test waits this long."""


@pytest.fixture(scope="module")
def encoder(tiny_encoder):
    return PretrainedEncoder(EncoderSpec(str(tiny_encoder), layers=(2,)), "cpu")


@pytest.fixture(scope="module")
def photos():
    return [load_photograph(name) for name in ("chelsea", "coffee", "motorcycle_left", "astronaut")]


def create_shard_input(directory, image_count, seed=0, size=(40, 31)):
    rng, shard_input = np.random.default_rng(seed), {}
    for index in range(image_count):
        path = directory / f"{seed}-{index}.png"
        Image.fromarray(rng.integers(0, 256, (*size, 3), dtype=np.uint8)).save(path)
        shard_input[compute_image_id(path.read_bytes())] = Location(str(path))
    return shard_input


def assert_shards_equal(first_shard, second_shard):
    pd.testing.assert_frame_equal(first_shard.rows, second_shard.rows)
    np.testing.assert_array_equal(first_shard.embeddings, second_shard.embeddings)
    assert first_shard.thumbnails == second_shard.thumbnails


def test_embed_shard_is_independent_of_threads_other_shards_and_failures(encoder, tmp_path):
    shard_input, thread_count = create_shard_input(tmp_path, 11), torch.get_num_threads()
    expected_shard = embed_shard(encoder, shard_input, thread_count=1)
    (tmp_path / "empty.png").touch()
    invalid_files = {"gone": "gone.png", "other": "0-0.png", compute_image_id(b""): "empty.png"}
    input_with_failures = {key: Location(str(tmp_path / name)) for key, name in invalid_files.items()} | shard_input
    progress_counts = []
    shard_inputs = pickle.loads(pickle.dumps([create_shard_input(tmp_path, 3, seed=1), {}, input_with_failures]))
    _, empty_shard, actual_shard = embed_shards(encoder, shard_inputs, progress_counts.append, thread_count=3)
    assert_shards_equal(expected_shard, pickle.loads(pickle.dumps(actual_shard)))
    assert actual_shard.rows.image_id.tolist() == list(shard_input)
    reasons = [reason.partition(":")[0] for reason in actual_shard.failures.values()]
    assert reasons == ["cannot be read", "changed while it was being added", "empty file"]
    assert empty_shard.rows.empty
    assert progress_counts == sorted(progress_counts)
    assert progress_counts[-1] == 17
    assert torch.get_num_threads() == thread_count


def test_embed_shard_with_reversed_reads_keeps_input_order(encoder, tmp_path, monkeypatch):
    shard_input, original_read = create_shard_input(tmp_path, 6), embedding.read_locations
    monkeypatch.setattr(embedding, "read_locations", lambda locations: reversed(list(original_read(locations))))
    shard_contents = embed_shard(encoder, shard_input)
    assert shard_contents.rows.image_id.tolist() == list(shard_input)
    expected = embed_images(encoder, [read_image(location.file) for location in shard_input.values()])
    np.testing.assert_allclose(shard_contents.embeddings, expected, atol=0.02)


def test_embed_images_at_full_size_matches_embed_shard(encoder, tmp_path):
    shard_input = create_shard_input(tmp_path, 1, size=(200, 300))
    expected = embed_images(encoder, [read_image(location.file) for location in shard_input.values()])
    np.testing.assert_array_equal(embed_shard(encoder, shard_input).embeddings, expected.astype(np.float16))


def test_embed_shards_overlaps_decoding_inference_and_commit(encoder, tmp_path, monkeypatch):
    shard_inputs = [create_shard_input(tmp_path, 4, seed) for seed in range(2)]
    prefetch_event, commit_event, inference_event = (threading.Event() for _ in range(3))
    original_decode, embed_pixels, batches = embedding.decode_image, encoder.embed_pixels, []

    def record_decode(image_id, *arguments):
        if image_id in shard_inputs[1]:
            prefetch_event.set()
        return original_decode(image_id, *arguments)

    def embed_after_event(pixels):
        batches.append(pixels)
        assert (prefetch_event if len(batches) == 1 else commit_event).wait(TIMEOUT_SECONDS)
        if len(batches) == 2:
            inference_event.set()
        return embed_pixels(pixels)

    monkeypatch.setattr(embedding, "decode_image", record_decode)
    monkeypatch.setattr(encoder, "embed_pixels", embed_after_event)
    shards = embed_shards(encoder, shard_inputs, thread_count=1)
    next(shards)
    commit_event.set()
    assert inference_event.wait(TIMEOUT_SECONDS)
    assert len(next(shards).rows) == 4


def test_embed_shards_bounds_prefetch_and_stops_threads_on_close(encoder, tmp_path):
    shard_input, initial_threads, consumed_indices = create_shard_input(tmp_path, 4), set(threading.enumerate()), []
    shards = embed_shards(
        encoder, (consumed_indices.append(index) or shard_input for index in range(1000)), thread_count=2
    )
    next(shards)
    shards.close()
    assert len(consumed_indices) < 12
    assert set(threading.enumerate()) <= initial_threads


def test_embed_shard_limits_prefetched_bytes(encoder, tmp_path, monkeypatch):
    shard_input, original_read, original_decode, decode_calls, prefetch_depths = (
        create_shard_input(tmp_path, 12),
        embedding.read_locations,
        embedding.decode_image,
        [],
        [],
    )

    def record_read(locations):
        for index, data in original_read(locations):
            prefetch_depths.append(index - len(decode_calls))
            yield index, data

    monkeypatch.setattr(embedding, "_MAX_PREFETCH_BYTES", 1)
    monkeypatch.setattr(embedding, "read_locations", record_read)
    monkeypatch.setattr(
        embedding, "decode_image", lambda *arguments: (original_decode(*arguments), decode_calls.append(1))[0]
    )
    embed_shard(encoder, shard_input, thread_count=4)
    assert max(prefetch_depths) <= 1


def as_jpeg(image, quality=80):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


@pytest.mark.parametrize("colour", ["white", "black"])
@pytest.mark.parametrize("rotation_degrees", [0, 90])
def test_padding_detection_finds_bars_and_ignores_margins(photos, colour, rotation_degrees):
    photo = photos[0].rotate(rotation_degrees, expand=True)
    assert detect_padding(read_image(as_jpeg(ImageOps.pad(photo, (224, 224), color=colour)))) == colour
    disc, stripe = (Image.new("RGB", (224, 224), colour) for _ in range(2))
    ImageDraw.Draw(disc).ellipse((-2, 30, 225, 193), fill="red")
    stripe.paste(photo.resize((224, 100)), (0, 20))
    bordered_image = ImageOps.expand(photo.resize((180, 180)), 22, colour)
    unpadded_images = [
        photo,
        disc,
        stripe,
        bordered_image,
        Image.new("RGB", (224, 224), colour),
        Image.new("RGB", (1, 1), colour),
    ]
    assert {detect_padding(image.rotate(rotation_degrees, expand=True)) for image in unpadded_images} == {""}


def create_workspace_with_images(tmp_path, tiny, images):
    (tmp_path / "source").mkdir()
    files = [as_jpeg(image) for image in images]
    for index, data in enumerate(files):
        (tmp_path / "source" / f"{index}.jpg").write_bytes(data)
    Workspace(tmp_path / "workspace", **tiny).add(tmp_path / "source")
    return Store(tmp_path / "workspace"), [compute_image_id(data) for data in files]


def test_padded_images_are_counted_and_reported_above_threshold(tmp_path, tiny_settings, photos):
    store, image_ids = create_workspace_with_images(
        tmp_path, tiny_settings, [ImageOps.pad(photo, (256, 256), color="white") for photo in photos]
    )
    assert [
        count_padded_images(map(store.get_shard, store.read_manifest().shards), id_subset)
        for id_subset in (image_ids, image_ids[:1], image_ids[3:])
    ] == [3, 1, 0]
    assert format_padding_warning("laion", 3, 4).startswith(
        "3 of the 4 images in laion have white or black padding bars"
    )
    assert format_padding_warning("laion", 3, 400) is None


def test_image_lookup_filters_resized_and_cropped_duplicates(tmp_path, tiny_settings, photos):
    def crop_image(photo, *fractions):
        return photo.crop(np.multiply(fractions, photo.size * 2).round().tolist())

    copies = [photo.reduce(2) for photo in photos]
    copies += [crop_image(photo, *box) for photo in photos for box in ((0.04, 0.04, 0.96, 0.96), (0.05, 0, 1, 0.98))]
    store, image_ids = create_workspace_with_images(tmp_path, tiny_settings, photos + copies)
    image_lookup = ImageLookup(store, store.read_manifest())
    assert image_lookup.select_distinct_ids(image_ids, 12) == image_ids[:4]
    assert (
        len(select_distinct_hashes(image_lookup.get_perceptual_hashes(image_lookup.find_rows(image_ids)), 12)) > 4
    )  # Hashes alone miss cropped copies.
    assert not image_lookup.is_same_image(*image_lookup.find_rows(image_ids[:2]))
