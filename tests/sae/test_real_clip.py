"""The `clip` preset's real weights, against open_clip's own preprocessing and inference."""

import numpy as np
import open_clip
import pytest
import torch

from interp.corpus.sample import load_photograph
from interp.settings import get_preset
from sae.encoders import PretrainedEncoder, embed_images
from sae.hub import download_model
from sae.ops.vectors import normalize_rows
from sae.text_towers import TextTower

SPEC = get_preset("clip").encoder
CAPTIONS = {
    "chelsea": "A Tabby Cat’s Face",
    "coffee": "an espresso &amp; a spoon",
    "astronaut": "an astronaut",
    "motorcycle_left": "a red motorcycle in a garage",
    "coins": "ancient coins",
}


@pytest.fixture(scope="module")
def images():
    return [load_photograph(name) for name in CAPTIONS]


@pytest.fixture(scope="module")
def embeddings(images):
    image_embeddings = normalize_rows(embed_images(PretrainedEncoder(SPEC, "cpu"), images))
    return image_embeddings, TextTower(SPEC, "cpu").embed_texts(list(CAPTIONS.values()))


def test_clip_embeddings_match_open_clip(images, embeddings):
    name = f"local-dir:{download_model(SPEC.model, library=SPEC.library, error_hint='')}"
    model, transform = open_clip.create_model_from_pretrained(name)
    with torch.inference_mode():
        expected_images = model.eval().encode_image(torch.stack([transform(image) for image in images]), normalize=True)
        expected_texts = model.encode_text(open_clip.get_tokenizer(name)(list(CAPTIONS.values())), normalize=True)
    for actual, expected in zip(embeddings, (expected_images, expected_texts), strict=True):
        assert (actual * expected.numpy()).sum(1).min() > 0.999


def test_clip_image_embedding_is_nearest_to_its_caption(embeddings):
    image_embeddings, text_embeddings = embeddings
    np.testing.assert_array_equal((image_embeddings @ text_embeddings.T).argmax(1), range(len(CAPTIONS)))
