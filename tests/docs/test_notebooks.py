"""Run the notebooks in a real kernel, on the built-in sample.

The workspace's louvre.toml names a tiny encoder, and a loopback server as labeller and judge, so hosted requests run
inside the kernel's event loop.
"""

import re
from pathlib import Path

import nbformat
import pytest
import tomli_w
from nbclient import NotebookClient

from interp import Workspace
from tests.support.mock_llm_server import MOCK_API_KEY, MOCK_MODEL, MockLlmServer, make_label_reply

NOTEBOOKS = {path.stem: path for path in sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))}
CONCEPT_COUNT = 10
TORCH_CHECK_SOURCE = "import sys; print('torch' in sys.modules)"


def build_mock_reply(call):
    if grid_match := re.search(r"grid of (\d+) unrelated", call.prompt):
        return {"ratings": [{"image": index + 1, "fit": index % 10} for index in range(int(grid_match[1]))]}
    return make_label_reply(call) | {"name": f"<b>look</b> {call.concept}"}


class NotebookRun:
    def __init__(self, name, notebook_directory, server):
        notebook, previous_call_count = nbformat.read(NOTEBOOKS[name], 4), len(server.calls)
        notebook.cells.append(nbformat.v4.new_code_cell(TORCH_CHECK_SOURCE))
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": notebook_directory}}).execute()
        self.cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        self.calls = server.calls[previous_call_count:]

    def get_outputs(self, source):
        [cell] = [cell for cell in self.cells if source in cell.source]
        return cell.outputs

    def get_html(self, source):
        """Return the last HTML output of the cell that contains `source`, without its styles."""
        return self.get_outputs(source)[-1].data["text/html"].split("</style>")[-1]


@pytest.fixture(scope="module")
def notebook_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("notebooks")


@pytest.fixture(scope="module")
def notebook_runs(notebook_directory, tiny_settings):
    """Each notebook's run, executed out of numeric order. The first starts without a workspace."""
    with MockLlmServer() as server, pytest.MonkeyPatch.context() as monkeypatch:
        server.answer = build_mock_reply
        for name, value in {
            "OPENAI_API_KEY": MOCK_API_KEY,
            "GEMINI_API_KEY": "",
            "IPYTHONDIR": str(notebook_directory / ".home"),
        }.items():
            monkeypatch.setenv(name, value)
        model_settings = {"provider": "openai", "model": MOCK_MODEL, "base_url": server.url, "price": [0, 0]}
        settings = tiny_settings | {
            "train": {"steps": 60, "concepts": CONCEPT_COUNT, "k": 4},
            "label": model_settings,
            "score": model_settings,
        }
        settings["profile"] = {"min_presence": 0.2}  # Few concepts recur with a random encoder.
        (notebook_directory / "louvre-demo").mkdir()
        (notebook_directory / "louvre-demo" / "louvre.toml").write_text(tomli_w.dumps(settings))
        return {
            name: NotebookRun(name, notebook_directory, server)
            for name in ("3-styles", "2-labels", "1-dictionary", "4-audit")
        }


@pytest.fixture(scope="module")
def workspace(notebook_runs, notebook_directory):
    return Workspace(notebook_directory / "louvre-demo")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook_file_has_no_outputs_and_shares_first_cell(name):
    cells, reference_cells = (
        [cell for cell in nbformat.read(NOTEBOOKS[key], 4).cells if cell.cell_type == "code"]
        for key in (name, "1-dictionary")
    )
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    assert cells[0].source == reference_cells[0].source and "\nIMAGES = None" in cells[0].source


def test_notebook_cells_display_html_or_plotly_without_printing(notebook_runs):
    assert notebook_runs.keys() == NOTEBOOKS.keys()
    for run in notebook_runs.values():
        for cell in run.cells[:-1]:
            assert {"text/html", "application/vnd.plotly.v1+json"} & cell.outputs[-1].data.keys(), cell.source
            stream_texts = [output.text for output in cell.outputs if output.output_type == "stream"]
            # tqdm warns without ipywidgets, which only the notebooks extra installs.
            assert all("IProgress not found" in text for text in stream_texts), cell.source


def test_slow_stages_in_shared_workspace_show_progress_and_run_once(notebook_runs):
    html_outputs = (
        [output.data["text/html"] for output in run.get_outputs("demo()") if "data" in output]
        for run in notebook_runs.values()
    )
    first_html, *later_htmls = map("".join, html_outputs)
    for task in ("Rendering", "Labelling"):
        assert f'<progress value="{CONCEPT_COUNT}" max="{CONCEPT_COUNT}"></progress> {task}' in first_html
        assert not any(f"{task}:" in html for html in later_htmls)
    assert all(f"{CONCEPT_COUNT} labels, 0 of them new" in html for html in later_htmls)
    assert len(notebook_runs["3-styles"].calls) == CONCEPT_COUNT and not notebook_runs["4-audit"].calls


def test_dictionary_notebook_displays_concepts_and_second_dictionary(notebook_runs, workspace):
    run, (first_dictionary, second_dictionary) = notebook_runs["1-dictionary"], workspace.dictionaries()
    assert "624 images" in run.get_html("status()")
    assert f"Dictionary {first_dictionary['id']}" in run.get_html("workspace.dictionary()")
    assert run.get_html("workspace.dictionary()").count('class="mosaic"') == CONCEPT_COUNT
    concept_html = run.get_html("show(concept")
    assert concept_html.count('alt="prototype"') == 1 and concept_html.count("activation ") == 6
    assert "&lt;b&gt;look&lt;/b&gt;" in concept_html and "<b>look</b>" not in concept_html
    assert run.get_html("similar_images").count("<img") == 6 and "distance " in run.get_html("similar_images")
    assert second_dictionary["id"] in run.get_html("train(k=8)") and first_dictionary["current"]
    curves = run.get_outputs("curves_figure")[-1].data["application/vnd.plotly.v1+json"]["data"]
    assert [curve["name"] for curve in curves] == [first_dictionary["id"], second_dictionary["id"]]


def test_labels_notebook_sends_only_score_requests_and_leaves_no_edit(notebook_runs, workspace):
    run = notebook_runs["2-labels"]
    assert run.calls and all("Rate how well" in call.prompt for call in run.calls)
    assert f">{workspace.scores().score.dropna().iloc[0]:.3g}<" in run.get_html("scores()")
    assert f"Dry run, nothing sent. {CONCEPT_COUNT} requests" in run.get_html("dry_run") and "<img" in run.get_html(
        "dry_run"
    )
    assert "my own name" in run.get_html("edit(") and "my own name" not in run.get_html("show_taxonomy")
    assert not workspace.read().concepts.edited.any()
    assert f"{CONCEPT_COUNT} concepts in the lexicon" in run.get_html("show_taxonomy")


def test_styles_notebook_displays_comparison_and_steered_images(notebook_runs):
    run = notebook_runs["3-styles"]
    assert run.get_html("show(groups").count("<img") == 13
    assert "More in synthetic-ink-engraving" in run.get_html("compare(") and "cosine distance" in run.get_html(
        "compare("
    )
    assert "survival" in run.get_html("show(style") and "<img" in run.get_html("show(style")
    assert len(set(re.findall('src="(.*?)"', run.get_html("steer(")))) == 4
    assert run.get_html("strength_sweep").count("<img") == 6


def test_audit_notebook_displays_findings_without_importing_torch(notebook_runs):
    run = notebook_runs["4-audit"]
    assert "This is the synthetic sample" in run.get_html("show_audit()") and "6 generators" in run.get_html(
        "show_audit()"
    )
    assert "The same prompts, by generator" in run.get_html('"scope"') and "<svg" in run.get_html('"scope"')
    assert "Does a profile repeat?" in run.get_html('"stability"')
    assert "The same prompt, a and b" in run.get_html("compare(")
    assert run.get_outputs(TORCH_CHECK_SOURCE)[0].text == "False\n"
