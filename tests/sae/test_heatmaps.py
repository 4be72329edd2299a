"""Heat maps against the definition of a pre-activation, on tiny random models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from sae.dictionary import Dictionary
from sae.encoders import PretrainedEncoder, embed_images
from sae.errors import UserError
from sae.heatmaps import compute_heat_maps
from sae.space import EncoderSpec

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8))


def load_encoder(directory, library="transformers", **spec):
    return PretrainedEncoder(EncoderSpec(str(directory), library, precision="float32", **spec), "cpu")


def make_dictionary(encoder, rows=None):
    rng = np.random.default_rng(1)
    rows = (rng.normal(size=(5, encoder.space.dim)) if rows is None else rows).astype(np.float32)
    bias = rng.normal(size=len(rows)).astype(np.float32)
    return Dictionary(encoder.space, rows, bias, rows, np.zeros_like(rows[0]), np.zeros_like(bias))


def assert_map_means_equal_preactivations(encoder):
    dictionary = make_dictionary(encoder)
    maps = compute_heat_maps(encoder, dictionary, IMAGE, [3, 0])
    expected = dictionary.compute_preactivations(embed_images(encoder, [IMAGE]))[0, [3, 0]]
    np.testing.assert_allclose(maps.values.mean(axis=(1, 2)), expected, rtol=1e-4, atol=1e-4)
    assert (maps.values.std(axis=(1, 2)) > 0).all()
    return maps


def test_heat_map_cell_equals_patch_preactivation(tiny_encoder):
    encoder, square = load_encoder(tiny_encoder, layers=(1, 2)), IMAGE.resize((28, 28))
    dictionary, model = make_dictionary(encoder), transformers.AutoModel.from_pretrained(tiny_encoder)
    pixels = transformers.AutoImageProcessor.from_pretrained(tiny_encoder)(square, return_tensors="pt")
    hidden_states = model(**pixels, output_hidden_states=True).hidden_states[1:]
    patches = torch.cat([model.layernorm(state)[0, 1:] for state in hidden_states], dim=1).detach().numpy()
    maps = compute_heat_maps(encoder, dictionary, square, range(5))
    np.testing.assert_allclose(maps.values, dictionary.compute_preactivations(patches).T.reshape(5, 4, 4), atol=1e-4)
    assert assert_map_means_equal_preactivations(encoder).exact


@pytest.mark.parametrize(
    ("name", "layers", "exact"),
    [("test_resnet", (), True), ("test_resnet", (3, 5), True), ("test_convnext", (), False)],
)
def test_heat_map_of_convolutional_encoder_is_exact_only_with_mean_pooling(tmp_path, name, layers, exact):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0).eval()
    # At 112 px the stages' grids do not divide each other.
    model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, 112, 112)}
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    assert assert_map_means_equal_preactivations(load_encoder(tmp_path, "timm", layers=layers)).exact == exact


@pytest.mark.parametrize(("layers", "exact"), [((2,), True), ((), False)])
def test_heat_map_with_marked_corner_peaks_there(tiny_encoder, layers, exact):
    encoder = load_encoder(tiny_encoder, layers=layers)
    grey_image = Image.new("RGB", (28, 28), "grey")
    marked_image = grey_image.copy()
    marked_image.paste("red", (21, 0, 28, 7))
    grey_embedding, marked_embedding = embed_images(encoder, [grey_image, marked_image])
    maps = compute_heat_maps(
        encoder, make_dictionary(encoder, (marked_embedding - grey_embedding)[None]), marked_image, [0]
    )
    assert maps.exact == exact
    assert np.unravel_index(maps.values[0].argmax(), maps.values[0].shape) == (0, maps.values.shape[2] - 1)


def test_heat_map_with_dictionary_of_other_space_raises(tiny_encoder):
    encoder = load_encoder(tiny_encoder, layers=(2,))
    foreign_dictionary = replace(make_dictionary(encoder), space=replace(encoder.space, layers=(1,)))
    with pytest.raises(UserError, match="Use its own encoder"):
        compute_heat_maps(encoder, foreign_dictionary, IMAGE, [0])
