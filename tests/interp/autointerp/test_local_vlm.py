import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from interp.autointerp.labeller import Evidence
from interp.autointerp.lexicon import TERMS
from interp.autointerp.local_vlm import LocalLabeller
from interp.autointerp.pixel_statistics import compute_pixel_scores, measure_image
from interp.autointerp.vlm_features import ANSWER_PREFIXES, DESCRIPTION_PROMPT, VlmFeatureExtractor
from interp.corpus.sample import load_photograph
from interp.workspace.feature_cache import FeatureCache
from interp.workspace.labels import UNCLEAR
from interp.workspace.store import Store
from sae.errors import ModelUnavailableError, UserError
from sae.hub import download_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def make_noise_images(count, seed=0):
    rng = np.random.default_rng(seed)
    return [Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((80, 60)) for _ in range(count)]


def make_solid_image(colour):
    return Image.new("RGB", (80, 60), colour)


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(download_model(MODEL, error_hint=""))


@pytest.fixture(scope="module")
def tiny_vlm_directory(processor, tmp_path_factory):
    """SmolVLM's architecture and processor, with small random weights."""
    directory = tmp_path_factory.mktemp("vlm")
    layer_sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config={**layer_sizes, "image_size": 512, "patch_size": 64},
        text_config={
            **layer_sizes,
            "model_type": "llama",
            "vocab_size": len(processor.tokenizer),
            "initializer_range": 0.2,
        },
        image_token_id=processor.image_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
        scale_factor=1,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def labeller(tiny_vlm_directory):
    return LocalLabeller(str(tiny_vlm_directory), make_noise_images(32), "cpu")


def test_extractor_with_packed_prefixes_matches_separate_passes(tiny_vlm_directory, processor, monkeypatch):
    monkeypatch.setattr("interp.autointerp.vlm_features.get_fast_dtype", lambda device: torch.float32)
    image = make_noise_images(1)[0].resize((256, 256))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_vlm_directory).requires_grad_(False)
    processor_options = {"do_resize": False, "do_image_splitting": False, "return_tensors": "pt"}
    pixels = processor.image_processor(image, max_image_size={"longest_edge": 256}, **processor_options).pixel_values

    def upsample_patches(connector, patches):
        return patches[0].view(4, 4, -1).repeat_interleave(2, 0).repeat_interleave(2, 1).view(1, 64, -1)

    model.model.connector.register_forward_pre_hook(upsample_patches)
    rows = []
    for prefix in ANSWER_PREFIXES:
        text = f"<|im_start|>User:<image>{DESCRIPTION_PROMPT}<end_of_utterance>\nAssistant: {prefix}"
        tokens = processor(text=text, images=[image.resize((512, 512))], **processor_options).input_ids
        logits = model(input_ids=tokens, pixel_values=pixels).logits[0]
        rows.append(logits[-1])
    expected = torch.stack([*rows, logits[tokens[0] == processor.image_token_id].mean(0)]).mean(0)
    expected = (expected - expected.mean())[processor.tokenizer.encode(" cat red", add_special_tokens=False)]

    extractor = VlmFeatureExtractor(str(tiny_vlm_directory), "cpu")
    [vector] = extractor.extract_features([image])
    np.testing.assert_allclose(extractor.embed_cues([["cat"], ["red"]]) @ vector, expected, atol=1e-4)
    np.testing.assert_allclose(extractor.embed_texts(["Red-Cat!"]) @ vector, expected.mean(), atol=1e-4)


def test_embed_texts_with_unusual_text_is_finite(tiny_vlm_directory):
    assert np.isfinite(
        VlmFeatureExtractor(str(tiny_vlm_directory), "cpu").embed_texts(["?!", "霧", "<image>", "Sfumato " * 500])
    ).all()


def test_feature_cache_is_reused_only_for_same_weights(tiny_vlm_directory, tmp_path, monkeypatch):
    images, cache = make_noise_images(2), FeatureCache(Store(tmp_path))
    first_vectors = VlmFeatureExtractor(str(tiny_vlm_directory), "cpu", cache).extract_features(images)
    other_model = shutil.copytree(tiny_vlm_directory, tmp_path / "other")
    weights = {name: tensor * 2 for name, tensor in load_file(tiny_vlm_directory / "model.safetensors").items()}
    save_file(weights, other_model / "model.safetensors")
    assert not np.allclose(VlmFeatureExtractor(str(other_model), "cpu", cache).extract_features(images), first_vectors)
    monkeypatch.setattr(
        VlmFeatureExtractor, "_encode_image", lambda *_: pytest.fail("A cached image was encoded again.")
    )
    np.testing.assert_array_equal(
        VlmFeatureExtractor(str(tiny_vlm_directory), "cpu", cache).extract_features(images[::-1]), first_vectors[::-1]
    )


def test_extract_features_in_parallel_matches_sequential(tiny_vlm_directory):
    images = [*make_noise_images(4), *make_noise_images(1)]
    sequential_vectors = np.concatenate(
        [VlmFeatureExtractor(str(tiny_vlm_directory), "cpu").extract_features([image]) for image in images]
    )
    thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        np.testing.assert_allclose(
            VlmFeatureExtractor(str(tiny_vlm_directory), "cpu").extract_features(images), sequential_vectors, atol=1e-5
        )
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)


def test_lexicon_cues_are_single_tokens(processor):
    cues = {cue for term in TERMS for cue in term.cues}
    assert [cue for cue in cues if len(processor.tokenizer.tokenize(f" {cue}")) > 1] == []


def test_label_is_independent_of_other_concepts_and_order(labeller):
    evidence = [Evidence(concept, make_noise_images(count, seed=count)) for concept, count in enumerate((12, 3, 5))]
    labels = labeller.label(evidence)
    assert [label.concept for label in labels] == [0, 1, 2]
    assert labeller.label(evidence[::-1]) == labels[::-1]
    assert labeller.label(evidence[1:2]) == labels[1:2]


def test_label_with_exemplars_like_background_is_unclear(labeller):
    (label,) = labeller.label([Evidence(0, make_noise_images(12, seed=1))])
    assert (label.name, label.category, label.aesthetic) == (UNCLEAR, None, False)
    assert label.runners_up
    assert label.confidence < 0.5


def test_label_without_exemplars_is_unclear(labeller):
    assert labeller.label([Evidence(0, [])])[0].name == UNCLEAR


def test_label_with_constant_background_has_valid_confidence(tiny_vlm_directory):
    (label,) = LocalLabeller(str(tiny_vlm_directory), [make_solid_image("grey")] * 8, "cpu").label(
        [Evidence(0, make_noise_images(8))]
    )
    assert 0 <= label.confidence <= 1


@pytest.mark.parametrize(
    ("colour", "term"),
    [("red", "red tones"), ("navy", "deep blue"), ("saddlebrown", "brown tones"), ("white", "white background")],
)
def test_measure_image_with_solid_colour_matches_its_term(colour, term):
    assert measure_image(make_solid_image(colour))[term] == 1
    assert measure_image(make_solid_image("green"))[term] == 0


def test_pixel_score_is_high_only_if_most_images_share_colour():
    assert compute_pixel_scores([make_solid_image("red")] * 12, make_noise_images(32))["red tones"] > 1.5
    assert (
        compute_pixel_scores([make_solid_image("red")] * 2 + make_noise_images(10, seed=1), make_noise_images(32))[
            "red tones"
        ]
        < 0.55
    )


@pytest.fixture
def mock_labeller_and_factory(monkeypatch):
    """A labeller whose mock model reads term logits from image metadata, and a function that makes such images."""
    rng, names = np.random.default_rng(0), [term.name for term in TERMS]

    class MockExtractor:
        def __init__(self, *_):
            self.embed_texts = self.embed_cues = lambda _: np.eye(len(names))

        def extract_features(self, images):
            return np.reshape([image.info["terms"] for image in images], (-1, len(names)))

    def make_images(count, *terms):
        images = [make_solid_image("grey") for _ in range(count)]
        for image in images:
            image.info["terms"] = rng.normal(size=len(names)) + 6 * np.isin(names, terms)
        return images

    monkeypatch.setattr("interp.autointerp.local_vlm.VlmFeatureExtractor", MockExtractor)
    return LocalLabeller("any", make_images(32)), make_images


def test_label_selects_term_absent_from_inactive_images(mock_labeller_and_factory):
    labeller, make_images = mock_labeller_and_factory
    evidence = [
        Evidence(0, make_images(12, "mist", "rust"), inactive=make_images(32, common_term))
        for common_term in ("mist", "rust")
    ]
    assert [label.name for label in labeller.label(evidence)] == ["rust", "mist"]


def test_label_with_tied_terms_uses_weaker_images(mock_labeller_and_factory):
    labeller, make_images = mock_labeller_and_factory
    evidence = [
        Evidence(0, make_images(12, "mist", "rust"), weaker=make_images(32, weaker_term))
        for weaker_term in ("mist", "rust")
    ]
    assert [label.name for label in labeller.label(evidence)] == ["mist", "rust"]


def test_label_skips_rejected_name(mock_labeller_and_factory):
    labeller, make_images = mock_labeller_and_factory
    [label] = labeller.label([Evidence(0, make_images(12, "mist", "rust"), rejected=("mist",))])
    assert label.name == "rust" and "mist" not in label.runners_up


def test_labeller_with_small_background_raises():
    with pytest.raises(UserError, match="at least 8 other images and got 3"):
        LocalLabeller(MODEL, make_noise_images(3))


def test_labeller_with_unsupported_model_type_raises(tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelUnavailableError, match=r"is a vit model.*Choose a SmolVLM model"):
        LocalLabeller(str(tmp_path), make_noise_images(8))


@pytest.mark.parametrize("config", [{}, {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}])
def test_labeller_with_unloadable_model_raises_without_remote_code_prompt(tmp_path, monkeypatch, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    with pytest.raises(ModelUnavailableError, match=r"\A.*cannot be loaded.*Choose a SmolVLM model"):
        LocalLabeller(str(tmp_path), make_noise_images(8))
    assert not questions


def test_labeller_with_missing_weights_raises(tiny_vlm_directory, tmp_path):
    transformers.AutoConfig.from_pretrained(tiny_vlm_directory).save_pretrained(tmp_path)
    weights = load_file(tiny_vlm_directory / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ModelUnavailableError, match=r"lacks lm_head\.weight"):
        LocalLabeller(str(tmp_path), make_noise_images(8))


def test_labeller_with_real_model_identifies_subject():
    def make_crops(name, count):
        image = load_photograph(name)
        return [image.crop((6 * index, 4 * index, image.width - 6 * index, image.height)) for index in range(count)]

    background_names = ("astronaut", "coffee", "ihc", "camera", "coins", "hubble_deep_field")
    background = [crop for name in background_names for crop in make_crops(name, 2)]
    background += [
        source_crop.crop((170, 70, 280, 180)) for source_crop in make_crops("astronaut", 2)
    ]  # Not only cats have eyes.
    labeller = LocalLabeller(MODEL, background, "cpu")
    [cats] = labeller.label([Evidence(0, make_crops("chelsea", 8))])
    assert (cats.name, cats.category, cats.subcategory, cats.aesthetic) == ("cats", "subject", "animals", False)
