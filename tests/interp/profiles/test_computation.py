"""What each `ProfilePolicy` selects, and how it weights the selection."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from interp.exemplars.image_lookup import ImageLookup
from interp.profiles import computation
from interp.profiles.computation import compute_profile, sample_images, select_images

PERCEPTUAL_HASHES = {"first": 0xFF00, "equal": 0xFF00, "near": 0xFF01, "prompted": 0xFF00, "failed": 0xFFFF0000}
RECORDS = pd.DataFrame({"image_id": list(PERCEPTUAL_HASHES), "kind": "generated", "group": "g", "prompt_id": None})
RECORDS["prompt"] = [None, None, None, "boots", None]


class ImageLookupStub(ImageLookup):
    """Holds only the ids and hashes of `PERCEPTUAL_HASHES`."""

    def __init__(self):
        self._ids = np.array(list(PERCEPTUAL_HASHES), "S33")
        self._hashes = np.array(list(PERCEPTUAL_HASHES.values()))
        self.rows_by_id = np.argsort(self._ids)


@pytest.mark.parametrize(
    ("policy", "expected_ids"),
    [
        (computation.TABLE_POLICY, ["first", "equal", "near", "prompted", "failed"]),
        (computation.DASHBOARD_POLICY, ["first", "equal", "near", "prompted", "failed"]),
        (computation.TARGET_POLICY, ["first", "equal", "near", "prompted"]),
        (computation.COMPARISON_POLICY, ["first", "near", "prompted"]),
        (computation.STYLE_POLICY, ["first", "failed"]),
        (replace(computation.STYLE_POLICY, max_images=4), ["first"]),
    ],
)
def test_select_images_applies_policy(policy, expected_ids, monkeypatch):
    monkeypatch.setattr(computation, "find_failed_images", lambda context, records: pd.Series({"failed": "blank"}))
    images = select_images(RECORDS, policy, Mock(), ImageLookupStub())
    assert images.records["image_id"].tolist() == expected_ids


def test_sample_images_over_limit_ignores_row_order():
    policy = replace(computation.COMPARISON_POLICY, max_images=3)
    sample = sample_images(RECORDS, policy)
    assert len(sample) == 3 and sample.equals(sample_images(RECORDS[::-1], policy))


def test_compute_profile_weights_images_or_units_equally():
    codes = sparse.csr_array(np.array([[4, 0], [4, 0], [4, 0], [0, 0]], np.float32))
    units = pd.DataFrame({"image_id": list("abcd"), "prompt": ["boots", "boots", "boots", "hat"]})
    image_profile = compute_profile([codes[:1], codes[1:]], 2, computation.STYLE_POLICY)
    prompt_profile = compute_profile([codes], 2, computation.COMPARISON_POLICY, units)
    np.testing.assert_allclose([image_profile.mean, image_profile.presence], [[3, 0], [0.75, 0]])
    np.testing.assert_allclose([prompt_profile.mean, prompt_profile.presence], [[2, 0], [0.5, 0]])
    assert (image_profile.unit_count, prompt_profile.unit_count) == (4, 2)
