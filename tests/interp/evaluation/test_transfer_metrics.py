import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torchmetrics.functional.image import lpips
from torchmetrics.image import LearnedPerceptualImagePatchSimilarity
from torchvision import transforms
from torchvision.models import vgg

from sae.errors import UserError
from steering import transfer_metrics
from steering.paper_results import VGG16, VGG19
from steering.transfer_metrics import ClipScores, Lpips, VggLosses

IMAGES = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (5, 8, 3), dtype=np.uint8)).resize((80, 50))
    for seed in range(4)
]
RESIZE_TO_TENSOR = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])


def build_vgg_features(configuration, state):
    layers = vgg.make_layers(vgg.cfgs[configuration]).requires_grad_(False)
    layers.load_state_dict({key.removeprefix("features."): value for key, value in state.items()})
    return layers


def test_vgg_losses_match_definition(vgg19_file):
    layers = build_vgg_features("E", torch.load(vgg19_file))
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    def compute_activations(image, index):
        return layers[: index + 1](normalise(RESIZE_TO_TENSOR(image)))

    def compute_gram_matrix(feature_maps):
        return torch.einsum("cyx,dyx->cd", feature_maps, feature_maps) / feature_maps.numel()

    image, content, *works = IMAGES
    style_loss = np.mean(
        [
            (
                compute_gram_matrix(compute_activations(image, layer_index))
                - compute_gram_matrix(compute_activations(work, layer_index))
            )
            .square()
            .mean()
            for work in works
            for layer_index in (1, 6, 11, 20, 29)
        ]
    )
    content_loss = (compute_activations(image, 20) - compute_activations(content, 20)).square().mean().item()
    vgg_losses = VggLosses(vgg19_file)
    assert vgg_losses.compute_losses(
        image, vgg_losses.compute_style(works), vgg_losses.compute_content(content)
    ) == pytest.approx((style_loss, content_loss), rel=1e-4)
    assert vgg_losses.compute_losses(image, vgg_losses.compute_style([image]), vgg_losses.compute_content(image)) == (
        0,
        0,
    )


def test_style_layers_are_first_relu_of_each_block():
    with torch.device("meta"):
        layers = vgg.make_layers(vgg.cfgs["E"])
    pool_indices = [index for index, layer in enumerate(layers) if isinstance(layer, torch.nn.MaxPool2d)]
    assert tuple(index + 2 for index in [-1, *pool_indices[:4]]) == transfer_metrics.STYLE_LAYERS


@pytest.mark.parametrize(("model", "configuration"), [(VGG19, "E"), (VGG16, "D")])
def test_hub_checkpoints_use_torchvision_tensor_names(model, configuration):
    with torch.device("meta"):
        timm_model, torchvision_layers = (
            timm.create_model(model.removeprefix("timm/")),
            vgg.make_layers(vgg.cfgs[configuration]),
        )
    assert timm_model.pretrained_cfg["hf_hub_id"] == model
    assert {key: value.shape for key, value in timm_model.features.state_dict().items()} == {
        key: value.shape for key, value in torchvision_layers.state_dict().items()
    }


def test_lpips_equals_torchmetrics_with_vgg16(vgg16_file, monkeypatch):
    distance = Lpips(vgg16_file).compute_distance(*IMAGES[:2])
    monkeypatch.setattr(
        lpips, "_get_tv_model_features", lambda *options: build_vgg_features("D", load_file(vgg16_file))
    )
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # torchmetrics' own file has the pre-1.6 format.
    metric = LearnedPerceptualImagePatchSimilarity("vgg", normalize=True)
    first_pixels, second_pixels = (RESIZE_TO_TENSOR(image)[None] for image in IMAGES[:2])
    assert distance == pytest.approx(metric(first_pixels, second_pixels).item(), rel=1e-5)
    # Pixels left in [0, 1] would pass its range check, and give another number.
    assert distance != pytest.approx(metric.net(first_pixels, second_pixels).item(), rel=0.01)


def test_clip_scores_are_cosines_with_texts_truncated_to_77_tokens(full_clip_directory):
    model = transformers.CLIPModel.from_pretrained(full_clip_directory)
    processor = transformers.CLIPProcessor.from_pretrained(full_clip_directory)
    image = model.get_image_features(**processor(images=IMAGES[0], return_tensors="pt")).pooler_output
    texts = ["a cat.", "z", "b " * 75]
    expected = [
        torch.cosine_similarity(
            image, model.get_text_features(**processor(text=text, return_tensors="pt")).pooler_output
        ).item()
        for text in texts
    ]
    assert min(expected) < 0
    assert ClipScores(full_clip_directory).compute_cosines(IMAGES[0], [*texts[:2], "b " * 300]) == pytest.approx(
        expected, abs=1e-5
    )


def test_clip_scores_load_openai_format_checkpoint(full_clip_directory, tmp_path):
    directory = shutil.copytree(full_clip_directory, tmp_path / "clip")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    assert ClipScores(directory).compute_cosines(IMAGES[0], ["a"]) == pytest.approx(
        ClipScores(full_clip_directory).compute_cosines(IMAGES[0], ["a"]), abs=1e-5
    )


def test_vgg_metrics_with_swapped_weights_raise(vgg19_file, vgg16_file):
    with pytest.raises(UserError, match=r"has no features.16.weight of shape .* Give --vgg19"):
        VggLosses(vgg16_file)
    with pytest.raises(UserError, match=r"has no features.17.weight of shape .* Give --vgg16"):
        Lpips(vgg19_file)


def test_vgg_losses_with_pickled_module_raises(tmp_path):
    torch.save(torch.nn.ReLU(), tmp_path / "whole.pth")
    with pytest.raises(UserError, match="not a plain state dict"):
        VggLosses(tmp_path / "whole.pth")


def test_clip_scores_without_text_tower_raises(full_clip_directory, tmp_path):
    directory = shutil.copytree(full_clip_directory, tmp_path / "clip")
    vision_weights = {
        key: value for key, value in load_file(full_clip_directory / "model.safetensors").items() if "text" not in key
    }
    save_file(vision_weights, directory / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks text_model.* Give --clip"):
        ClipScores(directory)
    (directory / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="no tokenizer"):
        ClipScores(directory)
