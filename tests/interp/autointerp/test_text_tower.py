"""Text towers compared with each library's reference text embedding, on tiny random models."""

import json
import string

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from interp import Workspace
from interp.autointerp.labeller import Evidence
from interp.autointerp.lexicon import TERMS
from interp.autointerp.text_tower import TextLabeller
from sae.errors import ModelUnavailableError, UserError
from sae.space import EncoderSpec
from sae.text_towers import TextTower, has_text_tower

LAYER_SIZES = {"hidden_size": 32, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_CONFIG = LAYER_SIZES | {"image_size": 28, "patch_size": 7}
TEXT_CONFIG = LAYER_SIZES | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
TEXTS = ["mist", "warm light on a wall", "very long " * 100]


def make_tokenizer():
    words = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words += ["<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])


def assert_tower_matches_reference(spec, embed_reference):
    expected = torch.nn.functional.normalize(torch.cat([embed_reference(text) for text in TEXTS])).detach()
    assert has_text_tower(spec)
    np.testing.assert_allclose(TextTower(spec, "cpu").embed_texts(TEXTS), expected, atol=1e-5)


def tokenize_text(text):
    return make_tokenizer()(text, return_tensors="pt", truncation=True, max_length=77)


@pytest.fixture
def tiny_clip(tmp_path):
    torch.manual_seed(0)
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=TEXT_CONFIG, vision_config=VISION_CONFIG, projection_dim=12)
    )
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    for component in (model.eval(), processor, make_tokenizer()):
        component.save_pretrained(tmp_path / "clip")
    return tmp_path / "clip", model


def test_transformers_tower_matches_reference(tiny_clip):
    directory, model = tiny_clip
    assert_tower_matches_reference(
        EncoderSpec(str(directory)), lambda text: model.get_text_features(**tokenize_text(text)).pooler_output
    )


def test_siglip_tower_lowercases_and_pads_text(tmp_path):
    torch.manual_seed(0)
    config = transformers.SiglipConfig(
        text_config=TEXT_CONFIG | {"max_position_embeddings": 64}, vision_config=VISION_CONFIG
    )
    model = transformers.SiglipModel(config).eval()
    # Like SigLIP 2's, this tokenizer distinguishes letter case.
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", "mist", "Mist", "warm", "very", "long"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    cased_tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>"
    )
    for component in (model, cased_tokenizer):
        component.save_pretrained(tmp_path)

    def embed_text(text):
        encoding = cased_tokenizer(text, return_tensors="pt", padding="max_length", truncation=True, max_length=64)
        return model.get_text_features(encoding.input_ids).pooler_output

    spec = EncoderSpec(str(tmp_path))
    assert_tower_matches_reference(spec, embed_text)
    np.testing.assert_allclose(*TextTower(spec, "cpu").embed_texts(["Mist", "mist"]), atol=1e-6)


def test_open_clip_tower_matches_reference(tmp_path):
    import open_clip

    config = {
        "embed_dim": 12,
        "vision_cfg": {"image_size": 28, "layers": 1, "width": 32, "head_width": 16, "patch_size": 7},
        "text_cfg": {"context_length": 16, "width": 16, "heads": 2, "layers": 1},
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    model = open_clip.create_model(f"local-dir:{tmp_path}").eval()
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    spec = EncoderSpec(str(tmp_path), "open_clip")
    assert_tower_matches_reference(spec, lambda text: model.encode_text(open_clip.tokenize(text, 16)))


def test_kandinsky_prior_tower_loads_from_sibling_directory(tmp_path):
    vision_model = transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(**VISION_CONFIG, projection_dim=12)
    )
    text_model = transformers.CLIPTextModelWithProjection(
        transformers.CLIPTextConfig(**TEXT_CONFIG, projection_dim=12)
    ).eval()
    for name, component in {
        "image_encoder": vision_model,
        "text_encoder": text_model,
        "tokenizer": make_tokenizer(),
    }.items():
        component.save_pretrained(tmp_path / name)
    spec = EncoderSpec(str(tmp_path), subfolder="image_encoder")
    assert not has_text_tower(spec)
    (tmp_path / "prior").mkdir()
    assert_tower_matches_reference(spec, lambda text: text_model(**tokenize_text(text)).text_embeds)


def test_text_tower_incompatible_with_image_encoder_raises(tiny_clip):
    directory = str(tiny_clip[0])
    with pytest.raises(UserError, match="no text tower at its middle layers"):
        TextTower(EncoderSpec(directory, layers=(1,)))
    with pytest.raises(UserError, match="other weights than those that embedded the images"):
        TextTower(EncoderSpec(directory), weights="0" * 64)
    (tiny_clip[0] / "tokenizer.json").unlink()
    with pytest.raises(ModelUnavailableError, match="has no tokenizer"):
        TextTower(EncoderSpec(directory))


def test_label_clip_without_text_tower_exits_2(workspace_copy, louvre):
    exit_code, _, stderr = louvre("label", "-w", workspace_copy.path, "--provider", "clip")
    assert exit_code == 2 and "has no text tower" in stderr and "--preset clip" in stderr
    assert not workspace_copy.has_text_tower()


def test_text_labeller_selects_nearest_unrejected_term():
    class MockTower:
        """Embeds each term as its own basis vector plus a constant offset."""

        def embed_texts(self, texts):
            return np.repeat(np.eye(len(TERMS)), len(texts) // len(TERMS), 0) + 1

    directions = np.zeros((2, len(TERMS)))
    directions[0, [5, 9]] = 0.8, 0.6
    labeller = TextLabeller("clip:any", directions, MockTower())
    labels = labeller.label([Evidence(0, []), Evidence(0, [], rejected=(TERMS[5].name,)), Evidence(1, [])])
    assert [label.name for label in labels] == [TERMS[5].name, TERMS[9].name, "unclear"]


def test_clip_workspace_labels_and_searches_with_text_tower(tiny_clip, sample_directory, tmp_path):
    workspace = Workspace(tmp_path / "workspace", encoder={"model": str(tiny_clip[0])})
    workspace.add(sample_directory)
    workspace.train(steps=50, concepts=16, k=4)
    assert workspace.has_text_tower() and workspace.label(4, provider="clip").details["labelled"] == 4
    assert set(workspace.read().concepts.label_source.dropna()) == {f"clip:{tiny_clip[0]}"}
    query, baseline = workspace.embed_text(["an image of mist", "an image of something"])
    matches = workspace.search_concepts("mist", 3)
    cosines = workspace.dictionary().decoder[matches.concept] @ (query - baseline) / np.linalg.norm(query - baseline)
    np.testing.assert_allclose(matches.similarity, cosines, atol=1e-5)
    assert len(matches) == 3 and matches.similarity.is_monotonic_decreasing
