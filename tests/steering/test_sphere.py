import numpy as np
import pytest
import torch

from steering.scenes import to_images
from steering.sphere import render_sphere, render_white_sphere


@pytest.mark.parametrize("size", [33, 224])
def test_white_sphere_is_neutral_and_lit_from_upper_left(size):
    pixels = np.asarray(render_white_sphere(size)).astype(int)
    lit_index, shaded_index = size // 3, size * 3 // 4
    assert pixels.shape == (size, size, 3)
    assert np.ptp(pixels, axis=2).max() == 0
    assert pixels[lit_index, lit_index, 0] > 245 > 150 > pixels[shaded_index, shaded_index, 0]


def test_sphere_with_texture_has_unchanged_ground():
    red_texture = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 64, 64)
    changed_mask = (np.asarray(to_images(render_sphere(red_texture))[0]) != np.asarray(render_white_sphere(64))).any(
        axis=2
    )
    radius = np.hypot(*(np.mgrid[:64, :64] - 31.5))
    assert changed_mask[radius < 27].all()
    assert not changed_mask[radius > 29].any()


def test_sphere_with_black_texture_has_highlight():
    pixels = render_sphere(torch.zeros(1, 3, 64, 64))[0, 0]
    assert pixels[24, 25] > 0.4 > 0.05 > pixels[46, 46]
