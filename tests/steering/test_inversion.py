import numpy as np
import pytest
import torch
from PIL import Image

from sae.encoders import PretrainedEncoder
from sae.errors import UserError
from sae.images import read_image
from sae.space import EncoderSpec
from steering.decoders import load_decoder
from steering.prototypes import render_prototypes
from steering.sphere import render_sphere, render_white_sphere


def make_inversion_decoder(encoder, batch_size, mean_embedding=None):
    decoder = load_decoder("inversion", encoder, mean_embedding)
    decoder.batch_size = batch_size
    return decoder


def crop_centre(prototype):
    return np.asarray(read_image(prototype.webp))[62:162, 62:162].astype(float)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_inversion_with_fixed_size_encoder_renders_concept_colours(clip_directory, colour_concepts, precision):
    encoder = PretrainedEncoder(EncoderSpec(str(clip_directory), precision=precision), "cpu")
    dictionary, strengths = colour_concepts
    assert not encoder.any_size
    images = make_inversion_decoder(encoder, 3).decode(
        render_sphere, strengths[:, None] * dictionary.decoder, dictionary.encoder
    )
    assert [np.asarray(image).mean((0, 1)).argmax() for image in images] == [0, 1, 2]


def test_inversion_in_any_batch_gives_same_image(clip_encoder, colour_concepts):
    dictionary, strengths = colour_concepts
    decoder = make_inversion_decoder(clip_encoder, 2, dictionary.decoder_bias)
    batch_prototypes = render_prototypes(decoder, clip_encoder, dictionary, [0, 1, 2], strengths)
    single_prototypes = render_prototypes(decoder, clip_encoder, dictionary, [1], strengths[[1]])
    assert single_prototypes == [batch_prototypes[1]]
    assert len({prototype.webp for prototype in batch_prototypes}) == 3


def test_inversion_with_zero_residual_returns_white_sphere(clip_encoder, colour_concepts):
    dictionary, _ = colour_concepts
    residuals = np.stack([np.zeros(32), dictionary.decoder[0]])
    unsteered_image, red_image = make_inversion_decoder(clip_encoder, 1).decode(
        render_sphere, residuals, dictionary.encoder
    )
    assert unsteered_image == render_white_sphere(224) != red_image


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inversion_with_gradients_disabled_succeeds(clip_encoder, colour_concepts, mode):
    dictionary, strengths = colour_concepts
    with mode():
        (prototype,) = render_prototypes(
            make_inversion_decoder(clip_encoder, 1), clip_encoder, dictionary, [2], strengths[[2]]
        )
    assert prototype.rise_rank == 1


def test_load_decoder_with_unknown_name_raises(clip_encoder):
    with pytest.raises(UserError, match=r"no decoder 'dalle'. Use inversion or kandinsky"):
        load_decoder("dalle", clip_encoder)


def test_inversion_with_dinov2_renders_planted_colours_and_stripes(dictionary_factory):
    encoder = PretrainedEncoder(EncoderSpec("facebook/dinov2-small", layers=(2, 4, 5, 7)), "cpu")
    rng = np.random.default_rng(0)
    blobs = np.asarray(Image.fromarray(rng.random((20, 20), dtype=np.float32)).resize((224, 224)))[..., None]
    stripes = np.tile(np.sin(np.arange(224) / 2.5)[:, None, None] * 100 + 128, (1, 224, 3))
    tints = [(255, 40, 30), (30, 255, 40), (30, 40, 255)]
    planted_images = [*((0.4 + 0.5 * blobs) * tint for tint in tints), stripes, stripes.swapaxes(0, 1)]
    dictionary, strengths = dictionary_factory(
        encoder, [Image.fromarray(pixels.astype(np.uint8)) for pixels in planted_images]
    )

    decoder = make_inversion_decoder(encoder, 3, dictionary.decoder_bias)
    prototypes = render_prototypes(decoder, encoder, dictionary, [0, 1, 3], strengths[[0, 1, 3]])

    red_image, green_image, striped_image = map(crop_centre, prototypes)
    assert [prototype.rise_rank for prototype in prototypes] == [1, 1, 1]
    assert (red_image[..., 0] - red_image[..., 1]).mean() > 30 < (green_image[..., 1] - green_image[..., 0]).mean()
    assert np.abs(np.diff(striped_image, axis=0)).mean() > 3 * np.abs(np.diff(striped_image, axis=1)).mean()
