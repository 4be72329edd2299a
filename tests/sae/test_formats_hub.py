"""Hugging Face ids, with the real client against a hub on loopback."""

from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
from huggingface_hub import constants

from sae.dictionary import Dictionary
from sae.errors import ModelUnavailableError, UserError
from sae.formats.reading import read_foreign
from sae.formats.saelens import write_saelens
from sae.hub import download_model, get_download_size
from sae.space import Space
from tests.support.mock_hub import COMMIT, serve_hub

SPACE = Space("tiny", 4)
SHAPES = [(8, 4), (8,), (8, 4), (4,), (8,)]
DICTIONARY = Dictionary(SPACE, *(np.random.default_rng(0).random(shape, np.float32) for shape in SHAPES))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_saelens(DICTIONARY, tmp_path / "export")
    files = {path.name: path.read_bytes() for path in (tmp_path / "export").iterdir()}
    files |= {"model.py": b"print()", "trainer_state.pt": b"large"}
    files = {f"{layer}/{name}": content for layer in ("layer_1", "layer_10") for name, content in files.items()}
    yield from serve_hub(files, tmp_path, monkeypatch)


def test_read_foreign_from_hub_downloads_only_weights_and_config(hub):
    assert read_foreign("owner/name", SPACE, subfolder="layer_1").dictionary.id == DICTIONARY.id
    assert hub.downloads == ["layer_1/cfg.json", "layer_1/sae_weights.safetensors"]


def test_read_foreign_with_several_dictionaries_raises_before_download(hub):
    with pytest.raises(UserError, match=r"2 weights files \(layer_1/sae_weights.safetensors, layer_10/"):
        read_foreign("owner/name", SPACE)
    assert hub.downloads == []


def test_read_foreign_offline_uses_cache(hub, monkeypatch):
    read_foreign("owner/name", SPACE, subfolder="layer_1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_foreign("owner/name", SPACE, subfolder="layer_1").dictionary.id == DICTIONARY.id


def test_read_foreign_with_unknown_repository_raises_with_hint(hub):
    with pytest.raises(
        ModelUnavailableError, match=r"not a path here and could not be downloaded .*404.*give the directory"
    ):
        read_foreign("owner/other", SPACE)


@pytest.mark.parametrize("location", ["runs/ae.pt", "./runs/first", "first"])
def test_read_foreign_with_missing_path_does_not_treat_it_as_hub_id(hub, location):
    with pytest.raises(UserError, match="does not exist"):
        read_foreign(location, SPACE)


@pytest.mark.parametrize(
    "send_request",
    [
        lambda: download_model("owner/name", error_hint=""),
        lambda: download_model("owner/name", revision=COMMIT, error_hint=""),
        lambda: get_download_size("owner/name", error_hint=""),
        lambda: read_foreign("owner/name", SPACE),
    ],
    ids=["model", "pinned model", "size", "dictionary"],
)
def test_hub_request_without_response_times_out(hub, monkeypatch, send_request):
    hub.silent = True
    monkeypatch.setattr("sae.hub._MIN_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    with pytest.raises(ModelUnavailableError, match=r"owner/name.*(timed out|cannot be accessed)") as exception_info:
        send_request()
    causes = [exception_info.value.__cause__, exception_info.value.__cause__.__cause__]
    assert any(isinstance(cause, httpx2.ReadTimeout) for cause in causes)
