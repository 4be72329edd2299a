import numpy as np
import pytest
import torch
import transformers

from sae.dictionary import Dictionary
from sae.encoders import PretrainedEncoder, embed_images
from sae.space import EncoderSpec
from steering.scenes import to_images
from steering.sphere import render_sphere


@pytest.fixture(scope="session")
def clip_directory(tmp_path_factory):
    """The directory of a tiny random CLIP vision model with a fixed input size."""
    directory = tmp_path_factory.mktemp("clip")
    torch.manual_seed(0)
    config = transformers.CLIPVisionConfig(
        hidden_size=64,
        projection_dim=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        patch_size=8,
        image_size=32,
        hidden_act="gelu",
    )
    transformers.CLIPVisionModelWithProjection(config).save_pretrained(directory)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def clip_encoder(clip_directory):
    return PretrainedEncoder(EncoderSpec(str(clip_directory), precision="float32"), "cpu")


@pytest.fixture(scope="session")
def dictionary_factory():
    """A function that builds a dictionary with one concept per image: its direction from the mean embedding."""

    def make_dictionary(encoder, images):
        embeddings = embed_images(encoder, images)
        mean = embeddings.mean(0)
        norms = np.linalg.norm(embeddings - mean, axis=1)
        rows = (embeddings - mean) / norms[:, None]
        return Dictionary(encoder.space, rows, -rows @ mean, rows, mean, np.zeros_like(norms)), norms

    return make_dictionary


@pytest.fixture(scope="session")
def colour_concepts(clip_encoder, dictionary_factory):
    """A dictionary whose concepts 0, 1 and 2 are red, green and blue for the tiny CLIP, and their activations."""
    textures = torch.eye(3).view(3, 3, 1, 1).expand(3, 3, 32, 32)
    return dictionary_factory(clip_encoder, to_images(render_sphere(0.2 + 0.8 * textures)))
