import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from sae.dictionary import Dictionary
from sae.errors import UserError
from sae.space import Space
from steering.profiles import EmptyProfileError, compute_mean_and_presence, compute_survival, shared_style
from steering.styles import ConceptWeight, StyleProfile

ROWS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
DICTIONARY = Dictionary(Space("test", 4), ROWS, np.zeros(6, "f4"), ROWS, np.full(4, 100, "f4"), np.zeros(6, "f4"))


def make_profile(weights, name="style"):
    return StyleProfile(name=name, dictionary=DICTIONARY.id).with_weights(weights)


def build_style_profile(codes, **options):
    codes = sparse.csr_array(np.array(codes, np.float32))
    return shared_style("Anon", DICTIONARY.id, *compute_mean_and_presence(codes), codes.shape[0], **options)


def test_shared_style_sorts_concepts_by_descending_weight():
    style = build_style_profile([[1, 9, 0, 4], [2, 9, 0, 4], [3, 0, 0, 4], [0, 0, 0, 4], [0, 0, 0, 4]])
    assert [(item.concept, item.weight, item.presence) for item in style.concepts] == [(3, 20, 1), (0, 10, 0.6)]
    assert style.origin == "Equation 2 on 5 images, with P 0.6 and S 5."


@pytest.mark.parametrize(
    ("active_count", "image_count", "min_presence"), [(3, 5, 0.6), (6, 10, 0.6), (30, 41, 0.7), (1, 9, 0)]
)
def test_survival_matches_bootstrap(active_count, image_count, min_presence):
    presences = (np.random.default_rng(0).integers(image_count, size=(20_000, image_count)) < active_count).mean(1)
    bootstrap_fraction = ((presences >= min_presence) & (presences > 0)).mean()
    assert compute_survival(np.array([active_count / image_count]), image_count, min_presence) == pytest.approx(
        [bootstrap_fraction], abs=0.01
    )


def test_shared_style_with_one_image_has_no_survival():
    assert [item.survival for item in build_style_profile([[1, 0, 2]]).concepts] == [None, None]


def test_shared_style_when_empty_suggests_valid_presence():
    codes = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    with pytest.raises(
        EmptyProfileError, match=r"active in 60% of its 3 images; the commonest is in 33%.* 0.33, which keeps 3"
    ):
        build_style_profile(codes)
    assert len(build_style_profile(codes, min_presence=0.33).concepts) == 3


def test_shared_style_without_active_concepts_suggests_other_dictionary():
    with pytest.raises(EmptyProfileError, match=r"no concept is active in its 2 images\. Try a dictionary"):
        build_style_profile([[0, 0], [0, 0]])


def test_residual_equals_weights_times_decoder_without_bias():
    residual = make_profile({4: 3, 1: -0.5}).residual(DICTIONARY, alpha=2)
    np.testing.assert_allclose(residual, 6 * ROWS[4] - ROWS[1], rtol=1e-6)


def test_residual_with_clamp_subtracts_only_profile_concepts():
    residual = make_profile({4: 3, 1: 1}).residual(DICTIONARY, alpha=2, clamp=np.array([9, 5, 9, 9, 0, 9]))
    np.testing.assert_allclose(residual, 6 * ROWS[4] - 3 * ROWS[1], rtol=1e-6)


WEIGHTS = st.dictionaries(st.integers(0, 5), st.floats(0.5, 50), min_size=1)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(WEIGHTS, WEIGHTS, st.floats(0.1, 2), st.floats(0.1, 2))
def test_mix_is_linear_in_residuals(first_weights, second_weights, first_coefficient, second_coefficient):
    mixture = StyleProfile.mix(
        [(make_profile(first_weights), first_coefficient), (make_profile(second_weights), second_coefficient)]
    )
    expected = make_profile(first_weights).residual(DICTIONARY, first_coefficient) + make_profile(
        second_weights
    ).residual(DICTIONARY, second_coefficient)
    np.testing.assert_allclose(mixture.residual(DICTIONARY), expected, atol=1e-3)


def test_mix_keeps_names_and_drops_reference_statistics():
    item = ConceptWeight(concept=1, weight=4, name="impasto", presence=0.9, survival=1)
    style = StyleProfile(name="A", dictionary=DICTIONARY.id, concepts=(item,))
    mixture = StyleProfile.mix([(style, 0.5), (make_profile({1: 2, 2: 2}, "B"), -0.5)])
    assert mixture.concepts == (ConceptWeight(concept=1, weight=1, name="impasto"), ConceptWeight(concept=2, weight=-1))
    assert mixture.origin == "0.5 × A + -0.5 × B."


def test_residual_and_mix_with_other_dictionary_raise():
    foreign_profile = make_profile({1: 1}).model_copy(update={"dictionary": "0123"})
    with pytest.raises(UserError, match=f"concepts of dictionary 0123, not {DICTIONARY.id}"):
        foreign_profile.residual(DICTIONARY)
    with pytest.raises(UserError, match="concepts of dictionary 0123"):
        StyleProfile.mix([(make_profile({1: 1}), 1), (foreign_profile, 1)])


@pytest.mark.parametrize(
    ("weights", "alpha", "message"),
    [({1: 0}, 1, "no concept with a weight"), ({6: 1}, 1, "no concept 6"), ({1: 1}, np.nan, "alpha of nan")],
)
def test_residual_with_invalid_weights_or_alpha_raises(weights, alpha, message):
    with pytest.raises(UserError, match=message):
        make_profile(weights).residual(DICTIONARY, alpha)


def test_filter_categories_selects_concepts_and_raises_when_empty():
    items = tuple(
        ConceptWeight(concept=concept, weight=1, category=category)
        for concept, category in enumerate(["colour", "subject", None])
    )
    style = StyleProfile(dictionary="d", concepts=items)
    assert list(style.filter_categories(only=["colour", "light"]).weights) == [0]
    assert list(style.filter_categories(without=["subject"]).weights) == [0, 2]
    with pytest.raises(UserError, match=r"has 1 colour, 1 subject, 1 unlabelled.*louvre label"):
        style.filter_categories(only=["light"])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.text(), st.text(), st.floats(-1e6, 1e6, allow_subnormal=False))
def test_toml_round_trip_with_any_names_preserves_profile(title, label, weight):
    item = ConceptWeight(concept=3, weight=weight, name=label, weak=True)
    text = StyleProfile(name=title, dictionary="d", concepts=(item,)).to_toml()
    parsed_profile = StyleProfile.from_toml(text.encode())
    assert (parsed_profile.name, parsed_profile.concepts[0].name, parsed_profile.concepts[0].weak) == (
        title,
        label,
        True,
    )
    assert parsed_profile.weights == {3: pytest.approx(weight, rel=1e-5)}
    assert text.count("\n") == make_profile({3: 1}).to_toml().count("\n")


def test_from_toml_with_bom_and_crlf_succeeds():
    text = '\ufeffdictionary = "d"\r\n\r\n[[concepts]]\r\nconcept = 2\r\nweight = 3\r\n'
    assert StyleProfile.from_toml(text.encode()).weights == {2: 3}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("{concept = 1, wieght = 2}", "at concepts, entry 1, wieght: there is no such key"),
        ("{concept = 1, weight = 2}, {concept = 2}", "entry 2, weight: this key is missing"),
        ("{concept = 1, weight = 2}, {concept = 1, weight = 3}", "concept 1 is listed twice"),
        ("{concept = 1, weight = nan}", "weight: this should be"),
        ("{concept = 1, weight = '1,5'}", "weight: this should be a valid number"),
        ("{concept = -1, weight = 1}", "concept: this should be greater than or equal to 0"),
        ("{concept = 1, weight = 1,5}", "is not valid TOML.*line 2"),
    ],
)
def test_load_with_invalid_entry_raises_with_location(tmp_path, entries, message):
    (tmp_path / "mine.toml").write_text(f'dictionary = "d"\nconcepts = [{entries}]')
    with pytest.raises(UserError, match=f"mine.toml .*{message}"):
        StyleProfile.load(tmp_path / "mine.toml")


def test_profile_modules_do_not_import_torch():
    code = "import sys, steering.profiles, interp.styles.resolution; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
