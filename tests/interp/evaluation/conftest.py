"""Random weights in the real networks' file formats. No test here accesses the network."""

import socket
import string

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from torchvision.models import vgg

from steering import transfer_metrics


@pytest.fixture(autouse=True)
def small_offline_networks(monkeypatch):
    def reject_connection(*arguments, **options):
        raise AssertionError("This test tried to reach a network.")

    monkeypatch.setattr(socket, "getaddrinfo", reject_connection)
    monkeypatch.setattr(socket.socket, "connect", reject_connection)
    monkeypatch.setattr(transfer_metrics, "VGG_SIZE", 32)
    monkeypatch.setattr(transfer_metrics, "LPIPS_SIZE", 32)
    # The classifier, which no metric uses, is nine tenths of the network and takes seconds to initialise.
    monkeypatch.setattr(vgg, "VGG", lambda features, **options: torch.nn.ModuleDict({"features": features}))


def make_random_vgg_weights(configuration):
    torch.manual_seed(0)
    layers = vgg.make_layers(vgg.cfgs[configuration])
    # Scaled so that activations neither vanish nor explode.
    return {f"features.{key}": value * (6**0.5 if value.ndim > 1 else 1) for key, value in layers.state_dict().items()}


@pytest.fixture(scope="session")
def vgg19_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("vgg19") / "vgg19.pth"
    torch.save(make_random_vgg_weights("E"), path)
    return path


@pytest.fixture(scope="session")
def vgg16_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("vgg16") / "model.safetensors"
    save_file(make_random_vgg_weights("D"), path)
    return path


@pytest.fixture(scope="session")
def full_clip_directory(tmp_path_factory):
    """A CLIP model with both towers and a single-letter tokenizer."""
    directory = tmp_path_factory.mktemp("whole-clip")
    tokens = [letter + suffix for letter in string.ascii_lowercase + "." for suffix in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    tower_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    special_token_ids = {"bos_token_id": len(tokens), "eos_token_id": len(tokens) + 1, "pad_token_id": len(tokens) + 1}
    config = transformers.CLIPConfig(
        text_config=tower_config | special_token_ids | {"vocab_size": len(vocabulary)},
        vision_config=tower_config | {"image_size": 32, "patch_size": 8},
        projection_dim=8,
    )
    torch.manual_seed(0)
    transformers.CLIPModel(config).save_pretrained(directory)
    transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        transformers.CLIPTokenizer(vocab=vocabulary, merges=[]),
    ).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_judge(tmp_path_factory):
    directory = tmp_path_factory.mktemp("judge")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet")
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    save_for_hf(model, directory, safe_serialization=True)
    return directory
