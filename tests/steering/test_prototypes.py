from dataclasses import replace

import numpy as np
import pytest
import torch

from sae.errors import UserError
from sae.images import read_image
from steering.prototypes import render_prototypes
from steering.scenes import to_images


class UniformColourDecoder:
    """A decoder that renders every steered sphere in one colour, and records the residuals of each call."""

    batch_size = 4

    def __init__(self, space, steered_colour=(1.0, 0.2, 0.2), unsteered_colour=(1.0, 1.0, 1.0)):
        self.space, self.steered_colour, self.unsteered_colour, self.requested_residuals = (
            space,
            steered_colour,
            unsteered_colour,
            [],
        )

    def decode(self, scene, residuals, readout):
        self.requested_residuals.append(residuals)
        textures = torch.tensor([self.steered_colour if row.any() else self.unsteered_colour for row in residuals])
        return to_images(scene(textures[..., None, None].expand(-1, -1, 224, 224)))


def test_prototype_residual_is_scaled_decoder_row_without_bias(clip_encoder, colour_concepts):
    dictionary, _ = colour_concepts
    decoder = UniformColourDecoder(clip_encoder.space)
    render_prototypes(decoder, clip_encoder, dictionary, [2, 0], [3.0, 0.5])
    assert np.abs(dictionary.decoder_bias).max() > 0.1
    np.testing.assert_allclose(decoder.requested_residuals[0], [3 * dictionary.decoder[2], 0.5 * dictionary.decoder[0]])


def test_prototype_rank_is_computed_from_decoded_file(clip_encoder, colour_concepts):
    prototypes = render_prototypes(
        UniformColourDecoder(clip_encoder.space), clip_encoder, colour_concepts[0], np.array([2, 0, 1]), [1, 1, 1]
    )
    assert [prototype.concept for prototype in prototypes] == [2, 0, 1]
    assert prototypes[1].rise_rank == 1
    assert sorted(prototype.rise_rank for prototype in prototypes) == [1, 2, 3]
    assert read_image(prototypes[0].webp).info == {"format": "WEBP", "stored_size": (224, 224)}


def test_prototype_control_is_rendered_by_decoder(clip_encoder, colour_concepts):
    # Red would rank first against a white sphere, but this decoder makes everything red.
    decoder = UniformColourDecoder(clip_encoder.space, steered_colour=(1.0, 0.2, 0.2), unsteered_colour=(1.0, 0.2, 0.2))
    assert render_prototypes(decoder, clip_encoder, colour_concepts[0], [0], [1])[0].rise_rank == 3


def test_prototype_control_with_many_batches_is_rendered_once(clip_encoder, colour_concepts):
    decoder = UniformColourDecoder(clip_encoder.space)
    for concept in range(3):
        render_prototypes(decoder, clip_encoder, colour_concepts[0], [concept], [1])
    assert sum(not residuals.any() for residuals in decoder.requested_residuals) == 1


def test_prototype_of_dead_concept_ranks_last(clip_encoder, colour_concepts):
    assert (
        render_prototypes(UniformColourDecoder(clip_encoder.space), clip_encoder, colour_concepts[0], [1], [0])[
            0
        ].rise_rank
        == 3
    )


def test_render_prototypes_without_concepts_returns_empty_list(clip_encoder, colour_concepts):
    assert render_prototypes(UniformColourDecoder(clip_encoder.space), clip_encoder, colour_concepts[0], [], []) == []


def test_render_prototypes_with_other_space_raises(clip_encoder, colour_concepts):
    other_dictionary = replace(colour_concepts[0], space=replace(clip_encoder.space, model="other/model", weights="0"))
    with pytest.raises(UserError, match=r"trained on other/model .* not the decoder's space"):
        render_prototypes(UniformColourDecoder(clip_encoder.space), clip_encoder, other_dictionary, [0], [1])
    with pytest.raises(UserError, match="not the encoder's space"):
        render_prototypes(UniformColourDecoder(other_dictionary.space), clip_encoder, other_dictionary, [0], [1])


@pytest.mark.parametrize(
    ("concepts", "activations", "message"),
    [
        ([0, 1], [1], "1 activations for 2 concepts"),
        ([3], [1], "no concept 3. This dictionary has 0 to 2"),
        ([-1], [1], "no concept -1"),
        ([0], [np.nan], "Concept 0 has activation nan"),
        ([0], [-2], "Concept 0 has activation -2"),
    ],
)
def test_render_prototypes_with_invalid_arguments_raises(clip_encoder, colour_concepts, concepts, activations, message):
    with pytest.raises(UserError, match=message):
        render_prototypes(
            UniformColourDecoder(clip_encoder.space), clip_encoder, colour_concepts[0], concepts, activations
        )


def test_render_prototypes_flags_blank_and_unchanged_images(clip_encoder, colour_concepts):
    def get_flag(decoder):
        return render_prototypes(decoder, clip_encoder, colour_concepts[0], [0], [1])[0].flag

    black_decoder = UniformColourDecoder(clip_encoder.space)
    black_decoder.decode = lambda scene, residuals, readout: to_images(torch.zeros(len(residuals), 3, 64, 64))
    assert get_flag(black_decoder) == "blank"
    assert get_flag(UniformColourDecoder(clip_encoder.space, steered_colour=(0.99, 1, 1))) == "unchanged"
    assert get_flag(UniformColourDecoder(clip_encoder.space, steered_colour=(1, 1, 0.9))) == "ok"
