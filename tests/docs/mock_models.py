"""Mocks that run the manual's examples offline: tiny models under the hub's names, and shortened optimisations."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import timm
import torch
import transformers
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

from interp.settings import PRESETS
from steering.inversion import decoder as inversion
from steering.inversion import scene_optimization as painting
from steering.paper_results import KANDINSKY, KANDINSKY_ENCODER, KANDINSKY_NORM, KANDINSKY_REVISION
from tests.conftest import CountingLabeller
from tests.interp.autointerp.test_taxonomy import make_responder
from tests.interp.autointerp.test_taxonomy_local import MockInstructModel, embed_bag_of_words
from tests.support import tiny_pipelines
from tests.support.mock_llm_server import make_label_reply

EMBEDDING_DIM, CONCEPT_COUNT = 32, 48
"""The width of every mock encoder, and the size of every dictionary unless an example overrides it."""
GENERATOR_MODEL_IDS = [
    "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "stabilityai/sdxl-turbo",
    "black-forest-labs/FLUX.1-schnell",
]


def fill_hub_cache(cache_directory):
    """Write a tiny model to `cache_directory` for each hub id that an example names, and return it."""

    def create_snapshot(name, commit="0" * 40):
        root = cache_directory / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text(commit)
        (root / "snapshots" / commit).mkdir(parents=True)
        return root / "snapshots" / commit

    torch.manual_seed(0)
    model_sizes = {"hidden_size": EMBEDDING_DIM, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}
    processor_options = {"size": {"shortest_edge": 28}, "crop_size": 28}

    snapshot_directory = create_snapshot(PRESETS["local"].encoder.model)
    transformers.Dinov2Model(
        transformers.Dinov2Config(num_hidden_layers=2, initializer_range=0.1, **model_sizes)
    ).save_pretrained(snapshot_directory)
    transformers.BitImageProcessor(**processor_options).save_pretrained(snapshot_directory)

    snapshot_directory = create_snapshot(KANDINSKY_ENCODER, PRESETS["paper"].encoder.revision)
    config = transformers.CLIPVisionConfig(
        num_hidden_layers=1, intermediate_size=EMBEDDING_DIM, projection_dim=EMBEDDING_DIM, **model_sizes
    )
    clip = transformers.CLIPVisionModelWithProjection(config)
    clip.visual_projection.weight.data *= KANDINSKY_NORM / EMBEDDING_DIM**0.5
    clip.save_pretrained(snapshot_directory / "image_encoder")
    transformers.CLIPImageProcessor(**processor_options).save_pretrained(snapshot_directory / "image_processor")
    # The monitor's CLIP score uses this text tower.
    text_pipeline = tiny_pipelines.build_stable_diffusion()
    text_config = text_pipeline.text_encoder.config
    text_config.projection_dim = EMBEDDING_DIM
    transformers.CLIPTextModelWithProjection(text_config).save_pretrained(snapshot_directory / "text_encoder")
    text_pipeline.tokenizer.save_pretrained(snapshot_directory / "tokenizer")

    resnet = timm.create_model("test_resnet")
    resnet.pretrained_cfg["input_size"] = (3, 32, 32)
    save_for_hf(resnet, create_snapshot("timm/resnet18.a1_in1k"), safe_serialization=True)

    rows = create_unit_rows()
    weights = {"encoder.weight": rows, "decoder.weight": rows.T, "enc_bias": torch.zeros(CONCEPT_COUNT)}
    torch.save(
        weights | {"dec_bias": torch.zeros(EMBEDDING_DIM)},
        create_snapshot("gytdau/clip-sae-128") / "sparse_autoencoder_128.pth",
    )
    save_sparsify(create_snapshot("owner/name") / "layers.6")

    # `doctor` checks that the labeller's files exist. They are never read, since the labeller is mocked.
    (create_snapshot(PRESETS["local"].label.model) / "model.safetensors").touch()
    tiny_pipelines.build_kandinsky().save_pretrained(create_snapshot(KANDINSKY, KANDINSKY_REVISION))
    for seed, name in enumerate(GENERATOR_MODEL_IDS):
        tiny_pipelines.build_stable_diffusion(seed).save_pretrained(create_snapshot(name))
    for snapshot_path in cache_directory.glob("*/snapshots/*"):
        _write_tree_listing(snapshot_path)
    return cache_directory


def _write_tree_listing(snapshot_path):
    """Cache a listing of the files in `snapshot_path`. Without one, `doctor` treats a model as incomplete."""
    files = {
        path.relative_to(snapshot_path).as_posix(): {"size": path.stat().st_size, "blob_id": "0" * 40}
        for path in snapshot_path.rglob("*")
        if path.is_file()
    }
    listing_path = snapshot_path.parents[1] / "trees" / f"{snapshot_path.name}.json"
    listing_path.parent.mkdir()
    listing_path.write_text(json.dumps({"format_version": 1, "files": files}))


def create_unit_rows():
    return torch.nn.functional.normalize(
        torch.randn(CONCEPT_COUNT, EMBEDDING_DIM, generator=torch.Generator().manual_seed(0))
    )


def save_sparsify(path):
    path.mkdir()
    weights = {
        "encoder.weight": create_unit_rows(),
        "encoder.bias": torch.zeros(CONCEPT_COUNT),
        "W_dec": create_unit_rows(),
    }
    save_file(weights | {"b_dec": torch.zeros(EMBEDDING_DIM)}, path / "sae.safetensors")
    (path / "cfg.json").write_text('{"k": 4, "activation": "topk"}')


def patch_models(monkeypatch, cache_directory):
    """Use the hub cache in `cache_directory`, shrink the presets, and replace the slow models with mocks."""
    recipe_overrides = {
        "concepts": CONCEPT_COUNT,
        "k": 24,
        "steps": 30,
        "warmup": 5,
        "learning_rate": 0.003,
        "init": "data",
    }
    for name, preset in list(PRESETS.items()):
        encoder = replace(preset.encoder, layers=preset.encoder.layers[:1])
        changes = {"encoder": encoder, "train": replace(preset.train, **recipe_overrides)}
        monkeypatch.setitem(PRESETS, name, preset.model_copy(update=changes))
    for module in (painting, inversion):
        monkeypatch.setattr(module, "get_render_size", lambda encoder: 56)
    feature_extractor = SimpleNamespace(
        extract_features=lambda images: np.array([np.asarray(image).mean((0, 1)) for image in images]),
        embed_texts=lambda texts: np.ones((len(texts), 3)),
    )
    for target, value in {
        "huggingface_hub.constants.HF_HUB_CACHE": str(cache_directory),
        "huggingface_hub.constants.HF_HUB_OFFLINE": True,
        "interp.autointerp.local_vlm.LocalLabeller": lambda model, *_: CountingLabeller(f"local:{model}"),
        "interp.autointerp.vlm_features.VlmFeatureExtractor": lambda *_: feature_extractor,
        "interp.autointerp.taxonomy.models.SentenceEncoder": lambda *_: embed_bag_of_words,
        "interp.autointerp.taxonomy.models.InstructModel": lambda *_: MockInstructModel(),
        "interp.exemplars.image_lookup.ImageLookup.is_same_image": lambda *_: False,
        "steering.inversion.scene_optimization._Stage": partial(_create_one_step_stage, painting._Stage),
        "steering.inversion.photo_optimization._STEPS": 2,
        "steering.kandinsky.SIZE": 64,
        "steering.kandinsky.STEPS": 1,
        "steering.kandinsky.PROTOTYPE_STEPS": 1,
        "vl_convert.vegalite_to_svg": lambda *_, **__: "<svg></svg>",
        "vl_convert.svg_to_png": lambda *_, **__: b"",
    }.items():
        monkeypatch.setattr(target, value)


def _create_one_step_stage(stage, steps, *args, **kwargs):
    return stage(1, *args, **kwargs)


_WORKER_SOURCE = """
import json, sys
from interp.exemplars.faiss_worker import _TASKS, Store
for request in map(json.loads, sys.stdin):
    print(json.dumps(_TASKS[request["task"]](Store(request["root"]), **request["arguments"])), flush=True)
"""


@contextmanager
def reuse_faiss_worker(monkeypatch):
    """Send all FAISS requests to one subprocess. Starting one per request would take a third of the test time."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _WORKER_SOURCE], **pipes) as worker:

        def send_request(command, input, **_):
            print(input, file=worker.stdin, flush=True)
            return subprocess.CompletedProcess(command, 0, worker.stdout.readline())

        monkeypatch.setattr("interp.exemplars.faiss_client.subprocess", SimpleNamespace(run=send_request))
        yield


def restrict_network(monkeypatch, server):
    """Point the Gemini client at the mock `server`, and fail on a look-up of any other address."""
    server.answer = _build_mock_reply
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
    original_getaddrinfo = socket.getaddrinfo

    def resolve_server_only(host, port, *args, **kwargs):
        assert (host, port) == server.server_address, f"This example tried to reach {host}."
        return original_getaddrinfo(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_server_only)


def _build_mock_reply(call):
    if call.concept is not None:
        return make_label_reply(call)
    if call.image:
        image_count = int(re.search(r"grid of (\d+)", call.prompt)[1])
        return {"ratings": [{"image": index + 1, "fit": index % 10} for index in range(image_count)]}
    return make_responder()(call)
