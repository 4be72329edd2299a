"""Each library's adapter against that library's own inference, on tiny random models."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from sae.encoders import PretrainedEncoder, embed_images, to_pixels
from sae.errors import ModelUnavailableError, UserError
from sae.imaging.resizing import resize_for_encoder
from sae.ops.cpu_kernels import use_fast_kernels
from sae.space import FIRST_RESIZE, EncoderSpec, Space

VISION_CONFIG = {"hidden_size": 32, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_CONFIG |= {"image_size": 28, "patch_size": 7}


@pytest.fixture
def image():
    torch.manual_seed(0)
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (28, 28, 3), dtype=np.uint8))


def load_encoder(directory, library="transformers", **spec):
    return PretrainedEncoder(EncoderSpec(str(directory), library, precision="float32", **spec), "cpu")


def assert_embedding_equals(encoder, image, expected):
    np.testing.assert_allclose(embed_images(encoder, [image]), expected.detach(), atol=1e-4)


def test_encoder_with_layers_returns_normed_mean_patch_tokens(tiny_encoder, image):
    model = transformers.AutoModel.from_pretrained(tiny_encoder)
    pixels = transformers.AutoImageProcessor.from_pretrained(tiny_encoder)(image, return_tensors="pt")
    hidden_states = model(**pixels, output_hidden_states=True).hidden_states
    means = [model.layernorm(state)[:, 1:].mean(1) for state in hidden_states]
    assert_embedding_equals(load_encoder(tiny_encoder, layers=(1,)), image, means[1])
    assert_embedding_equals(load_encoder(tiny_encoder, layers=(1, 2)), image, torch.cat(means[1:], dim=1))
    with pytest.raises(UserError, match=r"no patch tokens at layers \[3\]"):
        load_encoder(tiny_encoder, layers=(3,))


def test_encoder_with_kandinsky_layout_returns_raw_projected_embedding(tmp_path, image):
    config = transformers.CLIPVisionConfig(**VISION_CONFIG, projection_dim=12, hidden_act="gelu")
    model = transformers.CLIPVisionModelWithProjection(config).half().eval()
    model.save_pretrained(tmp_path / "image_encoder")
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    processor.save_pretrained(tmp_path / "image_processor")
    expected = model.float()(**processor(image, return_tensors="pt")).image_embeds
    assert_embedding_equals(load_encoder(tmp_path, subfolder="image_encoder"), image, expected)


def test_encoder_with_full_clip_model_uses_image_tower(tmp_path, image):
    text_config = {key: VISION_CONFIG[key] for key in list(VISION_CONFIG)[:4]}
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text_config, vision_config=VISION_CONFIG, projection_dim=12)
    )
    model.eval().save_pretrained(tmp_path)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    processor.save_pretrained(tmp_path)
    pixels = processor(image, return_tensors="pt")
    assert_embedding_equals(load_encoder(tmp_path), image, model.get_image_features(**pixels).pooler_output)
    assert load_encoder(tmp_path, layers=(1, 2)).space.dim == 64


def test_encoder_with_classifier_checkpoint_returns_class_token(tmp_path, image):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG)).eval()
    model.save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size={"height": 28, "width": 28})
    processor.save_pretrained(tmp_path)
    assert_embedding_equals(
        load_encoder(tmp_path), image, model.vit(**processor(image, return_tensors="pt")).last_hidden_state[:, 0]
    )


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_encoder_without_centre_crop_stretches_image(tmp_path, image, resample):
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION_CONFIG)).eval()
    processor = transformers.SiglipImageProcessorPil(size={"height": 28, "width": 28}, resample=resample)
    for component in (model, processor):
        component.save_pretrained(tmp_path)
    wide_image, encoder = image.resize((75, 40)), load_encoder(tmp_path)
    assert_embedding_equals(encoder, wide_image, model(**processor(wide_image, return_tensors="pt")).pooler_output)
    cropping_space = replace(encoder.space, resize="short side, bicubic, centre crop")
    assert PretrainedEncoder(cropping_space.encoder(), "cpu").space == cropping_space


def test_encoder_with_naflex_model_raises(tmp_path):
    transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**VISION_CONFIG)).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="fixed-resolution"):
        load_encoder(tmp_path)


def test_encoder_with_timm_model_matches_timm(tmp_path, image):
    import timm

    model = timm.create_model("test_vit", num_classes=0).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0}
    pixels = timm.data.create_transform(**config)(image)[None]
    assert_embedding_equals(load_encoder(tmp_path, "timm"), image, model(pixels))
    assert_embedding_equals(
        load_encoder(tmp_path, "timm", layers=(6,)), image, model.forward_features(pixels)[:, 1:].mean(1)
    )


@pytest.mark.parametrize("preprocessing", [{}, {"resize_mode": "squash"}])
def test_encoder_with_open_clip_model_matches_open_clip(tmp_path, image, preprocessing):
    import open_clip

    config = {
        "embed_dim": 12,
        "vision_cfg": {"image_size": 28, "layers": 2, "width": 32, "head_width": 16, "patch_size": 7},
        "text_cfg": {"context_length": 8, "vocab_size": 16, "width": 16, "heads": 2, "layers": 1},
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))
    with pytest.raises(ModelUnavailableError, match="no weights"):
        load_encoder(tmp_path, "open_clip")
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    image = image.resize((35, 28))  # The crop's offset of 3.5 is rounded, not truncated.
    assert_embedding_equals(
        load_encoder(tmp_path, "open_clip"), image, model.eval().encode_image(transform(image)[None])
    )
    assert load_encoder(tmp_path, "open_clip", layers=(1, 2)).space.dim == 64


def test_encoder_with_changed_weights_changes_space_and_with_missing_weights_raises(tiny_encoder, tmp_path):
    directory = shutil.copytree(tiny_encoder, tmp_path / "copy")
    original_id = load_encoder(tiny_encoder).space.id
    assert load_encoder(directory).space.id == original_id
    weights = load_file(tiny_encoder / "model.safetensors")
    save_file(weights | {"layernorm.bias": weights["layernorm.bias"] + 1}, directory / "model.safetensors")
    assert load_encoder(directory).space.id != original_id
    del weights["layernorm.bias"]
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(ModelUnavailableError, match=r"lacks layernorm\.bias"):
        load_encoder(directory)


def test_encoder_with_unavailable_model_raises_with_hint(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelUnavailableError, match=r"Could not download nobody/nothing .* local directory"):
        load_encoder("nobody/nothing")


@pytest.mark.parametrize("size", [(37, 28), (28, 41), (101, 75), (64, 83)])
def test_resize_for_encoder_with_any_shape_matches_processor(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    expected = processor(image, do_rescale=False, do_normalize=False).pixel_values[0].transpose(1, 2, 0)
    assert np.abs(np.asarray(resize_for_encoder(image, Space("any", 1, size=28)), int) - expected).max() <= 1


def test_encoder_with_first_resize_rule_preserves_rule(tiny_encoder, image):
    current_encoder, legacy_encoder = load_encoder(tiny_encoder), load_encoder(tiny_encoder, resize=FIRST_RESIZE)
    assert (
        PretrainedEncoder(legacy_encoder.space.encoder(), "cpu").space.id
        == legacy_encoder.space.id
        != current_encoder.space.id
    )
    assert str(legacy_encoder.space).endswith("earlier resize rule)")
    wide_image = image.resize((37, 28))
    fractional_crop = ImageOps.fit(wide_image, (28, 28), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(
        embed_images(legacy_encoder, [wide_image]), embed_images(current_encoder, [fractional_crop])
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_embed_images_with_fast_kernels_matches_differentiable_path(tiny_encoder, image, precision):
    encoder = PretrainedEncoder(EncoderSpec(str(tiny_encoder), layers=(1, 2), precision=precision), "cpu")
    fast_embedding = embed_images(encoder, [image])
    pixels = to_pixels(encoder, [image]).requires_grad_()
    reference_embedding = encoder.embed_pixels(pixels)
    np.testing.assert_allclose(
        fast_embedding, reference_embedding.detach(), atol=1e-5 if precision == "float32" else 0.03
    )
    assert torch.autograd.grad(reference_embedding[0, 0], pixels)[0].abs().sum() > 0


@pytest.mark.parametrize("options", [{}, {"scale": 0.5}, {"is_causal": True}, {"attn_mask": torch.eye(9).bool()}])
def test_fast_attention_with_scale_or_mask_matches_reference(options):
    tensors = torch.randn(3, 2, 2, 9, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors.float(), **options)
    with use_fast_kernels(torch.device("cpu")):
        actual = torch.nn.functional.scaled_dot_product_attention(*tensors, **options)
    torch.testing.assert_close(actual.float(), expected, atol=0.04, rtol=0)


def test_encoder_with_custom_code_raises_without_prompting(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "n")
    with pytest.raises(ModelUnavailableError, match="could not load"):
        load_encoder(tmp_path)
    assert not prompts
