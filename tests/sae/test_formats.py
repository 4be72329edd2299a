"""Files in each library's layout, against that library's formula. benchmarks/interop.py runs the real ones."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sae.dictionary import Dictionary
from sae.errors import UserError
from sae.formats.reading import read_foreign
from sae.formats.saelens import write_saelens
from sae.space import Space

DIM, CONCEPTS, K = 6, 20, 3
SPACE = Space("tiny", DIM, layers=(1, 2))
_random = torch.Generator().manual_seed(0)
EMBEDDINGS, ENCODER, DECODER = (torch.randn(rows, DIM, generator=_random) for rows in (50, CONCEPTS, CONCEPTS))
BIAS, CENTRE = torch.randn(CONCEPTS, generator=_random), torch.randn(DIM, generator=_random)
MIXING = torch.randn(DIM, DIM, generator=_random) + 3 * torch.eye(DIM)
THRESHOLDS = torch.linspace(0.1, 2, CONCEPTS)
LENGTHS = DECODER.norm(dim=1)
UNIT_DECODER = DECODER / LENGTHS[:, None]
UNCENTRED_SCORES = EMBEDDINGS @ ENCODER.T + BIAS
CENTRED_SCORES = (EMBEDDINGS - CENTRE) @ ENCODER.T + BIAS

SAELENS_TENSORS = {"W_enc": ENCODER.T, "b_enc": BIAS, "W_dec": DECODER, "b_dec": CENTRE}
LINEAR = {"encoder.weight": ENCODER, "encoder.bias": BIAS}
SPARSIFY = LINEAR | {"W_dec": DECODER, "b_dec": CENTRE}
DICTIONARY_LEARNING_TENSORS = LINEAR | {"decoder.weight": DECODER.T}
TOP_K_TENSORS = {"k": torch.tensor(K, dtype=torch.int), "threshold": torch.tensor(1.5)}
BATCH_TOP_K_TENSORS = DICTIONARY_LEARNING_TENSORS | TOP_K_TENSORS | {"b_dec": CENTRE}
LAYER = {"dictionary._weights": 1.02 * UNIT_DECODER, "dictionary.multiplier": torch.tensor(2.0).log()}
FINAL_BLOCK = {"encoder.final_block.0.weight": ENCODER, "encoder.final_block.0.bias": BIAS}
OVERCOMPLETE = LAYER | FINAL_BLOCK
ARCHETYPAL = FINAL_BLOCK | {
    "dictionary.C": EMBEDDINGS,
    "dictionary.Relax": UNIT_DECODER,
    "dictionary.multiplier": torch.tensor(0.0),
}
FEATURELAB = {"encoder.weight": ENCODER, "enc_bias": BIAS, "decoder.weight": DECODER.T, "dec_bias": CENTRE}


def apply_threshold(preactivations, threshold=0):
    return preactivations.relu() * (preactivations > threshold)


def apply_top_k(preactivations):
    return apply_threshold(preactivations) * (preactivations >= preactivations.topk(K).values[:, -1:])


def make_saelens_files(architecture="standard", tensors=None, **config):
    return {
        "sae_weights.safetensors": SAELENS_TENSORS | (tensors or {}),
        "cfg.json": {"architecture": architecture} | config,
    }


def make_dictionary_learning_files(dict_class, tensors, name="ae.pt"):
    return {f"trainer_0/{name}": tensors, "trainer_0/config.json": {"trainer": {"dict_class": dict_class}}}


def make_sparsify_files(**config):
    return {"layers.3/sae.safetensors": SPARSIFY, "layers.3/cfg.json": {"k": K, "activation": "topk"} | config}


@pytest.fixture
def checkpoint_reader(tmp_path):
    def write_and_read(files, space=SPACE, **options):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            elif path.suffix == ".json":
                path.write_text(json.dumps(content))
            elif path.suffix == ".safetensors":
                save_file({key: value.contiguous() for key, value in content.items()}, path)
            else:
                torch.save(content, path)
        return read_foreign(str(tmp_path), space, **options)

    return write_and_read


def assert_codes_and_reconstructions(dictionary, codes, reconstructions):
    assert 0 < codes.count_nonzero() < codes.numel()
    np.testing.assert_allclose(dictionary.encode(EMBEDDINGS.numpy(), "cpu").toarray(), codes, atol=1e-4)
    unit_dictionary = dictionary.with_unit_rows()
    np.testing.assert_allclose(
        unit_dictionary.decode(unit_dictionary.encode(EMBEDDINGS.numpy(), "cpu")), reconstructions, atol=1e-3
    )


LAYOUTS = {
    "SAELens standard": (make_saelens_files(), apply_threshold(CENTRED_SCORES)),
    "SAELens uncentred": (make_saelens_files(apply_b_dec_to_input=False), apply_threshold(UNCENTRED_SCORES)),
    "SAELens topk": (make_saelens_files("topk", k=K), apply_top_k(CENTRED_SCORES)),
    "SAELens old topk": (
        make_saelens_files(activation_fn_str="topk", activation_fn_kwargs={"k": K}),
        apply_top_k(CENTRED_SCORES),
    ),
    "SAELens old scale": (
        make_saelens_files(tensors={"scaling_factor": torch.ones(CONCEPTS)}),
        apply_threshold(CENTRED_SCORES),
    ),
    "SAELens jumprelu": (
        make_saelens_files("jumprelu", {"threshold": THRESHOLDS - 1}),
        apply_threshold(CENTRED_SCORES, THRESHOLDS - 1),
    ),
    "SAELens log threshold": (
        make_saelens_files("jumprelu", {"log_threshold": THRESHOLDS.log()}),
        apply_threshold(CENTRED_SCORES, THRESHOLDS),
    ),
    "sparsify topk": (make_sparsify_files(), apply_top_k(CENTRED_SCORES)),
    "dictionary_learning standard": (
        make_dictionary_learning_files("AutoEncoder", DICTIONARY_LEARNING_TENSORS | {"bias": CENTRE}),
        apply_threshold(CENTRED_SCORES),
    ),
    "dictionary_learning new": (
        make_dictionary_learning_files("AutoEncoderNew", DICTIONARY_LEARNING_TENSORS | {"decoder.bias": CENTRE}),
        apply_threshold(UNCENTRED_SCORES),
    ),
    "dictionary_learning topk": (
        make_dictionary_learning_files("AutoEncoderTopK", BATCH_TOP_K_TENSORS),
        apply_top_k(CENTRED_SCORES),
    ),
    "dictionary_learning checkpoint": (
        make_dictionary_learning_files("AutoEncoderTopK", BATCH_TOP_K_TENSORS, "checkpoints/ae_9.pt"),
        apply_top_k(CENTRED_SCORES),
    ),
    "dictionary_learning batchtopk": (
        make_dictionary_learning_files("BatchTopKSAE", BATCH_TOP_K_TENSORS),
        apply_threshold(CENTRED_SCORES, 1.5),
    ),
    "dictionary_learning alone": ({"ae.pt": BATCH_TOP_K_TENSORS}, apply_threshold(CENTRED_SCORES, 1.5)),
    "dictionary_learning jumprelu": (
        make_dictionary_learning_files("JumpReluAutoEncoder", SAELENS_TENSORS | {"threshold": THRESHOLDS}),
        apply_threshold(UNCENTRED_SCORES, THRESHOLDS),
    ),
    "dictionary_learning matryoshka": (
        {"ae.pt": SAELENS_TENSORS | TOP_K_TENSORS | {"group_sizes": torch.tensor([5, 15])}},
        apply_threshold(CENTRED_SCORES, 1.5),
    ),
    "FeatureLab plain": ({"sparse_autoencoder_128.pth": FEATURELAB}, apply_threshold(UNCENTRED_SCORES)),
    "FeatureLab split biases": (
        {"a.pth": FEATURELAB | {"encoder.bias": BIAS, "dec_bias": CENTRE / 2, "decoder.bias": CENTRE / 2}},
        apply_threshold(UNCENTRED_SCORES + BIAS),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_read_foreign_with_each_layout_matches_library_formula(checkpoint_reader, name):
    files, codes = LAYOUTS[name]
    imported_dictionary = checkpoint_reader(files)
    assert (imported_dictionary.format, imported_dictionary.threshold_lost) == (name.split()[0], False)
    assert_codes_and_reconstructions(imported_dictionary.dictionary, codes, codes @ DECODER + CENTRE)


@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
def test_read_saelens_checkpoint_applies_both_scalings_before_selection(checkpoint_reader, architecture):
    tensors = {"topk_threshold": torch.tensor(4.0, dtype=torch.double)} if architecture == "batchtopk" else {}
    config = {"k": K, "rescale_acts_by_decoder_norm": True, "normalize_activations": "expected_average_only_in"}
    sidecars = {"activation_scaler.json": {"scaling_factor": 3}, "trainer_state.pt": {}, "sparsity.safetensors": {}}
    imported_dictionary = checkpoint_reader(make_saelens_files(architecture, tensors, **config) | sidecars)
    preactivations = ((3 * EMBEDDINGS - CENTRE) @ ENCODER.T + BIAS) * LENGTHS
    codes = apply_threshold(preactivations, 4) if tensors else apply_top_k(preactivations)
    assert_codes_and_reconstructions(imported_dictionary.dictionary, codes, (codes @ UNIT_DECODER + CENTRE) / 3)
    assert imported_dictionary.k == K


def test_read_saelens_with_whitening_folds_it(checkpoint_reader):
    mean = EMBEDDINGS.mean(0)
    whitening = {
        "activation_whitening.safetensors": {"mean": mean, "matrix": MIXING, "inverse_matrix": MIXING.inverse()}
    }
    imported_dictionary = checkpoint_reader(
        make_saelens_files(normalize_activations="covariance_whitening") | whitening
    )
    codes = apply_threshold(((EMBEDDINGS - mean) @ MIXING - CENTRE) @ ENCODER.T + BIAS)
    assert_codes_and_reconstructions(
        imported_dictionary.dictionary, codes, (codes @ DECODER + CENTRE) @ MIXING.inverse() + mean
    )


def test_read_dictionary_learning_backup_folds_norm_factor(checkpoint_reader):
    backup = {
        "step": 9,
        "ae": BATCH_TOP_K_TENSORS,
        "optimizer": {},
        "config": {"dict_class": "BatchTopKSAE"},
        "norm_factor": 4.0,
    }
    codes = apply_threshold((EMBEDDINGS / 4 - CENTRE) @ ENCODER.T + BIAS, 1.5)
    assert_codes_and_reconstructions(
        checkpoint_reader({"ae.pt": backup}).dictionary, 4 * codes, 4 * (codes @ DECODER + CENTRE)
    )


@pytest.mark.parametrize(
    ("state", "options", "codes"),
    [
        (OVERCOMPLETE, {"threshold": 1.5}, apply_threshold(UNCENTRED_SCORES, 1.5)),
        (OVERCOMPLETE, {"threshold": 0}, apply_threshold(UNCENTRED_SCORES)),
        (OVERCOMPLETE, {"k": K, "per_row": True}, apply_top_k(UNCENTRED_SCORES)),
        (OVERCOMPLETE | {"thresholds": THRESHOLDS.log()}, {}, apply_threshold(UNCENTRED_SCORES, THRESHOLDS)),
        (
            {"state_dict": {f"module.{k}": v for k, v in OVERCOMPLETE.items()}},
            {"threshold": 0},
            apply_threshold(UNCENTRED_SCORES),
        ),
        (LAYER | LINEAR, {"threshold": 0}, apply_threshold(UNCENTRED_SCORES)),
        (
            LAYER | {"encoder.tied_to._weights": UNIT_DECODER},
            {"threshold": 0},
            apply_threshold(2 * EMBEDDINGS @ UNIT_DECODER.T),
        ),
    ],
)
def test_read_overcomplete_with_explicit_rule_matches_formula(checkpoint_reader, state, options, codes):
    imported_dictionary = checkpoint_reader({"any name.pt": state}, **options)
    assert (imported_dictionary.format, imported_dictionary.threshold_lost) == ("overcomplete", False)
    assert_codes_and_reconstructions(imported_dictionary.dictionary, codes, 2 * codes @ UNIT_DECODER)


def test_read_overcomplete_with_archetypes_mixes_points(checkpoint_reader):
    mixture = (ENCODER @ EMBEDDINGS.T).softmax(1)
    imported_dictionary = checkpoint_reader({"a.pt": ARCHETYPAL | {"dictionary.W": mixture}}, threshold=0)
    assert_codes_and_reconstructions(
        imported_dictionary.dictionary,
        apply_threshold(UNCENTRED_SCORES),
        apply_threshold(UNCENTRED_SCORES) @ (mixture @ EMBEDDINGS + UNIT_DECODER),
    )


@pytest.mark.parametrize(
    ("files", "requested_k", "k"),
    [
        ({"a.pt": OVERCOMPLETE}, None, None),
        ({"a.pt": OVERCOMPLETE}, 5, 5),
        (
            make_dictionary_learning_files("BatchTopKSAE", BATCH_TOP_K_TENSORS | {"threshold": torch.tensor(-1.0)}),
            None,
            K,
        ),
        (make_dictionary_learning_files("BatchTopKSAE", BATCH_TOP_K_TENSORS | {"threshold": torch.tensor(-1.0)}), 5, 5),
        (make_saelens_files("batchtopk", {"topk_threshold": torch.tensor(0.0)}, k=K), None, K),
    ],
)
def test_read_foreign_without_threshold_sets_zero_and_flag(checkpoint_reader, files, requested_k, k):
    imported_dictionary = checkpoint_reader(files, k=requested_k)
    assert (imported_dictionary.threshold_lost, imported_dictionary.k) == (True, k)
    assert not imported_dictionary.dictionary.threshold.any()


@pytest.mark.parametrize(
    ("files", "options", "note"),
    [
        ({"a.pt": OVERCOMPLETE | {"dictionary._weights": DECODER}}, {}, 'default normalization, "l2"'),
        ({"ae.pt": BATCH_TOP_K_TENSORS}, {}, "If it is TopK, put its config.json beside it"),
        ({"a.pth": FEATURELAB}, {}, "never ran on FeatureLab's real weights"),
        (make_sparsify_files(), {"k": 5}, "k = 5 changes nothing"),
    ],
)
def test_read_foreign_with_assumptions_returns_notes(checkpoint_reader, files, options, note):
    assert note in " ".join(checkpoint_reader(files, **options).notes)


def test_read_foreign_with_bfloat16_converts_to_float32(checkpoint_reader):
    dictionary = checkpoint_reader({"a.pt": {name: value.bfloat16() for name, value in FEATURELAB.items()}}).dictionary
    np.testing.assert_array_equal(dictionary.encoder, ENCODER.bfloat16().float().numpy(), strict=True)


INVALID_FILES = [
    (make_saelens_files("transcoder"), "the transcoder architecture"),
    (make_saelens_files("gated"), "the gated architecture"),
    (make_saelens_files(normalize_activations="layer_norm"), "layer_norm on its inputs"),
    (make_saelens_files(normalize_activations="constant_norm_rescale"), "constant_norm_rescale on its inputs"),
    (make_saelens_files(normalize_activations=True), "activation_scaler.json is not beside it"),
    (
        make_saelens_files(normalize_activations=True) | {"activation_scaler.json": {"scaling_factor": 0}},
        "scaling_factor as 0",
    ),
    (make_saelens_files(activation_fn_str="tanh-relu"), "the tanh-relu activation"),
    (
        make_saelens_files(activation_fn="topk", activation_fn_kwargs={"k": K, "signed": True}),
        "the signed topk activation",
    ),
    (make_saelens_files(tensors={"scaling_factor": THRESHOLDS}), "a fine-tuning scale"),
    (make_saelens_files(tensors={"W_skip": MIXING}), r"a plain SAELens dictionary lacks \(W_skip\)"),
    (make_saelens_files(tensors={"b_enc": BIAS / 0}), "b_enc in .* contains NaN or infinity"),
    (make_saelens_files(tensors={"b_enc": BIAS[:1]}), r"b_enc in .* not a tensor of shape \(20\)"),
    (make_saelens_files(tensors={"W_dec": DECODER[:, :4]}), r"W_dec in .* not a tensor of shape \(20, 6\)"),
    (make_saelens_files("jumprelu", {"log_threshold": THRESHOLDS + 100}), "overflow float32"),
    (make_saelens_files("jumprelu"), "lacks the tensor threshold"),
    (make_saelens_files("topk"), "give k as None"),
    (make_saelens_files("topk", k=21), "k is 21, .* from 1 to 20"),
    (make_saelens_files(metadata="text"), "metadata is not a mapping"),
    (make_saelens_files() | {"cfg.json": b"{"}, "cannot be read as JSON"),
    ({"sae_weights.safetensors": SAELENS_TENSORS}, "no cfg.json beside it"),
    ({"sae.safetensors": SPARSIFY}, "no cfg.json beside it"),
    (make_sparsify_files(transcode=True), "transcoder"),
    (make_sparsify_files(skip_connection=True), "a skip connection"),
    (make_sparsify_files(activation="groupmax"), "the groupmax activation"),
    (
        make_dictionary_learning_files("GatedAutoEncoder", DICTIONARY_LEARNING_TENSORS | {"gate_bias": BIAS}),
        "a gated encoder",
    ),
    ({"a.pt": OVERCOMPLETE | {"encoder.mlp_blocks.0.0.weight": MIXING}}, "an MLP encoder"),
    ({"a.pt": OVERCOMPLETE | {"encoder.final_block.1.weight": BIAS}}, "a normalisation layer"),
    ({"a.pt": LAYER}, "no linear encoder"),
    ({"a.pt": ARCHETYPAL | {"dictionary.W": ENCODER @ EMBEDDINGS.T}}, r"Call .eval\(\) before saving"),
    ({"a.pt": torch.nn.Linear(2, 2)}, "not a plain state dict.*state_dict"),
    ({"a.pt": ENCODER}, "not a plain state dict"),
    ({"a.pt": {"conv.weight": MIXING}}, r"no format that louvre knows \(it contains conv.weight\)"),
    ({"a.pt": b""}, "is corrupt"),
    ({"a.pt": b"<html>Sign in</html>"}, "is corrupt"),
    ({"a.safetensors": b"cut short"}, "is corrupt"),
    ({"a.pt": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
    ({"notes.txt": b""}, "contains no weights file"),
    (
        make_saelens_files() | {"a.pt": BATCH_TOP_K_TENSORS},
        r"2 weights files \(a.pt, sae_weights.safetensors\).*--subfolder",
    ),
]


@pytest.mark.parametrize(("files", "message"), INVALID_FILES, ids=[message for _, message in INVALID_FILES])
def test_read_foreign_with_unsupported_files_raises_one_line_error(checkpoint_reader, files, message):
    with pytest.raises(UserError, match=message) as exception_info:
        checkpoint_reader(files)
    assert "\n" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (make_saelens_files(), {"space": Space("wide", 8)}, r"embeddings of 6 dimensions, but the space is wide \(8"),
        (make_sparsify_files(), {"space": Space("wide", 20)}, "embeddings of 6 dimensions"),
        (make_saelens_files(), {"threshold": 1}, "states which concepts stay"),
        ({"a.pt": OVERCOMPLETE}, {"per_row": True}, "Give --k too"),
        ({"a.pt": OVERCOMPLETE}, {"k": 0}, "k is 0"),
        ({"a.pt": OVERCOMPLETE}, {"threshold": -1}, "0 or more"),
        ({"a.pt": OVERCOMPLETE}, {"threshold": 1, "k": K}, "either --threshold or --k"),
    ],
)
def test_read_foreign_with_invalid_arguments_raises(checkpoint_reader, files, options, message):
    with pytest.raises(UserError, match=message):
        checkpoint_reader(files, **options)


def test_read_foreign_with_pickled_code_does_not_run_it(checkpoint_reader, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(UserError, match="can run code"):
        checkpoint_reader({"ae.pt": BATCH_TOP_K_TENSORS | {"extra": Marker()}})
    assert not (tmp_path / "ran").exists()


def test_read_foreign_without_subfolder_prefers_final_save(checkpoint_reader):
    files = {
        "ae.pt": BATCH_TOP_K_TENSORS,
        "checkpoints/ae_1.pt": BATCH_TOP_K_TENSORS | {"threshold": torch.tensor(0.5)},
    }
    assert checkpoint_reader(files).dictionary.threshold[0] == 1.5
    assert checkpoint_reader(files, subfolder="checkpoints/ae_1.pt").dictionary.threshold[0] == 0.5


def make_dictionary(threshold=THRESHOLDS, top_k=0):
    arrays = (tensor.numpy() for tensor in (ENCODER, BIAS, DECODER, CENTRE, threshold))
    return Dictionary(SPACE, *arrays, top_k=top_k).with_unit_rows()


@pytest.mark.parametrize(
    "dictionary", [make_dictionary(), make_dictionary(0 * THRESHOLDS, K)], ids=["threshold", "top-k"]
)
def test_write_saelens_round_trip_preserves_id(tmp_path, dictionary):
    write_saelens(dictionary, tmp_path / "new" / "folder")
    assert read_foreign(str(tmp_path), SPACE).dictionary.with_unit_rows().id == dictionary.id


def test_write_saelens_records_version_and_metadata(tmp_path):
    write_saelens(make_dictionary(), tmp_path)
    metadata = json.loads((tmp_path / "cfg.json").read_text())["metadata"]
    assert (metadata["sae_lens_version"], metadata["louvre"]["space"]["layers"]) == ("6.0.0", [1, 2])


def test_read_foreign_with_export_of_other_space_raises(tmp_path):
    write_saelens(make_dictionary(), tmp_path)
    with pytest.raises(UserError, match=r"another embedding space.* in: layers\."):
        read_foreign(str(tmp_path), replace(SPACE, layers=(3,)))


def test_write_saelens_with_top_k_and_threshold_raises(tmp_path):
    with pytest.raises(UserError, match="both top-k and a threshold"):
        write_saelens(make_dictionary(top_k=K), tmp_path)


def test_with_unit_rows_with_top_k_and_equal_norms_normalises_rows():
    dictionary = replace(make_dictionary(0 * THRESHOLDS, K), decoder=5 * UNIT_DECODER.numpy())
    np.testing.assert_allclose(dictionary.with_unit_rows().decoder, UNIT_DECODER, atol=1e-6)
