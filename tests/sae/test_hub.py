"""Model downloads and the weights' identity, with the real client against a hub on loopback."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save_file

from sae.encoders import PretrainedEncoder
from sae.hub import download_model, find_cached_model, get_download_size, hash_all_weights, select_weight_files
from sae.space import EncoderSpec
from sae.text_towers import has_text_tower
from tests.support.mock_hub import COMMIT, serve_hub

MODEL = "owner/name"
WEIGHT_FILES = {"transformers": "model.safetensors", "open_clip": "open_clip_model.safetensors"}
LIBRARIES = pytest.mark.parametrize("library", list(WEIGHT_FILES))


@pytest.fixture(scope="module")
def repository(tmp_path_factory, tiny_encoder):
    """A model directory that, like LAION's, has a weight file for each of two libraries."""
    import open_clip

    directory = shutil.copytree(tiny_encoder, tmp_path_factory.mktemp("hub") / "repository")
    config = {
        "embed_dim": 12,
        "vision_cfg": {"image_size": 28, "layers": 1, "width": 32, "head_width": 16, "patch_size": 7},
        "text_cfg": {"context_length": 8, "vocab_size": 16, "width": 16, "heads": 2, "layers": 1},
    }
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), directory / WEIGHT_FILES["open_clip"])
    return directory


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    yield from serve_hub({path.name: path.read_bytes() for path in repository.iterdir()}, tmp_path, monkeypatch)


def load_space(model, library):
    return PretrainedEncoder(EncoderSpec(str(model), library), "cpu").space


@LIBRARIES
def test_download_model_fetches_one_weight_file_of_estimated_size(hub, library):
    estimated_size = get_download_size(MODEL, library=library, error_hint="")
    download_model(MODEL, library=library, error_hint="")
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == [WEIGHT_FILES[library]]
    assert estimated_size == sum(len(hub.files[name]) for name in hub.downloads)


@LIBRARIES
@pytest.mark.parametrize("cached_file", WEIGHT_FILES.values())
def test_encoder_with_partial_cache_completes_it_and_has_same_space(hub, repository, library, cached_file):
    hf_hub_download(MODEL, cached_file)
    assert find_cached_model(MODEL, library=library) is None
    assert load_space(MODEL, library).id == load_space(repository, library).id


def test_download_model_with_complete_cache_sends_no_request(hub):
    directory = download_model(MODEL, error_hint="")
    hub.silent = True
    assert find_cached_model(MODEL) == download_model(MODEL, error_hint="") == directory
    assert find_cached_model(MODEL, library="open_clip") is None


def test_encoder_offline_uses_cache_of_other_library(hub, repository, monkeypatch):
    for loader in (transformers.AutoModel, transformers.AutoImageProcessor):
        loader.from_pretrained(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_space(MODEL, "transformers").id == load_space(repository, "transformers").id


def test_unlisted_cache_with_unreachable_hub_costs_one_request(hub, monkeypatch):
    hub.files["config.json"] = b'{"model_type": "clip"}'
    for name in ("config.json", "model.safetensors"):
        snapshot_directory = Path(hf_hub_download(MODEL, name)).parent
    requests = []

    def refuse_connection(transport, request):
        requests.append(request)
        raise httpx2.ConnectError("refused")

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", refuse_connection)
    assert has_text_tower(EncoderSpec(MODEL, revision=COMMIT))
    assert download_model(MODEL, revision=COMMIT, error_hint="") == snapshot_directory and len(requests) == 1


def test_hash_all_weights_covers_every_variant(tmp_path):
    for name in ("diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.safetensors"):
        (tmp_path / name).write_text(name)
    digests = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in sorted(tmp_path.iterdir()))
    assert hash_all_weights(tmp_path) == hashlib.sha256(digests).hexdigest()


@LIBRARIES
@pytest.mark.parametrize("is_local", [False, True])
def test_stored_space_that_hashed_both_weight_files_keeps_its_id(hub, repository, library, is_local):
    digests = b"".join(hashlib.sha256(hub.files[name]).digest() for name in sorted(WEIGHT_FILES.values()))
    current_space = load_space(repository if is_local else MODEL, library)
    stored_space = replace(
        current_space, weights=hashlib.sha256(digests).hexdigest(), resize="short side, bicubic, centre crop"
    )
    assert PretrainedEncoder(stored_space.encoder(), "cpu").space.id == stored_space.id != current_space.id
    assert PretrainedEncoder(replace(current_space, weights="0" * 64).encoder(), "cpu").space == current_space


def test_download_model_with_very_large_timeout_does_not_overflow(hub, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 1_500_000_000)
    timeouts, send_request = [], httpx2.HTTPTransport.handle_request

    def record_timeouts(transport, request):
        timeouts.extend(request.extensions["timeout"].values())
        return send_request(transport, request)

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", record_timeouts)
    assert (
        get_download_size(MODEL, error_hint="") > 0 and (download_model(MODEL, error_hint="") / "config.json").exists()
    )
    assert max(timeouts) * 1000 < 2**31  # `epoll` takes milliseconds as a C int.


@pytest.mark.parametrize(
    ("stems", "library", "expected"),
    [
        (["model", "model.fp16"], "", ["model"]),
        (["model"], "open_clip", ["model"]),
        (["consolidated", "model-2-of-2", "model-1-of-2"], "", ["model-1-of-2", "model-2-of-2"]),
        (["unet/diffusion_pytorch_model.fp16", "unet/diffusion_pytorch_model"], "", ["unet/diffusion_pytorch_model"]),
        (["custom"], "timm", ["custom"]),
    ],
)
def test_select_weight_files_picks_one_copy(stems, library, expected):
    selected_files = select_weight_files([f"{stem}.safetensors" for stem in stems], library)
    assert selected_files == [f"{stem}.safetensors" for stem in expected]
