from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sae.dictionary import Dictionary
from sae.encoders import embed_images, to_pixels
from sae.errors import UserError
from sae.space import FIRST_RESIZE, Resize, Space
from steering.profile_loss import ProfileLoss, preprocess_pixels


class MeanColourEncoder:
    """An encoder whose embedding is an image's mean red, green and blue."""

    device = torch.device("cpu")

    def __init__(self, size=2, resize=FIRST_RESIZE):
        self.space = Space("colour", 3, size=size, resize=resize)

    def embed_pixels(self, pixels):
        return pixels.mean((2, 3))


def make_channel_dictionary(threshold=0.5, top_k=0):
    """Return a dictionary with one concept per colour channel."""
    eye, zeros = np.eye(3, dtype=np.float32), np.zeros(3, np.float32)
    return Dictionary(MeanColourEncoder().space, eye, zeros, eye, zeros, zeros + threshold, top_k)


def make_uniform_pixels(colours):
    return torch.as_tensor(colours)[:, :, None, None].expand(-1, -1, 2, 2)


def make_noise_images(image_count, height, width, seed=0):
    levels = np.random.default_rng(seed).integers(48, 208, size=(image_count, height, width, 3), dtype=np.uint8)
    return list(map(Image.fromarray, levels)), torch.from_numpy(levels).permute(0, 3, 1, 2) / 255


def optimize_colours(rgb_values, loss_function, steps=150):
    rgb_values = torch.tensor(rgb_values, requires_grad=True)
    optimiser = torch.optim.Adam([rgb_values], 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        loss_function(rgb_values).backward()
        optimiser.step()
    return rgb_values.detach()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(4, 90), st.integers(4, 90), st.integers(16, 40), st.sampled_from(get_args(Resize)))
def test_preprocess_pixels_matches_file_preprocessing(height, width, size, resize):
    images, pixels = make_noise_images(1, height, width)
    encoder = MeanColourEncoder(size, resize)
    levels = (preprocess_pixels(pixels, encoder.space) - to_pixels(encoder, images)).abs() * 255
    # Pillow sums in fixed point, and may resize the rows first, so it rounds differently.
    assert levels.max() < 1.01


@pytest.mark.parametrize("top_k", [0, 2])
def test_loss_equals_distance_of_encoded_profile(clip_encoder, dictionary_factory, top_k):
    images, pixels = make_noise_images(12, 45, 70)
    dictionary = replace(dictionary_factory(clip_encoder, images)[0], top_k=top_k)
    expected_codes = dictionary.encode(embed_images(clip_encoder, images), "cpu").toarray()
    target, concepts = expected_codes[:4].mean(0), [0, 1, 2, 7]
    loss = ProfileLoss(clip_encoder, dictionary, target, concepts)
    assert 0 < (expected_codes > 0).mean() < 0.8
    with torch.autocast("cpu"):
        np.testing.assert_allclose(loss.compute_codes(pixels), expected_codes, atol=0.01 * expected_codes.max())
    expected = np.square(expected_codes.mean(0) - target)[concepts].sum() / np.square(target[concepts]).sum()
    assert loss(pixels).item() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "dictionary", [make_channel_dictionary(), make_channel_dictionary(threshold=0, top_k=1)], ids=["threshold", "top-k"]
)
def test_loss_with_inactive_concept_activates_it_unlike_naive_loss(dictionary):
    target, initial_colours = torch.tensor([0.3, 0.6, 0]), [[0.7, 0.1, 0.0]] * 2
    loss = ProfileLoss(MeanColourEncoder(), dictionary, target, concepts=[1], memory=0)

    def compute_naive_loss(colours):
        codes = colours * (loss.compute_codes(make_uniform_pixels(colours)) > 0)
        return (codes.mean(0) - target)[1].square()

    assert loss.compute_codes(make_uniform_pixels(optimize_colours(initial_colours, compute_naive_loss)))[
        :, 1
    ].tolist() == [0, 0]
    assert (
        loss.compute_codes(
            make_uniform_pixels(optimize_colours(initial_colours, lambda colours: loss(make_uniform_pixels(colours))))
        )[:, 1]
        > 0.5
    ).all()


@pytest.mark.parametrize("batch_size", [1, 2])
def test_loss_with_small_batches_reaches_target_and_preserves_diversity(batch_size):
    initial_colours = np.random.default_rng(0).uniform(0.1, 0.7, (16, 3)).astype(np.float32)
    target = torch.tensor(initial_colours.mean(0) + 0.15)
    loss = ProfileLoss(MeanColourEncoder(), make_channel_dictionary(threshold=0), target)

    def train_colours(loss_function):
        colours, rng = torch.tensor(initial_colours, requires_grad=True), np.random.default_rng(0)
        for _ in range(400 // batch_size):
            batch = colours[rng.choice(16, batch_size, replace=False)]
            colours.data -= (
                0.06 * batch_size * torch.autograd.grad(loss_function(make_uniform_pixels(batch)), colours)[0]
            )
        return colours.detach()

    profile_colours = train_colours(loss)
    naive_colours = train_colours(
        lambda pixels: (loss.compute_codes(pixels).mean(0) - target).square().sum() / target.square().sum()
    )
    assert (profile_colours.mean(0) - target).abs().max() < 0.04
    assert profile_colours.std(0).mean() > 0.9 * initial_colours.std(0).mean()
    assert naive_colours.std(0).mean() < 0.4 * initial_colours.std(0).mean()


def test_loss_mean_gradient_equals_population_gradient():
    colours = torch.tensor([[0.2, 0.4, 0.8], [0.6, 0.2, 0.4], [1.0, 0.8, 0.2]], requires_grad=True)
    target = torch.tensor([0.3, 0.5, 0.1])
    loss = ProfileLoss(MeanColourEncoder(), make_channel_dictionary(threshold=0), target, memory=0)
    mean_pair_loss = (
        sum(
            loss(make_uniform_pixels(colours[[first_index, second_index]]))
            for first_index in range(3)
            for second_index in range(3)
        )
        / 9
    )
    population_loss = (colours.mean(0) - target).square().sum() / target.square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(value, colours)[0] for value in (mean_pair_loss, population_loss)))


def test_loss_is_invariant_to_dictionary_scale_and_width():
    target, base_dictionary = np.array([0.1, 0.5, 0.2], np.float32), make_channel_dictionary()

    def compute_value_and_gradient(dictionary, target):
        colours = torch.tensor([[0.8, 0.2, 0.2], [0.6, 0.4, 0.6]], requires_grad=True)
        value = ProfileLoss(MeanColourEncoder(), dictionary, target)(make_uniform_pixels(colours))
        return torch.cat([value[None], torch.autograd.grad(value, colours)[0].ravel()])

    def widen_dictionary(make_extra_rows):
        names = ("encoder", "encoder_bias", "decoder", "threshold")
        return replace(
            base_dictionary,
            **{
                name: np.concatenate([getattr(base_dictionary, name), make_extra_rows(getattr(base_dictionary, name))])
                for name in names
            },
        )

    expected = compute_value_and_gradient(base_dictionary, target)
    assert (expected != 0).all()
    torch.testing.assert_close(
        compute_value_and_gradient(
            replace(base_dictionary, encoder=50 * base_dictionary.encoder, threshold=base_dictionary.threshold * 50),
            50 * target,
        ),
        expected,
    )
    torch.testing.assert_close(compute_value_and_gradient(widen_dictionary(np.copy), np.tile(target, 2)), expected)
    torch.testing.assert_close(
        compute_value_and_gradient(widen_dictionary(np.zeros_like), np.pad(target, (0, 3))), expected
    )


def test_loss_updates_statistics_only_in_training_mode_with_finite_values():
    loss = ProfileLoss(MeanColourEncoder(), make_channel_dictionary(), [1, 0, 0])
    red_pixels, blue_pixels = make_uniform_pixels([[1.0, 0, 0]]), make_uniform_pixels([[0, 0, 1.0]])
    assert loss.eval()(blue_pixels) == 2
    assert loss.train()(red_pixels * torch.nan).isnan()
    assert loss(red_pixels) == 0
    assert loss(blue_pixels).item() == pytest.approx(0.5, abs=0.02)
    assert set(loss.state_dict()) == {"total", "seen"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": [1, 1]}, "A target is 3 mean codes"),
        ({"target": [1, np.nan, 0]}, "A target is 3 mean codes"),
        ({"concepts": [1]}, "shows none of the concepts that count"),
        ({"concepts": [3]}, "numbered 0 to 2"),
        ({"encoder": MeanColourEncoder(4)}, "Give its own encoder"),
    ],
)
def test_loss_with_invalid_arguments_raises(arguments, message):
    with pytest.raises(UserError, match=message):
        ProfileLoss(
            **{"encoder": MeanColourEncoder(), "dictionary": make_channel_dictionary(), "target": [1, 0, 0]} | arguments
        )


def test_loss_with_four_channel_input_raises():
    with pytest.raises(UserError, match=r"Expected floats of shape \(n, 3, height, width\)"):
        ProfileLoss(MeanColourEncoder(), make_channel_dictionary(), [1, 0, 0])(torch.zeros(1, 4, 8, 8))
