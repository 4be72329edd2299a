"""Shared fixtures: sample images, a tiny random encoder, and a finished workspace made from them."""

import os
import shutil
import sys

import pytest

from interp import Workspace
from interp.autointerp.lexicon import TERMS
from interp.workspace.labels import Label
from tests.support.mock_llm_server import MOCK_API_KEY, MockLlmServer


def pytest_collection_modifyitems(items):
    """Run the slowest directories first, so that the processes finish together."""
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/integration", "tests/docs", "tests/dashboards")))


class CountingLabeller:
    """A fake labeller for tests of the labelling job. It records the evidence that it receives."""

    def __init__(self, source):
        self.source, self.received_evidence = source, []

    def label(self, evidence):
        self.received_evidence += evidence
        terms = [TERMS[item.concept * 37 % len(TERMS)] for item in evidence]
        return [
            Label(item.concept, term.name, term.category, term.subcategory, term.aesthetic, (TERMS[0].name,), 0.5)
            for item, term in zip(evidence, terms, strict=True)
        ]


def use_counting_labeller(monkeypatch):
    labellers = []

    def load_labeller(context, image_lookup):
        labellers.append(CountingLabeller(context.settings.label.source))
        return labellers[-1]

    monkeypatch.setattr("interp.autointerp.labelling._load_labeller", load_labeller)
    return labellers


@pytest.fixture(autouse=True)
def environment_without_keys(monkeypatch):
    """Remove API keys and base URLs from the environment, so that no test calls a hosted service."""
    for name in list(os.environ):
        if name.startswith(("GOOGLE_", "GEMINI_", "OPENAI_")):
            monkeypatch.delenv(name)


@pytest.fixture
def server(monkeypatch):
    """A loopback model server, with its key in the environment and short retry delays."""
    monkeypatch.setenv("GEMINI_API_KEY", MOCK_API_KEY)
    monkeypatch.setenv("OPENAI_API_KEY", MOCK_API_KEY)
    monkeypatch.setattr("interp.llm.retry_and_rate_limit.INITIAL_BACKOFF_SECONDS", 0.005)
    monkeypatch.setattr("interp.llm.batch_api.INITIAL_POLL_SECONDS", 0.01)
    with MockLlmServer() as model_server:
        yield model_server


@pytest.fixture
def labellers(monkeypatch):
    """The labellers that jobs have loaded."""
    return use_counting_labeller(monkeypatch)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A directory with a random DINOv2 of 32 dimensions for 28 px images."""
    import torch
    import transformers

    directory = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=28, patch_size=7, initializer_range=0.1
    )
    transformers.Dinov2Model(config).save_pretrained(directory)
    transformers.BitImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_settings(tiny_encoder):
    """Settings under which a whole run takes seconds."""
    encoder = {"model": str(tiny_encoder), "layers": (2,), "precision": "float32"}  # The same on every CPU.
    return {"encoder": encoder, "train": {"steps": 150, "concepts": 32, "k": 6}}


@pytest.fixture(scope="session")
def sample_directory(tmp_path_factory):
    """The synthetic sample with its catalog, 12 images a style. Do not change it."""
    from interp.corpus.sample import build_sample

    return build_sample(tmp_path_factory.mktemp("pictures"), per_style=12)


@pytest.fixture(scope="session")
def finished_workspace(tmp_path_factory, sample_directory, tiny_settings):
    """A complete workspace with 8 prototypes and labels. Read-only: use `workspace_copy` to modify it."""
    workspace = Workspace(tmp_path_factory.mktemp("finished"), **tiny_settings)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_counting_labeller(monkeypatch)
        assert {outcome.state for outcome in workspace.run(sample_directory, top=8)} == {"done"}
    return Workspace(workspace.path)


@pytest.fixture(scope="session")
def ranked_concepts(finished_workspace):
    """The finished workspace's concepts, the most important first."""
    return finished_workspace.read().concepts.sort_values("mean_activation", ascending=False).concept.tolist()


@pytest.fixture
def workspace_copy(finished_workspace, tmp_path):
    return Workspace(shutil.copytree(finished_workspace.path, tmp_path / "copied"))


@pytest.fixture
def louvre(monkeypatch, capsys):
    """A function that runs the command in this process and returns its exit code, stdout and stderr."""
    from interp.cli.main import main

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["louvre", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command
