from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

from interp.corpus.sample import load_photograph
from sae.encoders import PretrainedEncoder, embed_images
from sae.errors import UserError
from sae.space import EncoderSpec
from steering.decoders import load_decoder
from steering.inversion.photo_edit import EditParameters, PhotoEditor
from steering.scenes import to_images
from steering.styles import StyleProfile
from steering.transfer import resize_long_side, steer

PHOTO = resize_long_side(load_photograph("coffee"), 96)


class RecordingDecoder:
    alpha = 2.0

    def __init__(self, space):
        self.space = space

    def stylize(self, image, residual, readout, report):
        self.residual = residual
        return image


def make_single_concept_style(dictionary, concept, weight):
    return StyleProfile(dictionary=dictionary.id).with_weights({concept: weight})


def test_steer_without_alpha_uses_decoder_default(clip_encoder, colour_concepts):
    dictionary, decoder = colour_concepts[0], RecordingDecoder(clip_encoder.space)
    for alpha, factor in ((None, 6), (0, 0), (-1, -3)):
        steer(decoder, clip_encoder, dictionary, PHOTO, make_single_concept_style(dictionary, 1, 3), alpha)
        np.testing.assert_allclose(decoder.residual, factor * dictionary.decoder[1], rtol=1e-6)


def test_steer_with_clamp_sets_concept_to_weight(clip_encoder, colour_concepts):
    dictionary, decoder = colour_concepts[0], RecordingDecoder(clip_encoder.space)
    embedding = embed_images(clip_encoder, [PHOTO])
    assert dictionary.compute_preactivations(embedding)[0, 0] > 0.5
    steer(decoder, clip_encoder, dictionary, PHOTO, make_single_concept_style(dictionary, 0, 3), 1, clamp=True)
    assert dictionary.compute_preactivations(embedding + decoder.residual)[0, 0] == pytest.approx(3, abs=1e-3)


def test_steer_with_decoder_of_other_space_raises(clip_encoder, colour_concepts):
    decoder = RecordingDecoder(replace(clip_encoder.space, model="other/model", weights="0"))
    with pytest.raises(UserError, match="not the decoder's space, other/model"):
        steer(decoder, clip_encoder, colour_concepts[0], PHOTO, make_single_concept_style(colour_concepts[0], 0, 1))


def test_resize_long_side_preserves_aspect_and_rejects_invalid_size():
    assert resize_long_side(Image.new("RGB", (30, 90)), 512).size == (171, 512)
    assert resize_long_side(Image.new("RGB", (9000, 1)), 64).size == (64, 1)
    with pytest.raises(UserError, match=r"of 50000 px\. Give --size from 32 to 2048"):
        resize_long_side(PHOTO, 50_000)


def test_apply_edits_with_zero_parameters_returns_original():
    editor = PhotoEditor(PHOTO)
    pixels = editor.apply_edits(EditParameters(editor.aspect))
    assert to_images(pixels)[0].tobytes() == PHOTO.tobytes()
    assert editor.compute_edge_loss(pixels) < 0.01 < 0.3 < editor.compute_edge_loss(pixels.flip(3))


def test_apply_edits_is_independent_of_image_size():
    parameters = EditParameters(1.5)
    with torch.no_grad():
        for tensor in parameters.tensors[:-2]:
            tensor.normal_(generator=torch.Generator().manual_seed(0))
    small_image, large_image = (
        to_images(PhotoEditor(resize_long_side(PHOTO, size)).apply_edits(parameters))[0] for size in (192, 576)
    )

    def compute_difference(image):
        return np.abs(np.asarray(small_image, float) - np.asarray(resize_long_side(image, 192))).mean()

    assert compute_difference(large_image) < compute_difference(PHOTO) / 5


@pytest.mark.parametrize("shape", [(1, 1), (64, 1), (5, 70)])
def test_stylize_with_any_shape_preserves_it_and_reports_completion(clip_encoder, colour_concepts, shape):
    reported_fractions, dictionary = [], colour_concepts[0]
    with torch.inference_mode():
        stylized_image = load_decoder("inversion", clip_encoder).stylize(
            PHOTO.resize(shape), dictionary.decoder[2], dictionary.encoder, reported_fractions.append
        )
    assert (stylized_image.size, stylized_image.mode) == (shape, "RGB")
    assert np.asarray(stylized_image).mean() > 30  # Non-finite values would give a black image.
    assert reported_fractions == sorted(reported_fractions) and reported_fractions[-1] == 1


def test_steer_with_inversion_is_deterministic_and_increases_with_alpha(clip_encoder, colour_concepts):
    dictionary, decoder = colour_concepts[0], load_decoder("inversion", clip_encoder)
    stylized_images = [
        steer(decoder, clip_encoder, dictionary, PHOTO, make_single_concept_style(dictionary, 2, 1), alpha)
        for alpha in (0, 0.3, 3, 3)
    ]
    baseline_activation, weak_activation, strong_activation, _ = dictionary.compute_preactivations(
        embed_images(clip_encoder, stylized_images)
    )[:, 2]
    assert stylized_images[0].tobytes() == PHOTO.tobytes()
    assert stylized_images[2].tobytes() == stylized_images[3].tobytes()
    assert baseline_activation < weak_activation < strong_activation


def test_steer_with_dinov2_applies_planted_style_and_preserves_content(dictionary_factory):
    encoder = PretrainedEncoder(EncoderSpec("facebook/dinov2-small", layers=(2, 4, 5, 7)), "cpu")
    reference_image = load_photograph("astronaut").resize((224, 224))
    dictionary, norms = dictionary_factory(
        encoder, [ImageOps.colorize(reference_image.convert("L"), "navy", "azure"), reference_image]
    )
    photo, style = (
        resize_long_side(load_photograph("coffee"), 256),
        make_single_concept_style(dictionary, 0, 5 * norms[0]),
    )

    stylized_image = steer(load_decoder("inversion", encoder), encoder, dictionary, photo, style)

    original_blueness, stylized_blueness = (
        np.asarray(image, float).mean((0, 1)) @ [-1, 0, 1] for image in (photo, stylized_image)
    )
    assert stylized_blueness > original_blueness + 20
    gradients = [
        np.gradient(np.asarray(source_image.convert("L").filter(ImageFilter.BoxBlur(2)), float))
        for source_image in (photo, stylized_image)
    ]
    assert np.corrcoef(np.ravel(gradients[0]), np.ravel(gradients[1]))[0, 1] > 0.7
