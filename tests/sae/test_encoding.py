from dataclasses import replace

import numpy as np
import pytest
import torch

from sae import encoding
from sae.dictionary import Dictionary, _sparse_encoders
from sae.errors import UserError
from sae.ops import screening
from sae.space import Space

DIM, CONCEPTS = 77, 300
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.int8], autouse=True)
def screening_precision(request, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": request.param == torch.int8})
    if request.param.is_floating_point:
        monkeypatch.setattr(screening, "get_fast_dtype", lambda device: request.param)
    monkeypatch.setattr(encoding, "BATCH_SIZE", 64)
    monkeypatch.setattr(screening, "TILE_SIZE", 5000)
    monkeypatch.setattr(screening, "MAX_INT8_CANDIDATE_FRACTION", 1)


def make_problem(threshold=2.0, top_k=0, mean=0.0):
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.5, 2, CONCEPTS)
    encoder = rng.normal(size=(CONCEPTS, DIM)) * scales[:, None] / DIM**0.5
    bias = rng.normal(size=CONCEPTS) / 5 - mean * encoder.sum(1)
    arrays = encoder, bias, encoder, np.zeros(DIM), threshold * scales
    dictionary = Dictionary(Space("test", DIM), *(array.astype(np.float32) for array in arrays), top_k=top_k)
    return dictionary, (rng.normal(size=(400, DIM)) + mean).astype(np.float32)


CASES = [{}, {"threshold": 0.6}, {"threshold": 0}, {"mean": 5}, {"threshold": 0, "top_k": 9}, {"top_k": 5, "mean": 5}]


@pytest.mark.parametrize("case", [*CASES, {"threshold": 0, "top_k": 1000}, {"threshold": 99}], ids=str)
def test_encode_matches_dense_reference(case, device):
    dictionary, embeddings = make_problem(**case)
    preactivations = embeddings.astype(np.float64) @ dictionary.encoder.T + dictionary.encoder_bias
    ranks = (-preactivations).argsort(1).argsort(1)
    expected = preactivations * (preactivations > dictionary.threshold) * (ranks < (dictionary.top_k or CONCEPTS))
    codes = dictionary.encode(embeddings, device)
    assert codes.dtype == np.float32 and codes.has_canonical_format
    assert codes.nnz == np.count_nonzero(expected)
    np.testing.assert_allclose(codes.toarray(), expected, atol=3e-5)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_encode_in_any_batch_is_bitwise_identical(case, device):
    dictionary, embeddings = make_problem(**case)
    embeddings[3] *= 1000
    batch_codes = dictionary.encode(embeddings, device).toarray()
    order = np.random.default_rng(1).permutation(len(embeddings))
    assert np.array_equal(dictionary.encode(embeddings[order], device).toarray(), batch_codes[order])
    for row in range(0, 60, 3):
        assert np.array_equal(dictionary.encode(embeddings[row : row + 1], device).toarray()[0], batch_codes[row])


def test_screen_with_code_one_ulp_above_threshold_keeps_it(device):
    dictionary, embeddings = make_problem(threshold=0)
    values = dictionary.encode(embeddings[:1], device).toarray()[0]
    borderline_dictionary = replace(dictionary, threshold=np.nextafter(values, 0, dtype=np.float32))
    assert np.array_equal(borderline_dictionary.encode(embeddings[:1], device).toarray()[0], values)
    assert replace(dictionary, threshold=values).encode(embeddings[:1], device).nnz == 0


@pytest.mark.parametrize("error_in_input", [True, False])
def test_screen_with_worst_case_rounding_keeps_code(error_in_input, device):
    # Every element but the first is rounded down, by nearly half a step of int8 or of bfloat16.
    for step in (1, 0.5):
        inexact_row, exact_row = np.full((1, DIM), 100 + 0.49 * step, np.float32), np.full((1, DIM), 127, np.float32)
        inexact_row[0, 0] = 127
        embeddings, encoder = (inexact_row, exact_row) if error_in_input else (exact_row, inexact_row)
        threshold = (embeddings @ encoder.T)[0] - 2
        dictionary = Dictionary(Space("test", DIM), encoder, 0 * threshold, encoder, 0 * embeddings[0], threshold)
        assert dictionary.encode(embeddings, device).nnz == 1


def test_screen_with_outlier_dimensions_passes_few_candidates(device):
    dictionary, embeddings = make_problem()
    scale = np.where(np.arange(DIM) < 3, 200, 1).astype(np.float32)
    skewed_dictionary = replace(dictionary, encoder=dictionary.encoder / scale, decoder=dictionary.decoder * scale)
    skewed_dictionary.encode(embeddings[:0], device)
    candidates = _sparse_encoders[skewed_dictionary]._screen(torch.from_numpy(embeddings * scale).to(device))
    assert 1 <= len(candidates) / dictionary.encode(embeddings, device).nnz < 1.5


@pytest.mark.parametrize(("threshold", "expects_int8"), [(3, True), (0.6, False)])
def test_screen_with_dense_codes_switches_from_int8_to_floats(threshold, expects_int8, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    monkeypatch.setattr(screening, "MAX_INT8_CANDIDATE_FRACTION", 0.02)
    dictionary, embeddings = make_problem(threshold)
    assert (
        dictionary.encode(embeddings, "cpu").nnz
        == (dictionary.compute_preactivations(embeddings) > dictionary.threshold).sum()
    )
    assert (_sparse_encoders[dictionary]._screen.product.dtype == torch.int8) == expects_int8


@pytest.mark.parametrize(("dim", "concepts", "row_count"), [(1, 1, 1), (1, 9, 5), (9, 1, 5), (9, 5, 1), (9, 5, 5)])
def test_encode_with_degenerate_shapes_matches_reference(dim, concepts, row_count, device):
    rng = np.random.default_rng(2)
    encoder, embeddings = (rng.integers(-9, 10, (rows, dim)).astype(np.float32) for rows in (concepts, row_count))
    encoder[1:2] = encoder[:, 1:2] = embeddings[1:2] = 0
    ones = np.ones(concepts, np.float32)
    dictionary = Dictionary(Space("test", dim), encoder, ones, encoder, np.zeros(dim, np.float32), ones / 2)
    assert np.array_equal(
        dictionary.encode(embeddings, device).toarray(), dictionary.compute_preactivations(embeddings).clip(min=0)
    )


def test_encode_with_tied_concepts_keeps_at_most_top_k(device):
    dictionary, embeddings = make_problem(threshold=0, top_k=3)
    tied_dictionary = replace(
        dictionary, encoder=np.zeros_like(dictionary.encoder), encoder_bias=np.ones(CONCEPTS, np.float32)
    )
    assert tied_dictionary.encode(embeddings[:2], device).indices.tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_encode_with_read_only_memmap_matches_array(dtype, tmp_path, device):
    dictionary, embeddings = make_problem()
    np.save(tmp_path / "x.npy", embeddings.astype(dtype))
    codes = dictionary.encode(np.load(tmp_path / "x.npy", mmap_mode="r")[::-2], device)
    expected = dictionary.encode(embeddings.astype(dtype)[::-2].astype(np.float32), device)
    assert np.array_equal(codes.toarray(), expected.toarray())


def test_encode_with_no_rows_returns_empty_codes():
    dictionary, embeddings = make_problem()
    assert dictionary.encode(embeddings[:0]).shape == (0, CONCEPTS)


def test_encode_with_nan_raises_with_row_index():
    dictionary, embeddings = make_problem()
    embeddings[200, 3] = np.nan
    with pytest.raises(UserError, match="Embedding 200 contains NaN"):
        dictionary.encode(embeddings)
